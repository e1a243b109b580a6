"""Finds the loss in what `loss_fn` or the model returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from headrace import _C


def as_loss(loss: Any) -> Any:
    if isinstance(loss, Tensor):
        return loss
    if isinstance(loss, (tuple, list)) and len(loss) == 2 and isinstance(loss[0], Tensor):
        return loss[0], torch.as_tensor(loss[1])
    raise _C.ArgumentError(
        f"Pipeline.step: the loss is a {type(loss).__name__}. It must be a tensor, or a pair of a "
        "sum and a count, from loss_fn, the model's output or its loss field."
    )


def own_loss(output: Any) -> Any:
    if isinstance(output, Mapping):
        return as_loss(output.get("loss"))
    if isinstance(output, (tuple, list)) and output and not hasattr(output, "loss"):
        return as_loss(_loss_among(output))
    return as_loss(getattr(output, "loss", output))


def _loss_among(outputs: Sequence[Any]) -> Any:
    """The first, or the pair if the second is a count."""
    second = outputs[1] if len(outputs) == 2 else None
    if not isinstance(second, (int, float, Tensor)) or torch.as_tensor(second).numel() != 1:
        return outputs[0]
    if torch.as_tensor(second).is_floating_point():
        raise _C.ArgumentError(
            "Pipeline.step: the model returns two numbers, which could be (sum, count) or a loss "
            "and a metric. Pass a loss_fn that returns the loss, or the pair."
        )
    return outputs
