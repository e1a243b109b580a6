"""Tells from eager layers' code which checks they need: `CodeTraits` in pipeline/chain.h."""

import dis
import functools
import sys
from collections.abc import Mapping
from itertools import pairwise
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


@functools.lru_cache(maxsize=4096)
def _has_threshold(code: CodeType) -> bool:
    return any(
        first.opname == "COMPARE_OP"
        and first.argval in ("<", "<=", ">", ">=")
        and "_IF_" in then.opname
        for first, then in pairwise(dis.get_instructions(code))
    )


@functools.lru_cache(maxsize=4096)
def _has_counter(code: CodeType) -> bool:
    """Whether it takes an outer variable's `next`, or adds a whole number to what is not local."""
    steps = [*dis.get_instructions(code)]
    for first, second, third in zip(steps, steps[1:], steps[2:], strict=False):
        is_outer = second.opname in ("LOAD_DEREF", "LOAD_GLOBAL")
        if first.argval == "next" and is_outer and third.opname in ("PRECALL", "CALL"):
            return True
        if type(first.argval) is int and second.argrepr == "+=" and "FAST" not in third.opname:
            return True
    return False


def traits_of(entered: Mapping[CodeType, Mapping[str, Any]]) -> tuple[bool, bool, bool, bool]:
    """From the code that has run, with its globals."""
    own = [
        code
        for code, names in entered.items()
        if str(names.get("__name__")).partition(".")[0] not in _LIBRARIES
    ]
    return (
        any(not _MEASURES.isdisjoint(code.co_names) for code in own),
        any(map(_computes, own)),
        any(map(_has_threshold, own)),
        # Installed packages count for ends of their own, as those that torch.cond calls do.
        any(_has_counter(code) for code in own if "-packages/" not in code.co_filename),
    )
