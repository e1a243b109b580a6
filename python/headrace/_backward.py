"""The backward pass of one eager stage, whole or in two halves."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from headrace import _C

Gradients = tuple[Tensor | None, ...]


def _pairs(output: Any, gradient: Any) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Each tensor in `output` that requires grad, with what `gradient` has in its place."""
    if isinstance(output, Tensor):
        if isinstance(gradient, (tuple, list)) and len(gradient) == 1:
            gradient = gradient[0]
        if not isinstance(gradient, Tensor | None):
            raise TypeError(f"stage_backward: a tensor's gradient is a {type(gradient).__name__}.")
        if output.requires_grad:
            is_loss = gradient is None and output.numel() == 1
            yield output, torch.ones_like(output) if is_loss else gradient
    elif isinstance(output, Mapping):
        for key, part in output.items():
            yield from _pairs(part, None if gradient is None else gradient[key])
    elif isinstance(output, (tuple, list)):
        parts = [gradient] if isinstance(gradient, Tensor) else gradient
        if parts is not None and len(parts) != len(output):
            raise _C.ArgumentError(
                f"stage_backward: there are {len(parts)} gradients for {len(output)} outputs. Pass "
                "one for each, and None where there is none."
            )
        for i, part in enumerate(output):
            yield from _pairs(part, None if parts is None else parts[i])


def _flatten(
    outputs: Any, gradients: Any, inputs: Iterable[Any]
) -> tuple[list[Tensor], list[Tensor | None], list[Tensor | None]]:
    pairs = list(_pairs(outputs, gradients))
    return (
        [output for output, _ in pairs],
        [] if gradients is None else [gradient for _, gradient in pairs],
        [each if isinstance(each, Tensor) else None for each in inputs],
    )


def stage_backward(stage_output: Any, output_grads: Any, input_values: Iterable[Any]) -> Gradients:
    """Returns the inputs' gradients, None where there is none, and accumulates the weights'.

    `output_grads` has the structure of `stage_output`, or is None for a loss.
    """
    return tuple(_C.stage_backward(*_flatten(stage_output, output_grads, input_values)))


def stage_backward_input(
    stage_outputs: Any, output_grads: Any, input_values: Iterable[Any]
) -> tuple[Gradients, _C.WeightPass]:
    """Returns the inputs' gradients and a handle. Sets their `.grad`, and no weight's."""
    gradients, rest = _C.stage_backward_input(*_flatten(stage_outputs, output_grads, input_values))
    return tuple(gradients), rest


def stage_backward_weight(
    weights: Iterable[Tensor], handle: _C.WeightPass, retain_graph: bool = False
) -> Gradients:
    """Finishes the pass that gave `handle`, for these weights, and returns their `.grad`."""
    weights = list(weights)
    _C.stage_backward_weight(weights, handle, retain_graph)
    return tuple(weight.grad for weight in weights)
