"""Describes a model and what trains it to a checkpoint, and loads one with no pipeline."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn

from headrace import _C
from headrace._extras import Extra, Extras, extra_states
from headrace._optimizer import OptimizerAdapter, Optimizers
from headrace._pretrained import config_files, is_pretrained

Path = str | os.PathLike[str]


def named_tensors(caller: str, model: nn.Module, loss_fn: Any = None) -> list[tuple[str, Tensor]]:
    """Parameters and persistent buffers under their state_dict names, a tied one under each."""
    tensors = list(_state_dict(caller, model, ""))
    if isinstance(loss_fn, nn.Module):
        shared = {id(tensor) for _, tensor in tensors}
        own = _state_dict(caller, loss_fn, _C.LOSS_PREFIX)
        tensors += [(name, tensor) for name, tensor in own if id(tensor) not in shared]
    return tensors


def _state_dict(caller: str, module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    registered = {id(each) for each in chain(module.parameters(), module.buffers())}
    extras = extra_states(module, "")
    for name, value in module.state_dict(keep_vars=True).items():
        if name in extras:
            continue
        if id(value) not in registered:
            raise _C.ArgumentError(
                f'{caller}: "{prefix}{name}" is in the state_dict, but is neither a parameter nor '
                "a buffer, so it cannot be restored in place. Keep it in a buffer."
            )
        if nn.parameter.is_lazy(value):
            raise _C.ArgumentError(
                f'{caller}: "{prefix}{name}" is lazy and has no shape yet. Run the model first.'
            )
        yield prefix + name, value


def as_path(caller: str, path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"{caller}: path is a {type(path).__name__}. Pass a folder's name.")
    return path


class Request:
    """What `_C.save` and `_C.load` are given. `objects` is one or a list of them, or None."""

    def __init__(
        self, caller: str, path: Path, model: nn.Module, loss_fn: Any, objects: Any
    ) -> None:
        self.caller = caller
        self._path = path
        self.tensors = named_tensors(caller, model, loss_fn)
        self.hub_files = config_files(model) if is_pretrained(model) else {}
        extras = extra_states(model, "")
        if isinstance(loss_fn, nn.Module):
            extras |= extra_states(loss_fn, _C.LOSS_PREFIX)
        adapters = []
        for name, each in _numbered(objects if isinstance(objects, (list, tuple)) else [objects]):
            if _has_only_a_state_dict(each):
                extras[name] = Extra(each.state_dict, each.load_state_dict)
            else:
                adapters.append(OptimizerAdapter(caller, each, self.tensors))
                extras |= adapters[-1].extras(name)
        self.optimizer = Optimizers(adapters) if adapters else None
        self.extras = Extras(caller, extras)

    def folder(self) -> Path:
        return as_path(self.caller, self._path)


def _numbered(objects: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each by its class, and its place among those of that class."""
    counts = Counter[str]()
    for each in objects:
        if each is not None:
            kind = type(each).__name__
            yield f"{kind}/{counts[kind]}", each
            counts[kind] += 1


def _has_only_a_state_dict(value: Any) -> bool:
    is_stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return is_stateful and not hasattr(value, "param_groups") and not isinstance(value, nn.Module)


def load(path: Path, model: nn.Module, optimizer: Any = None) -> int:
    """`Pipeline.load` for the unsplit model. Returns the number of steps."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"load: model is a {type(model).__name__}. Pass an nn.Module.")
    return _C.load(None, Request("load", path, model, None, optimizer))
