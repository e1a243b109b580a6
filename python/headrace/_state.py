"""What a model's next run depends on, besides its arguments: its tensors, flags and numbers."""

import dis
import functools
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from torch import Tensor, nn

from headrace._tree import SCALARS

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_COMMON = frozenset({bool, int, float, str, type(None)})  # quicker to test for than SCALARS


def _describe(value: Any) -> Any:
    """Scalars and containers by value, and anything else by identity."""
    if type(value) in _COMMON or isinstance(value, SCALARS):
        return value
    if isinstance(value, (tuple, list, set)):
        return [item if isinstance(item, SCALARS) else id(item) for item in value]
    if isinstance(value, dict):
        return _describe(list(value)), _describe(list(value.values()))
    return id(value)


@functools.lru_cache(maxsize=1024)
def _outer_names(code: CodeType) -> tuple[str, ...]:
    """The globals and closure variables that the code reads and does not assign."""
    names: dict[str, set[str]] = {"LOAD": set(), "STORE": set()}
    for instruction in dis.get_instructions(code):
        verb, _, place = instruction.opname.partition("_")
        if verb in names and place in ("GLOBAL", "DEREF"):
            names[verb].add(instruction.argval)
    return tuple(sorted(names["LOAD"] - names["STORE"]))


def _outer_values(function: Any) -> Iterator[Any]:
    """The numbers, flags and tensors that a function takes from outside itself."""
    if isinstance(function, functools.partial):
        yield _describe(function.keywords)
        function = function.func
    if not inspect.isfunction(function):
        yield _describe(getattr(getattr(function, "__self__", function), "__dict__", None))
        return
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for name in _outer_names(function.__code__):
        try:
            value = cells[name].cell_contents if name in cells else function.__globals__.get(name)
        except ValueError:  # a variable that is not assigned yet
            continue
        if isinstance(value, (Tensor, *SCALARS)):
            yield _describe(value)


class ModelState:
    """A reading of a model and its loss function, taken for each call."""

    def __init__(self, model: nn.Module, loss_fn: Any) -> None:
        self.modules: dict[str, nn.Module] = {}  # by the prefix of their members' names
        self._parameters: dict[int, tuple[str, Tensor]] = {}
        self._buffers: dict[int, tuple[str, Tensor]] = {}
        self._facts: list[Any] = []
        self._seen: set[Any] = set()
        self._read(model, "")
        if isinstance(loss_fn, nn.Module):
            self._read(loss_fn, "loss_fn.")
        else:
            self._facts.extend(_outer_values(loss_fn))
        buffers = [entry for key, entry in self._buffers.items() if key not in self._parameters]
        self.parameter_count = len(self._parameters)
        self.tensors = [*self._parameters.values(), *buffers]
        self.attributes = repr(self._facts)

    def _read(self, module: nn.Module, prefix: str) -> None:
        self._facts.append(id(module))
        if id(module) in self._seen:
            return
        self._seen.add(id(module))
        self.modules[prefix] = module
        if (kind := type(module)) not in self._seen:
            self._seen.add(kind)
            self._facts.extend(_outer_values(kind.forward))
        members = vars(module)
        self._add(self._parameters, prefix, module._parameters)
        self._add(self._buffers, prefix, module._buffers)
        for name, value in members.items():
            if name in _BOOKKEEPING:
                continue
            if type(value) not in _COMMON and isinstance(value, Tensor):
                self._add(self._buffers, prefix, {name: value})
            else:
                self._facts += name, _describe(value)
        self._facts += [list(members[name]) for name in _HOOKS if members[name]]
        for name, child in module._modules.items():
            if child is not None:
                self._read(child, f"{prefix}{name}.")

    def _add(
        self,
        found: dict[int, tuple[str, Tensor]],
        prefix: str,
        members: Mapping[str, Tensor | None],
    ) -> None:
        for name, tensor in members.items():
            if tensor is not None:
                first_name, _ = found.setdefault(id(tensor), (prefix + name, tensor))
                self._facts.append(first_name)  # which shows what is tied to what
