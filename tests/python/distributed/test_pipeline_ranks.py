"""A pipeline whose ranks each have a model of their own gives the unsplit model's gradients."""

import collections

import launch
import pytest
import torch
import torch.nn.functional as F
from ranks_support import RankTwins, assert_alike_where_shared, error_of, normal, randomized, words
from support import (
    FAMILIES,
    Apply,
    Gpt,
    around,
    assert_close,
    assert_same_buffers,
    layered_gpt,
    mlp,
    token_loss,
)
from torch import nn

import headrace as hr

everywhere = pytest.mark.parametrize("transport", launch.TRANSPORTS)


Pair = collections.namedtuple("Pair", ["hidden", "extra"])


def train_tied_gpt(_rank, kind):
    model = (Gpt if kind["compile"] else layered_gpt)()
    twins = RankTwins(model, token_loss, schedule="zb-h1", **kind)
    for step, shape in enumerate([(10, 5), (3, 7), (1, 2), (10, 5)]):
        target = words(step + 9, *shape)
        target[2:5] = -100
        twins.step(words(step, *shape), target=target)
        if step != 1:
            twins.descend()
    return twins.held(), str(twins.pipe.plan), len(list(twins.model.parameters()))


@everywhere
def test_tied_weights_ignored_targets_and_changing_shapes(transport, kind):
    held, plans, counts = zip(*launch.run(transport, 2, train_tied_gpt, kind), strict=True)
    assert plans[0] == plans[1]
    assert len(held[0] | held[1]) == counts[0] > max(map(len, held))
    assert len(held[0].keys() & held[1].keys()) == 1
    assert_alike_where_shared(held)


@hr.skippable(stash=["far"])
class Stash(nn.Linear):
    def forward(self, x):
        yield hr.stash("far", x * 2)
        return super().forward(x)


@hr.skippable(pop=["far"])
class Pop(nn.Linear):
    def forward(self, x):
        return super().forward(x) + (yield hr.pop("far"))


def run_every_schedule(_rank, kind):
    for name in FAMILIES:
        model = nn.Sequential(nn.Linear(6, 6), Stash(6, 6), *mlp(5), Pop(6, 6))
        twins = RankTwins(model, schedule=name, microbatches=6, **kind)
        twins.step(normal(0, 7, 6), target=normal(1, 7, 6))
        twins.step(normal(2, 2, 6), target=normal(3, 2, 6))


@everywhere
def test_a_skip_connection_under_every_schedule(transport, kind):
    launch.run(transport, 3 if transport in launch.THREADS else 2, run_every_schedule, kind)


def pass_structures(_rank, kind):
    model = nn.Sequential(
        nn.Linear(6, 6),
        Apply(lambda _, x: Pair(x.t(), {"mask": x > 0, "none": None, "scale": 2, "same": x})),
        Apply(
            lambda self, p: self.out(p.hidden.t() * p.extra["mask"] * p.extra["scale"]),
            out=nn.Linear(6, 6),
        ),
    )
    twins = RankTwins(model, split=["2"], checkpoint="always", **kind)
    ours, theirs = (normal(0, 8, 12).requires_grad_() for _ in range(2))
    F.mse_loss(twins.reference(theirs[:, ::2]), normal(1, 8, 6)).backward()
    twins.pipe.step(ours[:, ::2], target=normal(1, 8, 6))
    twins.check_gradients()
    assert_close(ours.grad, theirs.grad)


@everywhere
def test_structures_cross_and_an_input_gets_its_gradient_on_every_rank(transport, kind):
    launch.run(transport, 2, pass_structures, kind)


def evaluate(_rank, kind):
    def spread(_, x):
        return {"wide": x.unsqueeze(1).expand(-1, 2, -1), "mean": x.mean(), "flag": 3}

    model = nn.Sequential(*mlp(4), Apply(spread))
    twins = RankTwins(model, lambda out, y: F.mse_loss(out["wide"][:, 0], y), **kind)
    x = normal(0, 8, 6)
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            actual, expected = twins.pipe(x), twins.reference(x)
        assert actual["flag"] == 3
        assert_close(actual["wide"], expected["wide"])
        assert_close(actual["mean"], expected["mean"])
        twins.step(x, target=normal(1, 8, 6)).descend()
    assert "its output has no backward pass" in str(error_of(twins.pipe(x)["mean"].backward))


@everywhere
def test_every_rank_gets_the_output(transport, kind):
    launch.run(transport, 2, evaluate, kind)


def normalize(_rank, options):
    model = nn.Sequential(nn.BatchNorm1d(6), *mlp(2), nn.BatchNorm1d(6))
    twins = RankTwins(model, split=["2"], **options)
    threads = hr.Pipeline(twins.reference, F.mse_loss, ranks=2, microbatches=4, **options)
    for pipe in (twins.pipe, threads):
        pipe.step(normal(0, 16, 6), target=normal(1, 16, 6))
    twins.check_gradients()
    assert_same_buffers(model, twins.reference)
    return model[0].num_batches_tracked, model[3].num_batches_tracked


@pytest.mark.parametrize(
    ("options", "updates"),
    [
        ({}, 1),
        ({"per_microbatch": True}, 4),
        ({"per_microbatch": True, "deferred_batch_norm": True}, 1),
    ],
)
def test_every_rank_has_the_running_statistics(kind, options, updates):
    assert launch.run("gloo", 2, normalize, kind | options) == [(updates, updates)] * 2


