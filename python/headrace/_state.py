"""The modules and tensors of a model, or those that a function refers to."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from headrace import _C
from headrace._tree import SCALARS

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_BOOKKEEPING = frozenset(vars(nn.Module()))
_PLAIN = frozenset({bool, int, float, str, tuple, type(None)})
_MOST_ITEMS = 256


def _names(code: CodeType, verb: str) -> set[str]:
    """The globals and closure variables that the code, nested code too, loads or stores."""
    wanted = (f"{verb}_GLOBAL", f"{verb}_DEREF")
    own = {each.argval for each in dis.get_instructions(code) if each.opname in wanted}
    return own.union(*(_names(each, verb) for each in code.co_consts if isinstance(each, CodeType)))


@functools.lru_cache(maxsize=1024)
def _outer_names(code: CodeType) -> list[str]:
    return sorted(_names(code, "LOAD") - _names(code, "STORE"))


def _outer_variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for name in _outer_names(function.__code__):
        try:
            value = cells[name].cell_contents if name in cells else function.__globals__.get(name)
        except ValueError:  # a variable that is not assigned yet
            continue
        yield name, value


def _neighbours(function: Any) -> Iterator[tuple[str, Any]]:
    """What a callable refers to by name. Of a function's helpers, only those of its own file."""
    if isinstance(function, partial):
        yield from (("", each) for each in (function.func, *function.args))
        yield from function.keywords.items()
    elif inspect.ismethod(function):
        yield from (("self", function.__self__), ("", function.__func__))
    elif inspect.isfunction(function):
        for name, value in _outer_variables(function):
            if not inspect.isfunction(value) or value.__globals__ is function.__globals__:
                yield name, value
        yield "", getattr(function, "__wrapped__", None)
    elif not isinstance(function, type):
        yield from getattr(function, "__dict__", {}).items()


def referred_to(*roots: Any) -> Iterator[Any]:
    """What these refer to by name, as do their modules' `forward` and hooks, and so on."""
    pending, seen = list(roots), {}
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, (Tensor, ModuleType, *SCALARS)):
            continue
        seen[id(value)] = value
        yield value
        if isinstance(value, (tuple, list, dict)):
            items = value.values() if isinstance(value, dict) else value
            pending += itertools.islice(items, _MOST_ITEMS)
            continue
        pending += (each for _, each in _neighbours(value))
        if isinstance(value, nn.Module):
            pending += [type(value).forward, *value.children()]


class ModelState:
    """A reading of a model and its loss function, taken for each call."""

    def __init__(self, *roots: Any) -> None:
        self.modules: dict[str, nn.Module] = {}  # by the prefix of their members' names
        self.loss_modules: dict[str, nn.Module] = {}  # those of them that are not the model's
        self.objects: list[Any] = []  # their other attributes that might change in place
        self._parameters: dict[int, tuple[str, Tensor]] = {}
        self._buffers: dict[int, tuple[str, Tensor]] = {}
        self._seen: set[int] = set()
        self._read_roots(*roots)
        buffers = [entry for key, entry in self._buffers.items() if key not in self._parameters]
        self.parameter_count = len(self._parameters)
        self.tensors = [*self._parameters.values(), *buffers]

    def _read_roots(self, *roots: Any) -> None:
        model, loss_fn = roots
        self._read(model, "")
        if isinstance(loss_fn, nn.Module):
            known = len(self.modules)
            self._read(loss_fn, "loss_fn.")
            self.loss_modules = dict(itertools.islice(self.modules.items(), known, None))

    def _read(self, module: nn.Module, prefix: str) -> None:
        if id(module) in self._seen:
            return
        self._seen.add(id(module))
        while prefix in self.modules:  # two variables may have one name
            prefix = f"other.{prefix}"
        self.modules[prefix] = module
        if module._parameters:
            _add(self._parameters, prefix, module._parameters)
        if module._buffers:
            _add(self._buffers, prefix, module._buffers)
        attributes = vars(module)
        for name in itertools.filterfalse(_BOOKKEEPING.__contains__, attributes):
            if type(value := attributes[name]) in _PLAIN:
                continue
            if isinstance(value, Tensor):
                _add(self._buffers, prefix, {name: value})
            else:
                self.objects.append(value)
        for name, child in module._modules.items():
            if child is not None:
                self._read(child, f"{prefix}{name}.")


def _add(
    found: dict[int, tuple[str, Tensor]], prefix: str, members: Mapping[str, Tensor | None]
) -> None:
    for name, tensor in members.items():
        if tensor is not None:
            found.setdefault(id(tensor), (prefix + name, tensor))


class FunctionState(ModelState):
    """A reading of callables, given as pairs with their names, and of the modules they refer to."""

    def _read_roots(self, *roots: Any) -> None:
        for name, value in roots:
            self._reach(name, value)

    def _reach(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self._read(value, f"{name}." if name else "")
        elif isinstance(value, Tensor) and _C.is_sharded(value):
            _add(self._buffers, "", {name: value})  # a graph cannot keep it as a constant
        elif isinstance(value, (tuple, list, dict)):
            self._reach_items(name, value)
        elif (callable(value) or name == "self") and id(value) not in self._seen:
            self._seen.add(id(value))
            for pair in _neighbours(value):
                self._reach(*pair)
        elif not callable(value) and not isinstance(value, (Tensor, ModuleType, *SCALARS)):
            self._reach_items(name, getattr(value, "__dict__", {}))

    def _reach_items(self, name: str, container: Iterable[Any]) -> None:
        items = container.items() if isinstance(container, dict) else enumerate(container)
        for key, item in itertools.islice(items, _MOST_ITEMS):
            if isinstance(item, nn.Module):
                self._read(item, f"{name}.{key}.")
