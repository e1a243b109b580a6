"""Stands in for `torch.distributed.pipelining`. docs/migrating.md lists the differences."""

from headrace.compat.pipelining._IR import (
    ArgsChunkSpec,
    KwargsChunkSpec,
    Pipe,
    SplitPoint,
    annotate_split_points,
    pipe_split,
    pipeline,
)

__all__ = [
    "ArgsChunkSpec",
    "KwargsChunkSpec",
    "Pipe",
    "SplitPoint",
    "annotate_split_points",
    "pipe_split",
    "pipeline",
]
