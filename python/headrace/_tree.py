"""Finds and replaces the tensors in nested arguments and outputs."""

import copy
import dataclasses
import enum
import io
import itertools
import numbers
import pickle
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

SCALARS = (
    type(None),
    numbers.Number,
    str,
    bytes,
    enum.Enum,
    torch.dtype,
    torch.device,
    slice,
    range,
)
_HOLE = torch.empty(0)


def _children(value: Any) -> dict[Any, Any] | None:
    """By index, key or attribute name. None for what is not looked into."""
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return dict(value.items())
    if isinstance(value, (Tensor, ModuleType, *SCALARS)) or callable(value):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return getattr(value, "__dict__", None)


def _with_children(value: Any, children: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        make = getattr(value, "_make", type(value))
        return make(list(children.values()))
    result = copy.copy(value)
    for key, child in children.items():
        if isinstance(value, (list, dict)):
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result


def walk(
    value: Any, path: str = "", parents: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any, bool]]:
    """Yields the path of each part, the part, and whether it is a leaf."""
    children = None if id(value) in parents else _children(value)
    yield path, value, children is None
    for key, child in (children or {}).items():
        yield from walk(child, f"{path}[{key!r}]", (*parents, id(value)))


def tensors_in(value: Any) -> list[Tensor]:
    return [part for _, part, _ in walk(value) if isinstance(part, Tensor)]


def _replace(value: Any, take: Callable[[], Tensor], parents: tuple[int, ...]) -> Any:
    if isinstance(value, Tensor):
        return take()
    old = (None if id(value) in parents else _children(value)) or {}
    new = {key: _replace(child, take, (*parents, id(value))) for key, child in old.items()}
    return value if all(new[key] is old[key] for key in old) else _with_children(value, new)


def with_tensors(value: Any, tensors: Iterable[Tensor]) -> Any:
    """A copy of `value` that holds `tensors`, in the order of `tensors_in`."""
    return _replace(value, iter(tensors).__next__, ())


def take_apart(value: Any) -> tuple[list[Tensor], Any]:
    """Its tensors, and a copy that holds none of them, for `with_tensors`."""
    return tensors_in(value), with_tensors(value, itertools.repeat(_HOLE))


class _Writer(pickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        return 0 if value is _HOLE else None


class _Reader(pickle.Unpickler):
    def persistent_load(self, _: Any) -> Tensor:
        return _HOLE


def write_structure(structure: Any) -> bytes:
    """For another rank, what `take_apart` has left."""
    buffer = io.BytesIO()
    try:
        _Writer(buffer).dump(structure)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"Pipeline: a stage's output cannot go to another process: {error}. Return tensors and "
            "plain data, in containers or in classes at the top level of a module."
        ) from error
    return buffer.getvalue()


def read_structure(written: bytes) -> Any:
    return _Reader(io.BytesIO(written)).load()
