"""Across processes, refuses those of PyTorch's calls that would take one rank for the whole model.

Whatever else reads a stale parameter is refused in C++, where its data is withheld.
"""

import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad
from torch.optim.optimizer import register_optimizer_step_pre_hook

from headrace import _C

# The modules of each live pipeline whose stages are in several processes.
_spread: "weakref.WeakKeyDictionary[object, list[nn.Module]]" = weakref.WeakKeyDictionary()


# Those of them that have been gathered since an optimizer last changed their parameters.
_gathered: "weakref.WeakSet[object]" = weakref.WeakSet()
note_gathered = _gathered.add


def guard(pipeline: object, roots: list[nn.Module]) -> None:
    _guard_torch()
    _spread[pipeline] = roots
    for module in (each for root in roots for each in root.modules()):
        if module._parameters and _refuse_state_dict not in module._state_dict_pre_hooks.values():
            module.register_state_dict_pre_hook(_refuse_state_dict)  # type: ignore[no-untyped-call]
            module.register_load_state_dict_pre_hook(_allow_load)  # type: ignore[no-untyped-call]


def _refuse_state_dict(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    for name, parameter in module.named_parameters(prefix.removesuffix("."), recurse=False):
        if not keep_vars and (error := _C.stale_error(name, parameter)):
            raise _C.Error(f"state_dict: {error}")


def _allow_load(module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in module.named_parameters(recurse=False):
        value = state.get(prefix + name)
        if isinstance(value, Tensor) and value.shape == parameter.shape:
            _C.give_back(parameter)


def _parameters() -> Iterator[nn.Parameter]:
    return (each for roots in list(_spread.values()) for m in roots for each in m.parameters())


def _refuse_lbfgs(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not isinstance(optimizer, torch.optim.LBFGS):
        return
    own = {id(each) for group in optimizer.param_groups for each in group["params"]}
    if any(id(each) in own for each in _parameters()):
        raise _C.Error(
            "LBFGS takes inner products over all the parameters, but each process of the pipeline "
            "has only its own. Use an optimizer that treats each tensor apart, such as AdamW, or "
            "run the pipeline's ranks as threads, with ranks=."
        )


def _outdate_gathered(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for pipeline in list(_gathered):
        own = {id(each) for group in optimizer.param_groups for each in group["params"]}
        named = [pair for root in _spread.get(pipeline, []) for pair in root.named_parameters()]
        if any(id(each) in own and each.grad is not None for _, each in named):
            _gathered.discard(pipeline)
            for pair in named:
                _C.outdate_gathered(*pair)


@functools.cache
def _guard_torch() -> None:
    register_optimizer_step_pre_hook(_refuse_lbfgs)
    register_optimizer_step_pre_hook(_outdate_gathered)
    total_norm = clip_grad._get_total_norm

    @functools.wraps(total_norm)
    def checked(tensors: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any) -> Tensor:
        given = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        gradients = {id(each.grad) for each in _parameters()}
        if any(id(each) in gradients for each in given):
            raise _C.Error(
                "The norm of these gradients would be that of one process's share, since the "
                "pipeline's other ranks hold the rest. Call pipe.clip_grad_norm(max_norm) on all "
                "ranks, which returns the whole norm."
            )
        return total_norm(given, *args, **kwargs)

    clip_grad._get_total_norm = torch.nn.utils.get_total_norm = checked
