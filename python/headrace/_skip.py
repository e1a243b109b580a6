"""Skip connections between the layers of a Sequential: one stashes, and a later one pops."""

import inspect
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from headrace import _C


@dataclass(frozen=True, eq=False)
class stash:
    """`yield stash(name, tensor)` keeps a tensor, or None, for the layer that pops that name."""

    name: str
    tensor: Tensor | None


@dataclass(frozen=True)
class pop:
    """`tensor = yield pop(name)` takes what an earlier layer stashed."""

    name: str


class Skippable(nn.Module):
    """What `skippable` makes of a class. The module that it wraps is `module`."""

    module_cls: ClassVar[Callable[..., nn.Module]]
    stashable_names: ClassVar[frozenset[str]]
    poppable_names: ClassVar[frozenset[str]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = type(self).module_cls(*args, **kwargs)
        self.namespaces: dict[str, _C.Namespace] = {}

    def __repr__(self) -> str:
        return f"@skippable({self.module!r})"

    def isolate(self, ns: _C.Namespace, *, only: Iterable[str] | None = None) -> "Skippable":
        """Moves its names, or only some, into a namespace, and returns itself."""
        names = self.stashable_names | self.poppable_names if only is None else _names(only)
        self.namespaces.update(dict.fromkeys(names, ns))
        return self

    def _skip(self, name: str) -> _C.SkipName:
        return _C.SkipName(self.namespaces.get(name), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        done: set[tuple[type, str]] = set()
        output = self.module(*args, **kwargs)
        if inspect.isgenerator(output):
            output = self._serve(output, done)
        for kind, names in ((stash, self.stashable_names), (pop, self.poppable_names)):
            if missing := sorted(name for name in names if (kind, name) not in done):
                raise _C.SkipError(
                    f"{type(self).__name__} declares {kind.__name__}={missing} but did not yield "
                    "that. Yield it on every branch; None may be stashed."
                )
        return output

    def _serve(self, commands: Generator[Any, Any, Any], done: set[tuple[type, str]]) -> Any:
        answer = None
        while True:
            try:
                command = commands.send(answer)
            except StopIteration as stop:
                return stop.value
            answer = self._answer(command)
            done.add((type(command), command.name))

    def _answer(self, command: Any) -> Tensor | None:
        owner = type(self).__name__
        if not isinstance(command, (stash, pop)):
            raise TypeError(f"{owner} yields {command!r}. Yield stash(name, tensor) or pop(name).")
        declared = self.stashable_names if isinstance(command, stash) else self.poppable_names
        if command.name not in declared:
            raise _C.SkipError(
                f"{owner}: '{command.name}' has not been declared. Add it to "
                f"@skippable({type(command).__name__}=[...])."
            )
        if isinstance(command, pop):
            return _C.pop(self._skip(command.name))
        if not isinstance(command.tensor, Tensor | None):
            raise TypeError(
                f"{owner} stashes a {type(command.tensor).__name__} as '{command.name}'. Stash a "
                "tensor or None."
            )
        _C.stash(self._skip(command.name), command.tensor)
        return None


def _names(names: Iterable[str]) -> frozenset[str]:
    if isinstance(names, str):
        raise TypeError(f"skippable: names come in a list. Pass [{names!r}].")
    return frozenset(names)


def skippable(
    stash: Iterable[str] = (), pop: Iterable[str] = ()
) -> Callable[[type[nn.Module]], type[Skippable]]:
    """Declares the names that a module's `forward`, a generator, stashes and pops."""
    declared = {"stashable_names": _names(stash), "poppable_names": _names(pop)}

    def wrap(kind: type[nn.Module]) -> type[Skippable]:
        known_as = {key: getattr(kind, key) for key in ("__module__", "__qualname__", "__doc__")}
        wrapper = type(kind.__name__, (Skippable,), {"module_cls": kind, **declared, **known_as})
        kind.__qualname__ += ".module_cls"  # where pickle now finds it
        return wrapper

    return wrap


def skips_of(module: nn.Module, name: str = "") -> list[_C.Skips]:
    """Of a module and those inside it, in order."""
    return [
        _C.Skips(
            path,
            [each._skip(name) for name in sorted(each.stashable_names)],
            [each._skip(name) for name in sorted(each.poppable_names)],
        )
        for path, each in module.named_modules(prefix=name, remove_duplicate=False)
        if isinstance(each, Skippable)
    ]


def verify_skippables(module: nn.Module) -> None:
    """Raises `SkipError` unless every name is stashed once and later popped once."""
    _C.verify_skips(skips_of(module))


def inspect_skip_layout(partitions: Iterable[nn.Module]) -> _C.SkipLayout:
    """Reads the partitions' declarations, and runs nothing."""
    return _C.SkipLayout([skips_of(partition) for partition in partitions])
