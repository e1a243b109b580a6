"""Initializes those buffers of a model on the meta device that no checkpoint holds."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from headrace import _C
from headrace._meta import meta_twin

Initializer = Callable[[nn.Module], Any]


def initialize_buffers(model: nn.Module) -> None:
    """Gives values, on the CPU, to the buffers that are on the meta device and in no state_dict.

    It changes no other tensor and no generator, and if it raises, nothing.
    """
    saved = {id(each) for each in model.state_dict(keep_vars=True).values()}
    wanted = {
        id(buffer): name
        for name, buffer in model.named_buffers()
        if buffer.is_meta and id(buffer) not in saved
    }
    values: dict[int, Tensor] = {}
    failure = None
    for module, initialize in _initializers(model, None):
        if missing := {id(each) for each in module.buffers()} & (wanted.keys() - values.keys()):
            try:
                values |= _initial_values(module, initialize, missing)
            except Exception as error:  # an initializer need not work on meta parameters
                failure = error
    for key, name in wanted.items():
        if key not in values:
            raise _C.ArgumentError(
                f'Pipeline: the buffer "{name}" is on the meta device and is not persistent, so no '
                "checkpoint has its values. Build the model under headrace.meta_parameters(), "
                "which makes buffers for real, or assign it a tensor."
            ) from failure
    for table, name, tensor in _slots(model):
        table[name] = values.get(id(tensor), tensor)


def _initializers(
    module: nn.Module, outer: Initializer | None
) -> Iterator[tuple[nn.Module, Initializer]]:
    """Each module, after its children, with that of the nearest Hugging Face model around it."""
    is_pretrained = hasattr(module, "base_model_prefix") and hasattr(module, "_init_weights")
    initialize: Any = module._init_weights if is_pretrained else outer
    for child in module.children():
        yield from _initializers(child, initialize)
    if initialize is not None:
        yield module, initialize


def _slots(module: nn.Module) -> list[tuple[dict[str, Any], str, Tensor]]:
    tables: list[dict[str, Any]] = [
        table for each in module.modules() for table in (each._parameters, each._buffers)
    ]
    return [(t, name, tensor) for t in tables for name, tensor in t.items() if tensor is not None]


def _initial_values(
    module: nn.Module, initialize: Initializer, keys: set[int]
) -> dict[int, Tensor]:
    """A buffer that comes out the same from zeros and from ones has been set, and not at random."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        first, second = (rehearse(module, initialize, keys, fill) for fill in (0, 1))
    return {
        key: value
        for key, value in first.items()
        if not value.is_meta and torch.equal(value, second[key])
    }


def rehearse(
    module: nn.Module, initialize: Initializer, keys: set[int], fill: float
) -> dict[int, Tensor]:
    """Runs the initializer on stand-ins, of which only the wanted tensors' have memory."""
    slots = _slots(module)
    try:
        for table, name, tensor in slots:
            is_wanted = id(tensor) in keys
            table[name] = (
                torch.full_like(tensor, fill, device="cpu") if is_wanted else meta_twin(tensor)
            )
        initialize(module)
        return {id(old): table[name].to(old.dtype) for table, name, old in slots if id(old) in keys}
    finally:
        for table, name, tensor in slots:
            table[name] = tensor
