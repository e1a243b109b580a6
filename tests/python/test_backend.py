"""torch.compile(backend="headrace")."""

import copy
import threading
import tomllib
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import torch
from support import Apply, Around, Gpt, assert_close, assert_same_gradients, rows, tokens
from torch import nn

import headrace as hr

pytestmark = pytest.mark.filterwarnings("error:.*will run eagerly")


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def compiled_nodes(tensor):
    nodes, open_nodes = set(), [tensor.grad_fn]
    while open_nodes:
        node = open_nodes.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            open_nodes += [each for each, _ in node.next_functions]
    return sum(node.name() == "CompiledBackward" for node in nodes)


def assert_trains_alike(model, batches, graphs, **options):
    reference, fast = copy.deepcopy(model), torch.compile(model, backend="headrace", **options)
    for x in batches:
        actual, expected = fast(x), reference(x)
        assert compiled_nodes(actual) == graphs
        assert_close(actual, expected)
        (actual.sin().sum() + expected.sin().sum()).backward()
        assert_same_gradients(model, reference)
        for ours, theirs in zip(model.buffers(), reference.buffers(), strict=True):
            assert_close(ours, theirs)


def test_a_checkout_has_the_entry_point_of_a_wheel():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    found = entry_points(group="torch_dynamo_backends")["headrace"]
    assert project["entry-points"]["torch_dynamo_backends"] == {"headrace": found.value}


@pytest.mark.parametrize("dynamic", [None, True])
def test_changing_shapes(dynamic):
    assert_trains_alike(Gpt(1), [tokens(4, 5), tokens(3, 7), tokens(2, 6)], 1, dynamic=dynamic)


def test_graph_breaks_with_writes_and_buffers():
    def function(self, hidden, x):
        if hidden.sum() > 0:
            hidden = hidden * 2
        return self.norm(hidden.relu_())

    model = Around(function, norm=nn.BatchNorm1d(6))
    reference, fast = copy.deepcopy(model), torch.compile(model, backend="headrace")
    for x in (rows() + 3, rows() - 3, rows()):
        actual, expected = fast(x), reference(x)
        assert compiled_nodes(actual) > 1
        (actual.sin().sum() + expected.sin().sum()).backward()
        assert_same_gradients(model, reference)
    assert_close(model.norm.running_var, reference.norm.running_var)


def test_options():
    saved = []
    for options in ({"partition": "save-all"}, {"memory_budget": 0}):
        fast = torch.compile(lambda x: x * x * x, backend="headrace", options=options)
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            fast(rows().requires_grad_())
    assert len(saved) == 2 + 1
    with pytest.raises(Exception, match='no option or mode "budget"'):
        torch.compile(lambda x: x + 1, backend="headrace", options={"budget": 0})(rows())


def test_a_graph_that_is_refused_runs_eagerly():
    x = torch.ones(4)
    with pytest.warns(UserWarning, match="will run eagerly.\n.*shares memory"):
        output = torch.compile(lambda a, b: a.add_(1) * b, backend="headrace")(x[:3], x[1:])
    assert output.tolist() == [4, 4, 2]


def test_a_graph_with_cond():
    fast = torch.compile(
        lambda x: torch.cond(x.sum() > 0, lambda a: a + 1, lambda a: a - 1, (x,)),
        backend="headrace",
    )
    assert [fast(torch.tensor([x])).item() for x in (2.0, -2.0)] == [3, -3]


def test_captures_that_overlap_leave_dynamo_working():
    compiled = torch.compile(lambda x: x * x, backend="headrace")
    began, ended = threading.Event(), threading.Event()

    def first(x):
        second.start()
        began.wait(60)
        return x + 1

    def later(_, x):
        began.set()
        ended.wait(60)
        return x

    pipe = hr.Pipeline(Apply(later), ranks=1, microbatches=1)
    second = threading.Thread(target=pipe, args=[rows()])
    hr.compile(first)(rows())
    ended.set()
    second.join()
    assert compiled_nodes(compiled(rows().requires_grad_())) == 1
