"""Skip connections under their old names, in a Pipe."""

import copy
import pickle

import pytest
import torch
from support import assert_close, rows
from sync_support import Down, Up, compare, each_mode, u_net
from torch import nn

from headrace.compat.sync import Pipe
from headrace.compat.sync.skip import Namespace, pop, skippable, stash, verify_skippables
from headrace.compat.sync.skip.layout import inspect_skip_layout
from headrace.compat.sync.utils import partition_model


def declaring(**names):
    """It has no forward, so it cannot be run."""
    return skippable(**names)(type("Layer", (nn.Module,), {}))()


@each_mode
@pytest.mark.parametrize("balance", [[5], [1, 4], [1, 3, 1], [1] * 5])
def test_gradients(balance, checkpoint):
    model = partition_model(u_net(), balance, ["cpu"] * len(balance))
    compare(model, rows().requires_grad_(), chunks=3, checkpoint=checkpoint)


@each_mode
def test_none_may_be_stashed(checkpoint):
    @skippable(stash=["none"])
    class Stash(nn.Module):
        def forward(self, x):
            yield stash("none", None)
            return x

    @skippable(pop=["none"])
    class Pop(nn.Module):
        def forward(self, x):
            return x, (yield pop("none"))

    x = rows().requires_grad_()
    y, popped = Pipe(nn.Sequential(Stash(), Pop()), 2, checkpoint)(x).local_value()
    y.sum().backward()
    assert popped == [None, None]
    assert torch.equal(x.grad, torch.ones_like(x))


def test_a_pipe_with_skips_is_pickled():
    model, x = u_net(), rows()
    assert_close(pickle.loads(pickle.dumps(Pipe(model, chunks=2)))(x).local_value(), model(x))


def test_namespaces():
    ns = Namespace()
    assert ns != Namespace()
    assert ns != None  # noqa: E711
    assert copy.copy(ns) == ns
    assert copy.copy(ns) is not ns


@pytest.mark.parametrize("check", [verify_skippables, Pipe])
def test_names_must_pair_up(check):
    with pytest.raises(TypeError, match="no module declared 'skip' as poppable but stashed"):
        check(nn.Sequential(Down()))
    with pytest.raises(TypeError, match="'1' redeclared 'skip' as stashable"):
        check(nn.Sequential(Down(), Down(), Up()))


def test_the_layout():
    ns = Namespace()
    partitions = [
        nn.Sequential(declaring(stash=["z", "y"]).isolate(ns, only=["y"])),
        nn.Sequential(declaring(stash=["a", "near"]), declaring(pop=["near"])),
        nn.Sequential(declaring(pop=["a"]), declaring(pop=["z"])),
        nn.Sequential(declaring(pop=["y"]).isolate(ns)),
    ]
    layout = inspect_skip_layout(partitions)
    policies = [list(layout.copy_policy(j)) for j in range(4)]
    assert policies == [[], [], [(0, None, "z"), (1, None, "a")], [(0, ns, "y")]]
