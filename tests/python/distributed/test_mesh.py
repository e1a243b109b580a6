"""`spawn`, and meshes over its ranks."""

import os
import signal
import time

import pytest
import torch
from ranks_support import receive

import headrace as hr
from headrace._group import world


def members(mesh):
    return [mesh.group._communicator.world_rank(rank) for rank in range(mesh.size)]


def test_a_mesh_slices_along_its_axes():
    def main(rank):
        mesh = hr.Mesh((2, 3, 2), names=("dp", "pp", "tp"))
        total = torch.tensor([rank])
        ranks = mesh["pp"].group._communicator
        ranks.wait(ranks.all_reduce(total))
        assert mesh["tp", "dp"]["dp"] == mesh["dp"] != mesh["tp"]
        return mesh, mesh["tp", "dp"], total.item()

    mesh, part, total = hr.spawn(12, main)[9]
    assert (mesh.coordinate, mesh.rank, mesh.size, total) == ((1, 1, 1), 9, 12, 7 + 9 + 11)
    assert (repr(part), members(part)) == ("Mesh((2, 2), names=('tp', 'dp'))", [2, 8, 3, 9])


def test_without_a_world_a_mesh_is_this_rank_alone():
    assert world() is None
    assert members(hr.Mesh((1, 1))) == [0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hr.Mesh((3, 2)), r"shape \(3, 2\) holds 6 ranks, but the group has 2"),
        (lambda: hr.Mesh((-1, -2)), "an axis without ranks"),
        (lambda: hr.Mesh((2, 1), names=("a", "a")), "a name of its own"),
        (lambda: hr.Mesh((2,), names=("dp",))["tp"], 'no axis is named "tp". The names are dp'),
        (lambda: hr.Mesh((2,), names=("dp",))["dp", "dp"], "not distinct axes"),
        (lambda: hr.Mesh((2,), group="world"), "not str"),
        (lambda: world().subgroup([0, 1, 2]), "distinct ranks from 0 to 1"),
        (lambda: world()._communicator.with_timeout(0), "`timeout` must be a positive"),
        (lambda: hr.spawn(0, print), "at least 1 rank"),
        (lambda: hr.spawn(1025, print), "at most 1024 ranks"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(hr.ArgumentError, match=message):
        hr.spawn(2, lambda rank: make())


def test_spawn_raises_the_failing_ranks_own_exception():
    def main(rank):
        if rank == 2:
            raise KeyError("mine")
        receive(rank + 1)

    with pytest.raises(KeyError, match="mine"):
        hr.spawn(3, main)


def test_spawn_leaves_the_intra_op_threads_as_they_were():
    before = torch.get_num_threads()
    assert sum(hr.spawn(2, lambda rank: torch.get_num_threads())) == max(before, 2)
    assert hr.spawn(1, lambda rank: torch.get_num_threads()) == [before]


def test_ctrl_c_stops_ranks_that_wait_and_ranks_that_compute():
    def main(rank):
        if rank == 0:
            receive(1)
        os.kill(os.getpid(), signal.SIGINT)
        while True:
            time.sleep(0.001)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            hr.spawn(2, main)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert hr.spawn(2, lambda rank: rank) == [0, 1]
