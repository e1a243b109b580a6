"""Shows a torch.optim optimizer to a checkpoint as tensors and plain values, and sets it again."""

import copy
import numbers
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from headrace import _C

Fields = dict[str, Any]
# For each group, its options and its parameters' states. What is None stays as it is.
SavedGroups = list[tuple[Fields | None, list[Fields | None]]]

# What a group holds, and how its update is computed, are the running program's own choice.
_NOT_SAVED = frozenset(
    {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
)
_MOST_DEPTH = 16


class OptimizerAdapter:
    """Checks nothing before `get`, which runs where the other ranks hear of a failure."""

    def __init__(self, caller: str, optimizer: torch.optim.Optimizer) -> None:
        self._caller = caller
        self._optimizer = optimizer
        self.kind = type(optimizer).__name__

    def get(self) -> list[tuple[Fields, list[tuple[Tensor, Fields]]]]:
        """For each group, its options, and its parameters with their states."""
        optimizer = self._optimizer
        if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "state")):
            raise TypeError(
                f"{self._caller}: optimizer is a {self.kind}. Pass a torch.optim.Optimizer."
            )
        for key in optimizer.state:
            if not isinstance(key, Tensor):
                raise self._refusal(f"state[{key!r}] belongs to no parameter")
        return [
            (self._options(group), [(each, self._state(each)) for each in group["params"]])
            for group in optimizer.param_groups
        ]

    def check(self, groups: SavedGroups) -> None:
        """Rehearses `set` on a copy, as far as it can fail."""
        if not _upgrades_state(self._optimizer):
            return
        twin = object.__new__(type(self._optimizer))
        twin.defaults = dict(self._optimizer.defaults)
        twin.state = defaultdict(dict)
        twin.param_groups = [
            copy.deepcopy({key: group[key] for key in group if key != "params"})
            | {"params": group["params"]}
            for group in self._optimizer.param_groups
        ]
        try:
            _restore(twin, groups)
        except Exception as error:
            raise _C.ArgumentError(
                f"{self._caller}: {self.kind} cannot use the saved state ({error!r}). Load without "
                "an optimizer."
            ) from error

    def set(self, groups: SavedGroups) -> None:
        _restore(self._optimizer, groups)

    def _options(self, group: Fields) -> Fields:
        return {
            key: self._plain(value, f"option {key!r}", keeps_tensors=False)
            for key, value in group.items()
            if key not in _NOT_SAVED
        }

    def _state(self, parameter: Tensor) -> Any:
        state = self._optimizer.state.get(parameter, {})
        if not isinstance(state, dict):
            raise self._refusal(f"state for a parameter is a {type(state).__name__}, not a dict")
        return self._plain(dict(state), "state", keeps_tensors=True)

    def _plain(self, value: Any, where: str, keeps_tensors: bool, depth: int = 0) -> Any:
        def inner(key: str | int) -> Any:
            return self._plain(value[key], f"{where}[{key!r}]", keeps_tensors, depth + 1)

        if depth > _MOST_DEPTH:
            raise self._refusal(f"{where} is nested more than {_MOST_DEPTH} deep")
        if isinstance(value, Tensor):
            return value if keeps_tensors else self._plain(value.tolist(), where, False, depth)
        if value is None or type(value) in (bool, str):
            return value
        if isinstance(value, numbers.Integral):
            if int(value).bit_length() < 64:
                return int(value)
        elif isinstance(value, numbers.Real):
            return float(value)
        elif type(value) in (list, tuple):
            return type(value)(inner(i) for i in range(len(value)))
        elif type(value) is dict and all(isinstance(key, str) for key in value):
            return {key: inner(key) for key in value}
        raise self._refusal(f"{where} is a {type(value).__name__}")

    def _refusal(self, reason: str) -> Exception:
        return _C.ArgumentError(
            f"{self._caller}: {self.kind}'s {reason}. A checkpoint holds, for each parameter, "
            "tensors, 64-bit numbers, strings and None, and lists, tuples and string-keyed dicts "
            "of them. Leave the optimizer out, and keep its state_dict() yourself."
        )


def _restore(optimizer: torch.optim.Optimizer, groups: SavedGroups) -> None:
    for group, (options, states) in zip(optimizer.param_groups, groups, strict=True):
        for key, value in (options or {}).items():
            if key not in _NOT_SAVED:
                group[key] = _updated(group.get(key), value)
        for parameter, state in zip(group["params"], states, strict=True):
            if state:
                optimizer.state[parameter] = _placed(state, parameter, group)
            elif state is not None:
                optimizer.state.pop(parameter, None)
    if _upgrades_state(optimizer):
        optimizer.__setstate__({"state": optimizer.state})


def _upgrades_state(optimizer: torch.optim.Optimizer) -> bool:
    """PyTorch's own `__setstate__` bring up to date what C++ or an older release has saved."""
    method = getattr(optimizer, "__setstate__", None)
    return method is not None and method.__module__.startswith("torch.optim.")


def _updated(old: Any, new: Any) -> Any:
    """An option that is a tensor stays that tensor, as a scheduler would leave it."""
    if isinstance(old, Tensor) and isinstance(new, (int, float, list)):
        old.detach().copy_(torch.tensor(new, dtype=old.dtype))
        return old
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        return tuple(map(_updated, old, new))
    return new


def _placed(state: Fields, parameter: Tensor, group: Fields) -> Fields:
    """The step arrives on the CPU, but some updates count it on their parameter's device."""
    if isinstance(state.get("step"), Tensor) and (group.get("fused") or group.get("capturable")):
        device = "meta" if state["step"].is_meta else parameter.device
        state["step"] = state["step"].to(device, torch.float32)
    return state
