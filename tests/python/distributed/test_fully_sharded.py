"""Parameters and gradients that are sharded over the replicas, under any schedule."""

import copy
import re
from functools import partial
from pathlib import Path

import launch
import pytest
import torch
import torch.nn.functional as F
from ranks_support import RankTwins, error_of, normal, randomized, words
from support import FAMILIES, Around, Gpt, assert_close, layered_gpt, mlp, token_loss
from torch import nn

import headrace as hr

SHARDED_BLOCKS = {"*.up.*": [hr.Shard(0)], "*.down.weight": [hr.Shard(1)]}


def replicas(count=2):
    return hr.Mesh((count,), names=("dp",))


def rows_of(mesh):
    """Of ten. The last replica has fewer than there are micro-batches."""
    bounds = {2: [0, 7, 10], 3: [0, 5, 9, 10]}[mesh["dp"].shape[0]]
    return slice(*bounds[mesh["dp"].rank :][:2])


def twins_of(model, loss_fn=F.mse_loss, mesh=None, **options):
    return RankTwins(model, loss_fn, mesh=mesh or replicas(), fully_shard=True, **options)


def train(_rank, shape, names, options, width=16):
    mesh = hr.Mesh(shape, names=names)
    model = (Gpt if options.get("compile", True) else layered_gpt)(width=width)
    twins = twins_of(
        model, token_loss, mesh, seed=0 if "tp" in names else mesh["dp"].rank, **options
    )
    twins.both(lambda each: [p.detach().mul_(3 / width) for p in each.parameters()])
    if "tp" in names:
        hr.shard_module(model, mesh["tp"], SHARDED_BLOCKS)
    for step in range(3):
        twins.step(words(step, 10, 3), target=words(step + 9, 10, 3), rows=rows_of(mesh))
        if step:  # the first two accumulate
            twins.descend()
    return sum(hr.to_local(p).numel() for p in twins.pipe.parameters()), sum(
        p.numel() for p in twins.pipe.parameters()
    )


@pytest.mark.parametrize("transport", [*launch.TRANSPORTS, *launch.OTHER_GLOOS])
def test_alone_each_replica_holds_its_share_of_several_buckets(transport, kind):
    (first, whole), (second, _) = launch.run(transport, 2, train, (2,), ("dp",), kind, 384)
    assert first + second == whole
    assert first < 0.51 * whole


def test_sizes_that_do_not_divide(kind):
    results = launch.run("threads", 3, train, (3,), ("dp",), kind)
    assert sum(own for own, _ in results) == results[0][1]


@pytest.mark.parametrize("schedule", FAMILIES)
def test_under_every_schedule_with_tied_weights(schedule):
    launch.run("ordered", 4, train, (2, 2), ("pp", "dp"), {"schedule": schedule}, 256)


@pytest.mark.parametrize(
    "options",
    [{"compile": False}, {"checkpoint": "always"}, {"static": True}, {"memory_limit": "1 GiB"}],
    ids=str,
)
def test_around_a_pipeline_with_other_options(options):
    launch.run("threads", 4, train, (2, 2), ("dp", "pp"), options, 256)


@pytest.mark.parametrize(
    ("shape", "names"), [((2, 2), ("dp", "tp")), ((2, 2, 2), ("tp", "pp", "dp"))]
)
def test_with_sharded_weights(shape, names):
    ranks = 2 ** len(shape)
    results = launch.run("ordered", ranks, train, shape, names, {}, 256)
    assert all(own < 0.45 * whole for own, whole in results)


OPTIMIZERS = {
    "fused AdamW": partial(torch.optim.AdamW, lr=0.01, fused=True),
    "foreach AdamW": partial(torch.optim.AdamW, lr=0.01, foreach=True),
    "momentum": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "Adafactor": partial(torch.optim.Adafactor, lr=0.01),
    "Muon": lambda ps: torch.optim.Muon([p for p in ps if p.dim() == 2], lr=0.01),
}


