"""Builds modules with their parameters on the meta device."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

# From each real parameter to its twin, so that one which is registered twice stays tied.
_twins: ContextVar[Any] = ContextVar("headrace_meta_twins", default=None)


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Modules that this thread builds get their parameters on the meta device, and real buffers."""
    _install_hook()
    token = _twins.set(WeakIdKeyDictionary())
    try:
        yield
    finally:
        _twins.reset(token)


@functools.cache
def _install_hook() -> None:
    """For good, since removing it would disturb a thread that is running the hooks."""
    nn.modules.module.register_module_parameter_registration_hook(_to_meta)


def _to_meta(_module: nn.Module, _name: str, parameter: Tensor) -> Any:
    twins = _twins.get()
    if twins is None or parameter.is_meta or nn.parameter.is_lazy(parameter):
        return None
    if parameter not in twins:
        twins[parameter] = meta_twin(parameter)
    return twins[parameter]


def meta_twin(tensor: Tensor) -> Tensor:
    twin = tensor.detach().to("meta").as_subclass(type(tensor))
    vars(twin).update(vars(tensor))
    return twin.requires_grad_(tensor.requires_grad)