def drop_out(rank, kind):
    def step(seed, **options):
        model = randomized(nn.Sequential(nn.Linear(6, 6), nn.Dropout(), *mlp(2)))
        torch.manual_seed(seed)
        pipe = hr.Pipeline(model, F.mse_loss, microbatches=4, split=["3"], **kind, **options)
        losses = [pipe.step(torch.ones(8, 6), target=torch.zeros(8, 6)) for _ in range(2)]
        return torch.stack(losses), torch.rand(1)

    expected, number = step(0, ranks=2)
    assert expected[0] != expected[1]
    assert_close(step(rank)[0], expected)
    assert step(0)[1] == number


def test_the_first_ranks_seed_gives_the_masks_that_threads_draw(kind):
    launch.run("gloo", 2, drop_out, kind)


def capture_dropout_at_once(_rank, kind):
    model = randomized(nn.Sequential(*(nn.Sequential(layer, nn.Dropout()) for layer in mlp())))
    pipe = hr.Pipeline(model, F.mse_loss, microbatches=1, **kind)
    losses = [pipe.step(torch.ones(n, 6), target=torch.zeros(n, 6)) for n in (1, 2, 3, 4, 4)]
    pipe.verify(torch.ones(5, 6), target=torch.zeros(5, 6))
    return losses


def test_threads_that_share_the_generator_draw_alike(kind):
    first, *others = launch.run("threads", 4, capture_dropout_at_once, kind)
    assert others == [first] * 3
    assert first[-1] != first[-2]


def fall_back(_rank):
    twins = RankTwins(around(lambda _, x: x * bool(x.data_ptr())))
    with pytest.warns(UserWarning, match="will run eagerly"):
        twins.step(normal(0, 8, 6), target=normal(1, 8, 6))


def write_to_an_argument(_rank, kind):
    twins, x = RankTwins(nn.Sequential(nn.ReLU(inplace=True), *mlp(2)), **kind), normal(0, 8, 6)
    twins.pipe.step(x, target=normal(1, 8, 6))
    assert torch.equal(x, normal(0, 8, 6).relu())


def test_every_rank_sees_a_write_to_an_argument(kind):
    launch.run("gloo", 2, write_to_an_argument, kind)


def leave_a_tensor(_rank):
    model = around(lambda m, h: setattr(m, "gate", h.detach()) or h, gate=None)
    pipe = RankTwins(model, split=["2"], compile=False).pipe
    return str(error_of(pipe.step, normal(0, 8, 6), target=normal(1, 8, 6)))


def test_an_eager_layer_may_leave_nothing_for_another_process():
    for message in launch.run("threads", 2, leave_a_tensor):
        assert 'leaves a result in "1.gate"' in message


def read_the_weights(_rank):
    twins = RankTwins(around(lambda _, x: x * x.sum().item()))
    for step in range(3):
        twins.step(normal(step, 8, 6) / 9, target=normal(1, 8, 6)).descend()


def test_code_that_reads_another_ranks_weights_sees_their_trained_values():
    launch.run("gloo", 2, read_the_weights)


def test_all_ranks_fall_back_to_eager_stages():
    launch.run("gloo", 2, fall_back)


def refuse(_rank, case):
    first, outside = nn.Linear(6, 6), torch.ones(6, requires_grad=True)

    @hr.skippable(stash=["far"])
    class Keep(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            yield hr.stash("far", y)
            return y

    layers = {
        "unregistered": [first, nn.Tanh(), Apply(lambda _, x: x @ first.weight)],
        "outside": [first, nn.Tanh(), Apply(lambda _, x: x * outside)],
        "stashed": [Keep(6, 6), nn.ReLU(inplace=True), Pop(6, 6)],
        "aliased": [first, Apply(lambda _, x: (x, x[:])), Apply(lambda _, p: p[0].relu_() + p[1])],
        "local class": [first, Apply(lambda _, x: [x, Keep]), Apply(lambda _, p: p[0])],
    }[case]
    pipe = hr.Pipeline(nn.Sequential(*layers), F.mse_loss, split=["1", "2"], compile=False)
    error = error_of(pipe.step, normal(0, 8, 6), target=normal(1, 8, 6))
    assert first.weight.grad is None
    return str(error)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("unregistered", 'reads "0.weight", which it does not register'),
        ("outside", "neither a parameter nor an argument"),
        ("stashed", 'writes in place to "far"'),
        ("aliased", "shares memory with another of its inputs"),
        ("local class", "cannot go to another process"),
    ],
)
def test_what_only_shared_memory_could_get_right_is_refused(case, message):
    for error in launch.run("threads", 3, refuse, case):
        assert message in error


def run_alone(_rank):
    twins = RankTwins(mlp(2))
    F.mse_loss(twins.pipe(normal(0, 8, 6)), normal(1, 8, 6)).backward()
    F.mse_loss(twins.reference(normal(0, 8, 6)), normal(1, 8, 6)).backward()
    twins.check_gradients()
    return len(twins.pipe.plan.stages)


def test_a_world_of_one_is_one_process():
    assert launch.run("threads", 1, run_alone) == [1]
