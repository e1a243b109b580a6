"""On the backend "fake" a rank runs alone, to measure its memory or time.

It gets zeros in place of what the other ranks' stages would send, both forward and backward.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from headrace import ArgumentError
from headrace._tree import tensors_in, with_tensors
from headrace.compat.pipelining._batch import Request
from headrace.compat.pipelining.stage import PipelineStage, _PipelineStageBase


class _AbsentModule(nn.Module):
    """Returns zeros like `outputs`, or else a single one."""

    def __init__(self, outputs: Any, device: torch.device) -> None:
        super().__init__()
        self.outputs = outputs
        self.zero = nn.Parameter(torch.zeros((), device=device))  # so that the outputs require grad

    def forward(self, *inputs: Any, **_: Any) -> Any:
        zero = sum((each.sum() * 0 for each in tensors_in(inputs) if each.requires_grad), self.zero)
        if self.outputs is None:
            return zero
        made = [torch.zeros_like(each, device=zero.device) for each in tensors_in(self.outputs)]
        for each in made:
            if each.is_floating_point() or each.is_complex():
                each.add_(zero)
        return with_tensors(self.outputs, made)


def with_absent_stages(own: Sequence[_PipelineStageBase]) -> list[_PipelineStageBase]:
    stages = {stage.stage_index: stage for stage in own}
    count, device = own[0].num_stages, torch.device(own[0].device)
    for stage in own:
        is_fed = stage.is_first or (stage.stage_index - 1 in stages and stage._inputs is None)
        if not is_fed and stage._input_args is None:
            raise ArgumentError(
                f'Stage {stage.stage_index}: on the backend "fake" no rank sends it anything. Make '
                "it with PipelineStage, and pass one micro-batch's inputs as input_args."
            )
    for index in sorted(set(range(count)) - set(stages)):
        outputs = stages[index + 1]._input_args if index + 1 in stages else None
        module = _AbsentModule(outputs, device)
        stages[index] = PipelineStage(module, index, count, device, group=own[0].group)
    return [stages[index] for index in range(count)]


def for_absent_stages(own: Sequence[_PipelineStageBase], request: Request) -> Request:
    """Without what only the first or last stage would read, unless that is this rank's."""

    def loss_fn(zero: Tensor, _target: Tensor) -> Tensor:
        return zero.mean()

    if not own[0].is_first:
        request = replace(request, args=(), args_spec=None)
    if own[-1].is_last:
        return request
    return replace(
        request, target=torch.zeros(()), loss_fn=loss_fn, loss_kwargs={}, return_outputs=False
    )
