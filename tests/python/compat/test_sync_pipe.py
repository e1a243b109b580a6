"""How a Pipe divides a Sequential, and what it takes, returns and refuses."""

import copy
import os
import pickle
import warnings
from collections import OrderedDict

import pytest
import torch
from support import assert_close, mlp, needs_gpu, rows
from sync_support import CPU, META, Do, each_mode, pipe_of
from torch import nn

from headrace.compat.sync import NoChunk, Pipe, WithDevice
from headrace.compat.sync.pipe import PipeSequential
from headrace.compat.sync.utils import partition_model


def test_public_attributes():
    class Mode:
        def __str__(self):
            return "always"

    pipe = Pipe(mlp(3), chunks=4.0, checkpoint=Mode())
    assert (pipe.devices, pipe.chunks, pipe.checkpoint) == ([CPU] * 3, 4, "always")
    assert (type(pipe.chunks), type(pipe.checkpoint)) == (int, str)
    assert (Pipe(mlp(1)).chunks, Pipe(mlp(1)).checkpoint) == (1, "except_last")


def test_names_and_layers():
    a, b, c = nn.Linear(1, 1), nn.Linear(1, 1), nn.ReLU()
    pipe = Pipe(nn.Sequential(OrderedDict(first=a, rest=nn.Sequential(b, c))))
    assert type(pipe.partitions) is nn.ModuleList
    assert [type(each) for each in pipe.partitions] == [PipeSequential] * 2
    assert list(pipe.state_dict()) == [
        f"partitions.{i}.0.{name}" for i in range(2) for name in ("weight", "bias")
    ]
    assert (len(pipe), list(pipe)) == (3, [a, b, c])
    assert [pipe[i] for i in range(-3, 3)] == [a, b, c] * 2
    assert not hasattr(pipe, "first")
    for index in (3, -4):
        with pytest.raises(IndexError):
            pipe[index]


def test_neighbours_merge_except_on_the_cpu():
    a, b, c = (nn.Linear(1, 1, device=META) for _ in range(3))
    d, e, f, g = nn.ReLU(), nn.Linear(1, 1), nn.Linear(1, 1), nn.Linear(1, 1)
    pipe = Pipe(
        nn.Sequential(a, nn.Sequential(b, c), WithDevice(d, META), WithDevice(e, META), f, g)
    )
    assert pipe.devices == [META, CPU, CPU]
    assert [list(each) for each in pipe.partitions] == [[a, b, c, d, e], [f], [g]]
    assert e.weight.device == META


def test_a_child_with_only_buffers_runs_where_they_are():
    assert Pipe(nn.Sequential(nn.BatchNorm1d(2, affine=False, device=META))).devices == [META]


def test_a_sequential_that_does_more_than_run_its_layers():
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    model, x = nn.Sequential(Residual(nn.Linear(6, 6)), mlp(1), nn.Sequential()), rows()
    model[1].register_forward_hook(lambda _module, _args, output: 2 * output)
    assert_close(Pipe(model, chunks=2)(x).local_value(), model(x))
    with pytest.warns(UserWarning, match="only the children.*Residual has a forward of its own"):
        Pipe(model[0])


def test_hooks_on_a_partition_fire():
    pipe, seen = Pipe(mlp(2), chunks=2, checkpoint="never"), []
    pipe.partitions[1].register_forward_pre_hook(lambda *_: seen.append("before"))
    pipe.partitions[1].register_forward_hook(lambda *_: seen.append("after"))
    pipe.partitions[1].register_full_backward_hook(lambda *_: seen.append("back"))
    pipe(rows()).local_value().sum().backward()
    assert seen == ["before", "after"] * 2 + ["back"] * 2


@pytest.mark.parametrize(("count", "sizes"), [(7, [2, 2, 2, 1]), (2, [1, 1]), (6, [2, 2, 2])])
def test_tensors_are_split_as_by_chunk(count, sizes):
    x = rows(count)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        output, seen = pipe_of(lambda x: (x, len(x)), chunks=4)(x).local_value()
    assert torch.equal(output, x)
    assert seen == sizes


