"""Describes a model and its optimizer to a checkpoint, and loads one with no pipeline."""

import os
from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from headrace import _C
from headrace._optimizer import OptimizerAdapter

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
    for name, value in module.state_dict(keep_vars=True).items():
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


class Request:
    """What `_C.save` and `_C.load` are given."""

    def __init__(
        self, caller: str, path: Path, model: nn.Module, loss_fn: Any, optimizer: Optimizer | None
    ) -> None:
        self.caller = caller
        self._path = path
        self.tensors = named_tensors(caller, model, loss_fn)
        self.optimizer = None if optimizer is None else OptimizerAdapter(caller, optimizer)

    def folder(self) -> Path:
        if isinstance(self._path, (str, os.PathLike)):
            return self._path
        kind = type(self._path).__name__
        raise TypeError(f"{self.caller}: path is a {kind}. Pass a folder's name.")


def load(path: Path, model: nn.Module, optimizer: Optimizer | None = None) -> int:
    """`Pipeline.load` for the unsplit model. Returns the number of steps."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"load: model is a {type(model).__name__}. Pass an nn.Module.")
    return _C.load(None, Request("load", path, model, None, optimizer))
