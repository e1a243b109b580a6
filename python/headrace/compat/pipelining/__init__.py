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
from headrace.compat.pipelining.schedules import (
    Schedule1F1B,
    ScheduleDualPipeV,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
    ScheduleInterleavedZeroBubble,
    ScheduleLoopedBFS,
    ScheduleZBVZeroBubble,
)
from headrace.compat.pipelining.stage import PipelineStage, build_stage

__all__ = [
    "ArgsChunkSpec",
    "KwargsChunkSpec",
    "Pipe",
    "PipelineStage",
    "Schedule1F1B",
    "ScheduleDualPipeV",
    "ScheduleGPipe",
    "ScheduleInterleaved1F1B",
    "ScheduleInterleavedZeroBubble",
    "ScheduleLoopedBFS",
    "ScheduleZBVZeroBubble",
    "SplitPoint",
    "annotate_split_points",
    "build_stage",
    "pipe_split",
    "pipeline",
]
