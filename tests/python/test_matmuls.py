"""Headrace's own matmuls and attention, beside ATen's."""

import random

import pytest
import torch
import torch.nn.functional as F
from compile_support import assert_same
from support import Twins, around, assert_close, leaf
from torch import nn

import headrace as hr

# Each gives a matrix of that size from a larger one.
LAYOUTS = {
    "contiguous": lambda whole, rows, columns: whole[:rows, :columns].contiguous(),
    "inner": lambda whole, rows, columns: whole[1 : rows + 1, 3 : columns + 3],
    "transposed": lambda whole, rows, columns: whole[2 : columns + 2, :rows].T,
    "strided": lambda whole, rows, columns: whole[: 2 * rows : 2, : 2 * columns : 2],
    "one row": lambda whole, rows, columns: whole[0, :columns].expand(rows, columns),
    "one column": lambda whole, rows, columns: whole[0, :rows, None].expand(rows, columns),
    "overlapping": lambda whole, rows, columns: whole.flatten().unfold(0, columns, 1)[:rows],
}


@pytest.fixture(autouse=True)
def _on_one_thread():
    """As a stage runs. With more, ATen gets all but the smallest products."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
def test_a_product_of_any_layouts(left, right):
    rows, depth, columns = random.Random(left + right).choices([1, 2, 16, 17, 31, 48, 70], k=3)

    def product(a, b):
        return LAYOUTS[left](a, rows, depth) @ LAYOUTS[right](b, depth, columns)

    assert_same(product, leaf(140, 140), leaf(140, 140))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("count", "threads"), [(0, 1), (1, 1), (3, 1), (3, 2)])
def test_a_stack_of_products(layout, count, threads):
    torch.set_num_threads(threads)

    def product(a, b):
        return torch.bmm(LAYOUTS[layout](a, 33, 20).expand(count, -1, -1), b[:count, 1:, 2:].mT)

    assert_same(product, leaf(140, 140), leaf(3, 48, 22))


@pytest.mark.parametrize("sizes", [(0, 16, 16), (16, 0, 16), (16, 16, 0), (33, 1100, 530)])
def test_an_empty_or_a_deep_product(sizes):
    rows, depth, columns = sizes
    assert_same(torch.mm, leaf(rows, depth), leaf(depth, columns))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_stays_in_its_row_and_column(value):
    a, b = torch.randn(19, 21), torch.randn(21, 23)
    a[18, 20] = b[0, 22] = value
    torch.testing.assert_close(hr.compile(torch.mm)(a, b), a @ b, equal_nan=True)


class Mixed(nn.Module):
    """Its weights lie in memory in both orders, and one is used both ways round."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(20, 37), nn.Linear(37, 37)
        self.last = nn.Parameter(torch.randn(18, 37).T)

    def forward(self, x):
        hidden = self.second(F.gelu(self.first(x))).tanh()
        return hidden @ self.second.weight @ self.last


@pytest.mark.parametrize("rows", [4, 9, 70])
def test_weight_gradients_add_up_inside_the_products(rows):
    twins = Twins(Mixed())
    for _ in range(2):
        twins.step(torch.randn(rows, 20), target=torch.randn(rows, 18))


@pytest.mark.parametrize("ends", [(5, 30, 48), (0, 0, 48), (48, 48, 48), (17, 17, 48)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_grouped_product_with_empty_groups(ends, is_transposed):
    def product(rows, stack, offsets):
        return torch._grouped_mm(rows, stack.mT if is_transposed else stack, offsets).sin()

    assert_same(product, leaf(48, 32), leaf(3, 32, 32), torch.tensor(ends, dtype=torch.int32))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "width", "scale"),
    [(1, 1, 16, None), (7, 33, 17, None), (40, 5, 32, 0.5), (65, 65, 64, 2.0), (9, 9, 24, 0.01)],
)
def test_attention(queries, keys, width, scale, is_causal):
    def attend(*packed):
        q, k, v = (each[:, 1:].transpose(1, 2) for each in packed)
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=scale)

    inputs = [leaf(2, length + 1, 3, width) for length in (queries, keys, keys)]
    cotangent = torch.randn(2, 3, queries, width)
    wide = [each.double() for each in inputs]
    actual, expected = hr.compile(attend)(*inputs), attend(*wide)
    assert_close(actual, expected.float())
    ours = torch.autograd.grad(actual, inputs, cotangent)
    theirs = torch.autograd.grad(expected, inputs, cotangent.double())
    # With one key, the queries and keys get nothing but rounding.
    for pair in zip(ours, theirs, strict=True):
        assert_close(*pair, scale=cotangent.norm())


