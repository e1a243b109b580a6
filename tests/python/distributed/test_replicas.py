"""Data parallelism along a "dp" axis, alone and around a pipeline."""

from functools import partial

import launch
import pytest
import torch
import torch.nn.functional as F
from ranks_support import RankTwins, assert_alike_where_shared, error_of, normal, randomized, words
from support import Apply, Around, Gpt, around, assert_close, layered_gpt, mlp, token_loss
from torch import nn
from torch.utils.checkpoint import checkpoint

import headrace as hr

UNEVEN = [slice(0, 7), slice(7, 10)]


def replicas(count=2):
    return hr.Mesh((count,), names=("dp",))


def train(_rank, shape, names, options):
    mesh = hr.Mesh(shape, names=names)
    replica = mesh["dp"].rank
    model = (Gpt if options["compile"] else layered_gpt)(width=128)  # several buckets
    twins = RankTwins(model, token_loss, seed=replica, mesh=mesh, **options)
    twins.both(lambda each: [p.detach().mul_(0.2) for p in each.parameters()])
    for step in range(3):
        target = words(step + 9, 10, 3)
        target[[0, 1, 8] if step else UNEVEN[1]] = -100
        twins.step(words(step, 10, 3), target=target, rows=UNEVEN[replica])
        if step:
            twins.descend()
    return twins.held()


@pytest.mark.parametrize("transport", launch.TRANSPORTS)
def test_alone_with_uneven_batches_and_other_first_weights(transport, kind):
    assert_alike_where_shared(launch.run(transport, 2, train, (2,), ("dp",), kind))


@pytest.mark.parametrize(
    ("transport", "names", "schedule"),
    [
        ("threads", ("pp", "dp"), "zb-v"),
        ("ordered", ("dp", "pp"), "zb-h1"),
        ("gloo", ("pp", "dp"), "auto"),
    ],
)
def test_around_a_pipeline(transport, names, schedule, kind):
    options = {"schedule": schedule, **kind}
    assert_alike_where_shared(launch.run(transport, 4, train, (2, 2), names, options))


def reduce_otherwise(rank, kind):
    def summed(output, target):
        return F.mse_loss(output, target, reduction="sum")

    def counted(output, target):
        return ((output - target) ** 2 * (target > 0)).sum(), (target > 0).sum()

    x, y = normal(0, 10, 6), normal(1, 10, 6)
    RankTwins(mlp(2), summed, mesh=replicas(), reduction="sum", **kind).step(
        x, target=y, rows=UNEVEN[rank]
    )
    RankTwins(mlp(2), counted, mesh=replicas(), **kind).step(x, target=y, rows=UNEVEN[rank])
    for loss_fn in (summed, lambda out, y: F.cross_entropy(out @ y.t(), torch.arange(len(y)))):
        RankTwins(mlp(2), loss_fn, mesh=replicas(), **kind).step(x, target=y, rows=UNEVEN[rank])


def test_sums_counts_and_a_contrastive_loss(kind):
    launch.run("threads", 2, reduce_otherwise, kind)


def divide_a_plain_sum(rank, kind):
    x, y = normal(0, 10, 6), normal(1, 10, 6)
    twins = RankTwins(
        mlp(2), lambda out, y: out.sum() / (y > 0).sum().item(), mesh=replicas(), **kind
    )
    assert twins.step(x, target=y, rows=UNEVEN[rank]).pipe.plan.barriers == []
    RankTwins(mlp(2), mesh=replicas(), **kind).step(x[:2], target=y[:2], rows=slice(rank, rank + 1))


def test_a_constant_cotangent_and_one_row_each(kind):
    launch.run("threads", 2, divide_a_plain_sum, kind)


class Weighed(nn.Linear):
    def forward(self, x, facts):
        scales = torch.stack([each["extra"].sum() * each["weight"] for each in facts])
        return super().forward(x) * scales[:, None]


def pass_a_list(rank):
    x, y, own = normal(0, 10, 6), normal(1, 10, 6), UNEVEN[rank]
    facts = [{"weight": i / 5, "extra": normal(i, i)} for i in range(10)]
    model, reference = randomized(Weighed(6, 6)), randomized(Weighed(6, 6))
    F.mse_loss(reference(x, facts), y).backward()
    pipe = hr.Pipeline(model, F.mse_loss, mesh=replicas())
    assert 'chunk_spec={"facts": 0}' in str(error_of(pipe.step, x[:3], facts[:3], target=y[:3]))
    for _ in range(2):
        model.zero_grad()
        pipe.step(x[own], facts[own], target=y[own])
        assert_close(model.weight.grad, reference.weight.grad)
        pipe(x[own], facts[own])  # a call that each replica makes on its own


