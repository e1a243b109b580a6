"""Finds and replaces the tensors in nested arguments and outputs."""

import copy
import dataclasses
import enum
import io
import itertools
import numbers
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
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


def _replace(
    value: Any,
    is_replaced: Callable[[Any], bool],
    take: Callable[[Any], Any],
    parents: tuple[int, ...] = (),
    copies: list[tuple[Any, Any]] | None = None,
) -> Any:
    if is_replaced(value):
        result = take(value)
    else:
        old = (None if id(value) in parents else _children(value)) or {}
        inner = (*parents, id(value))
        new = {key: _replace(child, is_replaced, take, inner, copies) for key, child in old.items()}
        if all(new[key] is old[key] for key in old):
            return value
        result = _with_children(value, new)
    if copies is not None:
        copies.append((value, result))
    return result


def with_tensors(
    value: Any, tensors: Iterable[Tensor], copies: list[tuple[Any, Any]] | None = None
) -> Any:
    """A copy of `value` that holds `tensors`, in the order of `tensors_in`.

    `copies` gets each part that it has replaced, with its copy.
    """
    rest = iter(tensors)
    return _replace(value, lambda each: isinstance(each, Tensor), lambda _: next(rest), (), copies)


def with_parts(value: Any, parts: Mapping[int, Any]) -> Any:
    """A copy of `value` in which those parts stand in for the ones with their ids."""
    return _replace(value, lambda each: id(each) in parts, lambda each: parts[id(each)])


def refill(container: list[Any] | dict[Any, Any] | set[Any], items: Iterable[Any]) -> None:
    container.clear()
    if isinstance(container, list):
        container.extend(items)
    else:
        container.update(items)


def _set_children(value: Any, children: dict[Any, Any]) -> None:
    if isinstance(value, (list, dict)):
        refill(value, children.values() if isinstance(value, list) else children.items())
        return
    for key in (_children(value) or {}).keys() - children.keys():
        object.__delattr__(value, key)
    for key, child in children.items():
        object.__setattr__(value, key, child)


class Substitute:
    """`with_tensors`, for code that may change the containers, as a model does a cache."""

    def __init__(self, value: Any, tensors: Iterable[Tensor]) -> None:
        self._copies: list[tuple[Any, Any]] = []
        self.value = with_tensors(value, tensors, self._copies)

    def write_back(self) -> list[Callable[[], None]]:
        """Makes those changes in the original. Returns what undoes each."""
        originals = {id(copied): original for original, copied in self._copies}
        undoers: list[Callable[[], None]] = []
        for original, copied in self._copies:
            if isinstance(original, (Tensor, tuple)):
                continue
            old = dict(_children(original) or {})
            new = {key: originals.get(id(v), v) for key, v in (_children(copied) or {}).items()}
            if old.keys() != new.keys() or any(new[key] is not old[key] for key in old):
                _set_children(original, new)
                undoers.append(partial(_set_children, original, old))
        return undoers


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