@each_mode
def test_other_values_are_repeated_and_gather_into_lists(checkpoint):
    pipe = pipe_of(
        lambda n, x, whole, nothing: (x * n, "text", whole, nothing, x > 0),
        lambda y, text, whole, nothing, mask: (text, y * mask * whole.sum(), whole, nothing, mask),
        chunks=4,
        checkpoint=checkpoint,
    )
    x, whole = rows().requires_grad_(), rows(3).requires_grad_()
    texts, y, wholes, nothings, mask = pipe(3, x, NoChunk(whole), None).local_value()
    assert (texts, nothings) == (["text"] * 4, [None] * 4)
    assert torch.equal(wholes, whole.repeat(4, 1))
    assert torch.equal(mask, x > 0)
    expected = 3 * x * (x > 0) * whole.sum()
    assert_close(y, expected)
    actual, expected = (torch.autograd.grad(each.sum(), (x, whole)) for each in (y, expected))
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


@each_mode
def test_a_nested_tensor_goes_whole_and_gets_its_gradient(checkpoint):
    pipe = pipe_of(
        lambda x, d: (x, d), lambda x, d: x * d["scale"], chunks=2, checkpoint=checkpoint
    )
    x, scale = rows(), torch.randn(6, requires_grad=True)
    pipe(x, {"scale": 2 * scale}).local_value().sum().backward()
    assert_close(scale.grad, 2 * x.sum(0))


def test_tuples_are_spread_within_a_partition_too():
    fork, join, x = Do(lambda a, b: (a + b, a * b)), Do(lambda a, b: (a - b,)), rows()
    for model in (nn.Sequential(fork, join), nn.Sequential(nn.Sequential(fork, join))):
        (output,) = Pipe(model, chunks=2)(x, x).local_value()
        assert_close(output, 2 * x - x * x)


def test_a_list_between_partitions_is_spread():
    x = rows()
    assert_close(pipe_of(lambda x: [x, 2 * x], torch.add, chunks=2)(x).local_value(), 3 * x)


def test_a_sparse_output():
    x = rows()
    assert torch.equal(pipe_of(torch.Tensor.to_sparse, chunks=2)(x).local_value().to_dense(), x)


def test_an_empty_sequential_is_the_identity():
    pipe, x = Pipe(nn.Sequential()), torch.tensor(42)
    assert pipe(x).local_value() is x
    assert pipe(x, 1).local_value() == (x, 1)
    with pytest.raises(TypeError):
        pipe(42)


@each_mode
def test_the_result(checkpoint):
    x = torch.tensor([3.0], requires_grad=True)
    result = pipe_of(torch.square, torch.square, checkpoint=checkpoint)(x)
    assert result.to_here() is result.local_value()
    result.backward(retain_graph=True)
    result.backward()
    assert x.grad.item() == 2 * 4 * 27
    with pytest.raises(ValueError, match="no RPC"):
        result.backward(7)
    with pytest.raises(RuntimeError, match="this is a tuple"):
        pipe_of(lambda x: (x, x))(x).backward()


def test_bad_construction():
    layer = nn.Linear(1, 1)
    with pytest.raises(TypeError, match=r"module must be nn\.Sequential to be partitioned"):
        Pipe(layer)
    for chunks in (0, -1):
        with pytest.raises(ValueError, match="number of chunks must be positive"):
            Pipe(mlp(1), chunks=chunks)
    with pytest.raises(ValueError, match="is not one of 'always', 'except_last', or 'never'"):
        Pipe(mlp(1), checkpoint="sometimes")
    with pytest.raises(ValueError, match="module with duplicate children is not supported"):
        Pipe(nn.Sequential(layer, layer))
    with pytest.raises(ValueError, match=r"child 0 is on cpu and meta.*on a single device"):
        Pipe(nn.Sequential(nn.Sequential(layer, nn.Linear(1, 1, device=META))))


