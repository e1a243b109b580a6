"""Skip connections between the layers of a `Pipe`."""

from headrace.compat.sync.skip.namespace import Namespace
from headrace.compat.sync.skip.skippable import pop, skippable, stash, verify_skippables

__all__ = ["Namespace", "pop", "skippable", "stash", "verify_skippables"]
