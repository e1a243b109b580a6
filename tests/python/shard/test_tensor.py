"""Making, moving and reading sharded tensors, and what happens when ranks disagree."""

import copy
import io
import itertools
import pickle
import warnings

import pytest
import torch
from shard_support import assert_same, collectives, every_placement, numbers, on_mesh, spread

import headrace as hr
from headrace import FactorShard, Partial, Replicate, Shard

R, P = Replicate(), Partial()


@pytest.mark.parametrize("shape", [(6, 12), (5, 2)])
def test_redistributing_between_any_two_layouts(shape):
    whole, weights = numbers(*shape), numbers(*shape, seed=1)

    def main(mesh):
        for source, target in itertools.product(every_placement(2), repeat=2):
            x = spread(whole, mesh, source).requires_grad_()
            y = hr.redistribute(x, target)
            assert hr.placements(y) == target
            assert_same(y, whole, (source, target))
            (y * weights).sum().backward()
            assert hr.placements(x.grad) == tuple(R if each == P else each for each in source)
            assert_same(x.grad, weights, (source, target))

    on_mesh(main)


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ((R, R), (Shard(0), Shard(1)), {}),
        ((Shard(0), R), (Shard(0), Shard(0)), {}),
        ((Shard(0), R), (P, P), {}),
        ((Shard(0), Shard(1)), (R, R), {"all_gather": 1}),
        ((Shard(0), R), (Shard(1), R), {"all_to_all": 1}),
        ((Shard(0), Shard(1)), (Shard(1), Shard(0)), {"all_to_all": 1}),
        ((P, P), (R, R), {"all_reduce": 1}),
        ((P, R), (R, Shard(1)), {"all_reduce": 1}),
        ((P, P), (Shard(0), Shard(1)), {"reduce_scatter": 1}),
    ],
)
def test_the_cheapest_collectives(source, target, expected):
    def main(mesh):
        return collectives(hr.redistribute, spread(numbers(6, 12), mesh, source), target)[1]

    assert on_mesh(main) == [expected] * 6


@pytest.mark.parametrize("count", [5, 20_001])
def test_each_kind_of_reduction(count):
    terms = torch.stack([numbers(count, seed=rank) for rank in range(6)])
    expected = {"sum": terms.sum(0), "avg": terms.mean(0), "product": terms.prod(0)}
    expected |= {"min": terms.amin(0), "max": terms.amax(0)}

    def main(mesh):
        for op, whole in expected.items():
            x = hr.from_local(terms[mesh.rank], mesh, [Partial(op)] * 2)
            assert_same(x + 1, whole + 1, op)
            for target in ([Shard(0), Partial(op)], [Partial("max"), R], [P, Shard(0)]):
                assert_same(hr.redistribute(x, target), whole, (op, target))
            assert_same(hr.distribute_tensor(whole, mesh, [Partial(op), Shard(0)]), whole, op)

    on_mesh(main)


def test_three_axes_a_trivial_one_and_a_sub_mesh():
    def main(mesh):
        for placements in every_placement(2, axes=3):
            x = hr.distribute_tensor(numbers(5, 3), mesh, placements)
            assert_same(x.view(-1).exp(), numbers(15).exp(), placements)
        row = mesh.coordinate[0]
        x = hr.distribute_tensor(numbers(5, seed=row), mesh["sp"], [Shard(0)])
        y = hr.distribute_tensor(torch.ones(5), mesh["sp"], [R])
        assert hr.mesh_of(x) == mesh["sp"]
        assert_same(x + y, numbers(5, seed=row) + 1)

    on_mesh(main, shape=(2, 1, 2))


def test_values_come_from_the_first_rank():
    def main(mesh):
        own = numbers(4, 7, seed=mesh.rank)
        x = hr.distribute_tensor(own, mesh, [Shard(0), FactorShard(1, (1, 7), 1)])
        assert_same(x, numbers(4, 7))
        x.zero_()
        assert_same(own, numbers(4, 7, seed=mesh.rank))
        return hr.local_ranges(x)

    ranges = on_mesh(main)
    assert (ranges[1], ranges[4]) == ([[(0, 2)], [(4, 3)]], [[], [(0, 4)]])


