"""Spares eager layers a run on other rows where their code cannot tell how many there are."""

import dis
import functools
import sys
from collections.abc import Mapping
from types import CodeType
from typing import Any

_MEASURES = frozenset({"__len__", "len", "nbytes", "nelement", "numel", "shape", "size", "stride"})
# They take a tensor's sizes only to check them and to pass them to operators.
_LIBRARIES = sys.stdlib_module_names | {"headrace", "torch"}


@functools.lru_cache(maxsize=4096)
def _computes(code: CodeType) -> bool:
    """Whether it may branch on a number, make another of it or look something up by it."""
    before = ""
    for instruction in dis.get_instructions(code):
        name = instruction.opname
        if name == "BINARY_SUBSCR" or instruction.argrepr == "[]":
            if before not in ("LOAD_CONST", "LOAD_SMALL_INT"):
                return True
        elif "_IF_" in name or name.startswith(("BINARY", "COMPARE", "CONTAINS", "FOR", "UNARY")):
            return True
        before = name
    return not {"abs", "get", "max", "min"}.isdisjoint(code.co_names)


def uses_sizes(entered: Mapping[CodeType, Mapping[str, Any]]) -> tuple[bool, bool]:
    """From the code that has run, with its globals: whether it measures and whether it computes."""
    own = [
        code
        for code, names in entered.items()
        if str(names.get("__name__")).partition(".")[0] not in _LIBRARIES
    ]
    return any(not _MEASURES.isdisjoint(code.co_names) for code in own), any(map(_computes, own))
