"""Watches what a model's Python code does to its modules while it is captured."""

import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor

from headrace import _C
from headrace._state import ModelState
from headrace._tree import tensors_in

_ABSENT = object()


class _Change(NamedTuple):
    name: str
    members: dict[str, Any]
    key: str
    old: Any

    def undo(self) -> None:
        if self.old is _ABSENT:
            self.members.pop(self.key, None)
        else:
            self.members[self.key] = self.old


@dataclass
class Effects:
    """The fields of the same names in headrace/graph/subject.h."""

    replaced: list[tuple[int, Tensor]] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)


class RandomState:
    """Where Python's and NumPy's global generators stand."""

    def __init__(self) -> None:
        self._numpy = sys.modules.get("numpy.random")
        self._states = random.getstate(), self._numpy and self._numpy.get_state()

    def has_moved(self) -> bool:
        return pickle.dumps(self._states) != pickle.dumps(RandomState()._states)

    def restore(self) -> None:
        random.setstate(self._states[0])
        if self._numpy:
            self._numpy.set_state(self._states[1])


class Watcher:
    """Lets a model run several times in one call, each time as if it were the first."""

    def __init__(self, state: ModelState) -> None:
        self._index = {id(tensor): i for i, (_, tensor) in enumerate(state.tensors)}
        self._members = [
            (prefix, members, dict(members.items()))
            for prefix, module in state.modules.items()
            for members in (vars(module), module._buffers, module._parameters)
        ]
        self._kept: dict[str, _Change] = {}
        self.random = RandomState()

    def _changes(self) -> Iterator[_Change]:
        for prefix, members, before in self._members:
            now = dict(members.items())  # a scripted module's are no dicts
            for key in before | now:
                old = before.get(key, _ABSENT)
                if now.get(key, _ABSENT) is not old:
                    yield _Change(prefix + key, members, key, old)

    def rewind(self) -> None:
        """Undoes the last run, but for the tensors that it kept."""
        self.random.restore()
        for change in self._changes():
            if change.name not in self._kept:
                change.undo()

    def collect(self) -> Effects:
        """Call after a run, while still capturing."""
        effects = Effects()
        for change in self._changes():
            old, new = change.old, change.members.get(change.key)
            if id(old) in self._index and _fits(new, old):
                effects.replaced.append((self._index[id(old)], new))
                change.undo()
            elif any(_C.varies(tensor) for tensor in tensors_in(new)):
                self._kept[change.name] = change
                effects.kept.append(change.name)
        return effects

    @contextmanager
    def released(self) -> Iterator[None]:
        """Takes out the tensors that the model kept, and then puts them back."""
        held = [change._replace(old=change.members[change.key]) for change in self._kept.values()]
        for change in self._kept.values():
            change.undo()
        yield
        for change in held:
            change.undo()

    def release(self) -> None:
        """Takes out the tensors that the model kept."""
        while self._kept:
            self._kept.popitem()[1].undo()


def _fits(new: Any, old: Tensor) -> TypeGuard[Tensor]:
    return (
        isinstance(new, Tensor)
        and old.is_leaf
        and not new.requires_grad
        and (old.shape, old.dtype) == (new.shape, new.dtype)
    )
