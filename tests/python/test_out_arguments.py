"""Operators that write to an `out` tensor, as the autograd functions of chunked losses do."""

import pytest
import torch
from support import Twins, around, rows

MATRIX = torch.linspace(-1, 1, 36).view(6, 6)

OPERATORS = {
    "mm": lambda x, out: torch.mm(x, MATRIX, out=out),
    "addmm": lambda x, out: torch.addmm(x, x, MATRIX, out=out),
    "bmm": lambda x, out: torch.bmm(x[:, None], MATRIX.expand(len(x), 6, 6), out=out[:, None]),
    "add": lambda x, out: torch.add(x, x.flip(1), out=out),
    "mul": lambda x, out: torch.mul(x, 3, out=out),
    "sum": lambda x, out: torch.sum(x[:, None] * MATRIX, 2, out=out),
    "sum of rows": lambda x, out: torch.sum(x, 0, out=out[0]),
    "cat": lambda x, out: torch.cat([x[:, 2:], x[:, :2]], 1, out=out),
    "stack": lambda x, out: torch.stack([x[:, 3:], x[:, :3]], 1, out=out.unflatten(1, (2, 3))),
    "cumsum": lambda x, out: torch.cumsum(x, 1, out=out),
    "where": lambda x, out: torch.where(x > 0, x, 2 * x, out=out),
    "arange": lambda x, out: torch.arange(len(x), out=out.copy_(x)[:, -1]),
}


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("width", [6, 9])
@pytest.mark.parametrize("microbatches", [1, 4])
def test_in_both_passes(name, width, microbatches):
    def written(x):
        buffer = x.new_ones(len(x), width)
        OPERATORS[name](x, buffer[:, :6])
        return buffer[:, -6:] * 2

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return written(x).sin()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * written(ctx.saved_tensors[0]).cos()

    model = around(lambda _, x: Function.apply(x))
    Twins(model, microbatches=microbatches).step(rows(), target=rows())


WRITES = {
    "mul": lambda total, part: torch.mul(total, 3, out=part),
    "add": lambda total, part: torch.add(total, total, out=part),
    "add a number": lambda total, part: torch.add(total, 1, out=part),
    "mm": lambda total, part: torch.mm(total[None], MATRIX, out=part[None]),
    "mul_": lambda total, part: part.mul_(total),
    "add_": lambda total, part: part.add_(total),
    "copy_": lambda total, part: part.copy_(total),
    "addmm_": lambda total, part: part[None].addmm_(total[None], MATRIX, beta=0),
    "index_copy_": lambda total, part: part.index_copy_(0, torch.arange(6), total),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("is_sum", [False, True])
def test_a_sum_of_rows_that_is_written_to_part_of_a_buffer(name, is_sum):
    def shifted(_, x):
        total = x.detach().sum(0)
        buffer = total.repeat(2) if is_sum else x.new_ones(12)
        WRITES[name](total, buffer[:6])
        return x * buffer[3:9]

    Twins(around(shifted)).step(rows(), target=rows())


def test_a_product_in_the_backward_pass_comes_before_its_readers():
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            buffer = gradient.new_empty(gradient.shape)
            torch.mm(ctx.saved_tensors[0].cos() * gradient, MATRIX, out=buffer)
            return buffer * 2

    Twins(around(lambda _, x: Function.apply(x))).step(rows(), target=rows())