def optimize(rank, name, folder):
    def start():
        twins = twins_of(mlp(3), mesh=replicas(3))
        twins.pipe.prepare(x[own], target=y[own])
        return twins, OPTIMIZERS[name](twins.pipe.parameters())

    x, y, own = normal(0, 10, 6), normal(1, 10, 6), rows_of(replicas(3))
    twins, optimizer = start()
    reference, plain = twins.reference, OPTIMIZERS[name](twins.reference.parameters())
    for step in range(3):
        F.mse_loss(reference(x), y).backward()
        twins.pipe.step(x[own], target=y[own])
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        if step:
            assert_close(twins.pipe.clip_grad_norm(0.1), norm, "norm")
        else:
            nn.utils.clip_grad_norm_(twins.model.parameters(), 0.1)
        for each, model in ((optimizer, twins.model), (plain, reference)):
            each.step()
            model.zero_grad()
        if step == 1:
            twins.pipe.save(folder, optimizer)
            twins, optimizer = start()
            twins.pipe.load(folder, optimizer)
    for actual, expected in zip(twins.model.parameters(), reference.parameters(), strict=True):
        assert_close(hr.full_tensor(actual), expected, name, 2e-3 if name == "Muon" else 1e-4)
    states = [each for state in optimizer.state.values() for each in state.values()]
    return [hr.to_local(each).shape for each in states if each.shape == (6, 6)]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_clip_and_resume_as_on_the_plain_model(name, tmp_path):
    for shapes in launch.run("threads", 3, optimize, name, tmp_path / "checkpoint"):
        assert set(shapes) <= {(2, 6)}
        assert shapes or name == "Adafactor"


class Adapted(nn.Module):
    """A frozen layer with a low-rank adapter, a scalar, and a layer that nothing uses."""

    def __init__(self):
        super().__init__()
        self.base, self.unused = nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 6)
        self.a, self.b = nn.Linear(6, 1, bias=False), nn.Linear(1, 6, bias=False)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.base(x) + self.scale * self.b(self.a(x))


def normalized(self, hidden, _x):
    return self.norm(hidden)


def branching(self, hidden, _x):
    return hidden * 2 if self.first.weight.sum().item() > 0 else hidden


def renormed(self, hidden, x):
    return hidden + self.table((x[:, 0] > 0).long())


def convolved(self, hidden, _x):
    return self.conv(hidden.view(-1, 3, 2, 1)).flatten(1)


def shared_memory():
    model = mlp(2)
    model[1][0].bias = nn.Parameter(model[0][0].weight.detach()[0])
    return model


MODELS = {
    "adapters": lambda: nn.Sequential(Adapted(), nn.Tanh(), Adapted()),
    "rows that mix": lambda: Around(normalized, norm=nn.BatchNorm1d(6)),
    "a weight that is read": lambda: Around(branching),
    "a weight that is written": lambda: Around(renormed, table=nn.Embedding(2, 6, max_norm=0.5)),
    "channels last": lambda: Around(convolved, conv=nn.Conv2d(3, 3, 3, padding=1)).to(
        memory_format=torch.channels_last
    ),
    "weights in one memory": shared_memory,
}


def train_unusual(_rank, name, shape):
    mesh = hr.Mesh(shape, names=("pp", "dp"))
    twins = twins_of(MODELS[name](), mesh=mesh)
    if name == "weights in one memory":  # which a deep copy parts
        twins.reference = randomized(shared_memory())
    for step in range(2):
        twins.step(normal(step, 10, 6), target=normal(9, 10, 6), rows=rows_of(mesh)).descend()
    with twins.pipe.gathered():
        for key, value in twins.model.state_dict().items():
            assert_close(value, twins.reference.state_dict()[key], key)


@pytest.mark.parametrize("shape", [(1, 2), (2, 2)])
@pytest.mark.parametrize("name", MODELS)
def test_unusual_weights(name, shape):
    launch.run("threads", shape[0] * shape[1], train_unusual, name, shape)


def take_own_paths(rank, kind):
    """Each replica has other batches, and another number of them."""
    model = randomized(mlp(4))
    reference = copy.deepcopy(model)
    pipe = hr.Pipeline(model, F.mse_loss, mesh=replicas(), fully_shard=True, **kind)
    batches = [(normal(i, 2 + i, 6), normal(9 - i, 2 + i, 6)) for i in range(4)]
    for x, y in batches:
        F.mse_loss(reference(x), y).backward()
    pipe.accumulate(batches[:3] if rank else batches[3:])
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(hr.full_tensor(actual.grad), expected.grad)


def test_replicas_with_other_micro_batches(kind):
    launch.run("ordered", 2, take_own_paths, kind)


def use_other_calls(_rank, shape, kind):
    mesh = hr.Mesh(shape, names=("pp", "dp"))
    twins, own = twins_of(mlp(4), mesh=mesh, **kind), rows_of(mesh)
    x, y = normal(0, 10, 6), normal(1, 10, 6)
    for _ in range(2):
        with torch.inference_mode():
            assert_close(twins.pipe(x[own]), twins.reference(x[own]))
        twins.pipe.verify(x[own], target=y[own])
        twins.step(x, target=y, rows=own).descend()
    with twins.pipe.gathered():
        assert_close(twins.model(x[own]), twins.reference(x[own]))
    twins.step(x, target=y, rows=own)
    twins.pipe = hr.Pipeline(twins.model, F.mse_loss, mesh=mesh, fully_shard=True, **kind)
    if shape[0] == 1:
        twins.step(x, target=y, rows=own)


