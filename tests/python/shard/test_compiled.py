"""`compile` on sharded tensors: a graph of local operators and collectives."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from shard_models import LENGTH, WIDTH, Block, Gpt, batch, by_columns_then_rows, gpt_plan
from shard_support import assert_same, collectives, numbers, on_mesh, spread
from torch import nn

import headrace as hr
from headrace import Partial, Replicate, Shard

R = Replicate()


def names_of(report):
    return re.findall(r"headrace_collectives::(\w+)", str(report.steps))


@pytest.mark.parametrize("options", [{"partition": "save-all"}, {}, {"memory_budget": 0}], ids=str)
def test_a_block_keeps_its_collectives(options):
    reference = Block().double()
    x = numbers(3, LENGTH, WIDTH).requires_grad_()
    reference(x).square().sum().backward()

    def main(mesh):
        block = hr.shard_module(copy.deepcopy(reference), mesh, by_columns_then_rows(prefix=""))
        fast, own = hr.compile(block, **options), x.detach().requires_grad_()
        report, used = collectives(fast.explain, own)
        assert not used
        assert names_of(report.forward) == names_of(report.backward) == ["all_reduce"] * 2
        y, forward = collectives(fast, own)
        assert forward == collectives(y.square().sum().backward)[1] == {"all_reduce": 2}
        assert_same(own.grad, x.grad)
        for ours, theirs in zip(block.parameters(), reference.parameters(), strict=True):
            assert_same(ours.grad, theirs.grad)

    on_mesh(main, shape=(2,))


@pytest.mark.parametrize("first", [R, Shard(0)], ids=["replicated", "fully sharded"])
def test_training_with_an_empty_shard_of_the_batch(first):
    def train(model, function, place):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(2):
            optimizer.zero_grad()
            function(*map(place, batch(step, rows=4))).backward()
            optimizer.step()

    initial = Gpt().double()
    initial.blocks = initial.blocks[:1]
    reference = copy.deepcopy(initial)
    train(reference, reference, lambda rows: rows)

    def main(mesh):
        model = hr.shard_module(copy.deepcopy(initial), mesh, gpt_plan(first))
        train(model, hr.compile(model), lambda rows: spread(rows, mesh, [Shard(0), R]))
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            assert hr.placements(ours.grad) == hr.placements(ours)
            assert_same(ours, theirs.detach())

    on_mesh(main)


@pytest.mark.filterwarnings("ignore:compile.*captured again")
def test_one_function_serves_each_rank_and_layout():
    def function(x, w):
        return x @ w, x.amax(0), x[1].clone(), x.t()

    def gradients(function, *operands):
        results = function(*operands)
        return *results, *torch.autograd.grad(sum(each.sin().sum() for each in results), operands)

    fast = hr.compile(function)
    wholes = numbers(4, 6).requires_grad_(), numbers(6, 3, seed=1).requires_grad_()
    expected = [each.detach() for each in gradients(function, *wholes)]

    def main(mesh):
        for layouts in ([Shard(0), R], [Shard(1), Shard(0)], [Partial(), Shard(1)]):
            operands = [spread(x, mesh, [each]) for x, each in zip(wholes, layouts, strict=True)]
            for pair in zip(gradients(fast, *operands), expected, strict=True):
                assert_same(*pair, layouts)

    on_mesh(main, shape=(2,))


def test_dropout_does_not_depend_on_the_layout():
    def main(mesh):
        fast, masks = hr.compile(lambda x: F.dropout(x)), []
        for placement in (R, Shard(0), Shard(1)):
            x = spread(torch.ones(6, 8).requires_grad_(), mesh, [placement])
            torch.manual_seed(3)
            y = fast(x)
            assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
            masks.append(hr.full_tensor(y))
        assert not torch.equal(fast(x), y)
        return masks

    first, *others = (mask for masks in on_mesh(main, shape=(2,)) for mask in masks)
    assert all(torch.equal(first, other) for other in others)


def test_buffers_and_tensors_from_outside():
    reference = nn.BatchNorm1d(3).double()
    norm, weight = copy.deepcopy(reference), numbers(3, 3).requires_grad_()
    reference(numbers(6, 3) @ weight).sin().sum().backward()

    def main(mesh):
        own, w = hr.shard_module(copy.deepcopy(norm), mesh, {}), spread(weight, mesh, [R])
        hr.compile(lambda x: own(x @ w).sin().sum())(
            spread(numbers(6, 3), mesh, [Shard(0)])
        ).backward()
        assert_same(w.grad, weight.grad)
        for pair in zip(own.buffers(), reference.buffers(), strict=True):
            assert_same(*pair)

    on_mesh(main, shape=(2,))


def test_a_kept_view_that_moves_data_is_refused():
    def main(mesh):
        row = spread(numbers(4, 2), mesh, [Shard(0)])[1]
        with pytest.raises(hr.CaptureError, match='"row" is a view of a sharded tensor'):
            hr.compile(lambda x: x * row)(numbers(2))

    on_mesh(main, shape=(2,))


REFUSALS = {
    "reads the result of a collective": lambda x, hidden: x * x.detach().sum().item(),
    "changes the sharded argument": lambda x, hidden: x.sin_(),
    "owes a gradient to one of shape": lambda x, hidden: x * next(hidden),
    "the ranks must meet": lambda x, hidden: hr.from_local(hr.to_local(x), hr.mesh_of(x), [R]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_a_graph_cannot_follow_is_refused(message):
    def main(mesh):
        x = spread(numbers(4).requires_grad_(), mesh, [Shard(0)])
        hidden = iter([x])
        with pytest.raises(hr.CaptureError, match=message):
            hr.compile(lambda x: REFUSALS[message](x, hidden))(x * 2)

    on_mesh(main, shape=(2,))


def test_aliases_that_move_data_are_refused():
    def main(mesh):
        x = spread(numbers(4, 2), mesh, [Shard(0)])
        for function, *arguments in [
            (lambda v: v[3], x),
            (lambda v: x[3], x * 2),
            (lambda v: (y := v * 2, y[3]), x),
            (lambda u, v: (u.add_(1), v * 1)[1], x, x[3]),
            (lambda v: (x.add_(1), v * 1)[1], x[3]),
        ]:
            with pytest.raises(hr.CaptureError, match=r"data must move.*clone\(\)"):
                hr.compile(function)(*arguments)
        assert_same(hr.compile(lambda v: v[3].clone())(x), numbers(4, 2)[3])
        assert_same(hr.compile(lambda v: (v * 2)[3])(x), numbers(4, 2)[3] * 2)
        assert_same(hr.compile(lambda v: v * 2)(x[3]), numbers(4, 2)[3] * 2)

    on_mesh(main, shape=(2,))
