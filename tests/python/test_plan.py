"""Cuts, schedules and the plan that shows them."""

import json
import time
from collections import OrderedDict
from itertools import accumulate, pairwise
from xml.etree import ElementTree

import pytest
import torch
import torch.nn.functional as F
from support import Apply, Gpt, Twins, mlp, rows, token_loss, tokens
from torch import nn

import headrace as hr


def layers_by_stage(pipe):
    return [sorted({name.split(".")[0] for name in stage.parameters}) for stage in pipe.plan.stages]


def test_prepare_plans_and_changes_nothing():
    model = Gpt()
    before = {name: (p, p.detach().clone()) for name, p in model.named_parameters()}
    pipe = hr.Pipeline(model, token_loss, ranks=2, schedule="zb-v")
    with pytest.raises(hr.Error, match="prepare"):
        _ = pipe.plan
    pipe.prepare(tokens(), target=tokens())
    for name, parameter in pipe.named_parameters():
        assert parameter is before[name][0]
        assert parameter.grad is None
        assert torch.equal(parameter, before[name][1])
    stages = pipe.plan.stages
    assert [stage.rank for stage in stages] == [0, 1, 1, 0]
    assert {name for stage in stages for name in stage.parameters} == before.keys()
    assert "embed.weight" in set(stages[0].parameters) & set(stages[-1].parameters)
    assert sum(stage.share for stage in stages) == pytest.approx(1)
    lines = str(pipe.plan).splitlines()
    assert lines[0].startswith("zb-v: 4 stages on 2 ranks, 8 micro-batches")
    assert (lines[1], len(lines)) == ("stage  rank  work  parameters", 6)


def test_the_cut_is_balanced_by_cost():
    model = nn.Sequential(nn.Linear(4096, 256), *(nn.Linear(256, 256) for _ in range(3)))
    pipe = hr.Pipeline(model, F.mse_loss, schedule="1f1b", microbatches=16)
    pipe.prepare(torch.randn(2048, 4096), target=torch.randn(2048, 256))
    assert layers_by_stage(pipe) == [["0"], ["1", "2", "3"]]


@pytest.mark.parametrize("split", [["2", "5.1"], ["5.1", "2"], ["0", "2", "5.1"]])
def test_named_submodules_begin_stages(split):
    twins = Twins(mlp(), ranks=3, split=split).step(rows(), target=rows())
    assert layers_by_stage(twins.pipe) == [["0", "1"], ["2", "3", "4", "5"], ["6", "7"]]
    assert not twins.model[2]._forward_pre_hooks


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_auto_places_any_number_of_marked_stages(ranks):
    model = mlp()
    for i in (1, 6):
        model[i].register_forward_pre_hook(lambda *_: hr.pipe_split())
    twins = Twins(model, ranks=ranks).step(rows(), target=rows())
    assert layers_by_stage(twins.pipe) == [["0"], ["1", "2", "3", "4", "5"], ["6", "7"]]


def test_a_schedule_of_ones_own():
    def row(stage):
        forward = [hr.Action(stage, hr.Pass.F, i) for i in range(3)]
        return forward + [hr.Action(stage, hr.Pass.B, i) for i in (2, 0, 1)]

    schedule = hr.Schedule([row(1), row(0)])
    twins = Twins(mlp(), ranks=None, microbatches=None, schedule=schedule)
    twins.step(rows(), target=rows())
    assert [stage.rank for stage in twins.pipe.plan.stages] == [1, 0]
    assert twins.pipe.plan.schedule.actions(0) == row(1)
    with pytest.raises(ValueError, match="0B1"):
        hr.Schedule([row(0)[:-1]])


def test_dumps(monkeypatch, capfd):
    monkeypatch.setenv("HEADRACE_DUMP", "graph,plan")
    hr.Pipeline(mlp(2), F.mse_loss).prepare(rows(), target=rows())
    text = capfd.readouterr().err
    for part in (
        "== graph ==",
        "aten::addmm(%0.0.bias, %input",
        "== plan ==",
        "== stage 1 ==",
        "W:",
    ):
        assert part in text


@torch.library.custom_op("headrace_tests::dawdle", mutates_args=())
def dawdle(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.02)
    return x.clone()


dawdle.register_autograd(lambda _ctx, gradient: gradient)


@pytest.mark.parametrize("schedule", ["1f1b", "auto"])
def test_costs_are_measured(schedule):
    model = mlp()
    for i in (6, 7):
        model[i].append(Apply(lambda _m, h: dawdle(h)))
    plan = Twins(model, schedule=schedule).step(rows(), target=rows()).pipe.plan
    assert set(plan.stages[-1].parameters) == {"7.0.weight", "7.0.bias"}
    assert plan.stages[-1].share == pytest.approx(0.5, abs=0.1)


def test_auto_keeps_the_real_bytes_within_the_limit():
    widths = [6, 600, 6, 6, 6, 6]
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(*pair), nn.Tanh()) for pair in pairwise(widths))
    )

    def peak(memory):
        model.zero_grad()
        twins = Twins(model, microbatches=8, split=["2"], memory=memory)
        plan = twins.step(rows(16), target=rows(16)).pipe.plan
        first, second = (stage.saved_bytes for stage in plan.stages)
        assert first >= 2 * 600 * 4 > 10 * second
        changes = {hr.Pass.F: 1, hr.Pass.I: 0, hr.Pass.W: -1, hr.Pass.B: -1}
        actions = plan.schedule.actions(plan.stages[0].rank)
        return max(accumulate(changes[action.kind] for action in actions))

    # Nearly all the bytes are the first stage's, so each of its micro-batches counts nearly 2.
    assert (peak(2), peak(4)) == (1, 2)
    with pytest.raises(ValueError, match="memory"):
        peak(1.5)


@pytest.mark.parametrize("count", [8, 3])
def test_the_last_step_is_traced(count, kind, tmp_path):
    name = '<script>&"\x01'
    model = nn.Sequential(OrderedDict({name: nn.Linear(6, 6), "last": nn.Linear(6, 6)}))
    pipe = hr.Pipeline(model, F.mse_loss, microbatches=4, schedule="zb-h1", **kind)
    with pytest.raises(hr.Error, match="Call step first"):
        pipe.trace(tmp_path / "step.svg")
    pipe.step(rows(count), target=rows(count))
    pipe.trace(tmp_path / "step.svg")
    pipe.trace(str(tmp_path / "step.json"))
    assert name[:-1] in "".join(ElementTree.parse(tmp_path / "step.svg").getroot().itertext())
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    slices = {event["name"]: event for event in events if event["ph"] == "X"}
    parts = min(count - (not kind["compile"]), 4)  # the first of eager stages has two rows
    assert slices.keys() == {f"{s}{p}{i}" for s in "01" for p in "FIW" for i in range(parts)}
    assert slices["0F0"]["ts"] + slices["0F0"]["dur"] <= slices["1F0"]["ts"] < slices["0I0"]["ts"]
    with pytest.raises(ValueError, match=r"\.svg"):
        pipe.trace(tmp_path / "step.png")


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has real GPUs")
def test_the_gpus_that_fake_tensors_pretend_to_have_are_not_used():
    """After torch.compile, a CUDA build of PyTorch with no GPU has a guard for eight."""
    with torch._subclasses.FakeTensorMode():
        torch.ones(1)
    pipe = hr.Pipeline(mlp(), F.mse_loss, microbatches=4)
    pipe.step(rows(), target=rows())
    assert [stage.device.type for stage in pipe.plan.stages] == ["cpu"] * len(pipe.plan.stages)