def test_uneven_shards_from_local():
    def main(mesh):
        shard = numbers(10, 2).chunk(4)[mesh.rank].clone().requires_grad_()
        x = hr.from_local(shard, mesh, [Shard(0)])
        assert x.shape == (10, 2)
        assert hr.to_local(x).data_ptr() == shard.data_ptr()
        (x * x).sum().backward()
        assert not hr.is_sharded(shard.grad)
        assert_same(shard.grad, 2 * shard.detach())

    on_mesh(main, shape=(4,))


def test_gradients_through_shards():
    def main(mesh):
        x = hr.distribute_tensor(numbers(6, 4).requires_grad_(), mesh, [Shard(0), R])
        (hr.to_local(x) ** 2).sum().backward()
        assert_same(x.grad, 2 * numbers(6, 4))
        x.grad = None
        (hr.to_local(x, [Shard(0), P]) * (1 + mesh.coordinate[1])).sum().backward()
        assert_same(x.grad, torch.full_like(numbers(6, 4), 3))
        term = numbers(3).requires_grad_()
        hr.full_tensor(hr.from_local(term, mesh, [Partial("avg")] * 2)).sum().backward()
        assert_same(term.grad, torch.full_like(term, 1 / 6))
        with pytest.raises(RuntimeError, match="is a view"):
            hr.to_local(x * 2).mul_(2)

    on_mesh(main)


def test_a_plain_operand_gets_a_plain_gradient_and_second_derivatives_work():
    def derivatives(x, w):
        (first,) = torch.autograd.grad((x.sin() @ w).tanh().sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), (x, w))

    def main(mesh):
        x, w = numbers(5, 4).requires_grad_(), numbers(4, 7, seed=1).requires_grad_()
        actual = derivatives(x, spread(w, mesh, [Shard(1), Shard(0)]))
        assert [hr.is_sharded(each) for each in actual] == [False, False, True]
        for pair in zip(actual, derivatives(x, w), strict=True):
            assert_same(pair[0], pair[1].detach())

    on_mesh(main)


def test_a_pending_sum_is_reduced_once_until_it_is_written():
    def main(mesh):
        x = spread(numbers(4), mesh, [P, P]) * 1
        assert collectives(lambda: (x.sin(), x.cos(), x + 1))[1] == {"all_reduce": 1}
        x[1:].mul_(2)
        assert_same(x.sin()[1:], (2 * numbers(4)[1:]).sin())
        hr.to_local(x).data.zero_()
        assert_same(x.cos(), torch.ones(4).double())

    on_mesh(main)


def test_inference_mode():
    def main(mesh):
        x, w = numbers(2, 5, 4), numbers(4, 7)
        made_before = hr.distribute_tensor(w, mesh, [R, Shard(1)])
        with torch.inference_mode():
            inside = hr.distribute_tensor(x, mesh, [Shard(1), R])
            y = torch.matmul(inside, made_before.t().t()).relu_()
            assert (y.is_inference(), made_before.t().is_inference()) == (True, False)
        assert_same(y[0].t(), (x @ w).relu()[0].t())

    on_mesh(main)


def test_short_floats_and_complex_numbers():
    def main(mesh):
        x, w = numbers(5, 8).float(), numbers(8, 3).float()
        with torch.autocast("cpu"):
            y, expected = spread(x, mesh, [Shard(0), Shard(1)]) @ w, x @ w
        torch.testing.assert_close(hr.full_tensor(y), expected, atol=0.05, rtol=0.02)
        z = torch.view_as_complex(numbers(5, 4, 2))
        sharded = hr.distribute_tensor(z, mesh, [Shard(0), Shard(1)])
        assert_same(sharded.conj() * sharded.imag, z.conj() * z.imag)
        assert_same(sharded.mH, z.mH)

    on_mesh(main)


def test_printing_copying_and_saving():
    def main(mesh):
        x = hr.distribute_tensor(torch.arange(6.0), mesh, [Shard(0), R])
        text, used = collectives(repr, x)
        assert not used
        twin = copy.deepcopy({"x": x})["x"].zero_()
        assert (x.sum().item(), twin.sum().item(), bool(x[1] == 1)) == (15, 0, True)
        assert (x.new_tensor([1]).dtype, x.new(2).shape) == (torch.float32, (2,))
        for read in (x.tolist, x.numpy, lambda: torch.save(x, io.BytesIO())):
            with pytest.raises(RuntimeError, match="Use full_tensor or to_local"):
                read()
        return text

    assert on_mesh(main)[2] == (
        "sharded tensor(shape=(6,), placements=[Shard(0), Replicate()], local=tensor([2., 3.]))"
    )
    kinds = [R, P, Shard(1), FactorShard(0, (3, 4), 1)]
    assert set(pickle.loads(pickle.dumps(kinds))) == set(kinds)