@pytest.mark.parametrize("shape", [(1, 2), (2, 2)])
def test_evaluates_verifies_and_gathers(shape, kind):
    launch.run("threads", shape[0] * shape[1], use_other_calls, shape, kind)


def normalize_gradients(rank):
    twins, own = twins_of(mlp(6)), rows_of(replicas())
    x, y = normal(0, 10, 6), normal(1, 10, 6)
    twins.both(lambda each: [p.register_hook(lambda g: g / g.norm()) for p in each.parameters()])
    for _ in range(2):
        twins.step(x, target=y, rows=own)
    handle = twins.model[3][0].weight.register_hook(lambda g: g if rank == 0 else 1 / 0)
    error_of(twins.pipe.step, x[own], target=y[own])
    handle.remove()
    twins.both(nn.Module.zero_grad)
    twins.step(x, target=y, rows=own)


def test_hooks_that_communicate_run_in_one_order_and_may_raise():
    launch.run("threads", 2, normalize_gradients)


def write_to_gathered_weights(_rank):
    twins, own = twins_of(mlp(2)), rows_of(replicas())
    x, y = normal(0, 10, 6), normal(1, 10, 6)
    twins.step(x, target=y, rows=own)
    with twins.pipe.gathered():
        twins.both(lambda each: each[0][0].weight.data.mul_(2))
        twins.both(lambda each: setattr(each[1][0].bias, "data", torch.ones(6)))
    twins.step(x, target=y, rows=own)


def test_a_write_inside_gathered_reaches_the_shards():
    launch.run("threads", 2, write_to_gathered_weights)


def gradient_dtype(_rank):
    model, x = nn.Linear(6, 6).bfloat16(), normal(0, 4, 6).bfloat16()
    model.weight.grad_dtype = torch.float32
    hr.Pipeline(model, F.mse_loss, fully_shard=True).step(x, target=x)
    return model.weight.grad.dtype, model.bias.grad.dtype


def test_a_gradient_has_the_dtype_that_its_parameter_asks_for():
    assert launch.run("threads", 2, gradient_dtype)[0] == (torch.float32, torch.bfloat16)


