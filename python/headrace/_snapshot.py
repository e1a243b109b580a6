"""Takes back what a model's Python code has done to its modules, for a call that must not count."""

import random
import sys
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from headrace import _C
from headrace._state import HOOKS, ModelState, referred_to
from headrace._tree import SCALARS, refill, tensors_in

_ABSENT = object()
_MOST_ITEMS = 256
_TENSORS = itemgetter("_buffers", "_parameters")
_STRUCTURE = itemgetter("_modules", "_parameters", *HOOKS)


class _Table(NamedTuple):
    """A module's attributes, buffers or parameters, and what they were."""

    members: Any  # a scripted module's is no dict
    before: dict[str, Any]

    def changes(self) -> Iterator[tuple[str, Any, Any]]:
        now = dict(self.members.items())
        for key in self.before | now:
            old, new = self.before.get(key, _ABSENT), now.get(key, _ABSENT)
            if new is not old:
                yield key, old, new

    def undo(self, key: str) -> None:
        if key in self.before:
            self.members[key] = self.before[key]
        else:
            del self.members[key]


def _items(container: Any) -> list[Any]:
    return list(container.items() if isinstance(container, dict) else container)


def _saver(value: Any) -> Callable[[], Any] | None:
    """What puts a random generator back as it is now."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    numpy = sys.modules.get("numpy.random")
    if numpy and isinstance(value, numpy.Generator):
        bits = value.bit_generator
        return partial(setattr, bits, "state", bits.state)
    if numpy and (value is numpy or isinstance(value, numpy.RandomState)):
        return partial(value.set_state, value.get_state())
    return None


def generator_savers(*roots: Any) -> list[Callable[[], Any]]:
    """For the generators that code can reach from these, which takes too long for each step."""
    return [saver for each in referred_to(*roots) if (saver := _saver(each))]


class Snapshot:
    """It is shallow: it has the modules' attributes, and the items of their small containers."""

    def __init__(self, state: ModelState) -> None:
        self._state = state
        self._attributes = [*map(vars, state.modules.values())]
        self._members = [*self._attributes, *chain.from_iterable(map(_TENSORS, self._attributes))]
        self._before = [
            each.copy() if type(each) is dict else dict(each.items()) for each in self._members
        ]
        self._structure = self._count_structure()
        self._random = random.getstate()
        self._containers = [
            (each, _items(each))
            for each in state.objects
            if isinstance(each, (list, dict, set)) and len(each) <= _MOST_ITEMS
        ]
        self._numpy_saver = _saver(sys.modules.get("numpy.random"))
        self._savers = [saver for each in state.objects if (saver := _saver(each))]

    @cached_property
    def _tables(self) -> list[tuple[_Table, _Table, _Table]]:
        """By module: its attributes, buffers and parameters. Most calls never need them."""
        tables, count = [*map(_Table, self._members, self._before)], len(self._attributes)
        return [*zip(tables[:count], tables[count::2], tables[count + 1 :: 2], strict=True)]

    def _count_structure(self) -> int:
        return sum(map(len, chain.from_iterable(map(_STRUCTURE, self._attributes))))

    def restore(self) -> None:
        self.restore_modules()
        random.setstate(self._random)
        if self._numpy_saver:
            self._numpy_saver()

    def restore_modules(self) -> None:
        """Hooks and submodules that the code has added stay, and so do the flags that say so."""
        has_grown = self._count_structure() != self._structure
        for tables in self._tables:
            for table in tables:
                for key, old, new in table.changes():
                    if not has_grown or type(old) in (int, float) or _is_result(old, new):
                        table.undo(key)
        for container, items in self._containers:
            refill(container, items)
        for saver in self._savers:
            saver()

    def first_change(self) -> str:
        """The name of an attribute that differs in more than its tensors, or nothing."""
        changed = {id(each) for each, items in self._containers if _differs(items, _items(each))}
        for prefix, (attributes, *_) in zip(self._state.modules, self._tables, strict=True):
            for key, new in attributes.members.items():
                if id(new) in changed or _differs(attributes.before.get(key, _ABSENT), new):
                    return f"{prefix}{key}"
        return ""

    def restore_tensors(self) -> None:
        """After a failure. A module that has got other tensors goes back as a whole."""
        for tables in self._tables:
            changes = [(table, *change) for table in tables for change in table.changes()]
            if any(_is_result(old, new) for _, _, old, new in changes):
                for table, key, _, _ in changes:
                    table.undo(key)
        for each in self._state.objects:
            if isinstance(each, (list, dict)) and _has_phantom(each):
                items = each.items() if isinstance(each, dict) else each
                refill(each, [item for item in items if not _has_phantom(item)])

    def take_new_parameter(self) -> str:
        """Removes the parameters and submodules that a trace has made. Names one, if there is."""
        if self._count_structure() == self._structure:
            return ""
        name = ""
        for (prefix, module), tables in zip(self._state.modules.items(), self._tables, strict=True):
            for key, member in list((module._parameters | module._modules).items()):
                parameters = [*member.parameters()] if isinstance(member, nn.Module) else [member]
                known = tables[-1].before.get(key), *self._state.modules.values()
                is_known = any(member is each for each in known)
                if is_known or not _has_phantom(parameters):
                    continue
                name = name or prefix + key
                delattr(module, key)
                for table in tables:
                    for changed, _, _ in table.changes():
                        table.undo(changed)
        return name

    def take_replaced(self) -> list[tuple[int, Tensor]]:
        """Puts back each entry of the state that has given way to a tensor like it."""
        index = {id(tensor): i for i, (_, tensor) in enumerate(self._state.tensors)}
        replaced = []
        for tables in self._tables:
            for table in tables:
                for key, old, new in table.changes():
                    if id(old) in index and _fits(new, old):
                        replaced.append((index[id(old)], new))
                        table.undo(key)
        return replaced


def _differs(old: Any, new: Any) -> bool:
    if old is new or isinstance(new, Tensor):
        return False
    if isinstance(new, (list, tuple)) and type(old) is type(new):
        return len(old) != len(new) or any(map(_differs, old, new))
    return not (isinstance(new, SCALARS) and type(old) is type(new) and old == new)


def _has_phantom(value: Any) -> bool:
    return any(_C.is_phantom(tensor) for tensor in tensors_in(value))


def _is_result(old: Any, new: Any) -> bool:
    return (isinstance(old, Tensor) and not isinstance(new, nn.Parameter)) or _has_phantom(new)


def _fits(new: Any, old: Tensor) -> TypeGuard[Tensor]:
    return (
        isinstance(new, Tensor)
        and old.is_leaf
        and not new.requires_grad
        and (old.shape, old.dtype) == (new.shape, new.dtype)
    )
