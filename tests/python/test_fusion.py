"""What fusion promises beyond single operators: kernel counts, rounding, sums and odd layouts."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from kernel_support import assert_alike, rope, steps_of, together, values_and_gradients
from torch import nn

import headrace as hr


def check(function, *inputs, tolerance=None):
    whole = together([function], [inputs])
    ours, eager = (values_and_gradients(f, [inputs])[0] for f in (hr.compile(whole), whole))
    assert_alike(ours[0], eager[0], "values", tolerance)
    assert_alike(ours[1], eager[1], "gradients", tolerance)


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def steps(function, *inputs):
    """Of its forward and then its backward pass."""
    report = hr.compile(function).explain(*inputs)
    return steps_of(report.forward) + steps_of(report.backward)


ROWS, WIDE = (70, 40), (40,)
ONE_KERNEL = {
    "sin and cos": (lambda a, b: a.sin() + b.cos(), [ROWS, ROWS]),
    "bias and gelu": (lambda x, b: F.gelu(x + b, approximate="tanh"), [ROWS, WIDE]),
    "gate": (lambda g, u: F.silu(g) * u, [ROWS, ROWS]),
    "rms norm": (lambda x, w: F.rms_norm(x, WIDE, w, 1e-6), [ROWS, WIDE]),
    "layer norm": (lambda x, r, w, b: F.layer_norm(x + r, WIDE, w, b), [ROWS, ROWS, WIDE, WIDE]),
    "softmax": (lambda x, m: torch.softmax(x * 0.125 + m, -1), [ROWS, WIDE]),
    "rotation": (rope, [(5, 7, 6, 20), (6, 20), (6, 20)]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("function", "shapes"), ONE_KERNEL.values(), ids=ONE_KERNEL)
def test_one_kernel_forward_and_one_backward(function, shapes):
    check(function, *leaves(*shapes))
    assert steps(function, *leaves(*shapes)) == ["kernel", "kernel"]


def test_aten_runs_where_a_kernel_would_lose():
    (x,) = leaves((16, 24))
    assert steps(lambda x: x.softmax(0), x) == ["_softmax", "_softmax_backward_data"]
    assert steps(lambda x: F.batch_norm(x.view(-1, 4), None, None, training=True), x) == [
        "native_batch_norm",
        "native_batch_norm_backward",
    ]
    assert steps(lambda x: x.t().contiguous(), x.detach()) == ["clone"]
    assert steps(lambda x: x.sum(0), x.detach()) == ["sum"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rounds_after_each_operator(dtype):
    def twice(a, b):
        product = a * b + a
        return [product, product == (a * b + a).float().to(dtype), product - a * b * 1.5 + 0.1]

    check(twice, *(each.detach() for each in leaves(ROWS, ROWS, dtype=dtype)), tolerance=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_is_read_and_rounded_to(dtype):
    halves = torch.arange(-(2**15), 2**15).short().view(dtype)
    bits = halves.float().view(torch.int32)
    half_step = 2**15 if dtype == torch.bfloat16 else 2**12
    near = torch.stack([bits + half_step + n for n in (-1, 0, 1)]).view(torch.float32)
    check(
        lambda h, x: [h.float() * 1, (x * 1).to(dtype), (x / 2).to(dtype)],
        halves,
        near,
        tolerance=0,
    )


def test_a_float64_with_no_dimensions_does_not_promote():
    scale = torch.tensor(0.1, dtype=torch.float64)
    inputs = [*leaves(ROWS), *leaves(ROWS, dtype=torch.bfloat16), scale]
    check(lambda a, b, s: [a * s + s, b * s + s, a * 0 + s == s], *inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_float32_with_no_dimensions_is_rounded_where_eager_rounds_it(dtype):
    def function(x, s):
        return [s * x, x * s, x / s, s / x, x + s, x.maximum(s)]

    check(function, torch.randn(ROWS, dtype=dtype), torch.tensor(1 / 3), tolerance=0)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_batch_norm_fuses_with_its_statistics_and_activation(layout, training):
    norm = nn.BatchNorm2d(9)
    norm(torch.randn(4, 9, 5, 6) * 2 + 1)
    model = nn.Sequential(norm, nn.ReLU(), nn.Conv2d(9, 2, 1)).train(training)
    reference, fast = copy.deepcopy(model), hr.compile(model)
    x = (torch.randn(4, 9, 5, 6) + 3).contiguous(memory_format=layout).requires_grad_()
    runs = []
    for each in (fast, reference):
        y = each(x)
        gradients = torch.autograd.grad(y.sin().sum(), [x, *each.parameters()])
        runs.append([y, *gradients, *each.buffers()])
    assert_alike(*runs, "batch norm")
    assert not any("batch_norm" in step for step in steps(model, x))


def test_dropout_keeps_a_mask_of_booleans():
    (x,) = leaves(ROWS)
    fast = hr.compile(lambda x: F.dropout(x * 2, 0.25))
    y = fast(x)
    assert fast.explain(x).saved_bytes == x.numel()
    assert 0.7 < y.ne(0).float().mean() < 0.8
    torch.testing.assert_close(y, x * 2 * y.ne(0) / 0.75)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y.ne(0) / 0.75)


def test_autocast_feeds_batch_norm():
    def function(x, w, scale, shift):
        with torch.autocast("cpu", torch.bfloat16):
            return F.batch_norm(x @ w, None, None, scale, shift, training=True).relu()

    check(function, *leaves((4, 6, 16), (16, 24), (6,), (6,)), tolerance=3e-2)
    check(function, *leaves((20, 16), (16, 24), (24,), (24,)), tolerance=3e-2)


def test_integers_wrap_and_large_ones_arrive_exactly():
    x = torch.tensor([2**62 + 1, -(2**63), 2**53 + 1, 5])
    check(
        lambda x: [
            x * 3 + 1,
            x + (2**53 + 1),
            x.abs() - 1,
            x.int() * 70000,
            x.char() * 100,
            ~x & 6,
        ],
        x,
    )


def test_writes_that_overlap_their_reads():
    def function(x):
        y, z, w = x * 2, x * 3, x * 4
        z[1:] += z[:-1].clone()
        return [y.add_(y.flip(0)), z, w + w.t(), (x + 1).t() * (x + 1)]

    check(function, *leaves((19, 19)))


def test_empty_scalar_and_channels_last_inputs():
    def function(empty, scalar, image, weight):
        normed = F.group_norm(image, 2, weight) + F.batch_norm(
            image, None, None, weight, training=True
        )
        return [(empty * 2).softmax(-1), (empty + 1).sum(0), scalar.exp().softmax(0), normed.relu()]

    empty, scalar, image, weight = leaves((0, 5), (), (3, 4, 5, 6), (4,))
    image = image.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    check(function, empty, scalar, image, weight)


def test_native_dropout_fuses_all_but_its_draw():
    def function(x):
        return torch.native_dropout(x * 2, 0.25, True)

    (x,) = leaves(ROWS)
    y, mask = hr.compile(function)(x)
    assert steps(function, x) == ["bernoulli_", "kernel", "kernel"]
    assert 0.7 < mask.float().mean() < 0.8
    torch.testing.assert_close(y, x * 2 * mask / 0.75)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * mask / 0.75)


def test_long_sums_are_as_accurate_as_eagers_on_any_number_of_threads():
    def function(wide, tall):
        return [(wide * 1).sum(1), (tall * 1).sum(0)]

    inputs = [torch.rand(8, 200_003) + 1, torch.rand(100_003, 17) + 1]
    threads, ours, runs = torch.get_num_threads(), hr.compile(function), []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        runs.append(ours(*inputs))
    assert set(steps(function, *inputs)) == {"kernel"}
    assert_alike(runs[0], runs[1], "threads", 0)
    exact = function(*(each.double() for each in inputs))
    for actual, eager, truth in zip(runs[0], function(*inputs), exact, strict=True):
        assert (actual - truth).norm() <= 2 * (eager - truth).norm()


def test_column_sums_wider_than_a_tile():
    check(
        lambda x, w, c: rope(x, w, w * 2) + c.softmax(-1),
        *leaves((35, 1100, 32), (1100, 32), (32,)),
    )
    check(
        lambda x, w: (x * w).softmax(-1), *leaves((35, 1100, 17), (1100, 17), dtype=torch.float64)
    )


@pytest.mark.filterwarnings("ignore:.*captured again")
def test_batch_sizes_and_identical_layers_share_kernels(monkeypatch, capfd):
    def layers(x, *weights):
        for w in weights:
            x = F.gelu(F.layer_norm(x @ w, (9,)).sin() * 0.75)
        return x

    monkeypatch.setenv("HEADRACE_DUMP", "kernels")
    ours, built = hr.compile(layers), []
    for batch, depth in [(2, 3), (2, 7), *((batch, 1) for batch in range(3, 42))]:
        ours(*leaves((batch, 9), *[(9, 9)] * depth)).sum().backward()
        built.append(capfd.readouterr().err.count("EXPORT"))
    assert built[0] > 0
    assert built[1:] == [0] * 40


def test_a_deep_graph_of_diamonds():
    def diamonds(x):
        for _ in range(150):
            x = x * 0.25 + x * 0.75
        return x

    check(diamonds, torch.randn(ROWS))
    assert len(steps(diamonds, torch.randn(ROWS))) <= 8


def test_with_no_compiler_it_warns_once_and_runs_aten(tmp_path):
    script = "from support import *\nfor _ in range(2): Twins(mlp()).step(rows(), target=rows())"
    environment = {**os.environ, "HEADRACE_CXX": "no-such-c++", "HEADRACE_CACHE": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-W", "always", "-c", script],
        cwd=Path(__file__).parent,
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stderr.count("UserWarning") == 1
    assert "no-such-c++" in done.stderr


def test_more_elements_than_32_bits_can_count():
    def mix(left, right):
        return (left + right) * 3

    column, row = (torch.randint(256, n, dtype=torch.uint8) for n in [(2**15 + 3, 1), (2**16 + 1,)])
    fast = hr.compile(mix)
    assert len(fast.explain(column, row).forward.kernels) == 1
    actual = fast(column, row)
    assert actual.numel() > 2**31
    for part, own in zip(actual.split(1024), column.split(1024), strict=True):
        assert torch.equal(part, mix(own, row))


@pytest.mark.parametrize("use", [lambda x: (x * 2 + 1).sin(), lambda x: x.clone().cumsum_(0)])
def test_memory_that_only_seems_to_be_a_results_own_is_not_overwritten(tmp_path, use):
    x, file = torch.ones(64), tmp_path / "table"
    file.write_bytes(x.numpy().tobytes())
    lazy = torch.ones(64)
    assert_alike([hr.compile(lambda y: use(torch._lazy_clone(y)))(lazy)], [use(x)], "lazy")
    mapped = hr.compile(lambda: use(torch.from_file(str(file), shared=True, size=64)))()
    assert_alike([mapped], [use(x)], "mapped")
    assert torch.equal(lazy, x)
    assert file.read_bytes() == x.numpy().tobytes()
