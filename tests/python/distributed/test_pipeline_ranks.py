"""A pipeline whose ranks each have a model of their own gives the unsplit model's gradients."""

import collections
import json
from functools import partial

import launch
import pytest
import torch
import torch.nn.functional as F
from ranks_support import RankTwins, assert_alike_where_shared, error_of, normal, randomized, words
from safetensors.torch import load_file
from support import (
    FAMILIES,
    Apply,
    Around,
    Gpt,
    around,
    assert_close,
    assert_same_buffers,
    gradients,
    layered_gpt,
    mlp,
    token_loss,
)
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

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


def freeze_and_leave_unused(_rank, kind):
    model = mlp(4)
    model[1][0].unused = nn.Parameter(torch.ones(3))
    twins = RankTwins(model, split=["2"], **kind)
    twins.step(normal(0, 8, 6), target=normal(1, 8, 6)).descend()
    twins.both(lambda each: each[:2].requires_grad_(False))
    twins.step(normal(2, 8, 6), target=normal(3, 8, 6))
    return list(twins.held())


def test_frozen_and_unused_parameters(kind):
    first, second = launch.run("threads", 2, freeze_and_leave_unused, kind)
    assert "1.0.unused" in first
    assert not set(first) & set(second)


def take_a_new_branch(_rank):
    def branch(self, hidden, x):
        hr.pipe_split()
        return self.rare(self.first(hidden)) if x[0, 0] > 5 else hidden.tanh()

    twins = RankTwins(Around(branch, rare=nn.Linear(6, 6)))
    x = normal(0, 8, 6)
    twins.step(x, target=normal(1, 8, 6)).descend()
    x[::2, 0] = 6
    for _ in range(2):
        twins.step(x, target=normal(1, 8, 6)).descend()


@pytest.mark.parametrize("transport", launch.THREADS)
def test_a_later_branch_reads_a_parameter_that_another_rank_holds(transport):
    launch.run(transport, 2, take_a_new_branch)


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


def normalize(_rank, kind, deferred):
    model = nn.Sequential(nn.BatchNorm1d(6), *mlp(2), nn.BatchNorm1d(6))
    twins = RankTwins(model, deferred_batch_norm=deferred, split=["2"], **kind)
    threads = hr.Pipeline(
        twins.reference, F.mse_loss, ranks=2, microbatches=4, deferred_batch_norm=deferred, **kind
    )
    for pipe in (twins.pipe, threads):
        pipe.step(normal(0, 16, 6), target=normal(1, 16, 6))
    twins.check_gradients()
    assert_same_buffers(model, twins.reference)
    assert model[0].num_batches_tracked == model[3].num_batches_tracked == (1 if deferred else 4)


@pytest.mark.parametrize("deferred", [False, True])
def test_every_rank_has_the_running_statistics(kind, deferred):
    launch.run("gloo", 2, normalize, kind, deferred)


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


def use_the_other_members(rank, kind, folder):
    twins = RankTwins(layered_gpt(), token_loss, **kind)
    for call in (twins.pipe.parameters, partial(twins.pipe.clip_grad_norm, 1)):
        assert "Call prepare first" in str(error_of(call))
    x, y = words(0, 8, 5), words(1, 8, 5)
    twins.step(x, target=y)
    expected = nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.01)
    assert_close(twins.pipe.clip_grad_norm(0.01), expected)
    twins.check_gradients()
    twins.descend()
    before = [each.clone() for each in twins.model.parameters()]
    twins.pipe.verify(x, target=y)
    assert all(map(torch.equal, before, twins.model.parameters()))
    assert not any(each is not None for each in gradients(twins.model).values())
    if rank == 1:
        twins.pipe.trace(folder / "trace.json")


@pytest.mark.parametrize("transport", ["ordered", "gloo"])
def test_clipping_verify_and_trace(transport, kind, tmp_path):
    launch.run(transport, 2, use_the_other_members, kind, tmp_path)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len({(each["pid"], each["tid"]) for each in events if each["ph"] == "X"}) == 2


def verify_a_model_that_mixes_rows(_rank):
    model = randomized(nn.Sequential(nn.Linear(6, 6), Apply(lambda _, x: x - x.mean(0)), *mlp(1)))
    pipe = hr.Pipeline(model, F.mse_loss, microbatches=4)
    return str(error_of(pipe.verify, normal(0, 8, 6), target=normal(1, 8, 6)))


def test_verify_raises_on_every_rank():
    for message in launch.run("threads", 2, verify_a_model_that_mixes_rows):
        assert "differs from the unsplit model's" in message


def scale_with_overflow(_rank, kind):
    twins = RankTwins(mlp(2), **kind)
    x, y = normal(0, 8, 6), normal(1, 8, 6)
    twins.pipe.prepare(x, target=y)
    optimizer, scaler = torch.optim.SGD(twins.pipe.parameters(), 0.1), torch.amp.GradScaler("cpu")
    before = twins.held()
    x[0, 0] = torch.inf  # tanh makes it finite, so only the first weight's gradient is not
    twins.pipe.step(x, target=y, loss_scale=scaler.scale(torch.ones(())))
    scaler.step(optimizer)
    scaler.update()
    assert_alike_where_shared([before, twins.held()])
    return scaler.get_scale()


