"""Messages and collectives, the same over every transport."""

import threading
import time
import warnings

import launch
import pytest
import torch

import headrace as hr
from headrace._C import Combine, Message
from headrace._group import world

RANKS = 3
LARGE = 100_000  # elements that travel apart from a frame's head


@pytest.fixture(params=launch.TRANSPORTS + launch.OTHER_GLOOS)
def run(request):
    return lambda function, *args: launch.run(request.param, RANKS, function, *args)


def noise(seed, *shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def specimens():
    small, large = noise(0, 4, 6), noise(1, 400, 300)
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


def pass_specimens(rank):
    peers = world()._peers
    text = bytes(range(256)) * 500
    given = [*specimens(), None, torch.empty(2, 3, device="meta")]
    for message in peers.all_gather(Message(given, text)):
        *tensors, nothing, meta = message.tensors
        assert (message.text, nothing, meta.is_meta, meta.shape) == (text, None, True, (2, 3))
        for got, sent in zip(tensors, given[:-2], strict=True):
            torch.testing.assert_close(got, sent, rtol=0, atol=0)
            assert got.layout != torch.strided or got.stride() == sent.stride()


def test_any_tensor_arrives_with_its_values_and_strides(run):
    run(pass_specimens)


def overwrite_after_flush(rank):
    peers = world()._peers
    if rank == 0:
        tensors = [torch.ones(2), torch.ones(LARGE), torch.ones(LARGE, 4)[:, 0]]
        for peer in range(RANKS):
            peers.send(peer, 5, Message(tensors, may_compact=True))
        peers.flush()
        for tensor in tensors:
            tensor.zero_()
    return [(tensor.min().item(), tensor.stride()) for tensor in peers.receive(0, 5).tensors]


def test_a_receiver_has_its_own_compact_copy(run):
    assert run(overwrite_after_flush) == [[(1, (1,))] * 3] * RANKS


def receive_by_tag(rank):
    peers = world()._peers
    for number in range(100 if rank == 0 else 0):
        peers.send(1, number % 2, Message([torch.zeros(LARGE * (number % 7 == 0))], str(number)))
    return [int(peers.receive(0, tag).text) for tag in (1, 0) for _ in range(50 * (rank == 1))]


def test_messages_of_a_tag_keep_their_order(run):
    assert run(receive_by_tag)[1] == [*range(1, 100, 2), *range(0, 100, 2)]


def gather_errors(rank):
    with warnings.catch_warnings(action="ignore"):
        nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    given = [Message(), Message(error="no data"), Message([nested])][rank]
    errors = []
    for message in world()._peers.all_gather(given)[1:] if rank == 0 else []:
        with pytest.raises(hr.RankError) as caught:
            message.check()
        errors.append((caught.value.rank, str(caught.value)))
    if rank > 0:
        world()._peers.all_gather(given)
    return errors


def test_an_error_arrives_with_its_rank_and_breaks_nothing(run):
    stated, unsendable = run(gather_errors)[0]
    assert stated == (1, "Rank 1 failed: no data")
    assert unsendable[0] == 2
    assert "cannot pass between ranks" in unsendable[1]


def exchange_and_broadcast(rank):
    peers = world()._peers
    got = peers.all_to_all([Message(text=f"{rank}>{peer}") for peer in range(RANKS)])
    told = peers.broadcast(1, Message([torch.full((LARGE,), rank)]))
    return [message.text.decode() for message in got], told.tensors[0].unique().tolist()


def test_all_to_all_and_broadcast(run):
    expected = [([f"{peer}>{rank}" for peer in range(RANKS)], [1]) for rank in range(RANKS)]
    assert run(exchange_and_broadcast) == expected


REFERENCES = {
    "sum": torch.add,
    "product": torch.mul,
    "minimum": torch.minimum,
    "maximum": torch.maximum,
}


def reduce_everything(rank):
    for name, combine in REFERENCES.items():
        for shape in [(), (0,), (3, 5), (LARGE // 100 + 1, 100)]:
            for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.bool):
                terms = [noise(seed, *shape, dtype=dtype) for seed in range(RANKS)]
                own = terms[rank].clone() if rank else terms[0].t().contiguous().t().clone()
                world()._peers.all_reduce(own, Combine.__members__[name])
                first = terms[0].float() if dtype.is_floating_point else terms[0]
                wide = [term.to(first.dtype) for term in terms]
                assert torch.equal(own, combine(combine(*wide[:2]), wide[2]).to(dtype))


def test_all_reduce_gives_the_bits_of_a_fold_in_rank_order(run):
    run(reduce_everything)


def reduce_unlike(rank):
    with pytest.raises(hr.ArgumentError) as caught:
        world()._peers.all_reduce(torch.ones(LARGE if rank == 2 else 4))
    return str(caught.value)


def test_all_reduce_refuses_unlike_tensors_on_every_rank(run):
    message = (
        "all_reduce: rank 0 asks for the sum of f32[4], but rank 2 for the sum of f32[100000]."
    )
    assert run(reduce_unlike) == [message] * RANKS


def reduce_in_pairs_at_once(rank):
    def count_up(pair):
        peers = world_here.subgroup(pair)._peers
        for step in range(20):
            total = torch.full((LARGE if step % 5 == 0 else 2,), step + rank)
            peers.all_reduce(total)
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


def send_around_a_ring(rank, announced):
    peers = world()._peers if announced else world()._peers.with_timeout(0.3)
    ring = [(each, (each + 1) % RANKS) for each in range(RANKS)]
    order = [
        (a + b - rank, 7, a == rank) for a, b in ring + [(b, a) for a, b in ring] if rank in (a, b)
    ]
    if announced:
        peers.follow(order)
    others = [peer for peer in range(RANKS) if peer != rank]
    for peer in others:
        peers.send(peer, 7, Message([torch.full((LARGE,), rank)]))
    return [peers.receive(peer, 7).tensors[0][-1].item() for peer in others]


def test_all_may_send_first_if_they_follow_an_order(run):
    assert run(send_around_a_ring, True) == [[1, 2], [0, 2], [0, 1]]


@pytest.mark.parametrize("transport", ["ordered", "gloo-ordered"])
def test_without_an_order_that_deadlocks_an_ordered_transport(transport):
    for error in launch.outcomes(transport, RANKS, send_around_a_ring, False):
        assert isinstance(error, hr.RankError)
        assert "The ranks wait for each other" in str(error)


def raise_alarm(rank):
    peers = world()._peers
    if rank == 2:
        world().subgroup([2])._peers.raise_alarm(41)
    while not peers.is_alarmed(41):
        time.sleep(0.001)
    return peers.is_alarmed(42)


def test_an_alarm_reaches_every_rank_that_does_not_wait(run):
    assert run(raise_alarm) == [False] * RANKS


def work_past_the_timeout(rank):
    peers = world()._peers
    peers.all_gather(Message())
    peers = peers.with_timeout(1)
    if rank == 0:
        peers.while_busy(lambda: time.sleep(1.6))
    else:
        peers.receive(rank - 1, 0)
    if rank < RANKS - 1:
        peers.send(rank + 1, 0, Message())
    return rank


def test_ranks_wait_past_the_timeout_behind_a_busy_one(run):
    assert run(work_past_the_timeout) == [0, 1, 2]


def broadcast_to_a_late_rank(rank, has_asked):
    if rank == 1:
        time.sleep(0.1)
        has_asked.set()
    world()._peers.broadcast(0, Message())
    return has_asked.is_set()


def test_an_ordered_collective_leaves_no_send_for_the_programs_own_to_overtake():
    assert launch.run("ordered", 2, broadcast_to_a_late_rank, threading.Event()) == [True, True]
