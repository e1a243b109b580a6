"""View rules: each output dimension of an operator, in terms of its input's dimensions."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from headrace import _C

__all__ = [
    "Broadcast",
    "Dim",
    "Flatten",
    "InputDim",
    "Repeat",
    "Singleton",
    "Split",
    "dim_map",
    "view_groups",
]


@dataclass(frozen=True)
class InputDim:
    """That dimension of the input, as it is."""

    input_dim: int


@dataclass(frozen=True)
class Singleton:
    """A new dimension of size 1."""


@dataclass(frozen=True)
class Broadcast:
    """A dimension of size 1, expanded."""

    dim: "Dim"
    dim_size: int


@dataclass(frozen=True)
class Repeat:
    """A dimension, several times over."""

    input_dim: "Dim"
    times: int


@dataclass(frozen=True)
class Flatten:
    """Several dimensions as one."""

    input_dims: "Sequence[Dim]"

    def __post_init__(self) -> None:
        object.__setattr__(self, "input_dims", tuple(self.input_dims))


@dataclass(frozen=True)
class Split:
    """Member `split_id` of the dimensions that `input_dim` unflattens to."""

    input_dim: "Dim"
    group_shape: Sequence[int]
    split_id: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "group_shape", tuple(self.group_shape))


Dim: TypeAlias = InputDim | Singleton | Broadcast | Repeat | Flatten | Split

_KEYWORDS: dict[str, tuple[str, ...]] = {
    "broadcast_to": ("size",),
    "expand": ("size",),
    "flatten": ("start_dim", "end_dim"),
    "movedim": ("source", "destination"),
    "permute": ("dims",),
    "repeat": ("repeats",),
    "reshape": ("shape",),
    "squeeze": ("dim",),
    "tile": ("dims",),
    "transpose": ("dim0", "dim1"),
    "unsqueeze": ("dim",),
    "view": ("size",),
}


def view_groups(from_shape: Sequence[int], to_shape: Sequence[int]) -> tuple[Dim, ...]:
    """A reshape: dimensions are grouped from the left until both sides' products agree.

    Those of size 1 drop out, and one size may be -1. An impossible shape raises `ValueError`.
    """
    return _dims(_C.view_groups(_numbers(from_shape), _numbers(to_shape)))


def dim_map(
    op_name: str, shape: Sequence[int], *args: int | Sequence[int], **kwargs: int | Sequence[int]
) -> tuple[Dim, ...]:
    """The rule of a view operator, which takes these arguments after a tensor of that shape."""
    if op_name == "flatten" and not args:
        kwargs.setdefault("start_dim", 0)
    names = _KEYWORDS.get(op_name, ())
    following = names[len(args) : len(args) + len(kwargs)]
    if set(following) != set(kwargs):
        raise TypeError(
            f"dim_map: {op_name} takes ({', '.join(names)}), but got {len(args)} by position "
            f"and {', '.join(kwargs)} by keyword."
        )
    given = (*args, *(kwargs[name] for name in following))
    return _dims(_C.dim_map(op_name, _numbers(shape), [_numbers(each) for each in given]))


def _numbers(value: int | Sequence[int]) -> list[int]:
    return [operator.index(each) for each in (value if isinstance(value, Iterable) else [value])]


def _dims(described: list[Any]) -> tuple[Dim, ...]:
    return tuple(_dim(kind, _dims(inputs), *rest) for kind, inputs, *rest in described)


def _dim(kind: int, inputs: tuple[Dim, ...], number: int, group_shape: list[int]) -> Dim:
    first = inputs[0] if inputs else Singleton()
    kinds: tuple[Dim, ...] = (
        InputDim(number),
        Singleton(),
        Broadcast(first, number),
        Repeat(first, number),
        Flatten(inputs),
        Split(first, group_shape, number),
    )
    return kinds[kind]
