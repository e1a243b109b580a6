"""Skip connections by stash and pop."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from support import SCHEDULES, Twins, mlp, rows
from torch import nn

import headrace as hr


@hr.skippable(stash=["skip", "mask", "nothing"])
class Down(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        yield hr.stash("skip", x)
        yield hr.stash("mask", x > 0)
        yield hr.stash("nothing", None)
        return x


@hr.skippable(pop=["skip", "mask", "nothing"])
class Up(nn.Linear):
    def forward(self, x):
        assert (yield hr.pop("nothing")) is None
        return super().forward(x) + (yield hr.pop("skip")) * (yield hr.pop("mask"))


def u_net(outer, inner):
    down, up = ([kind(6, 6).isolate(ns) for ns in (outer, inner)] for kind in (Down, Up))
    return nn.Sequential(*down, nn.Tanh(), *reversed(up), nn.Tanh())


@pytest.mark.parametrize("recompute", ["never", "always"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_u_net(schedule, recompute, kind):
    model = pickle.loads(pickle.dumps(u_net(hr.Namespace(), hr.Namespace())))
    ranks = 4 // hr.make_schedule(schedule, 1, 1).stages
    twins = Twins(
        model, ranks=ranks, schedule=schedule, checkpoint=recompute, split=["1", "3", "4"], **kind
    )
    twins.step(rows(), target=rows())


def test_the_layout_says_who_sends_what():
    outer, inner = hr.Namespace(), hr.Namespace()
    model = u_net(outer, inner)
    layout = hr.inspect_skip_layout([model[:1], model[1:3], model[3:]])
    names = ["mask", "nothing", "skip"]
    assert layout.copy_policy(2) == [
        (i, ns, n) for i, ns in enumerate([outer, inner]) for n in names
    ]
    assert layout.copy_policy(1) == hr.inspect_skip_layout([model]).copy_policy(0) == []


@hr.skippable(stash=["a"], pop=["a"])
class Both(nn.Identity):
    pass


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        ([Down], "no module declared 'skip' as poppable"),
        ([Up, Down], "'0' declared 'skip' as poppable but it was not stashed"),
        ([Down, Down, Up], "'1' redeclared 'skip' as stashable"),
        ([Down, Up, Up], "'2' redeclared 'skip' as poppable"),
        ([Both], "both as stashable and as poppable"),
    ],
)
def test_the_static_check(kinds, message):
    model = nn.Sequential(*(kind(6, 6) for kind in kinds), *mlp(2))
    with pytest.raises(TypeError, match=message):
        hr.verify_skippables(model)
    with pytest.raises(hr.SkipError, match=message):
        hr.Pipeline(model, F.mse_loss, compile=False).prepare(rows(), target=rows())


@pytest.mark.parametrize(
    ("commands", "message"),
    [
        ([], r"declares stash=\['a'\] but did not yield"),
        ([hr.stash("b", None)], "'b' has not been declared"),
        ([hr.pop("c")], "'c' has not been stashed"),
        ([hr.stash("a", 1)], "Stash a tensor or None"),
        ([1], "Yield stash"),
    ],
)
def test_a_layer_must_do_what_it_declares(commands, message):
    @hr.skippable(stash=["a"], pop=["c"])
    class Layer(nn.Module):
        def forward(self):
            yield from iter(commands)

    with pytest.raises(TypeError, match=message):
        Layer()()


def test_a_write_to_a_tensor_on_its_way_is_refused():
    model = nn.Sequential(Down(6, 6), nn.ReLU(inplace=True), Up(6, 6))
    with pytest.raises(hr.Error, match='writes in place to "skip" while that is stashed'):
        hr.Pipeline(model, F.mse_loss, ranks=3, compile=False).step(rows(), target=rows())
    Twins(model, split=["1"], compile=False).step(rows(), target=torch.zeros(8, 6))
