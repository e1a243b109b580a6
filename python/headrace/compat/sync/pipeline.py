"""The order in which a `Pipe`'s forward passes run."""

from collections.abc import Iterator

from headrace import _C


def _clock_cycles(m: int, n: int) -> Iterator[list[tuple[int, int]]]:
    """Each tick's (micro-batch, partition) pairs, for m micro-batches and n partitions."""
    return iter(_C.clock_cycles(m, n))
