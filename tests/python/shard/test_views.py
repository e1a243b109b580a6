"""View rules, and views of sharded tensors."""

import pytest
import torch
from shard_support import assert_same, collectives, every_placement, numbers, on_mesh, spread

import headrace as hr
from headrace import FactorShard, Partial, Replicate, Shard
from headrace.views import (
    Broadcast,
    Flatten,
    InputDim,
    Repeat,
    Singleton,
    Split,
    dim_map,
    view_groups,
)

d0, d1, d2, d3 = map(InputDim, range(4))
ONE = Singleton()


def test_view_groups():
    both = Flatten((d0, d1))
    assert view_groups([5, 4], [4, 5]) == (Split(both, (4, 5), 0), Split(both, (4, 5), 1))
    assert view_groups([2, 1, 7, 3], [14, -1, 1]) == (Flatten((d0, d2)), d3, ONE)
    halves = Split(d0, (5, 6), 0), Split(d0, (5, 6), 1)
    assert view_groups([30], [1, 5, 1, 6]) == (ONE, halves[0], ONE, halves[1])
    assert view_groups([1, 1], []) == ()
    assert view_groups([3, 0, 2], [3, 0]) == (d0, Flatten((d1, d2)))


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (("expand", [5, 1], [2, -1, 3]), (Broadcast(ONE, 2), d0, Broadcast(d1, 3))),
        (("broadcast_to", [5, 1], 1, 5, 1), (ONE, d0, d1)),
        (("repeat", [5, 4], [1, 3, 1, 2]), (ONE, Broadcast(ONE, 3), d0, Repeat(d1, 2))),
        (("tile", [5, 4], [2]), (d0, Repeat(d1, 2))),
        (("flatten", []), (ONE,)),
        (("flatten", [2, 1, 3], -2), (d0, Flatten((d1, d2)))),
        (("ravel", [4]), (d0,)),
        (("atleast_1d", []), (ONE,)),
        (("atleast_2d", [5]), (ONE, d0)),
        (("atleast_3d", [5]), (ONE, d0, ONE)),
        (("atleast_3d", [5, 4]), (d0, d1, ONE)),
        (("movedim", [2, 3, 4], 0, -1), (d1, d2, d0)),
        (("movedim", [2, 3, 4, 5], (0, 1), (2, 0)), (d1, d2, d0, d3)),
        (("permute", [2, 3, 4], -1, 0, 1), (d2, d0, d1)),
        (("reshape", [2, 3], -1), (Flatten((d0, d1)),)),
        (("view", [6], 1, 6), (ONE, d0)),
        (("squeeze", [1, 3, 1]), (d1,)),
        (("squeeze", [1, 3, 1], (1, -1)), (d0, d1)),
        (("transpose", [2, 1, 4], 0, -1), (d2, d1, d0)),
        (("unsqueeze", [2, 3], -1), (d0, d1, ONE)),
    ],
)
def test_dim_map(call, expected):
    assert dim_map(*call) == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (("view", [5, 4], 3, -1), r"shape \[5, 4\] cannot become \[3, -1\]"),
        (("view", [4], -1, -1), "at most one size of -1"),
        (("view", [0], 0, -1), "cannot become"),
        (("expand", [5, 2], 5, 3), "Only a size of 1 can grow"),
        (("expand", [5], -1, 5), "only an existing one can be -1"),
        (("repeat", [5, 2], 3), "fewer dimensions"),
        (("permute", [5, 2], 0, 0), "dimension 0 is repeated"),
        (("transpose", [5, 2], 0, 2), "dimension 2 is not between -2 and 1"),
        (("flatten", [5, 2], 1, 0), "comes after"),
        (("flip", [5], 0), "has no view rule. Choose from atleast_1d"),
    ],
)
def test_an_impossible_view(call, message):
    with pytest.raises(ValueError, match=message):
        dim_map(*call)


