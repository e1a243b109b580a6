"""Stands in for `torch.distributed.pipeline.sync`. docs/migrating.md lists the differences."""

from headrace.compat.sync.checkpoint import is_checkpointing, is_recomputing
from headrace.compat.sync.microbatch import NoChunk
from headrace.compat.sync.pipe import Pipe, WithDevice

__all__ = ["NoChunk", "Pipe", "WithDevice", "is_checkpointing", "is_recomputing"]
