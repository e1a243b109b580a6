"""Headrace's backward passes of one stage, with the original's signatures and side effects."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from headrace import _backward
from headrace._backward import Gradients
from headrace._tree import tensors_in


def stage_backward(
    stage_output: Any,
    output_grads: Any,
    input_values: Iterable[Any],
    outputs_with_grads_idxs: Sequence[int] | None = None,
) -> Gradients:
    """Accumulates the weights' gradients, and moves each input's out of its `.grad`."""
    if outputs_with_grads_idxs is not None:
        stage_output = [stage_output[i] for i in outputs_with_grads_idxs]
        output_grads = [output_grads[i] for i in outputs_with_grads_idxs]
    inputs = list(input_values)
    for each in inputs:
        if isinstance(each, Tensor) and each.requires_grad:
            each.retain_grad()
    # With no input to stop at, the pass reaches the batch that a micro-batch is a view of.
    _backward.stage_backward(stage_output, output_grads, ())
    return tuple(_take_gradient(each) for each in inputs)


def _take_gradient(value: Any) -> Tensor | None:
    if not isinstance(value, Tensor):
        return None
    gradient, value.grad = value.grad, None
    return gradient


def stage_backward_input(
    stage_outputs_or_loss: Any = None,
    output_grads: Any = None,
    input_values: Iterable[Any] = (),
    weights: Iterable[Tensor] = (),
    *,
    stage_outputs: Any = None,
) -> tuple[Gradients, list[dict[str, Any]]]:
    """Returns the inputs' gradients, and a handle for `stage_backward_weight`.

    It adds to the inputs' `.grad` and to no weight's, and detaches the outputs. Without
    `output_grads`, each output's gradient is all ones. It has no need of `weights`.
    """
    if (stage_outputs_or_loss is None) == (stage_outputs is None):
        raise TypeError(
            "stage_backward_input: pass the outputs once, as stage_outputs_or_loss or as "
            "stage_outputs."
        )
    outputs = stage_outputs_or_loss if stage_outputs is None else stage_outputs
    inputs, tensors = list(input_values), tensors_in(outputs)
    if output_grads is None:
        outputs, output_grads = tensors, [torch.ones_like(each) for each in tensors]
    gradients, rest = _backward.stage_backward_input(outputs, output_grads, inputs)
    for output in tensors:
        if not (output.is_leaf or output._is_view() or any(output is each for each in inputs)):
            output.detach_()
    return gradients, [{"weight_pass": rest}]


def stage_backward_weight(
    weights: Iterable[Tensor], param_groups: list[dict[str, Any]], retain_graph: bool = False
) -> Gradients:
    """Finishes the pass that gave `param_groups`, for these weights, and returns their `.grad`."""
    weights = list(weights)
    for group in param_groups:
        _backward.stage_backward_weight(weights, group["weight_pass"], retain_graph)
    return tuple(weight.grad for weight in weights)
