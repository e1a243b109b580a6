"""Finds the ranks that this program runs on."""

from collections.abc import Callable
from typing import Any, TypeVar

from headrace import _C

Result = TypeVar("Result")


def spawn(ranks: int, main: Callable[[int], Result]) -> list[Result]:
    """Runs `main(rank)` on that many threads, with all of them as its world, and lists the results.

    If a rank raises, those that wait for it raise `RankError`, and `spawn` raises the original.
    """
    return _C.spawn(ranks, main)


def as_group(group: Any) -> _C.Group:
    """Our group for one of ours or of `torch.distributed`."""
    if isinstance(group, _C.Group):
        return group
    raise _C.ArgumentError(f"group must be a ProcessGroup, not {type(group).__name__}.")


def world() -> _C.Group | None:
    """The ranks of `spawn`, else those of the launcher, else nothing."""
    return _C.spawned_group() or _C.launched_group()