def test_a_scaler_skips_on_all_ranks_or_on_none(kind):
    assert launch.run("threads", 2, scale_with_overflow, kind) == [32768, 32768]


def start_tied_weights_apart(rank):
    twins = RankTwins(Gpt(), token_loss, seed=rank, schedule="1f1b")
    twins.pipe.prepare(words(0, 4, 3), target=words(1, 4, 3))
    return twins.held()


def test_a_tied_weight_starts_from_its_first_holders_values():
    assert_alike_where_shared(launch.run("threads", 2, start_tied_weights_apart))


def fall_back(_rank):
    twins = RankTwins(around(lambda _, x: x * 2 if x.sum() > -1e9 else x))
    with pytest.warns(UserWarning, match="will run eagerly"):
        twins.step(normal(0, 8, 6), target=normal(1, 8, 6))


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


def change_the_model_after_the_plan(_rank, kind, folder):
    twins = RankTwins(mlp(2), split=["1"], **kind)
    x, y = normal(0, 8, 6), normal(1, 8, 6)
    twins.step(x, target=y).descend()
    twins.both(lambda each: register_parametrization(each[1][0], "weight", nn.Identity()))
    twins.step(x, target=y).descend()
    twins.pipe.save(folder)
    twins.model[0][0] = nn.Linear(6, 6)
    for error in (error_of(twins.pipe, x), error_of(twins.pipe.save, folder)):
        assert '"0.0.weight" is new' in str(error)
    return twins.reference.state_dict()


def test_a_renamed_parameter_is_followed_and_a_new_one_refused(kind, tmp_path):
    expected = launch.run("threads", 2, change_the_model_after_the_plan, kind, tmp_path)[0]
    for name, tensor in saved_tensors(tmp_path).items():
        assert_close(tensor, expected[name], name)


def saved_tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def use_two_pipelines(rank, kind, folder):
    twins = RankTwins(mlp(3), split=["1"], **kind)
    other = hr.Pipeline(twins.model, F.mse_loss, split=["2"], **kind)
    x, y = normal(0, 8, 6), normal(1, 8, 6)
    for _ in range(2):
        twins.step(x, target=y).descend()
        assert_close(other(x), twins.reference(x))
    assert "the pipeline's random number" in str(error_of([twins.pipe, other][rank], x))
    twins.pipe = other
    twins.step(x, target=y).descend()
    threads = hr.Pipeline(twins.model, F.mse_loss, ranks=2, **kind)
    assert "this process's copy is stale" in str(error_of(threads, x))
    other.save(folder)
    hr.load(folder, twins.model)
    assert_close(threads(x), twins.reference(x))


def test_a_second_pipeline_gets_the_trained_values(kind, tmp_path):
    launch.run("gloo", 2, use_two_pipelines, kind, tmp_path)


class CenteredLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(()))

    def forward(self, output, target):
        self.center = 0.5 * self.center + output.detach().mean()
        return F.mse_loss(output, target)


def resume_the_losss_buffer(rank, kind, folder):
    losses = CenteredLoss(), CenteredLoss()
    first, second = (hr.Pipeline(randomized(mlp(2)), f, microbatches=1, **kind) for f in losses)
    first.step(normal(0, 8, 6), target=normal(1, 8, 6))
    first.save(folder)
    second.prepare(normal(0, 8, 6), target=normal(1, 8, 6))
    second.load(folder)
    if rank == first.plan.stages[-1].rank:
        assert losses[1].center == losses[0].center != 0


def test_a_buffer_of_the_loss_is_saved(kind, tmp_path):
    launch.run("threads", 2, resume_the_losss_buffer, kind, tmp_path)


def let_tied_copies_drift(rank):
    twins = RankTwins(Gpt(), token_loss, schedule="1f1b")
    twins.step(words(0, 4, 3), target=words(1, 4, 3))
    torch.optim.SGD(twins.pipe.parameters(), 0.1 + rank).step()
    return str(error_of(twins.pipe.step, words(0, 4, 3), target=words(1, 4, 3)))


def test_tied_copies_that_drift_are_noticed():
    for message in launch.run("threads", 2, let_tied_copies_drift):
        assert '"embed.weight" have drifted apart' in message


def train_with_a_stage_of_no_parameters(_rank):
    twins = RankTwins(nn.Sequential(nn.Linear(6, 6), nn.Tanh()), compile=False)
    for _ in range(2):
        twins.step(normal(0, 8, 6), target=normal(1, 8, 6)).descend()
    return list(twins.held())


def test_every_rank_has_a_parameter_for_its_optimizer():
    held = launch.run("threads", 2, train_with_a_stage_of_no_parameters)
    assert held == [["0.weight", "0.bias"], ["0.bias"]]