# A shape, a view of it, and the dimensions whose cuts may need communication.
VIEWS = {
    "atleast_3d": ((6, 12), torch.atleast_3d, ()),
    "expand": ((6, 1, 12), lambda x: x.expand(2, -1, 3, -1), (1,)),
    "flatten": ((6, 5, 12), torch.flatten, ()),
    "flatten, uneven": ((5, 7), torch.ravel, ()),
    "flatten one row": ((1, 6, 6), lambda x: x.flatten(1), ()),
    "one row to a column": ((1, 6, 1), lambda x: x.view(6, 1, 1), ()),
    "one empty row": ((1, 0, 2), lambda x: x.view(1, 0), (0, 2)),
    "movedim": ((5, 1, 7), lambda x: x.movedim(0, -1), ()),
    "repeat": ((6, 5), lambda x: x.repeat(2, 1, 3), (1,)),
    "regroup": ((12, 6), lambda x: x.view(6, 12), ()),
    "regroup, uneven": ((5, 4), lambda x: x.view(4, 5), (0, 1)),
    "reshape of a transpose": ((6, 12), lambda x: x.t().reshape(2, 6, 6), (1,)),
    "squeeze": ((6, 1, 3), torch.squeeze, (1,)),
    "unflatten": ((36, 5), lambda x: x.view(6, 1, 6, 5), ()),
    "there and back": ((5, 7, 2), lambda x: x.view(35, 2).t().t().view(5, 7, 2), ()),
    "empty": ((6, 0), lambda x: x.view(0, 3), ()),
    "to a scalar": ((1, 1), lambda x: x.view(()), (0, 1)),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_under_every_placement(name):
    shape, view, costly = VIEWS[name]
    whole = numbers(*shape).requires_grad_()
    cotangent = numbers(*view(whole).shape, seed=1)
    (gradient,) = torch.autograd.grad(view(whole), whole, cotangent)

    def main(mesh):
        for placements in every_placement(len(shape)):
            x = spread(whole, mesh, placements)
            _, used = collectives(lambda x: hr.to_local(view(x.detach())), x)
            assert not used or any(Shard(dim) in placements for dim in costly), placements
            assert view(x).stride() == view(whole).stride()
            assert_same(view(x), view(whole.detach()), placements)
            assert_same(torch.autograd.grad(view(x), x, cotangent)[0], gradient, placements)

    on_mesh(main)


WRITABLE = {
    "free": lambda x: x.t()[None],
    "regrouped": lambda x: x.view(7, 5),
    "row": lambda x: x[3],
    "slice of a view": lambda x: x.view(-1)[4:30:3],
    "diagonal": torch.diagonal,
    "strided": lambda x: x[1:].as_strided((3, 2), (8, 2)),
    "chunk": lambda x: x.chunk(2, 1)[1],
    "bits": lambda x: x.view(torch.complex64).view(torch.float64),
}


@pytest.mark.parametrize("name", WRITABLE)
def test_a_view_and_its_base_see_each_others_writes(name):
    def edit(x):
        view = WRITABLE[name](x)
        seen = [view.clone()]
        view.mul_(2).add_(1)
        seen.append(x.clone())
        x.sub_(3)
        seen.append(view.clone())
        view.zero_()
        return [*seen, x]

    def main(mesh):
        for placements in every_placement(2):
            base = spread(numbers(5, 7), mesh, placements)
            for x in (base.clone(), base):
                for pair in zip(edit(x), edit(numbers(5, 7)), strict=True):
                    assert_same(*pair, placements)

    on_mesh(main)


@pytest.mark.parametrize("name", ["free", "regrouped", "row", "slice of a view"])
def test_the_gradient_of_a_write_through_a_view(name):
    def gradient(x):
        y = x * 2
        view = WRITABLE[name](y)
        view.sin_()
        return torch.autograd.grad((y * y).sum() + view.sum(), x)[0]

    def main(mesh):
        whole = numbers(5, 7).requires_grad_()
        for placements in every_placement(2):
            assert_same(gradient(spread(whole, mesh, placements)), gradient(whole), placements)

    on_mesh(main)


def test_a_free_view_shares_its_bases_memory():
    def main(mesh):
        x = hr.distribute_tensor(numbers(6, 8), mesh, [Shard(0), Shard(1)])
        view = x.view(3, 2, 2, 4).permute(3, 0, 1, 2)
        assert hr.placements(view) == (Shard(1), Shard(3))
        assert hr.to_local(view).data_ptr() == hr.to_local(x).data_ptr()

    on_mesh(main)


def test_a_write_to_the_copied_shard_of_a_view_is_reported():
    def main(mesh):
        x = hr.distribute_tensor(numbers(6, 8), mesh, [Shard(0), Replicate()])
        hr.to_local(x[1]).zero_()
        with pytest.raises(RuntimeError, match="did not reach its base"):
            hr.full_tensor(x)

    on_mesh(main)


def test_views_in_place():
    def main(mesh):
        x = hr.distribute_tensor(numbers(5, 7), mesh, [Shard(0), Shard(1)])
        x.t_().unsqueeze_(1)
        assert hr.placements(x) == (Shard(2), Shard(0))
        assert_same(x, numbers(5, 7).t()[:, None])

    on_mesh(main)


def test_columns_viewed_as_other_rows():
    def main(mesh):
        x = hr.distribute_tensor(numbers(12, 8), mesh, [Shard(1)])
        assert_same(x.view(-1, 6), numbers(12, 8).view(-1, 6))

    on_mesh(main, shape=(4,))


def test_flattening_with_an_empty_shard():
    def main(mesh):
        x = hr.distribute_tensor(numbers(6, 256), mesh, [Shard(0)])
        shard, used = collectives(lambda: hr.to_local(x.flatten()))
        assert not used
        assert_same(x.flatten(), numbers(6, 256).flatten())
        return len(shard)

    assert on_mesh(main, shape=(4,)) == [512, 512, 512, 0]


def test_an_axis_may_cut_two_dimensions():
    def main(mesh):
        x = hr.distribute_tensor(numbers(8), mesh, [Shard(0)])
        y, used = collectives(lambda: x.view(2, 4) + 1)
        assert not used
        (placement,) = hr.placements(y)
        assert repr(placement) == (
            "FactorShard(dim 0 as [2*] by coordinate / 2 % 2; dim 1 as [4*] by coordinate / 1 % 2)"
        )
        assert hr.placements(y.view(8)) == (Shard(0),)
        assert_same(hr.from_local(hr.to_local(y), mesh, [placement]), numbers(8).view(2, 4) + 1)
        assert_same(y.sum(1), (numbers(8).view(2, 4) + 1).sum(1))

    on_mesh(main, shape=(4,))


def test_fused_blocks_split_and_join_with_no_communication():
    def main(mesh):
        placements = (Partial(), FactorShard(1, (3, 4), 1))
        x = hr.distribute_tensor(numbers(5, 12), mesh, placements)
        joined, used = collectives(lambda: torch.cat([each * 2 for each in x.chunk(3, 1)], 1))
        assert not used
        assert hr.placements(x[:, 4:8]) == (Partial(), Shard(1))
        assert repr(hr.placements(joined)[1]) == "FactorShard(dim 1 as [3, 4*])"
        assert_same(joined, numbers(5, 12) * 2)

    on_mesh(main)


def test_dim_map_takes_the_keywords_of_operators():
    assert dim_map("flatten", [2, 3, 4], start_dim=1) == (d0, Flatten((d1, d2)))
    assert dim_map("flatten", [2, 3, 4], end_dim=1) == (Flatten((d0, d1)), d2)
    assert dim_map("movedim", [2, 3, 4], destination=0, source=2) == (d2, d0, d1)
    assert dim_map("transpose", [2, 3], 0, dim1=1) == (d1, d0)
    with pytest.raises(TypeError, match=r"takes \(dim0, dim1\)"):
        dim_map("transpose", [2, 3], 0, dim0=1)


def test_writing_through_windows_that_overlap():
    def write(x):
        x.unfold(0, 2, 1)[1, :, 1] = 7
        x.unfold(0, 3, 1)[0].add_(1)
        x.unfold(0, 3, 1).transpose(0, 2)[1].mul_(2)
        return x

    def main(mesh):
        x = write(spread(numbers(5, 4), mesh, [Shard(0)]))
        assert_same(x, write(numbers(5, 4)))
        with pytest.raises(RuntimeError, match="elements overlap"):
            x.unfold(0, 2, 1)[torch.tensor([1])] = 7

    on_mesh(main, shape=(3,))


def test_conjugates():
    z = torch.complex(numbers(5, 4), numbers(5, 4, seed=1))

    def uses(x):
        written = x.clone()
        written.conj().imag.add_(1)
        written.conj().mul_(2j)
        c = x.conj()
        resolved = torch.view_as_real(c.resolve_conj())
        return c.imag, c.real, c.t().imag, resolved, c.conj(), c[3], c * x, x.mH @ x, written

    def main(mesh):
        for placement in (Shard(0), Shard(1), Partial()):
            for pair in zip(uses(spread(z, mesh, [placement])), uses(z), strict=True):
                assert_same(*pair, placement)
        assert_same(hr.from_local(z.conj(), mesh, [Replicate()]).imag, -z.imag)

    on_mesh(main, shape=(2,))