def test_bad_inputs():
    pipe, x = pipe_of(lambda *args: args, chunks=5), rows(3)
    for inputs in [(), ("text", True), ((x, x),), ([x], [x]), (NoChunk(x),)]:
        with pytest.raises(TypeError, match="inputs do not have any tensors"):
            pipe(*inputs)
    with pytest.raises(TypeError, match="NoChunk only supported for tensors"):
        NoChunk(3)
    with pytest.raises(RuntimeError, match=r"Found different number of chunks.*4 for input 1"):
        pipe(x, rows(4))
    with pytest.raises(ValueError, match="should be on the same device as the first partition"):
        pipe(x.to(META))


@each_mode
@pytest.mark.parametrize(
    "layer", [lambda x: "text", lambda x: None, lambda x: (1, (x, x)), lambda x: ([x],)]
)
def test_a_partition_must_return_a_tensor(layer, checkpoint):
    for layers in ([layer], [layer, lambda *_: rows()]):
        with pytest.raises(TypeError, match="No tensors found"):
            pipe_of(*layers, chunks=2, checkpoint=checkpoint)(rows())


def test_outputs_must_agree_between_microbatches():
    with pytest.raises(TypeError, match="microbatch outputs do not match"):
        pipe_of(lambda x: (x, x if len(x) == 2 else None), chunks=2)(rows(3))


def test_it_is_cast_but_not_moved():
    pipe, x = Pipe(mlp(2), chunks=2), rows()
    moves = [pipe.cuda, pipe.cpu, lambda: pipe.to(device=0), lambda: pipe.to(tensor=x)]
    moves += [lambda place=place: pipe.to(place) for place in (CPU, "cuda", 0, x)]
    for move in moves:
        with pytest.raises(TypeError, match="denied to move parameters and buffers"):
            move()
    pipe(x).local_value().sum().backward()
    assert pipe.half().to(dtype=torch.float).to(torch.double) is pipe
    pipe(x.double()).local_value().sum().backward()
    assert pipe[0].weight.grad.dtype == torch.double


def threads():
    return set(os.listdir("/proc/self/task"))


def test_threads_start_with_the_first_call():
    model, before = mlp(3), threads()
    pipe = Pipe(model)
    assert threads() <= before
    pipe(rows())
    assert len(threads() - before) >= 3


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pipe: pickle.loads(pickle.dumps(pipe))])
def test_copies_are_independent(clone):
    pipe, x = Pipe(mlp(3), chunks=2), rows()
    expected = pipe(x).local_value()
    other = clone(pipe)
    output = other(x).local_value()
    output.sum().backward()
    assert torch.equal(output, expected)
    assert all(each.grad is None for each in pipe.parameters())
    assert all(each.grad is not None for each in other.parameters())


def test_partition_model():
    model = mlp(3)
    grouped = partition_model(model, [1, 2], ["cpu", "meta"])
    assert [list(each) for each in grouped] == [[model[0]], [model[1], model[2]]]
    assert Pipe(grouped).devices == [CPU, META]
    with pytest.raises(ValueError, match="add up to the module's 3 layers"):
        partition_model(model, [1, 1])
    with pytest.raises(ValueError, match="2 partitions need as many devices"):
        partition_model(model, [1, 2], ["cpu"])


@needs_gpu
@each_mode
def test_partitions_on_a_gpu_and_the_cpu(checkpoint):
    model, x = mlp(4), rows()
    reference = copy.deepcopy(model)
    placed = [WithDevice(model[0], "cuda"), model[1].to(0), model[2], model[3].to(0)]
    pipe = Pipe(nn.Sequential(*placed), chunks=4, checkpoint=checkpoint)
    assert pipe.devices == [torch.device(0), CPU, torch.device(0)]
    pipe(x.to(0)).local_value().sum().backward()
    reference(x).sum().backward()
    for actual, expected in zip(pipe.parameters(), reference.parameters(), strict=True):
        assert_close(actual.grad.cpu(), expected.grad)