def test_a_list_with_an_entry_for_each_row_is_joined_too():
    launch.run("threads", 2, pass_a_list)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def find_the_rows(rank):
    x, y, own = normal(0, 4, 4, 6), normal(1, 4, 4, 6), slice(2 * rank, 2 * rank + 2)
    for make in (
        lambda: Recurrent(6, 6),
        lambda: nn.TransformerEncoderLayer(6, 2, 8, dropout=0),
    ):
        twins = RankTwins(nn.Sequential(make()), mesh=replicas())
        F.mse_loss(twins.reference(x), y).backward()
        twins.pipe.step(x[:, own], target=y[:, own])
        twins.check_gradients()
    model = partial(Around, lambda _m, h, _x: h.cumsum(0))
    error = error_of(RankTwins(model(), mesh=replicas()).pipe.step, x[own], target=y[own])
    assert "along dimension 0 or 1" in str(error)
    RankTwins(model(), mesh=replicas(), chunk_spec={0: 0}).step(x, target=y, rows=own)


def test_rows_that_do_not_come_first_are_found_unless_that_is_ambiguous():
    launch.run("threads", 2, find_the_rows)


def mix_in_one_replica(rank):
    model = Around(lambda _m, h, _x: h - h.mean(0) if rank else h)
    pipe = hr.Pipeline(model, F.mse_loss, mesh=replicas(), timeout=20)
    return str(error_of(pipe.step, normal(rank, 8, 6), target=normal(2, 8, 6)))


def test_replicas_that_mix_their_rows_in_different_ways_get_an_error():
    for message in launch.run("threads", 2, mix_in_one_replica):
        assert "take the same path on all" in message


def branch_by_replica(rank):
    def branch(self, hidden, x):
        picked = (x[:, :1] > 5).expand_as(hidden)
        return torch.where(picked, self.rare(hidden), hidden) if picked.any() else hidden

    model = Around(branch, rare=nn.Linear(6, 6), never=nn.Linear(6, 6))
    x = normal(0, 10, 6)
    x[8, 0] = 6
    RankTwins(model, mesh=replicas()).step(x, target=normal(1, 10, 6), rows=UNEVEN[rank])


def test_a_parameter_that_only_one_replica_uses():
    launch.run("threads", 2, branch_by_replica)


def add_late_terms(rank):
    model = nn.Sequential(
        nn.Embedding(31, 6, sparse=True),
        Apply(lambda self, x: checkpoint(self.f, self.f(x), use_reentrant=True), f=nn.Linear(6, 6)),
        Apply(lambda self, x: self.f(self.f(x)), f=nn.Linear(6, 6)),
    )
    twins = RankTwins(model, mesh=replicas(), compile=False)
    twins.step(words(0, 10), target=normal(1, 10, 6), rows=UNEVEN[rank])
    assert model[0].weight.grad.is_sparse


@pytest.mark.parametrize("transport", ["ordered", "gloo"])
def test_sparse_gradients_and_terms_that_come_after_their_bucket(transport):
    launch.run(transport, 2, add_late_terms)


def keep_buffers_and_masks(rank, kind):
    model = randomized(nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 6)))
    pipe = hr.Pipeline(
        model, F.mse_loss, mesh=replicas(), microbatches=1, per_microbatch=True, **kind
    )
    x = (normal(0, 8, 6) + rank).requires_grad_()
    pipe.step(x, target=normal(1, 8, 6))
    assert_close(model[0].running_mean, 0.1 * normal(0, 8, 6).mean(0))
    for _ in range(rank):  # a replica may evaluate alone
        pipe(x)
    return x.grad


def test_per_microbatch_replicas_take_the_first_ones_buffers_and_draw_their_own_masks(kind):
    first, second = launch.run("gloo", 2, keep_buffers_and_masks, kind)
    assert not torch.allclose(first, second, atol=1e-3)


def normalize_all_rows(rank):
    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 6))
    twins = RankTwins(model, mesh=replicas())
    twins.step(normal(0, 10, 6), target=normal(1, 10, 6), rows=UNEVEN[rank])
    assert_close(model[1].running_var, twins.reference[1].running_var)


def test_batch_norm_sees_the_rows_of_all_replicas():
    launch.run("gloo", 2, normalize_all_rows)


