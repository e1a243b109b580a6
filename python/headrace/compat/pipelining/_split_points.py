"""Markers that are set from outside a model, around its submodules' `forward`."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from typing import Any, NamedTuple

from torch import nn

from headrace import _C, ArgumentError


class SplitPoint(Enum):
    """Whether a stage ends just before a submodule runs, or just after."""

    BEGINNING = 1
    END = 2


class Marker(NamedTuple):
    module: nn.Module
    point: SplitPoint
    name: str = ""  # as `_C.mark` takes it: none for a split


def markers_for(model: nn.Module, spec: Mapping[str, SplitPoint]) -> list[Marker]:
    for name, point in spec.items():
        if not isinstance(point, SplitPoint):
            raise ArgumentError(
                f"The split point of {name!r} is {point!r}. Pass SplitPoint.BEGINNING or "
                "SplitPoint.END."
            )
    return [Marker(model.get_submodule(name), point) for name, point in spec.items()]


def _marked_forward(
    forward: Callable[..., Any], point: SplitPoint, name: str, /, *args: Any, **kwargs: Any
) -> Any:
    if point is SplitPoint.BEGINNING:
        _C.mark(name)
    output = forward(*args, **kwargs)
    if point is SplitPoint.END:
        _C.mark(name)
    return output


def _set(marker: Marker) -> None:
    """Not as a hook, which a direct call of `forward` would miss."""
    forward = marker.module.forward
    marked = functools.partial(_marked_forward, forward, marker.point, marker.name)
    vars(marked)["__wrapped__"] = forward  # for its signature
    vars(marker.module)["forward"] = marked


def annotate_split_points(mod: nn.Module, spec: Mapping[str, SplitPoint]) -> None:
    """Puts a `pipe_split()` at each of these submodules, for good."""
    for marker in markers_for(mod, spec):
        _set(marker)


@contextmanager
def marking(markers: Iterable[Marker]) -> Iterator[None]:
    """Sets them for a while. A module's later markers go around its earlier ones."""
    replaced = []
    try:
        for marker in markers:
            replaced.append((vars(marker.module), vars(marker.module).get("forward")))
            _set(marker)
        yield
    finally:
        for members, forward in reversed(replaced):
            members.pop("forward", None)
            if forward is not None:
                members["forward"] = forward
