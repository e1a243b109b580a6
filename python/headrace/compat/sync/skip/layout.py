"""Which partition sends which stashed tensor to which."""

from headrace._C import SkipLayout
from headrace._skip import inspect_skip_layout

__all__ = ["SkipLayout", "inspect_skip_layout"]
