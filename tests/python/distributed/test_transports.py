"""Messages and collectives, the same over every transport."""

import threading
import time
import warnings

import launch
import pytest
import torch
from ranks_support import barrier, everyone, receive, send

import headrace as hr
from headrace._C import Message, Reduction
from headrace._group import world

RANKS = 3
LARGE = 300_000  # elements that travel apart from a record


@pytest.fixture(params=launch.TRANSPORTS + launch.OTHER_GLOOS)
def run(request):
    return lambda function, *args: launch.run(request.param, RANKS, function, *args)


def noise(seed, *shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def specimens():
    small, large = noise(0, 4, 6), noise(1, 1000, 300)
    with warnings.catch_warnings(action="ignore"):
        compressed = [small.relu().to_sparse_csr(), small.to_sparse_bsc((2, 2))]
    return [
        *[small, large, small.t(), large.t(), small[1:, ::2], large[5:, ::3]],
        *[small[0].expand(5, 6), torch.tensor(3), torch.empty(0, 3), small > 0],
        *[small.bfloat16(), large.double(), torch.complex(small, -small).conj()],
        *[small.clone().requires_grad_(), small.relu().to_sparse(), large.to_sparse(1)],
        *compressed,
        *[noise(seed, 3000) for seed in range(20)],
    ]


def pass_specimens(rank, count):
    text = bytes(range(256)) * 500
    given = [*specimens(), None, torch.empty(2, 3, device="meta")]
    for message in everyone().exchange([Message(given, text)] * count):
        *tensors, nothing, meta = message.tensors
        assert (message.text, nothing, meta.is_meta, meta.shape) == (text, None, True, (2, 3))
        for got, sent in zip(tensors, given[:-2], strict=True):
            torch.testing.assert_close(got, sent, rtol=0, atol=0)
            assert got.layout != torch.strided or got.stride() == sent.stride()


@pytest.mark.parametrize("count", [1, RANKS], ids=["for all", "for each"])
def test_any_tensor_arrives_with_its_values_and_strides(run, count):
    run(pass_specimens, count)


def overwrite_afterwards(rank):
    tensors = [torch.ones(2), torch.ones(LARGE), torch.ones(LARGE, 4)[:, 0]]
    heard = everyone().exchange([Message(tensors, may_compact=True)])[rank - 1].tensors
    for tensor in tensors:
        tensor.zero_()
    barrier()
    return [(tensor.min().item(), tensor.stride()) for tensor in heard]


def test_a_receiver_has_its_own_compact_copy(run):
    assert run(overwrite_afterwards) == [[(1, (1,))] * 3] * RANKS


def send_many(rank):
    barrier()
    ranks, sizes = everyone(), [LARGE if number % 7 == 0 else 1 for number in range(100)]
    if rank == 0:
        tensors = (torch.full((size,), float(number)) for number, size in enumerate(sizes))
        for request in [ranks.send(tensor, 1) for tensor in tensors]:
            ranks.wait(request)
    return [receive(0, size)[-1].item() for size in sizes if rank == 1]


def test_sends_keep_their_order(run):
    assert run(send_many)[1] == [*range(100)]


def gather_errors(rank):
    with warnings.catch_warnings(action="ignore"):
        nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    given = [Message(), Message(error="no data"), Message([nested])][rank]
    errors = []
    for message in everyone().exchange([given])[1:] if rank == 0 else []:
        with pytest.raises(hr.RankError) as caught:
            message.check()
        errors.append((caught.value.rank, str(caught.value)))
    if rank > 0:
        everyone().exchange([given])
    return errors


def test_an_error_arrives_with_its_rank_and_breaks_nothing(run):
    stated, unsendable = run(gather_errors)[0]
    assert stated == (1, "Rank 1 failed: no data")
    assert unsendable[0] == 2
    assert "cannot pass between ranks" in unsendable[1]


def exchange_unlike(rank):
    """The first has one message for all, and the others one for each."""
    each = [Message([torch.full((LARGE,), peer)], f"{rank}>{peer}") for peer in range(RANKS)]
    heard = everyone().exchange(each if rank else each[2:])
    return [(message.text.decode(), message.tensors[0].unique().item()) for message in heard]


def test_ranks_may_differ_in_how_they_exchange(run):
    expected = [[("0>2", 2), (f"1>{rank}", rank), (f"2>{rank}", rank)] for rank in range(RANKS)]
    assert run(exchange_unlike) == expected


def send_unevenly(rank):
    given, taken = [rank * peer for peer in range(RANKS)], [peer * rank for peer in range(RANKS)]
    received, ranks = torch.empty(sum(taken)), everyone()
    ranks.wait(ranks.all_to_all(received, torch.full((sum(given),), rank + 0.0), taken, given))
    return received.tolist()


def test_all_to_all(run):
    assert run(send_unevenly) == [[], [1, 2, 2], [1, 1, 2, 2, 2, 2]]


REFERENCES = {
    "sum": torch.add,
    "product": torch.mul,
    "minimum": torch.minimum,
    "maximum": torch.maximum,
}


def reduce_everything(rank):
    ranks, results = everyone(), []
    for name, combine in REFERENCES.items():
        for count in (0, 15, LARGE // 10 + 1):
            for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.bool):
                terms = [noise(seed, count, dtype=dtype) for seed in range(RANKS)]
                own = terms[rank].clone()
                ranks.wait(ranks.all_reduce(own, Reduction.__members__[name]))
                wide = [term.float() if dtype.is_floating_point else term for term in terms]
                torch.testing.assert_close(own, combine(combine(*wide[:2]), wide[2]).to(dtype))
                results.append(own.view(torch.uint8).numpy().tobytes())
    return results


def test_all_reduce_gives_all_ranks_the_same_bits(run):
    first, *others = run(reduce_everything)
    assert all(each == first for each in others)


def reduce_in_pairs_at_once(rank):
    def count_up(pair):
        peers = world_here.subgroup(pair)._communicator
        for step in range(20):
            total = torch.full((LARGE if step % 5 == 0 else 2,), step + rank + 0.0)
            peers.wait(peers.all_reduce(total))
            right.append(total.unique().tolist() == [2 * step + sum(pair)])

    world_here, right = world(), []
    pairs = [pair for pair in ([1, 0], [1, 2], [2, 0]) if rank in pair]
    threads = [threading.Thread(target=count_up, args=(pair,)) for pair in pairs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return right


def test_subgroups_work_at_once_on_different_threads(run):
    assert run(reduce_in_pairs_at_once) == [[True] * 40] * RANKS


def send_around_a_ring(rank):
    send(torch.ones(LARGE), (rank + 1) % RANKS, timeout=0.5)


@pytest.mark.parametrize("transport", ["ordered", "gloo-ordered"])
def test_sends_that_wait_for_each_other_are_an_error(transport):
    for error in launch.outcomes(transport, RANKS, send_around_a_ring):
        assert isinstance(error, hr.RankError)
        assert "The ranks wait for each other" in str(error)


def raise_alarms(rank):
    for occasion in range(100, 170):
        if rank == 2:
            world().subgroup([2])._communicator.raise_alarm(occasion)
        while not everyone().is_alarmed(occasion):
            time.sleep(0.001)
        barrier()
    return everyone().is_alarmed(42)


def test_an_alarm_reaches_every_rank_that_does_not_wait(run):
    assert run(raise_alarms) == [False] * RANKS


def work_past_the_timeout(rank):
    barrier()
    if rank == 0:
        everyone().while_busy(lambda: time.sleep(1.6))
    else:
        receive(rank - 1, timeout=1)
    if rank < RANKS - 1:
        send(torch.ones(1), rank + 1)
    return rank


def test_ranks_wait_past_the_timeout_behind_a_busy_one(run):
    assert run(work_past_the_timeout) == [0, 1, 2]
