"""Empty tensors that carry a dependency and no data."""

import torch
from torch import Tensor

from headrace.compat.sync.stream import default_stream, use_stream

__all__ = ["get_phony"]

_made: dict[tuple[torch.device, bool], Tensor] = {}


def get_phony(device: torch.device, *, requires_grad: bool) -> Tensor:
    """The same tensor every time, so an autograd function must return its `detach()`."""
    key = (torch.device(device), requires_grad)
    if key not in _made:
        with torch.inference_mode(False), use_stream(default_stream(key[0])):
            _made.setdefault(key, torch.empty(0, device=device, requires_grad=requires_grad))
    return _made[key]
