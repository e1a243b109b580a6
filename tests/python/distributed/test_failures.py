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
from ranks_support import barrier, everyone, receive, send

import headrace as hr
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
    with pytest.raises(hr.RankError) as first:
        receive((rank + 1) % world().size, timeout=timeout)
    with pytest.raises(hr.RankError) as later:
        barrier()
    assert str(later.value) == str(first.value)
    return first.value


def last_rank_does(rank, deed, timeout=600):
    barrier()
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
            everyone().send(torch.empty(0), 0)
        except hr.RankError as error:
            return error


def throw():
    raise KeyError("mine")


def get_interrupted():
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        receive(0)


@pytest.mark.parametrize("transport", launch.TRANSPORTS)
def test_a_stuck_rank_is_named_by_all(transport):
    errors = launch.outcomes(transport, 3, last_rank_does, get_stuck, TIMEOUT)
    assert_all_name(2, errors, "Rank 2 is alive, but has sent nothing for 1.5 s")
    assert "raise `timeout`" in str(errors[0])


def meet_and_wait_in_a_ring(rank):
    barrier()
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


def reduce_without_the_last_rank(rank, deed, timeout):
    barrier()
    if rank == 2:
        return deed()
    ranks = everyone(timeout)
    with pytest.raises(hr.RankError) as caught:
        ranks.wait(ranks.all_reduce(torch.ones(100_000)))
    return caught.value


@pytest.mark.parametrize(
    ("deed", "timeout", "text"),
    [
        (get_killed, 600, "has died or is cut off"),
        (get_stopped, TIMEOUT, "it is stopped, dead or cut off"),
        (get_stuck, TIMEOUT, "is alive, but has sent nothing"),
    ],
)
def test_the_rank_that_holds_up_one_of_gloos_own_collectives_is_named(deed, timeout, text):
    with launch.Workers("gloo-plain", 3) as workers:
        errors = workers.call(reduce_without_the_last_rank, deed, timeout, without=[2])[:2]
        assert_all_name(2, errors, text)
        assert workers.finish([0, 1]) == [0, 0]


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
    barrier()
    if rank == 1:
        return send(torch.ones(1 << 20), 0)
    return receive(1, 1 << 20).sum().item()


@pytest.mark.parametrize("transport", launch.PROCESSES + launch.OTHER_GLOOS)
def test_a_process_that_exits_fails_only_those_that_wait_for_more(transport):
    with launch.Workers(transport, 2) as workers:
        assert workers.call(send_last_words)[0] == 1 << 20
        workers.dismiss([1])
        error = workers.call(wait_in_a_chain, 600, without=[1])[0]
        assert_all_name(1, [error], "Rank 1 has ended while another rank waits for it")
        assert workers.finish() == ([1] if transport == "mpi" else [0, 0])


def sum_ranks(rank, group=None):
    total = torch.full((100_000,), rank + 1.0)
    ranks = (group or world())._communicator
    ranks.wait(ranks.all_reduce(total))
    return total.unique().item()


def test_a_cut_link_ends_the_waits_on_both_machines():
    with two_machines() as machines:
        prefixes = machines.prefixes(0, 0, 1)
        with launch.Workers("gloo", 3, prefixes, machines.interface) as workers:
            assert workers.call(sum_ranks) == [6, 6, 6]
            assert workers.call(count_shared_memories) == [0, 0, 0]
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
    assert rank == 0 or as_group(pair)._communicator.world_rank(0) == 1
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
