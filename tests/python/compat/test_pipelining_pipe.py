"""`pipeline` and its `Pipe`, beside the plain model and PyTorch's own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import Gpt, assert_same_gradients, mlp, rows, tokens
from torch import nn

import headrace as hr
from headrace.compat.pipelining import (
    ArgsChunkSpec,
    KwargsChunkSpec,
    Pipe,
    SplitPoint,
    annotate_split_points,
    pipe_split,
    pipeline,
)
from headrace.compat.pipelining.microbatch import TensorChunkSpec, _Replicate, sum_reducer


class Marked(nn.Module):
    """Four stages, with a skip, and a weight and a buffer that two of them read."""

    def __init__(self, width=6):
        super().__init__()
        self.mix = nn.Parameter(torch.randn(width, width))
        self.register_buffer("shift", torch.randn(width))
        self.a, self.b, self.c = (nn.Linear(width, width) for _ in range(3))
        self.unused = nn.Linear(2, 2)

    def forward(self, x, y, scale=2.0, z=None):
        skip = x @ self.mix
        x = F.gelu(skip + y + self.shift)
        pipe_split()
        x = self.a(x @ self.mix) * scale
        pipe_split()
        x = self.b(F.silu(x) + skip + self.shift).softmax(-1)
        pipe_split()
        return self.c(x if z is None else x * z + x)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.a, self.b = function, nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def stage_names(pipe):
    return [set(pipe.get_stage_module(i).state_dict()) for i in range(pipe.num_stages)]


def test_it_rounds_as_the_model_does_for_any_batch_and_new_weights():
    model = Marked(64)
    pipe = pipeline(model, mb_args=(torch.randn(4, 64), torch.randn(4, 64)))
    assert isinstance(pipe, Pipe)
    assert pipe.num_stages == pipe.info().num_stages == 4
    for count in 4, 33, 1, 0:
        x, y = torch.randn(count, 64), torch.randn(1, 64)
        (output,) = pipe(x, y)
        assert torch.equal(output, model(x, y))
        with torch.no_grad():
            model.mix.mul_(1.5)
        model.shift = torch.randn(64)


def test_the_gradients_are_the_models_to_the_bit():
    model, x = Gpt(), tokens()
    reference = copy.deepcopy(model)
    pipe = pipeline(model, (x,), split_spec={"blocks.1": SplitPoint.BEGINNING})
    pipe(x)[0].square().sum().backward()
    reference(x).square().sum().backward()
    assert_same_gradients(model, reference, tolerance=0)


@pytest.mark.parametrize("by_position", [False, True])
def test_the_earlier_front_end(by_position):
    model = Marked(512)
    x, y, z = torch.randn(3, 256, 512)
    with ArgsChunkSpec((0, 0)), KwargsChunkSpec({"z": 0}):
        if by_position:
            pipe = pipeline(model, 4, (x, y), {"z": z})
        else:
            pipe = pipeline(model, num_chunks=4, example_args=(x, y), example_kwargs={"z": z})
    assert (pipe.num_stages, pipe.num_chunks) == (4, 4)
    expected = model(x, y, z=z)
    for output in pipe(x, y, z), pipe(x, y, z=z), pipe(z=z, y=y, x=x):
        torch.testing.assert_close(output, (expected,))


def test_chunk_specs_choose_the_dimensions():
    model = Function(lambda m, x, pair, bias: m.a(x.t() + pair[0]) @ pair[1] + bias)
    x, pair, bias = rows(10).t(), (rows(10), rows(6)), torch.randn(6)
    with ArgsChunkSpec((1, (0, None))), KwargsChunkSpec({"bias": None}):
        within = pipeline(model, 4, (x, pair), {"bias": bias})
    by_keyword = pipeline(
        model,
        4,
        (x, pair),
        {"bias": bias},
        args_chunk_spec=(TensorChunkSpec(1), (TensorChunkSpec(0), _Replicate)),
        kwargs_chunk_spec={"bias": _Replicate()},
    )
    for pipe in within, by_keyword:
        torch.testing.assert_close(pipe(x, pair, bias)[0], model(x, pair, bias))
    assert pipeline(mlp(1), 2, (rows(),)).num_stages == 1  # the contexts have ended


def test_the_earlier_front_end_runs_in_chunks():
    model, x = Function(lambda m, x: m.a(x - x.mean(0))), rows()
    expected = torch.cat([model(part) for part in x.chunk(2)])
    torch.testing.assert_close(pipeline(model, 2, (x,))(x)[0], expected)
    torch.testing.assert_close(pipeline(model, (x,))(x)[0], model(x))


def test_an_output_chunk_spec_merges_the_outputs():
    model, x = Function(lambda m, x: {"loss": m.a(x).sum(), "out": m.b(x).t()}), rows(10)
    spec = {"loss": sum_reducer, "out": TensorChunkSpec(1)}
    pipe = pipeline(model, 4, (x,), output_chunk_spec=spec)
    torch.testing.assert_close(pipe(x), tuple(model(x).values()))


def test_outputs_come_as_a_flat_tuple():
    model, x = Function(lambda m, x: {"a": (m.a(x), None), "n": 3, "x": x}), rows()
    first, nothing, number, same = pipeline(model, (x,))(x)
    assert (nothing, number) == (None, 3)
    torch.testing.assert_close((first, same), (model.a(x), x))


@pytest.mark.parametrize(
    ("spec", "layers"),
    [
        ({}, ["0123"]),
        ({"2": SplitPoint.BEGINNING}, ["01", "23"]),
        ({"2": SplitPoint.END}, ["012", "3"]),
        ({"0.1": SplitPoint.BEGINNING, "0": SplitPoint.END}, ["0", "0", "123"]),
        ({"1": SplitPoint.END, "2": SplitPoint.BEGINNING}, ["01", "23"]),
        ({"0": SplitPoint.BEGINNING, "3": SplitPoint.END}, ["0123"]),
    ],
)
def test_split_spec(spec, layers):
    model, x = nn.Sequential(mlp(4)), rows()
    before = [set(vars(module)) for module in model.modules()]
    pipe = pipeline(model, (x,), split_spec={f"0.{name}": each for name, each in spec.items()})
    stages = [pipe.get_stage_module(i).get_submodule("0") for i in range(pipe.num_stages)]
    assert ["".join(name for name, _ in stage.named_children()) for stage in stages] == layers
    assert torch.equal(pipe(x)[0], model(x))
    assert [set(vars(module)) for module in model.modules()] == before
    assert pipeline(model, (x,)).num_stages == 1


def test_annotated_split_points_stay_and_are_copied():
    model, x = mlp(3), rows()
    expected = model(x)
    annotate_split_points(model, {"0": SplitPoint.END, "2": SplitPoint.BEGINNING})
    twin = copy.deepcopy(model)
    model[0][0].weight.data.zero_()
    pipe = pipeline(twin, 2, (x,))
    assert pipe.num_stages == 3
    torch.testing.assert_close(pipe(x)[0], expected)


def test_splitting_changes_no_buffer_attribute_or_generator():
    class Counting(nn.Sequential):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    model, x = Counting(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout()), rows()
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    pipeline(model, (x,), split_spec={"1": SplitPoint.END})
    torch.testing.assert_close(model.state_dict(), state)
    assert model.calls == 0
    assert torch.equal(torch.get_rng_state(), generator)


def test_stages_hold_the_models_own_tensors_under_its_names():
    model = Marked()
    pipe = pipeline(model, (rows(), rows()))
    assert stage_names(pipe) == [
        {"mix", "shift", "unused.weight", "unused.bias"},
        {"mix", "a.weight", "a.bias"},
        {"shift", "b.weight", "b.bias"},
        {"c.weight", "c.bias"},
    ]
    own = model.state_dict(keep_vars=True)
    for i in range(4):
        stage = pipe.get_stage_module(i)
        assert all(each is own[name] for name, each in stage.state_dict(keep_vars=True).items())
    assert set(pipe.parameters()) == set(model.parameters())
    assert pipe.get_stage_module(1).a.weight is model.a.weight


def test_a_tied_weight_goes_by_each_stages_own_name():
    model = Gpt(depth=2)
    model.blocks[1].register_buffer("scratch", torch.zeros(1), persistent=False)
    model.blocks[1].spare = nn.Linear(1, 1)
    first, last = stage_names(pipeline(model, (tokens(),), None, {"blocks.0": SplitPoint.END}))
    assert first | last == set(model.state_dict())
    assert not first & last
    assert "embed.weight" in first
    assert {"head.weight", "blocks.1.spare.bias"} <= last


def test_casts_loads_and_modes_reach_the_model():
    model, x = Marked(), rows().double()
    pipe = pipeline(model, (rows(), rows())).double().eval()
    assert not any(module.training for module in model.modules())
    assert model.shift.dtype == torch.float64
    stage = pipe.get_stage_module(0)
    stage.load_state_dict({k: v + 1 for k, v in stage.state_dict().items()}, assign=True)
    assert pipe.get_stage_module(1).mix is stage.mix is model.mix
    assert torch.equal(pipe(x, x)[0], model(x, x))
    assert stage(x, x)[0].dtype == torch.float64


def test_a_copy_has_weights_of_its_own():
    model, x = Marked(), rows()
    pipe = pipeline(model, (x, x))
    expected, twin = pipe(x, x), copy.deepcopy(pipe)
    model.mix.data.zero_()
    torch.testing.assert_close(twin(x, x), expected)


def test_it_prints_its_stages_and_their_inputs():
    pipe = pipeline(Marked(), (rows(), rows()))
    assert "inputs: stage1[0], stage0[1]\n" in str(pipe)
    assert "(b): Linear(" in str(pipe)
    assert [each.name for each in pipe.info().graph[0]] == ["x", "y"]


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda m, x: pipeline(m, x), TypeError, "Pass a tuple"),
        (lambda m, x: pipeline(len, (x,)), TypeError, "Pass an nn.Module"),
        (lambda m, x: pipeline(m, 0, (x,)), ValueError, "num_chunks is 0"),
        (lambda m, x: pipeline(m, (x,), split_policy=id), ValueError, "Pass a split_spec"),
        (lambda m, x: pipeline(m, (x,), None, {"9": SplitPoint.END}), AttributeError, "9"),
        (lambda m, x: pipeline(m, (x,), None, {"1": "end"}), ValueError, "SplitPoint.END"),
        (lambda m, x: pipeline(m, 2, (x,), args_chunk_spec=(0, 0)), ValueError, "2 chunk specs"),
        (lambda m, x: pipeline(m, 2, (x,), kwargs_chunk_spec={"y": 0}), ValueError, "for 'y'"),
        (lambda m, x: pipeline(m, (x,)).get_stage_module(1), ValueError, "Invalid stage index 1"),
        (lambda m, x: pipeline(m, (x,))(x, input=x), TypeError, "given twice"),
    ],
)
def test_bad_arguments(make, error, words):
    with pytest.raises(error, match=words):
        make(mlp(2), rows())


def test_a_model_that_cannot_be_captured_is_left_as_it_was():
    model = Function(lambda m, x: m.b(x) if m.a(x).sum() > 0 else x)
    with pytest.raises(hr.CaptureError, match="depends on a weight"):
        pipeline(model, (rows(),), split_spec={"b": SplitPoint.BEGINNING})
    assert "forward" not in vars(model.b)
