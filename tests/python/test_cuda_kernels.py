"""The generated CUDA gives ATen's values and gradients: on a GPU, and on an emulated one."""

import pytest
import torch
import torch.nn.functional as F
from emulator import emulated, launches_of
from kernel_support import (
    FUSIONS,
    assert_alike,
    steps_of,
    together,
    values_and_gradients,
)
from operator_cases import CASES
from support import assert_same_gradients, llama_twins, needs_gpu

import headrace as hr


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    """On a GPU the work goes to a side stream."""
    is_real = request.param == "cuda"
    with torch.cuda.stream(torch.cuda.Stream()) if is_real else emulated():
        yield "cuda" if is_real else "cpu"


def in_float64(inputs):
    return [
        [x.detach().double().requires_grad_() if x.requires_grad else x for x in own]
        for own in inputs
    ]


def compare(functions, inputs):
    function = together(functions.values(), inputs)
    compiled = hr.compile(function)
    report = compiled.explain(*(each for own in inputs for each in own))
    assert "kernel" in steps_of(report.forward)
    runs = [values_and_gradients(f, inputs) for f in (compiled, function)]
    runs.append(values_and_gradients(function, in_float64(inputs)))
    for name, *results in zip(functions, *runs, strict=True):
        for ours, eager, exact in zip(*([*run[0], *run[1]] for run in results), strict=True):
            if ours.is_floating_point():  # some of ATen's kernels round more often than ours
                ours = eager.where((ours - exact).abs() < (eager - exact).abs(), ours)
            assert_alike([ours], [eager], name)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str
)
def test_every_operator(device, dtype):
    def operand(case, shape):
        numbers = torch.randn(shape) * 2
        numbers = numbers.abs() + 0.5 if case.positive else numbers
        return numbers.to(device, dtype).requires_grad_()

    shape = (4, 6, 19)
    inputs = [[operand(c, shape), operand(c, c.shape or shape)] for c in CASES.values()]
    compare({name: case.function for name, case in CASES.items()}, inputs)


def test_integers_and_booleans(device):
    def mix(a, b):
        return [a * 3 + b, (a > b) ^ (a != 7), a.to(torch.int16) - b, a.where(b < 0, 5).double()]

    dtypes = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
    inputs = [[*torch.randint(-99, 99, (2, 5, 41)).to(device, each)] for each in dtypes]
    compare(dict.fromkeys(dtypes, mix), inputs)


def placed(shape, dtype, device, skip, gap):
    """It starts `skip` elements into its memory, and has a `gap` after each row."""
    padded = torch.randn(*shape[:-1], shape[-1] + gap).flatten()
    memory = torch.cat((torch.full((skip,), torch.nan), padded)).to(device, dtype)
    return memory[skip:].view(*shape[:-1], -1)[..., : shape[-1]].detach().requires_grad_()


# Rows of less than a vector, a warp or a block, those that end within one, and streamed ones.
@pytest.mark.parametrize(
    ("rows", "width", "dtype", "skip", "gap"),
    [
        (3, 6, torch.float32, 1, 0),
        (67, 50, torch.bfloat16, 3, 0),
        (130, 78, torch.bfloat16, 0, 2),
        (257, 576, torch.bfloat16, 5, 0),
        (33, 1030, torch.float32, 0, 1),
        (70, 4100, torch.float16, 0, 4),
        (5, 16_400, torch.bfloat16, 8, 0),
        (9, 70_002, torch.float32, 0, 2),
    ],
    ids=str,
)
def test_awkward_sizes_and_alignments(device, rows, width, dtype, skip, gap):
    inputs = [
        [placed(shape, dtype, device, skip, gap) for shape in fusion.shapes(rows, width)]
        for fusion in FUSIONS.values()
    ]
    function = together([each.function for each in FUSIONS.values()], inputs)
    ours, eager = (values_and_gradients(f, inputs) for f in (hr.compile(function), function))
    exact = values_and_gradients(function, in_float64(inputs))
    for name, *runs in zip(FUSIONS, ours, eager, exact, strict=True):
        for actual, theirs, truth in zip(*([*run[0], *run[1]] for run in runs), strict=True):
            allowed = 2 * (theirs - truth).abs().max() + 2 * torch.finfo(dtype).eps * truth.abs()
            assert ((actual - truth).abs() <= allowed + 1e-6 * truth.abs().max()).all(), name


@pytest.mark.parametrize(("width", "length"), [(72, 13), (160, 64)])
@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16"])
def test_a_llama_step(device, precision, width, length):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model, plain = (each.to(device, dtype) for each in llama_twins(width=width, vocabulary=101))
    tokens = torch.randint(101, (6, length), device=device)
    with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
        hr.Pipeline(model, ranks=2, microbatches=3).step(input_ids=tokens, labels=tokens)
        loss = plain(input_ids=tokens, labels=tokens).loss
    loss.backward()
    assert_same_gradients(model, plain, 1e-4 if precision == "float32" else 2e-2)


def test_dropout_fuses_all_but_its_draw(device):
    x = torch.randn(70, 40, device=device, requires_grad=True)
    fast = hr.compile(lambda x: F.dropout(x * 2, 0.25))
    report, y = fast.explain(x), fast(x)
    assert steps_of(report.forward) + steps_of(report.backward) == ["bernoulli_", *["kernel"] * 2]
    assert 0.7 < y.ne(0).float().mean() < 0.8
    torch.testing.assert_close(y, x * 2 * y.ne(0) / 0.75)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y.ne(0) / 0.75)


def test_a_mask_may_flip_within_a_rounding_of_its_threshold(device):
    x, weight, bias = (torch.randn(shape, device=device) for shape in [(16384, 1024), 1024, 1024])
    mask = hr.compile(lambda x: F.layer_norm(x, (1024,), weight, bias) > 0)(x)
    normed = F.layer_norm(x, (1024,), weight, bias)
    assert ((mask == (normed > 0)) | (normed.abs() < 1e-5)).all()


def test_a_wrong_kernel_is_found_before_it_gives_a_result_even_on_zeros():
    def function(x, weight):
        return F.layer_norm(x.tanh(), (53,), weight) * 1.25

    zeros = [torch.zeros(shape, requires_grad=True) for shape in ((611, 53), (53,))]
    others = [torch.randn_like(each, requires_grad=True) for each in zeros]
    whole = together([function], [zeros])
    with emulated(faulty=True):
        fast = hr.compile(whole)
        with pytest.warns(UserWarning, match="kernel for .*aten::tanh.* differs from ATen on cpu"):
            values_and_gradients(fast, [zeros])
        assert launches_of(lambda: values_and_gradients(fast, [others])) == []
        ours, eager = (values_and_gradients(f, [others])[0] for f in (fast, whole))
    assert_alike([*ours[0], *ours[1]], [*eager[0], *eager[1]], "unfused")