def scale(rank):
    twins, own = twins_of(mlp(2)), rows_of(replicas())
    x, y = normal(0, 10, 6), normal(1, 10, 6)
    twins.pipe.prepare(x[own], target=y[own])
    optimizer, scaler = torch.optim.SGD(twins.pipe.parameters(), 0.1), torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    for overflows in (True, False):
        optimizer.zero_grad()
        target = y[own] * (1e38 if overflows and rank == 1 else 1)
        twins.pipe.step(x[own], target=target, loss_scale=scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
    F.mse_loss(twins.reference(x), y).backward()
    torch.optim.SGD(twins.reference.parameters(), 0.1).step()
    for actual, expected in zip(
        twins.model.parameters(), twins.reference.parameters(), strict=True
    ):
        assert_close(hr.full_tensor(actual), expected)
    return scaler.get_scale()


def test_a_scaler_skips_an_overflow_on_all_replicas():
    assert launch.run("threads", 2, scale) == [32768, 32768]


def fail_and_go_on(_rank, shape, names, culprit):
    mesh = hr.Mesh(shape, names=names)
    twins, own = twins_of(Gpt(width=256), token_loss, mesh), rows_of(mesh)
    twins.both(lambda each: [p.detach().mul_(0.02) for p in each.parameters()])
    if "tp" in names:
        hr.shard_module(twins.model, mesh["tp"], SHARDED_BLOCKS)
    x, y = words(0, 10, 3), words(1, 10, 3)
    twins.step(x, target=y, rows=own)
    for spoiled in range(2):
        batch = [x.clone(), y.clone()]
        batch[spoiled][culprit] = 99
        error = error_of(twins.pipe.step, batch[0][own], target=batch[1][own])
        assert isinstance(error, (hr.Error, IndexError, RuntimeError)), error
        twins.check_gradients()
    batch[0][culprit] = 99
    assert "failed" in str(error_of(twins.pipe, batch[0][own]))
    twins.step(x, target=y, rows=own)


@pytest.mark.parametrize("culprit", [0, 9])
@pytest.mark.parametrize("other", ["pp", "tp"])
def test_a_failed_call_changes_nothing_and_the_next_works(other, culprit):
    launch.run("ordered", 4, fail_and_go_on, (2, 2), (other, "dp"), culprit)


def load_from_meta(_rank, shape, names, source, folder):
    mesh = hr.Mesh(shape, names=names)
    twins = RankTwins(Gpt(), token_loss, ranks=1)
    with torch.device("meta"):
        twins.model = Gpt()
    if "tp" in names:
        hr.shard_module(twins.model, mesh["tp"], SHARDED_BLOCKS)
    twins.pipe = hr.Pipeline(
        twins.model, token_loss, mesh=mesh, weights=source, fully_shard="dp" in names
    )
    own = rows_of(mesh) if "dp" in names else slice(None)
    twins.step(words(0, 10, 3), target=words(1, 10, 3), rows=own).descend()
    twins.pipe.save(folder)
    return twins.reference.state_dict()


@pytest.mark.parametrize("names", [("pp", "dp"), ("dp", "tp"), ("pp", "tp")])
def test_a_model_on_the_meta_device_is_read_into_its_shards_and_saved_whole(names, tmp_path):
    source, folder = tmp_path / "source", tmp_path / "trained"
    hr.Pipeline(randomized(Gpt()), token_loss, ranks=1).save(source)
    expected = launch.run("threads", 4, load_from_meta, (2, 2), names, source, folder)[0]
    model = Gpt()
    hr.load(folder, model)
    for name, value in model.state_dict().items():
        assert_close(value, expected[name], name)


def under_autocast(_rank):
    model = randomized(mlp(4))
    reference, x, y = copy.deepcopy(model), normal(0, 10, 6), normal(1, 10, 6)
    own = rows_of(replicas())
    pipe = hr.Pipeline(model, F.mse_loss, fully_shard=True)
    with torch.autocast("cpu", torch.bfloat16):
        F.mse_loss(reference(x), y).backward()
        pipe.step(x[own], target=y[own])
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(hr.full_tensor(actual.grad), expected.grad, tolerance=3e-2)


def test_under_autocast_and_with_the_launchers_ranks_as_replicas():
    launch.run("threads", 2, under_autocast)


def bytes_written():
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


def bytes_sent(_rank, limit, microbatches):
    """In a step, as a multiple of this rank's shards in float32."""
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))
    options = {"memory_limit": limit, "microbatches": microbatches}
    pipe, x = hr.Pipeline(model, F.mse_loss, fully_shard=True, **options), normal(0, 4, 1024)
    with torch.autocast("cpu", torch.bfloat16):
        pipe.prepare(x, target=x)
        before = bytes_written()
        pipe.step(x, target=x)
    sent = bytes_written() - before
    assert limit is None or pipe.plan.peak_bytes[0] <= limit
    return sent / sum(hr.to_local(each).nbytes for each in pipe.parameters())


def test_weights_travel_in_half_precision_and_as_seldom_as_memory_allows():
    def sent(limit, microbatches):
        return launch.run("gloo-plain", 2, bytes_sent, limit, microbatches)[0]

    assert 1.5 <= sent(1e9, 4) < 1.05 * 1.5  # a gather of a half, and a reduce-scatter
    assert 1.5 < sent(None, 1) < 1.05 * 2
    assert 2 < sent(2e8, 4) < sent(None, 4) - 2 < 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fully_shard": True, "ranks": 2}, 'there is no axis "dp"'),
        ({"memory_limit": "70 gigs"}, 'memory_limit is 70 gigs.* "70GB"'),
        ({"memory_limit": -1}, "memory_limit is -1"),
        ({"memory_limit": 1e9, "compile": False}, "eager stages"),
    ],
)
def test_refuses_options_that_cannot_work(options, message):
    with pytest.raises(hr.ArgumentError, match=message):
        hr.Pipeline(mlp(2), F.mse_loss, **options)


@pytest.mark.parametrize("limit", [1e6, "1MB", " 1000 kb", "0.95367431640625 MiB"])
def test_a_step_past_the_limit_is_refused_with_its_numbers(limit):
    model = nn.Linear(512, 512)
    pipe = hr.Pipeline(model, F.mse_loss, ranks=1, memory_limit=limit)
    with pytest.raises(hr.ArgumentError, match=r"is 1 MB, but rank 0 needs 2\.\d+ MB: .* weights"):
        pipe.step(torch.ones(4, 512), target=torch.ones(4, 512))
    assert model.weight.grad is None
