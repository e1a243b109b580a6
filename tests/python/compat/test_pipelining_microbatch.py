"""Splitting and merging, beside PyTorch's own."""

import pytest
import torch
from support import rows
from torch.nn.attention.flex_attention import create_block_mask, create_mask

from headrace.compat.pipelining import microbatch as ours

theirs = pytest.importorskip("torch.distributed.pipelining.microbatch")

SPLITS = {
    "default": lambda m: ((rows(10), [rows(7), 3]), {"y": rows(20), "flag": None}, 4),
    "few rows": lambda m: ((rows(8),), {"y": rows(3)}, 4),
    "only keywords": lambda m: ((), {"y": rows(3)}, 4),
    "no tensor": lambda m: ((1, 2), None, 3),
    "specs": lambda m: (
        (rows(), (rows(), rows())),
        {"y": rows(), "z": rows()},
        3,
        m.TensorChunkSpec.from_tuple((1, (0, -1))),
        m.TensorChunkSpec.from_dict({"y": 0}) | {"z": m._Replicate},
    ),
    "replicated": lambda m: ((rows(), rows()), {}, 2, (m._Replicate(), m.TensorChunkSpec(0))),
}

MERGES = {
    "default": lambda m: ([{"a": rows(i), "b": (rows(2),)} for i in (3, 1)], None),
    "specs": lambda m: (
        [(rows(), rows().sum(), 7) for _ in range(3)],
        (m.TensorChunkSpec(1), m.sum_reducer, m._Replicate),
    ),
    "the spec's structure": lambda m: ([rows(), rows()], (m.TensorChunkSpec(0),)),
    "custom": lambda m: ([2, 3, 4], m._CustomReducer(1, lambda a, b: a * b)),
}


def both(function, arguments):
    for module in ours, theirs:
        torch.manual_seed(0)
        yield getattr(module, function)(*arguments(module))


@pytest.mark.parametrize("case", SPLITS)
def test_splitting(case):
    actual, expected = both("split_args_kwargs_into_chunks", SPLITS[case])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert {type(args) for args in actual[0]} == {tuple}


@pytest.mark.parametrize("case", MERGES)
def test_merging(case):
    torch.testing.assert_close(*both("merge_chunks", MERGES[case]), rtol=0, atol=0)


def test_specs_go_by_key_and_not_by_order():
    kwargs = {"a": rows(4), "b": rows(4)}
    spec = ours.TensorChunkSpec.from_dict({"b": 1, "a": 0})
    _, chunks = ours.split_args_kwargs_into_chunks((), kwargs, 2, None, spec)
    assert (chunks[0]["a"].shape, chunks[0]["b"].shape) == ((2, 6), (4, 3))
    torch.testing.assert_close(ours.merge_chunks(chunks, spec), kwargs)


def test_the_chunks_of_a_leaf_keep_their_gradients():
    x = rows().requires_grad_()
    ((first,), _), _ = ours.split_args_kwargs_into_chunks((x,), None, 2)
    first.sum().backward()
    assert torch.equal(first.grad, x.grad[:4])


@pytest.mark.parametrize("batch", [1, 5])
def test_block_masks(batch):
    mask = create_block_mask(lambda b, h, q, k: q + 64 * b >= k, batch, 1, 256, 256, device="cpu")
    actual, expected = both("split_args_kwargs_into_chunks", lambda m: ((rows(5), mask), None, 3))
    for (_, own), (_, other) in zip(actual[0], expected[0], strict=True):
        assert torch.equal(own.to_dense(), other.to_dense())
        dense = [create_mask(each.mask_mod, *each.shape, device="cpu") for each in (own, other)]
        assert torch.equal(*dense)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ours.split_args_kwargs_into_chunks((rows(),), None, 0), "chunks is 0"),
        (lambda: ours.split_args_kwargs_into_chunks((rows(),), None, 2, (0,)), "no chunk spec"),
        (lambda: ours.split_args_kwargs_into_chunks((1, 2), None, 2, (None,)), "args has 2 items"),
        (lambda: ours.merge_chunks([], None), "no chunks"),
        (lambda: ours.merge_chunks([(1, 2)], (None,)), "chunk 0 has 2 values"),
        (lambda: ours.merge_chunks([rows().sum(), rows().sum()], None), "sum_reducer"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(ValueError, match=words):
        call()