def pad_to_other_lengths(rank, kind):
    twins = RankTwins(layered_gpt(1), token_loss, mesh=replicas(), **kind)
    batches = [(words(i, 5 - i, 3 + i), words(9 + i, 5 - i, 3 + i)) for i in range(2)]
    total = sum(token_loss(twins.reference(x), y, reduction="sum") for x, y in batches)
    expected = total / sum(y.numel() for _, y in batches)
    expected.backward()
    assert_close(twins.pipe.step(batches[rank][0], target=batches[rank][1]), expected)
    twins.check_gradients()
    twins.both(nn.Module.zero_grad)
    losses = [token_loss(twins.reference(x), y) for x, y in batches]
    sum(losses).backward()
    assert_close(twins.pipe.accumulate([batches[rank]])[0], losses[rank])
    twins.check_gradients()


def test_replicas_whose_batches_have_other_lengths(kind):
    launch.run("threads", 2, pad_to_other_lengths, kind)


def fail_in_one_replica(rank, fails_in):
    def act(place):
        if rank == 3 and place in fails_in:
            fails_in.clear()
            raise ValueError("boom")

    def layer(_, x):
        act("forward")
        x.register_hook(lambda _: act("backward"))
        return x

    fails_in, mesh = [fails_in], hr.Mesh((2, 2), names=("dp", "pp"))
    twins = RankTwins(around(layer), mesh=mesh, split=["1"], compile=False)
    x, y, rows = normal(0, 10, 6), normal(1, 10, 6), UNEVEN[mesh["dp"].rank]
    error = error_of(twins.pipe.step, x[rows], target=y[rows])
    twins.step(x, target=y, rows=rows)
    return error.rank, str(error)


@pytest.mark.parametrize("transport", launch.THREADS)
@pytest.mark.parametrize("place", ["forward", "backward"])
def test_one_replicas_failure_reaches_all_and_the_next_step_works(transport, place):
    for rank, message in launch.run(transport, 4, fail_in_one_replica, place):
        assert rank == 3
        assert f"rank 3 failed in the {place} pass of stage 1" in message


def make_wrongly(_rank):
    cases = [
        {"mesh": hr.Mesh((2,), names=("data",))},
        {"mesh": replicas(), "group": replicas().group},
        {"mesh": replicas(), "ranks": 2},
        {"mesh": replicas(), "devices": ["cpu"] * 3},
        {"timeout": 0},
    ]
    return [str(error_of(hr.Pipeline, mlp(), **options)) for options in cases]


def test_bad_options():
    expected = ["named (data)", "both group and mesh", "Leave ranks out", "names 3", "timeout is 0"]
    for message, part in zip(launch.run("threads", 2, make_wrongly)[0], expected, strict=True):
        assert part in message


def pass_arguments_that_require_grad(rank):
    class Prompted(nn.Linear):
        def forward(self, x, prompt):
            return super().forward(x + prompt)

    twins = RankTwins(
        nn.Sequential(Prompted(6, 6)), mesh=replicas(), chunk_spec={1: None}, compile=False
    )
    x, y, rows = normal(0, 10, 6), normal(1, 10, 6), UNEVEN[rank]
    ours, theirs = (normal(2, 6).requires_grad_() for _ in range(2))
    F.mse_loss(twins.reference[0](x, theirs), y).backward()
    twins.pipe.step(x[rows], ours, target=y[rows])
    assert_close(ours.grad, theirs.grad)
    step = partial(error_of, twins.pipe.step, target=y[rows])
    assert 'the values in "prompt"' in str(step(x[rows], ours + rank))
    assert 'computed from "0.bias"' in str(step(x[rows] * twins.model[0].bias, ours))
    error = step(x[rows] * ours, ours)
    assert isinstance(error, hr.ArgumentError)
    assert "only this replica's share" in str(error)


def test_an_argument_that_all_replicas_share_gets_the_whole_gradient():
    launch.run("threads", 2, pass_arguments_that_require_grad)


def write_to_a_parameter(rank):
    model = nn.Sequential(nn.Embedding(31, 6, max_norm=0.1))
    pipe = hr.Pipeline(
        model, F.mse_loss, mesh=replicas(), microbatches=1, compile=False, per_microbatch=True
    )
    return str(error_of(pipe.step, words(rank, 4), target=normal(1, 4, 6)))


def test_a_layer_may_not_write_to_a_replicated_parameter():
    for message in launch.run("threads", 2, write_to_a_parameter):
        assert 'writes to the parameter "0.weight"' in message
