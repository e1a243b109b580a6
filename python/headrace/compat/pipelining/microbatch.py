"""Splits nested arguments into micro-batches, and merges nested outputs, as their specs say."""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from headrace import ArgumentError

__all__ = ["TensorChunkSpec", "merge_chunks", "split_args_kwargs_into_chunks"]

DEFAULT_CHUNK_DIM = 0


class TensorChunkSpec:
    """A tensor is split, or joined, along this dimension."""

    def __init__(self, split_dim: int) -> None:
        self.split_dim = split_dim

    def __str__(self) -> str:
        return f"TensorChunkSpec({self.split_dim})"

    def __repr__(self) -> str:
        return f"{__name__}.{self}"

    @staticmethod
    def from_tuple(chunk_dims: tuple[Any, ...]) -> Any:
        """A spec for each dimension, however nested. None stands for `_Replicate`."""
        return tree_map(_as_spec, chunk_dims)

    @staticmethod
    def from_dict(chunk_dims: dict[str, Any]) -> Any:
        """As `from_tuple`, for keyword arguments."""
        return tree_map(_as_spec, chunk_dims)


class _Replicate:
    """Every micro-batch has the whole value. The class serves as well as an instance."""


class _CustomReducer:
    """The micro-batches' values are folded into one."""

    def __init__(self, init_value: Any, reduce_fn: Callable[[Any, Any], Any]) -> None:
        self.init_value = init_value
        self.reduce_fn = reduce_fn


class _LossReducer(_CustomReducer):
    pass


sum_reducer = _LossReducer(torch.tensor(0.0), operator.add)


def _as_spec(dim: Any) -> Any:
    if dim is None:
        return _Replicate()
    return TensorChunkSpec(dim) if isinstance(dim, int) else dim


def _is_mask(value: Any) -> bool:
    return isinstance(value, BlockMask)


def _is_replicated(spec: Any) -> bool:
    return spec is None or spec is _Replicate or isinstance(spec, _Replicate)


def _default_spec(value: Any) -> Any:
    def spec_of(leaf: Any) -> Any:
        has_rows = _is_mask(leaf) or (isinstance(leaf, Tensor) and leaf.dim() > 0)
        return TensorChunkSpec(DEFAULT_CHUNK_DIM) if has_rows else _Replicate()

    return tree_map(spec_of, value, is_leaf=_is_mask)


def _spread(spec: Any, value: Any, path: str) -> list[Any]:
    """A spec for each leaf of `value`. One spec may stand for a whole container."""
    if isinstance(spec, Mapping):
        if not isinstance(value, Mapping) or spec.keys() != value.keys():
            raise _mismatch(spec, value, path)
        keys = list(value)
    elif isinstance(spec, (tuple, list)):
        if not isinstance(value, (tuple, list)) or len(spec) != len(value):
            raise _mismatch(spec, value, path)
        keys = list(range(len(value)))
    else:
        return [spec] * len(tree_leaves(value, is_leaf=_is_mask))
    return [each for key in keys for each in _spread(spec[key], value[key], f"{path}[{key!r}]")]


def _mismatch(spec: Any, value: Any, path: str) -> ArgumentError:
    def outline(part: Any) -> str:
        if isinstance(part, Mapping):
            return f"the keys {list(part)}"
        return f"{len(part)} items" if isinstance(part, (tuple, list)) else "one value"

    return ArgumentError(
        f"{path} has {outline(value)}, but its chunk spec has {outline(spec)}. Give a spec "
        "for each."
    )


def _split_dim(leaf: Any, spec: Any) -> int | None:
    """None for what every micro-batch gets whole."""
    if _is_replicated(spec):
        return None
    if not isinstance(spec, TensorChunkSpec):
        raise ArgumentError(f"{spec!r} is no chunk spec. Pass a TensorChunkSpec or _Replicate.")
    if not _is_mask(leaf):
        return spec.split_dim if isinstance(leaf, Tensor) else None
    if spec.split_dim != 0:
        raise ArgumentError(f"A BlockMask cannot be split along dimension {spec.split_dim}. Use 0.")
    return 0 if len(leaf.kv_num_blocks) > 1 else None  # a single row is broadcast


def _shifted(mask_mod: Callable[..., Tensor], first_row: int) -> Callable[..., Tensor]:
    return lambda row, head, query, key: mask_mod(row + first_row, head, query, key)


