"""Wraps the methods of `Tensor` that would fail on a sharded one."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from headrace import _C


def _describe(tensor: Tensor) -> str:
    """It must not communicate, since one rank may print alone."""
    shard = _C.stored_shard(tensor)
    history = f", grad_fn=<{tensor.grad_fn.name()}>" if tensor.grad_fn else ""
    history = history or ", requires_grad=True" * tensor.requires_grad
    return (
        f"sharded tensor(shape={tuple(tensor.shape)}, placements={_C.placements(tensor)}"
        f"{history}, local={'<fetched when read>' if shard is None else shard})"
    )


def _deep_copy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    if not tensor.is_leaf:
        raise _C.Error("deepcopy: the sharded tensor is no leaf. Use clone(), or detach it first.")
    if id(tensor) not in memo:
        twin = memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        twin.grad = copy.deepcopy(tensor.grad, memo)
        vars(twin).update(copy.deepcopy(vars(tensor), memo))
    result: Tensor = memo[id(tensor)]
    return result


def _plain_like(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device)


# The methods that look at a tensor's storage or dispatch key, and have no hook for a C++ kind.
_SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "__repr__": lambda self, **_: _describe(self),
    "__deepcopy__": _deep_copy,
    "new": lambda self, *args, **kwargs: _plain_like(self).new(*args, **kwargs),
    "new_tensor": lambda self, *args, **kwargs: _plain_like(self).new_tensor(*args, **kwargs),
}


def _substitute(name: str) -> None:
    plain = getattr(Tensor, name)

    @functools.wraps(plain)
    def method(self: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        return (_SUBSTITUTES[name] if _C.is_sharded(self) else plain)(self, *args, **kwargs)

    setattr(Tensor, name, method)


@functools.cache
def teach_tensors() -> None:
    for name in _SUBSTITUTES:
        _substitute(name)
