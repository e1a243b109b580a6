"""The backward pass of one eager stage, whole or in two halves."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from headrace import _C
from headrace._tree import tensors_in

Gradients = tuple[Tensor | None, ...]


def _pairs(output: Any, gradient: Any) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Each tensor in `output`, with what `gradient` has in its place."""
    if gradient is None:
        yield from ((tensor, None) for tensor in tensors_in(output))
    elif isinstance(output, Tensor):
        if isinstance(gradient, (tuple, list)) and len(gradient) == 1:
            gradient = gradient[0]
        if not isinstance(gradient, Tensor | None):
            raise TypeError(f"stage_backward: a tensor's gradient is a {type(gradient).__name__}.")
        yield output, gradient
    elif isinstance(output, Mapping):
        for key, part in output.items():
            yield from _pairs(part, gradient[key])
    else:
        parts = output if isinstance(output, (tuple, list)) else tensors_in(output)
        gradients = gradient if isinstance(gradient, (tuple, list)) else tensors_in(gradient)
        if parts and len(parts) != len(gradients):
            raise _C.ArgumentError(
                f"stage_backward: there are {len(gradients)} gradients for {len(parts)} outputs. "
                "Pass one for each, and None where there is none."
            )
        for pair in zip(parts, gradients, strict=False):
            yield from _pairs(*pair)


def _listed(values: Any) -> list[Any]:
    if isinstance(values, Tensor):
        return [values]
    return list(values.values() if isinstance(values, Mapping) else values)


def _flatten(
    outputs: Any, gradients: Any, inputs: Any
) -> tuple[list[Tensor], list[Tensor | None], list[Tensor | None]]:
    pairs = list(_pairs(outputs, gradients))
    given = [gradient for _, gradient in pairs]
    # With no gradient at all, the outputs are losses.
    are_losses = all(each is None for each in given) and (
        gradients is None or all(output.numel() == 1 for output, _ in pairs)
    )
    return (
        [output for output, _ in pairs],
        [] if are_losses else given,
        [each if isinstance(each, Tensor) else None for each in _listed(inputs)],
    )


def stage_backward(stage_output: Any, output_grads: Any, input_values: Iterable[Any]) -> Gradients:
    """Returns the inputs' gradients, None where there is none, and accumulates the weights'.

    `output_grads` has the structure of `stage_output`, or is None for a loss.
    """
    return tuple(_C.stage_backward(*_flatten(stage_output, output_grads, input_values)))


def stage_backward_input(
    stage_outputs: Any, output_grads: Any, input_values: Iterable[Any], weights: Any = None
) -> tuple[Gradients, _C.WeightPass]:
    """Returns the inputs' gradients and a handle. Sets their `.grad`, and no weight's.

    It has no need of `weights`, which PyTorch's function of this name takes.
    """
    gradients, rest = _C.stage_backward_input(*_flatten(stage_outputs, output_grads, input_values))
    return tuple(gradients), rest


def stage_backward_weight(
    weights: Iterable[Tensor], handle: _C.WeightPass, retain_graph: bool = False
) -> Gradients:
    """Finishes the pass that gave `handle`, for these weights, and returns their `.grad`."""
    weights = _listed(weights)
    _C.stage_backward_weight(weights, handle, retain_graph)
    return tuple(weight.grad for weight in weights)
