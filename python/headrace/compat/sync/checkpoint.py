"""Tells a layer which of a checkpointed micro-batch's two runs it is in."""

from headrace._C import is_checkpointing, is_recomputing

__all__ = ["is_checkpointing", "is_recomputing"]
