"""Shows a torch.optim optimizer to a checkpoint as tensors and plain values, and sets it again."""

import copy
import numbers
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from headrace import _C
from headrace._extras import Extra

Fields = dict[str, Any]
# For each group, its options and its parameters' states. What is None stays as it is.
SavedGroups = list[tuple[Fields | None, list[Fields | None]]]

# What a group holds, and how its update is computed, are the running program's own choice.
_NOT_SAVED = frozenset(
    {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
)
_MOST_DEPTH = 16


Group = tuple[str, Fields, list[tuple[Tensor, Fields]]]


class OptimizerAdapter:
    """Checks nothing before `get`, which runs where the other ranks hear of a failure.

    An optimizer with a `state_dict` of its own is read and set through that.
    """

    def __init__(self, caller: str, optimizer: Any, tensors: list[tuple[str, Tensor]]) -> None:
        self._caller = caller
        self.optimizer = optimizer
        self.kind = type(optimizer).__name__
        self._names = {id(tensor): name for name, tensor in reversed(tensors)}
        self._groups: SavedGroups = []
        self._is_custom = _has_own_state_dict(optimizer)

    def get(self) -> list[Group]:
        """For each group, its options, and its parameters with their states."""
        optimizer = self.optimizer
        if not (
            hasattr(optimizer, "param_groups") and (self._is_custom or hasattr(optimizer, "state"))
        ):
            raise TypeError(
                f"{self._caller}: optimizer is a {self.kind}. Pass a torch.optim.Optimizer, or a "
                "list of optimizers, schedulers and scalers."
            )
        view = self._unpacked()[0] if self._is_custom else optimizer
        for key in view.state:
            if not isinstance(key, Tensor):
                raise self._refusal(f"state[{key!r}] belongs to no parameter")
        return [
            (self.kind, self._options(group), [(p, self._state(view, p)) for p in group["params"]])
            for group in view.param_groups
        ]

    def check(self, groups: SavedGroups) -> None:
        """Rehearses `set` on a copy, as far as it can fail."""
        if self._is_custom or not _upgrades_state(self.optimizer):
            return
        twin = object.__new__(type(self.optimizer))
        twin.defaults = dict(self.optimizer.defaults)
        twin.state = defaultdict(dict)
        twin.param_groups = [
            copy.deepcopy({key: group[key] for key in group if key != "params"})
            | {"params": group["params"]}
            for group in self.optimizer.param_groups
        ]
        try:
            _restore(twin, groups)
        except Exception as error:
            raise _C.ArgumentError(
                f"{self._caller}: {self.kind} cannot use the saved state ({error!r}). Load without "
                "an optimizer."
            ) from error

    def set(self, groups: SavedGroups) -> None:
        if self._is_custom:
            self._groups = groups  # until `_set_rest`
        else:
            _restore(self.optimizer, groups)

    def extras(self, name: str) -> dict[str, Extra]:
        """What its own `state_dict` has besides groups and each parameter's state."""
        if not self._is_custom:
            return {}
        return {name: Extra(self._get_rest, self._set_rest, self._check_rest, default=(None, {}))}

    def _parameters(self) -> list[Tensor]:
        return [each for group in self.optimizer.param_groups for each in group["params"]]

    def _unpacked(self) -> tuple[Any, Fields]:
        """Its `state_dict` with parameters in place of their numbers, and what else that has."""
        rest, own = dict(self.optimizer.state_dict()), self.optimizer.param_groups
        view = SimpleNamespace(state={}, param_groups=[{"params": g["params"]} for g in own])
        numbers = [each for group in rest.get("param_groups", ()) for each in group["params"]]
        if "state" in rest and numbers == [*range(len(self._parameters()))]:
            parameters = dict(enumerate(self._parameters()))
            view.state = {parameters.get(key, key): s for key, s in rest.pop("state").items()}
            pairs = zip(rest.pop("param_groups"), view.param_groups, strict=True)
            view.param_groups = [packed | group for packed, group in pairs]
        return view, rest

    def _held_names(self) -> list[str | None]:
        return [self._names.get(id(each)) for each in self._parameters()]

    def _get_rest(self) -> tuple[Any, Fields]:
        """Containers may go by the parameters' order, so those need the same parameters again."""
        rest = self._unpacked()[1]
        has_containers = any(isinstance(each, (list, tuple, dict)) for each in rest.values())
        return self._held_names() if has_containers else None, rest

    def _check_rest(self, saved: tuple[Any, Fields]) -> None:
        if saved[0] not in (None, self._held_names()):
            raise _C.ArgumentError(
                f"{self._caller}: {self.kind} has a state_dict of its own, which was saved for "
                "other parameters than it has now. Load under the same layout, or leave it out."
            )

    def _set_rest(self, saved: tuple[Any, Fields]) -> None:
        view, rest = self._unpacked()
        _restore(view, self._groups)
        numbers = {each: i for i, each in enumerate(self._parameters())}
        packed = {
            "state": {numbers[key]: state for key, state in view.state.items()},
            "param_groups": [
                group | {"params": [numbers[each] for each in group["params"]]}
                for group in view.param_groups
            ],
        }
        is_packed = "state" in self.optimizer.state_dict().keys() - rest.keys()
        self.optimizer.load_state_dict((packed if is_packed else {}) | rest | saved[1])

    def _options(self, group: Fields) -> Fields:
        return {
            key: self._plain(value, f"option {key!r}", keeps_tensors=False)
            for key, value in group.items()
            if key not in _NOT_SAVED
        }

    def _state(self, optimizer: Any, parameter: Tensor) -> Any:
        state = optimizer.state.get(parameter, {})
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


class Optimizers:
    """Several adapters as one, whose groups are theirs in order."""

    def __init__(self, adapters: list[OptimizerAdapter]) -> None:
        self._adapters = adapters

    def get(self) -> list[Group]:
        return [group for each in self._adapters for group in each.get()]

    def check(self, groups: SavedGroups) -> None:
        for adapter, own in self._shared_out(groups):
            adapter.check(own)

    def set(self, groups: SavedGroups) -> None:
        for adapter, own in self._shared_out(groups):
            adapter.set(own)

    def _shared_out(self, groups: SavedGroups) -> list[tuple[OptimizerAdapter, SavedGroups]]:
        rest = iter(groups)
        return [(a, [next(rest) for _ in a.optimizer.param_groups]) for a in self._adapters]


def _has_own_state_dict(optimizer: Any) -> bool:
    usual = torch.optim.Optimizer
    methods = ("state_dict", "load_state_dict")
    hooks = ("_optimizer_state_dict_post_hooks", "_optimizer_load_state_dict_pre_hooks")
    return all(hasattr(optimizer, each) for each in methods) and (
        any(getattr(type(optimizer), each, None) is not getattr(usual, each) for each in methods)
        or any(getattr(optimizer, each, None) for each in hooks)
    )


def _restore(optimizer: Any, groups: SavedGroups) -> None:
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