def test_an_operator_with_no_rule_gathers_and_warns_once():
    places, values = torch.tensor([3, 20]), numbers(2)

    def main(mesh):
        whole = numbers(5, 7).requires_grad_()
        for placements in ([Shard(0), P], [Shard(1), Shard(1)]):
            x = spread(whole, mesh, placements)
            assert_same(x.put(places, values), whole.detach().put(places, values))
            with torch.no_grad():
                assert_same(x.put_(places, values), whole.put(places, values))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        on_mesh(main)
    assert [str(each.message).split(",")[0] for each in caught] == [
        "aten::put has no sharding rule",
        "aten::put_ has no sharding rule",
    ]


@torch.library.custom_op("sharding_test::scores", mutates_args=())
def scores(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w.t()


def test_a_users_rule():
    def main(mesh):
        x, w = numbers(2, 5, 4), numbers(7, 4)
        operands = spread(x, mesh, [Shard(1), Shard(2)]), spread(w, mesh, [R, Shard(1)])
        hr.register_rule(scores, "...k,jk->...j")
        y, used = collectives(scores, *operands)
        assert (hr.placements(y), used) == ((Shard(1), P), {})
        assert_same(y, x @ w.t())
        hr.register_rule(torch.ops.sharding_test.scores, "...k,jk->...j", whole="k")
        assert hr.placements(scores(*operands)) == (Shard(1), R)
        hr.register_rule("sharding_test::scores", "ik,jk->ij")
        with pytest.raises(RuntimeError, match='its rule "ik,jk->ij" does not fit'):
            scores(*operands)

    on_mesh(main)
    with pytest.raises(ValueError, match="is no rule"):
        hr.register_rule(scores, "ii->i")
    with pytest.raises(ValueError, match='no operator "sharding_test::nothing"'):
        hr.register_rule("sharding_test::nothing", "i->i")


def rows(mesh, count):
    return torch.ones(count[mesh.rank], 2)


MISTAKES = {
    "its tensors are on different meshes": lambda mesh, x: (
        x + hr.distribute_tensor(torch.ones(6, 4), mesh["tp"], [R])
    ),
    r"distribute_tensor: Shard\(2\) is out of range for a tensor of 2 dimensions": lambda mesh, x: (
        hr.distribute_tensor(torch.ones(6, 4), mesh, [Shard(2), R])
    ),
    r"redistribute: Shard\(-3\) is out of range": lambda mesh, x: hr.redistribute(
        x, [R, Shard(-3)]
    ),
    "has 1 placement, but the mesh has shape": lambda mesh, x: hr.redistribute(x, [R]),
    "have no order": lambda mesh, x: hr.redistribute(x, [P, Partial("max")]),
    "there is no Partial": lambda mesh, x: hr.redistribute(x, [R, Partial("median")]),
    "does not fit shape": lambda mesh, x: hr.redistribute(x, [R, FactorShard(0, (4, 2), 1)]),
    "Pass a list with a Shard": lambda mesh, x: hr.redistribute(x, Shard(0)),
    "or use redistribute": lambda mesh, x: hr.distribute_tensor(x, mesh, [R, R]),
    "to_local: the tensor is not sharded": lambda mesh, x: hr.to_local(torch.ones(2)),
    r"Rank 0 is at distribute_tensor of Float of shape \[6, 2\].* rank 4 .* \[5, 2\]": (
        lambda mesh, x: hr.distribute_tensor(rows(mesh, [6, 6, 6, 6, 5, 6]), mesh, [R, R])
    ),
    r"Rank 0 is at .*\[Shard\(0\), .* rank 1 is at .*\[Shard\(7\)": lambda mesh, x: (
        hr.distribute_tensor(torch.ones(6), mesh, [Shard(7 * (mesh.rank == 1)), R])
    ),
    r"from_local: the ranks disagree on the shape. Rank 3 has \[1, 2\]": lambda mesh, x: (
        hr.from_local(rows(mesh, [2, 2, 2, 1, 2, 2]), mesh, [Shard(0), R])
    ),
    "Cut the tensor as Tensor.chunk does": lambda mesh, x: hr.from_local(
        rows(mesh, [1, 1, 3, 3, 3, 3]), mesh, [Shard(0), R]
    ),
    "Rank 0 is at all_gather .* but rank 1 is at all_reduce": lambda mesh, x: hr.full_tensor(
        x.sum() if mesh.rank == 1 else x
    ),
    "must match the size": lambda mesh, x: x + torch.ones(3),
    "cannot be multiplied": lambda mesh, x: x @ torch.ones(2, 3),
    "is invalid for input of size 24": lambda mesh, x: x.view(5, -1),
    "index out of range": lambda mesh, x: torch.embedding(x, torch.tensor([6])),
    "Target 4 is out of bounds": lambda mesh, x: torch.nn.functional.cross_entropy(
        x, torch.tensor([4] * 6)
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_an_error_on_every_rank(message):
    def main(mesh):
        x = hr.distribute_tensor(torch.ones(6, 4), mesh, [Shard(0), Shard(1)])
        with pytest.raises((RuntimeError, IndexError, TypeError), match=message):
            MISTAKES[message](mesh, x)
        assert x.sum().item() == 24

    on_mesh(main)


@pytest.mark.parametrize("mistake", ["item", "to_local", "other tensor", "other element"])
def test_collectives_of_different_tensors_do_not_pair_up(mistake):
    def main(mesh):
        x, y = (hr.distribute_tensor(torch.arange(4.0) * n, mesh, [Shard(0)]) for n in (1, 2))
        a, b = x.sum(), (y if mistake == "other tensor" else x * 100).sum()
        if mistake == "other element":
            a, b = (x[:, None] * torch.ones(2)).sum(0)
        is_first = mesh.coordinate[0] == 0
        if mistake == "to_local":
            a.item()
            if is_first:
                hr.to_local(a)
            else:
                a.item()
        with pytest.raises(RuntimeError, match=r"ranks disagree.*item\(\)"):
            (a if is_first else b).item()

    on_mesh(main, shape=(2,))


def test_one_rank_may_compute_and_keep_gradients_alone():
    def main(mesh):
        x = hr.distribute_tensor(torch.arange(4.0).requires_grad_(), mesh, [Shard(0)])
        kept = []
        if mesh.coordinate[0] == 0:
            kept.append(hr.from_local(hr.to_local(x * 3), mesh, [Shard(0)], shape=[4]).sum())
            x.register_hook(kept.append)
        x.square().sum().backward()
        assert x.grad.sum().item() == 12

    on_mesh(main, shape=(2,))


def test_list_operators_on_tensors_that_alias():
    def update(x):
        other = x * 2
        torch._foreach_add_([x[1], x], 1)
        torch._foreach_add_([x, x], [1, 2])
        torch._foreach_add_([x, other], [other, x[3].expand(4, 2)])
        torch._foreach_addcmul_(
            [x[0], x[0]], [other[0]] * 2, [other[1]] * 2, torch.tensor([2.0, 3])
        )
        return x + other

    def main(mesh):
        for placement in (Shard(0), P):
            assert_same(update(spread(numbers(4, 2), mesh, [placement])), update(numbers(4, 2)))

    on_mesh(main, shape=(2,))


def test_short_floats_are_rounded_once():
    large = torch.tensor([6e4, 6e4, 6e4, -6e4, -6e4, -6e4, 1], dtype=torch.float16)
    fine = torch.tensor([256, 1, -256, 0], dtype=torch.bfloat16)

    def main(mesh):
        for whole in (large, fine):
            x = spread(whole, mesh, [Shard(0)])
            for reduce in (torch.sum, torch.nansum, torch.mean):
                assert_same(reduce(x, 0), reduce(whole.float(), 0).to(whole.dtype))
            assert_same(x.float().sum(dtype=whole.dtype), whole.new_ones(()))
        x = spread(large.abs(), mesh, [Shard(0)])
        assert torch.sum(x, 0, out=torch.empty(())).item() == 360_001

    on_mesh(main, shape=(2,))


def test_a_sparse_gradient_is_refused():
    def main(mesh):
        table = hr.shard_module(torch.nn.Embedding(4, 2, sparse=True), mesh, {"*": [Shard(0)]})
        with pytest.raises(RuntimeError, match="Pass sparse=False"):
            table(torch.tensor([1]))
        with pytest.raises(RuntimeError, match="Pass sparse_grad=False"):
            table.weight.gather(1, torch.zeros(4, 1).long(), sparse_grad=True)
        with torch.no_grad():
            assert_same(table(torch.tensor([1])), hr.full_tensor(table.weight)[1:2])

    on_mesh(main, shape=(2,))
