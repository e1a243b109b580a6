"""Every case of the table gives ATen's values and gradients, in every dtype, from kernels."""

import functools
import itertools

import pytest
import torch
from kernel_support import assert_alike, steps_of, together, values_and_gradients
from operator_cases import CASES

import headrace as hr

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
WHOLE = [torch.int64, torch.int32, torch.uint8, torch.bool]
SHAPE = (4, 6, 19)
# Those with nothing to fuse with, other powers, and the negative padding that undoes a padding.
ATEN_IN_BACKWARD = {"sum", "slice_backward", "select_backward", "pow", "constant_pad_nd"}


def numbers(shape, dtype):
    if dtype.is_floating_point:
        return (torch.randn(shape) * 2).to(dtype)
    return (
        torch.randint(-200, 200, shape).to(dtype)
        if dtype != torch.bool
        else torch.rand(shape) < 0.5
    )


def operands(case, dtype, turn):
    """The layout changes from case to case, and from dtype to dtype."""
    a = numbers(SHAPE, dtype)
    if turn % 3 == 2 and not case.rows:
        a = a.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    return [a, numbers(case.shape or [SHAPE, (19,), (6, 1), (), SHAPE][turn % 5], dtype)]


def with_awkward_values(a, b):
    a = a.detach().clone()
    a[0, 0, :7] = torch.tensor([0, -0.0, 1, -1, torch.inf, -torch.inf, torch.nan])
    a[1, 1], a[2, 2, 18] = -torch.inf, -torch.inf
    return [a.requires_grad_(), b]


def takes(case, dtype):
    return dtype.is_floating_point or (case.booleans if dtype == torch.bool else case.integers)


@functools.cache
def results(dtype):
    """By case: ours and eager's on ordinary inputs, and then on zeros, infinities and NaN."""
    torch.manual_seed(0)
    cases = {name: case for name, case in CASES.items() if takes(case, dtype)}
    turns = itertools.count((FLOATS + WHOLE).index(dtype))
    inputs = [operands(case, dtype, next(turns)) for case in cases.values()]
    trials = [inputs]
    if dtype.is_floating_point:
        for case, own in zip(cases.values(), inputs, strict=True):
            own[:] = [
                (each.abs() + 0.5 if case.positive else each).requires_grad_() for each in own
            ]
        trials.append([with_awkward_values(*own) for own in inputs])
    function = together([case.function for case in cases.values()], inputs)
    ours = hr.compile(function)
    runs = [values_and_gradients(f, trial) for trial in trials for f in (ours, function)]
    return dict(zip(cases, zip(*runs, strict=True), strict=True))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for dtype in FLOATS + WHOLE for name in CASES if takes(CASES[name], dtype)],
    ids=str,
)
def test_values_and_gradients(name, dtype):
    runs = results(dtype)[name]
    for ours, eager in zip(runs[::2], runs[1::2], strict=True):
        assert_alike(ours[0], eager[0], "values", 0 if CASES[name].exact else None)
    assert_alike(runs[0][1], runs[1][1], "gradients")


def test_the_cases_run_in_kernels():
    inputs = [
        [each.requires_grad_() for each in operands(case, torch.float32, 0)]
        for case in CASES.values()
    ]
    function = together([case.function for case in CASES.values()], inputs)
    report = hr.compile(function).explain(*itertools.chain(*inputs))
    expected = {name for case in CASES.values() for name in case.aten}
    assert set(steps_of(report.forward)) == {"kernel", *expected}
    assert set(steps_of(report.backward)) <= {"kernel", *ATEN_IN_BACKWARD}
