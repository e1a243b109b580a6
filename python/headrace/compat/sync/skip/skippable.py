"""Declares and checks what layers stash and pop."""

from headrace._skip import Skippable, pop, skippable, stash, verify_skippables

__all__ = ["Skippable", "pop", "skippable", "stash", "verify_skippables"]
