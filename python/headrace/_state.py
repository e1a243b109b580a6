"""What a model's next run depends on, besides its arguments: its tensors, flags and numbers."""

import dis
import functools
import inspect
import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from headrace import _C
from headrace._tree import SCALARS

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_COMMON = frozenset({bool, int, float, str, type(None)})  # quicker to test for than SCALARS
_MOST_ITEMS = 256
_serials: dict[int, tuple[int, Any]] = {}
_next_serial = itertools.count()


def identity(value: Any) -> int:
    """Like `id`, but not given again to a later object at the same address."""
    key = id(value)
    if key not in _serials:
        try:
            alive = weakref.ref(value, partial(_serials.pop, key))
        except TypeError:  # it cannot be watched, so it is kept
            alive = value
        _serials[key] = next(_next_serial), alive
    return _serials[key][0]


def _describe(value: Any, depth: int = 3) -> Any:
    """Scalars and small containers by value, and anything else by identity."""
    if type(value) in _COMMON or isinstance(value, SCALARS):
        return value
    if not isinstance(value, (tuple, list, set, dict)):
        return [identity(value)]
    if depth == 0 or len(value) > _MOST_ITEMS:
        return id(value), len(value)
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return tuple(_describe(item, depth - 1) for item in items)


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


def _outer_values(function: Any) -> Iterator[Any]:
    """The numbers, flags and tensors that a function reads from outside and does not assign."""
    if isinstance(function, partial):
        yield _describe(function.keywords)
        function = function.func
    if not inspect.isfunction(function):
        members = getattr(getattr(function, "__self__", function), "__dict__", {})
        yield from (value for value in members.values() if isinstance(value, SCALARS))
        return
    if hasattr(function, "__wrapped__"):
        yield from _outer_values(function.__wrapped__)
    for _, value in _outer_variables(function):
        if type(value) in _COMMON or isinstance(value, (Tensor, tuple, *SCALARS)):
            yield _describe(value)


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


class ModelState:
    """A reading of a model and its loss function, taken for each call."""

    def __init__(self, *roots: Any) -> None:
        self.modules: dict[str, nn.Module] = {}  # by the prefix of their members' names
        self.loss_modules: dict[str, nn.Module] = {}  # those of them that are not the model's
        self._parameters: dict[int, tuple[str, Tensor]] = {}
        self._buffers: dict[int, tuple[str, Tensor]] = {}
        self._facts: list[Any] = [list(getattr(nn.modules.module, f"_global{n}")) for n in HOOKS]
        self._seen: set[Any] = set()
        self._read_roots(*roots)
        buffers = [entry for key, entry in self._buffers.items() if key not in self._parameters]
        self.parameter_count = len(self._parameters)
        self.tensors = [*self._parameters.values(), *buffers]
        self.attributes = repr(self._facts)

    def _read_roots(self, *roots: Any) -> None:
        model, loss_fn = roots
        self._read(model, "")
        if isinstance(loss_fn, nn.Module):
            known = len(self.modules)
            self._read(loss_fn, "loss_fn.")
            self.loss_modules = dict(itertools.islice(self.modules.items(), known, None))
        else:
            self._facts.extend(_outer_values(loss_fn))

    def _read(self, module: nn.Module, prefix: str) -> None:
        self._facts.append(identity(module))
        if id(module) in self._seen:
            return
        self._seen.add(id(module))
        while prefix in self.modules:  # two variables may have one name
            prefix = f"other.{prefix}"
        self.modules[prefix] = module
        if (kind := type(module)) not in self._seen:
            self._seen.add(kind)
            self._facts.extend(_outer_values(getattr(kind, "forward", None)))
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
        self._facts += [list(members[name]) for name in HOOKS if members[name]]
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


class FunctionState(ModelState):
    """A reading of callables, given as pairs with their names, and of the modules they refer to."""

    def _read_roots(self, *roots: Any) -> None:
        for name, value in roots:
            self._reach(name, value)

    def _reach(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self._read(value, f"{name}." if name else "")
        elif isinstance(value, Tensor) and _C.is_sharded(value):
            self._add(self._buffers, "", {name: value})  # a graph cannot keep it as a constant
        elif isinstance(value, (tuple, list, dict)):
            self._reach_items(name, value)
        elif (callable(value) or name == "self") and id(value) not in self._seen:
            self._seen.add(id(value))
            self._facts.extend(_outer_values(value))
            for pair in _neighbours(value):
                self._reach(*pair)
        elif not callable(value) and not isinstance(value, (Tensor, ModuleType, *SCALARS)):
            self._reach_items(name, getattr(value, "__dict__", {}))

    def _reach_items(self, name: str, container: Iterable[Any]) -> None:
        """A list's numbers are left out, since a function may log to one."""
        is_named = isinstance(container, dict)
        items = container.items() if isinstance(container, dict) else enumerate(container)
        for key, item in itertools.islice(items, _MOST_ITEMS):
            if isinstance(item, nn.Module):
                self._read(item, f"{name}.{key}.")
            elif isinstance(item, Tensor) or (is_named and isinstance(item, SCALARS)):
                self._facts += _describe(key), _describe(item)