def _mask_rows(mask: BlockMask, begin: int, end: int) -> BlockMask:
    tables: dict[str, Any] = {
        name: None if (table := getattr(mask, name)) is None else table[begin:end]
        for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
    }
    return BlockMask.from_kv_blocks(
        **tables,
        BLOCK_SIZE=mask.BLOCK_SIZE,
        seq_lengths=mask.seq_lengths,
        mask_mod=_shifted(mask.mask_mod, begin),
    )


def _parts(leaf: Any, dim: int | None, count: int) -> Sequence[Any]:
    if dim is None:
        return [leaf] * count
    if _is_mask(leaf):
        ends = itertools.accumulate(map(len, leaf.kv_num_blocks.tensor_split(count)), initial=0)
        return [_mask_rows(leaf, begin, end) for begin, end in itertools.pairwise(ends)]
    parts: Sequence[Tensor] = leaf.tensor_split(count, dim)
    if leaf.is_leaf and parts[0].requires_grad:
        for part in parts:
            part.retain_grad()  # so that it can stand as a stage's input
    return parts


def split_args_kwargs_into_chunks(
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None,
    chunks: int,
    args_chunk_spec: Sequence[Any] | None = None,
    kwargs_chunk_spec: Mapping[str, Any] | None = None,
) -> tuple[list[tuple[Any, ...]], list[dict[str, Any]]]:
    """The args and the kwargs of each micro-batch: `chunks` of them, or fewer if rows run short.

    Without a spec, tensors are split along dimension 0 and all else is repeated.
    """
    args, kwargs = tuple(args), dict(kwargs or {})
    specs: list[Any] = []
    for name, value, spec in ("args", args, args_chunk_spec), ("kwargs", kwargs, kwargs_chunk_spec):
        specs += _spread(spec if value and spec is not None else _default_spec(value), value, name)
    leaves, structure = tree_flatten((args, kwargs), is_leaf=_is_mask)
    splits = [(leaf, _split_dim(leaf, spec)) for leaf, spec in zip(leaves, specs, strict=True)]
    count = min([chunks, *(leaf.shape[dim] for leaf, dim in splits if dim is not None)])
    if count < 1:
        raise ArgumentError(
            f"split_args_kwargs_into_chunks: chunks is {chunks}, and that gives no micro-batch. "
            "Pass 1 or more, and tensors with at least one row."
        )
    columns = [_parts(leaf, dim, count) for leaf, dim in splits]
    pairs = [tree_unflatten([column[i] for column in columns], structure) for i in range(count)]
    return [own for own, _ in pairs], [own for _, own in pairs]


def _is_equal(left: Any, right: Any) -> bool:
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        return torch.equal(left, right)
    return bool(left == right)


def _merged(values: Sequence[Any], spec: Any) -> Any:
    if isinstance(spec, _CustomReducer):
        return functools.reduce(spec.reduce_fn, values, spec.init_value)
    if isinstance(spec, TensorChunkSpec) and isinstance(values[0], Tensor):
        return torch.cat(list(values), spec.split_dim)
    for value in values[1:]:
        if not _is_equal(value, values[0]):
            raise ArgumentError(
                f"merge_chunks: one chunk has {values[0]!r} where another has {value!r}. Give that "
                "value a TensorChunkSpec or a reducer, such as sum_reducer."
            )
    return values[0]


def merge_chunks(chunks: Sequence[Any], chunk_spec: Any) -> Any:
    """One value, in the structure of `chunk_spec`. With None, tensors join along dimension 0."""
    if not chunks:
        raise ArgumentError("merge_chunks: there are no chunks. Pass at least one.")
    spec = _default_spec(chunks[0]) if chunk_spec is None else chunk_spec
    specs, structure = tree_flatten(spec)
    rows = [tree_leaves(_in_order_of(spec, chunk)) for chunk in chunks]
    for i, row in enumerate(rows):
        if len(row) != len(specs):
            raise ArgumentError(
                f"merge_chunks: chunk {i} has {len(row)} values, but the spec has {len(specs)}. "
                "Give a spec for each."
            )
    return tree_unflatten(list(map(_merged, zip(*rows, strict=True), specs)), structure)


def _in_order_of(spec: Any, value: Any) -> Any:
    """The leaves of `value`, nested, with those of a dict in the order of the spec's keys."""
    if isinstance(spec, Mapping) and isinstance(value, Mapping) and spec.keys() == value.keys():
        return [_in_order_of(spec[key], value[key]) for key in spec]
    if all(isinstance(each, (tuple, list)) for each in (spec, value)) and len(spec) == len(value):
        return list(map(_in_order_of, spec, value))
    return value
