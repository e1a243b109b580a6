"""Ranks that end, die, stop or stall: every other rank names them, and can exit."""

import os
import signal
import threading
import time

import launch
import pytest
import torch
import torch.distributed as dist
from network import count_shared_memories, two_machines

import headrace as hr
from headrace._C import Message
from headrace._group import as_group, world

TIMEOUT = 1.5


def assert_all_name(culprit, errors, text):
    assert errors
    for error in errors:
        assert isinstance(error, hr.RankError), error
        assert error.rank == culprit, error
        assert text in str(error)


def wait_in_a_chain(rank, timeout):
    """Only the last rank but one waits for the last. Returns the error, which is the same later."""
    peers = world()._peers.with_timeout(timeout)
    with pytest.raises(hr.RankError) as first:
        peers.receive((rank + 1) % world().size, 0)
    with pytest.raises(hr.RankError) as later:
        peers.all_gather(Message())
    assert str(later.value) == str(first.value)
    return first.value


def last_rank_does(rank, deed, timeout=600):
    world()._peers.all_gather(Message())
    world()._peers.flush()
    return deed() if rank == world().size - 1 else wait_in_a_chain(rank, timeout)


def get_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def get_stopped():
    os.kill(os.getpid(), signal.SIGSTOP)


def get_stuck():
    """Until the verdict arrives, without ever waiting."""
    while True:
        time.sleep(0.05)
        try:
            world()._peers.flush()
        except hr.RankError as error:
            return error


def throw():
    raise KeyError("mine")


def get_interrupted():
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        world()._peers.receive(0, 0)


@pytest.mark.parametrize("transport", launch.TRANSPORTS)
def test_a_stuck_rank_is_named_by_all(transport):
    errors = launch.outcomes(transport, 3, last_rank_does, get_stuck, TIMEOUT)
    assert_all_name(2, errors, "Rank 2 is alive, but has sent nothing for 1.5 s")
    assert "raise `timeout`" in str(errors[0])


def meet_and_wait_in_a_ring(rank):
    world()._peers.all_gather(Message())
    return wait_in_a_chain(rank, TIMEOUT)


@pytest.mark.parametrize("transport", launch.THREADS)
def test_a_cycle_of_waits_is_an_error(transport):
    for error in launch.outcomes(transport, 3, meet_and_wait_in_a_ring):
        assert "rank 0 waits for rank 1, rank 1 waits for rank 2, rank 2 waits for" in str(error)


@pytest.mark.parametrize("transport", launch.THREADS)
def test_a_thread_that_returns_or_raises_is_named_at_once(transport):
    *errors, _ = launch.outcomes(transport, 3, last_rank_does, int)
    assert_all_name(2, errors, "Rank 2 has ended while another rank waits for it")
    *errors, own = launch.outcomes(transport, 3, last_rank_does, throw)
    assert_all_name(2, errors, "Rank 2 failed: KeyError: 'mine'")
    assert isinstance(own, KeyError)


def announce_and_return(rank):
    world()._peers.follow([(1 - rank, tag, rank == 0) for tag in (1, 2)])
    return world()._peers.receive(0, 2) if rank else world()._peers.send(1, 2, Message())


def test_a_rank_that_ends_before_an_announced_send_is_named():
    assert_all_name(0, launch.outcomes("ordered", 2, announce_and_return)[1:], "has ended")


def queue_behind_a_third_rank(rank, third_is_busy):
    """Ranks 0 and 1 seem to wait for each other, but rank 1 has first to send to rank 2."""
    peers = world()._peers.with_timeout(0.5)
    if rank == 0:
        peers.send(1, 0, Message())
        peers.receive(1, 0)
    elif rank == 1:
        peers.follow([(2, 0, True), (0, 0, False), (0, 0, True)])
        peers.send(2, 0, Message())
        peers.send(0, 0, peers.receive(0, 0))
    elif third_is_busy:
        peers.while_busy(lambda: time.sleep(1))
        peers.receive(1, 0)
    return rank


@pytest.mark.parametrize("third_is_busy", [True, False], ids=["busy", "ended"])
def test_an_order_held_up_by_a_third_rank_is_no_cycle(third_is_busy):
    assert launch.run("ordered", 3, queue_behind_a_third_rank, third_is_busy) == [0, 1, 2]


