"""Splits a sequence of costs into even runs."""

import itertools
from collections.abc import Sequence

from headrace import _C

__all__ = ["solve"]


def check(length: int, partitions: int) -> None:
    if partitions < 1:
        raise _C.ArgumentError(f"partitions must be a positive integer, not {partitions}.")
    if length < partitions:
        raise _C.ArgumentError(
            f"sequence is shorter than intended partitions ({length} < {partitions}). Ask for "
            "fewer partitions."
        )


def solve(sequence: Sequence[float], partitions: int = 1) -> list[list[float]]:
    """Runs that are not empty, of which the costliest is as cheap as it can be."""
    check(len(sequence), partitions)
    bounds = [0, *_C.balance(sequence, partitions), len(sequence)]
    return [list(sequence[begin:end]) for begin, end in itertools.pairwise(bounds)]