@pytest.mark.parametrize("seed", range(24))
def test_attention_with_a_mask(seed):
    draw = random.Random(seed)
    queries, keys = draw.choices([1, 5, 17, 40, 71, 150], k=2)
    shape = draw.choice(
        [(queries, keys), (2, 1, queries, keys), (2, 1, 1, keys), (1, 3, queries, keys)]
    )
    allowed = torch.arange(keys) < torch.randint(keys + 1, (*shape[:-1], 1))  # perhaps none
    if seed % 2:
        allowed = allowed.tril(draw.randrange(keys))
    mask = allowed if seed % 3 else torch.randn(shape).masked_fill(~allowed, -torch.inf)
    inputs = [leaf(2, 3, length, 16) for length in (queries, keys, keys)]
    cotangent = torch.randn(2, 3, queries, 16)
    attend = F.scaled_dot_product_attention
    actual, expected = hr.compile(lambda *all: attend(*all))(*inputs, mask), attend(*inputs, mask)
    assert_close(actual, expected)
    gradients = (torch.autograd.grad(each, inputs, cotangent) for each in (actual, expected))
    for pair in zip(*gradients, strict=True):
        assert_close(*pair, scale=cotangent.norm())


def test_attention_whose_cotangent_is_expanded_and_whose_keys_are_shared():
    def attend(q, k):
        k = k.expand_as(q)
        return F.scaled_dot_product_attention(q, k, k).sum()

    assert_same(attend, leaf(2, 3, 10, 16), leaf(1, 1, 10, 16))


def test_a_query_that_is_nan_spoils_only_its_own_row():
    q, k, v = torch.randn(3, 1, 2, 20, 16)
    q[0, 1, 7, 3] = torch.nan
    actual = hr.compile(F.scaled_dot_product_attention)(q, k, v)
    expected = (q @ k.mT / 4).softmax(-1) @ v
    torch.testing.assert_close(actual, expected, equal_nan=True)


class NegatedGradient(torch.autograd.Function):
    """Its gradient has the negative bit, which only says that its elements are to be negated."""

    @staticmethod
    def forward(ctx, x, weight, apply, gradient_of):
        ctx.save_for_backward(x)
        ctx.gradient_of = gradient_of
        return x - apply(x.detach(), weight)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch._neg_view(ctx.gradient_of(*ctx.saved_tensors, gradient)), None, None


@pytest.mark.parametrize(
    ("shape", "apply", "gradient_of"),
    [
        ((6,), lambda x, weight: weight, lambda x, gradient: gradient.sum(0)),
        ((2, 6), lambda x, weight: weight, lambda x, gradient: gradient * 1),
        ((6, 6), torch.mm, lambda x, gradient: x.T @ gradient),
    ],
    ids=["sum", "plain", "product"],
)
def test_a_lazily_negated_gradient_keeps_its_sign(shape, apply, gradient_of):
    def subtract(layer, x):
        pairs = (
            NegatedGradient.apply(each, layer.weight, apply, gradient_of) for each in x.split(2)
        )
        return torch.cat(list(pairs))

    twins = Twins(around(subtract, weight=nn.Parameter(torch.randn(shape))))
    twins.step(torch.randn(8, 6), target=torch.randn(8, 6))