@pytest.mark.parametrize("transport", ["gloo", *launch.OTHER_GLOOS])
def test_a_killed_rank_is_named_at_once(transport):
    with launch.Workers(transport, 3) as workers:
        *errors, killed = workers.call(last_rank_does, get_killed)
        assert killed == launch.Died(2)
        assert_all_name(2, errors, "Rank 2 has died or is cut off")
        assert workers.finish([0, 1]) == [0, 0]


@pytest.mark.parametrize("transport", [*launch.PROCESSES, "gloo-ordered"])
def test_a_stopped_rank_is_named_by_all(transport):
    with launch.Workers(transport, 3) as workers:
        errors = workers.call(last_rank_does, get_stopped, TIMEOUT, without=[2])[:2]
        assert_all_name(2, errors, "for 1.5 s: it is stopped, dead or cut off")
        assert "raise `timeout`" in str(errors[0])
        assert workers.finish([0, 1]) == ([1] if transport == "mpi" else [0, 0])


@pytest.mark.parametrize("transport", launch.PROCESSES)
def test_ctrl_c_ends_a_wait_and_tells_the_others(transport):
    errors = launch.outcomes(transport, 2, last_rank_does, get_interrupted, fresh=True)[:1]
    assert_all_name(1, errors, "Rank 1 was interrupted while it waited for rank 0")


def send_last_words(rank):
    if rank == 1:
        world()._peers.send(0, 3, Message([torch.ones(1 << 20)]))


def hear_last_words(rank):
    total = world()._peers.receive(1, 3).tensors[0].sum().item()
    world()._peers.send(1, 3, Message([torch.ones(1 << 20)]))
    world()._peers.flush()
    return total, wait_in_a_chain(rank, 600)


@pytest.mark.parametrize("transport", launch.PROCESSES + launch.OTHER_GLOOS)
def test_a_process_that_exits_fails_only_those_that_wait_for_more(transport):
    with launch.Workers(transport, 2) as workers:
        workers.call(send_last_words)
        workers.dismiss([1])
        total, error = workers.call(hear_last_words, without=[1])[0]
        assert total == 1 << 20
        assert_all_name(1, [error], "Rank 1 has ended while another rank waits for it")
        assert workers.finish() == ([1] if transport == "mpi" else [0, 0])


def sum_ranks(rank, group=None):
    total = torch.full((100_000,), rank + 1)
    (group or world())._peers.all_reduce(total)
    return total.unique().item()


def test_a_cut_link_ends_the_waits_on_both_machines():
    with two_machines() as machines:
        prefixes = machines.prefixes(0, 0, 1)
        with launch.Workers("gloo", 3, prefixes, machines.interface) as workers:
            assert workers.call(sum_ranks) == [6, 6, 6]
            assert workers.call(count_shared_memories) == [2, 2, 1]
            machines.cut()
            *errors, far = workers.call(wait_in_a_chain, TIMEOUT)
            assert_all_name(2, errors, "stopped, dead or cut off")
            assert_all_name(0, [far], "stopped, dead or cut off")
            assert workers.finish() == [0, 0, 0]


def share_and_renew_the_process_group(rank, store):
    totals = [sum_ranks(rank)]
    own = torch.tensor(rank + 1)
    dist.all_reduce(own)
    if rank < 2:
        (dist.send, dist.recv)[rank](own, 1 - rank)
    pair = dist.new_group([1, 2])
    assert rank == 0 or as_group(pair)._peers.world_rank(0) == 1
    totals += [own.item(), sum_ranks(rank, as_group(pair)) if rank else 5]
    dist.barrier()
    del pair
    dist.destroy_process_group()
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=3)
    totals.append(sum_ranks(rank))
    dist.destroy_process_group()
    return totals


def test_the_program_keeps_the_use_of_its_process_group(tmp_path):
    with launch.Workers("gloo", 3) as workers:
        totals = workers.call(share_and_renew_the_process_group, tmp_path / "store")
        assert totals == [[6, 6, 5, 6]] * 3
        assert workers.finish() == [0, 0, 0]
