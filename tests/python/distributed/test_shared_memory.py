"""Gloo's ranks on one machine, whose messages go through shared memory."""

import contextlib
import os
import resource
import signal
import stat
import time
from pathlib import Path
from unittest import mock

import launch
import pytest
import torch
import torch.distributed as dist
from network import count_shared_memories
from ranks_support import barrier, everyone, receive, send

import headrace as hr
from headrace._C import Message
from headrace._group import as_group

RANKS = 3
RING = 32 * 1024 // RANKS**2 * 1024  # bytes


def own_memories():
    found = {}
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # the listing's own
            if (name := str(path.readlink())).startswith("/memfd:headrace-"):
                found[name] = path.stat()
    return found


def bytes_touched():
    return sum(status.st_blocks * 512 for status in own_memories().values())


def noise(seed, count):
    return torch.randint(256, (count,), generator=torch.manual_seed(seed), dtype=torch.uint8)


def touch_a_new_group(rank, obstacle):
    process_group = dist.new_group()
    known, mapped = own_memories(), count_shared_memories()
    ranks = as_group(process_group)._communicator
    with obstacle() if rank == 2 else contextlib.nullcontext():
        barrier(ranks)
    for _ in range(20):
        heard = ranks.exchange([Message([noise(rank, 1 << 20)])])
        barrier(ranks)
    assert all(torch.equal(heard[each].tensors[0], noise(each, 1 << 20)) for each in range(RANKS))
    made = [status for name, status in own_memories().items() if name not in known]
    for status in made:
        assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o600, 0)
        assert 1 << 20 <= status.st_blocks * 512 < RING
    return count_shared_memories() - mapped


def switched_off():
    return mock.patch.dict(os.environ, HEADRACE_SHARED_MEMORY="0")


@contextlib.contextmanager
def refused():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (RING, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_the_memory_is_private_nameless_and_touched_only_as_far_as_needed():
    assert launch.run("gloo", RANKS, touch_a_new_group, contextlib.nullcontext) == [3, 3, 3]


@pytest.mark.parametrize("obstacle", [switched_off, refused])
def test_a_rank_without_it_leaves_its_group_to_gloo(obstacle):
    assert launch.run("gloo", RANKS, touch_a_new_group, obstacle) == [0, 0, 0]


def test_it_can_be_switched_off():
    assert launch.run("gloo-plain", RANKS, count_shared_memories) == [0] * RANKS


def misspell_the_switch(_rank):
    with (
        mock.patch.dict(os.environ, HEADRACE_SHARED_MEMORY="off"),
        pytest.raises(hr.ArgumentError, match=r'HEADRACE_SHARED_MEMORY is "off"\. Set it to 0'),
    ):
        as_group(dist.new_group())


def test_a_misspelt_switch_is_an_error():
    launch.run("gloo", RANKS, misspell_the_switch)


def overfill_every_ring(rank):
    ranks = everyone()
    barrier()
    others = [peer for peer in range(RANKS) if peer != rank]
    sizes = [2 * RING + 1, 5, RING - 100, 40_000]
    sent = [noise(rank, size) for size in sizes]
    for request in [ranks.send(tensor, peer) for tensor in sent for peer in others]:
        ranks.wait(request)
    for tensor in sent:
        tensor.zero_()
    dist.barrier()  # so no rank has received before all have sent
    for size in sizes:
        for peer in others:
            ranks.wait(ranks.receive(tensor := torch.empty(size, dtype=torch.uint8), peer))
            assert torch.equal(tensor, noise(peer, size))
    assert bytes_touched() >= len(others) * RING


def test_full_rings_in_both_directions_empty_with_nobody_receiving():
    launch.run("gloo", RANKS, overfill_every_ring)


def call_from_a_child(_rank):
    barrier()
    if (child := os.fork()) == 0:
        refusals = 0
        for call in (barrier, lambda: receive(0)):
            try:
                call()
            except hr.Error as error:
                refusals += "was forked from rank" in str(error)
        os._exit(refusals)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_forked_child_cannot_use_its_parents_group():
    assert launch.run("gloo", RANKS, call_from_a_child) == [2] * RANKS


def overfill_a_stopped_ranks_ring(rank, then):
    other = int(everyone().exchange([Message(text=str(os.getpid()))])[1 - rank].text)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
        return receive(0).item(), error_of(receive, 0, RING)
    while Path(f"/proc/{other}/stat").read_text().rpartition(")")[2].split()[0] != "T":
        time.sleep(0.01)
    send(torch.full((1,), 7.0), 1)
    return then(everyone().send(torch.ones(RING), 1))


def error_of(call, *args):
    with pytest.raises(hr.RankError) as caught:
        call(*args)
    return str(caught.value)


def wait_for_room(request):
    return error_of(everyone(1).wait, request)


def get_killed(_request):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_stopped_rank_is_named_by_one_that_waits_for_room():
    with launch.Workers("gloo", 2) as workers:
        error, _ = workers.call(overfill_a_stopped_ranks_ring, wait_for_room, without=[1])
        assert "Rank 1 has not answered rank 0 for 1 s" in error
        assert workers.finish([0]) == [0]


def test_a_rank_that_is_killed_within_a_message_leaves_only_whole_ones():
    with launch.Workers("gloo", 2) as workers:
        workers.call(overfill_a_stopped_ranks_ring, get_killed, without=[1])
        workers.processes[1].send_signal(signal.SIGCONT)
        whole, error = workers.collect([1])[1]
        assert whole == 7
        assert "Rank 0 has died or is cut off" in error
        assert workers.finish([1]) == [0]
