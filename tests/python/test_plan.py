"""Cuts, schedules and the plan that shows them."""

import pytest
import torch
import torch.nn.functional as F
from support import Gpt, Twins, mlp, rows, token_loss, tokens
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
    model = nn.Sequential(nn.Linear(1024, 256), *(nn.Linear(256, 256) for _ in range(3)))
    pipe = hr.Pipeline(model, F.mse_loss, schedule="1f1b", microbatches=2)
    pipe.prepare(torch.randn(256, 1024), target=torch.randn(256, 256))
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
