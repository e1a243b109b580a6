"""A module, its place among the stages, and the ranks that it runs with."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from headrace import _C, ArgumentError
from headrace._group import as_group, fake_group, world
from headrace.compat.pipelining._stage_module import PipeInfo, StageInput, StageModule
from headrace.compat.pipelining._wrappers import check_wrappers, unwrapped

__all__ = ["PipelineStage", "build_stage"]

Device = torch.device | str | int
WeightPassBuilder = Callable[[], Callable[..., None]]


def refuse_overrides(subclass: type, methods: Iterable[str]) -> None:
    """For methods of the original's that nothing here would call."""
    for name in methods:
        if name in vars(subclass):
            raise TypeError(
                f"{subclass.__name__} overrides {name}, which Headrace's runtime never calls. Put "
                "that work in the stage's module, in its dw_builder, or around step."
            )


class _PipelineStageBase:
    _inputs: tuple[StageInput, ...] | None = None  # otherwise the outputs of the stage before
    _input_args: Any = None

    def __init__(
        self,
        submodule: nn.Module,
        stage_index: int,
        num_stages: int,
        device: Device,
        group: Any = None,
        dw_builder: WeightPassBuilder | None = None,
    ) -> None:
        if not 0 <= stage_index < num_stages:
            raise ArgumentError(
                f"Stage index {stage_index} is out of range of {num_stages}. Pass one from 0 to "
                f"{num_stages - 1}."
            )
        fake = fake_group(group)
        ranks = _C.lone_group() if fake else world() if group is None else as_group(group)
        if ranks is None:
            raise ArgumentError(
                f"Stage {stage_index}: there is no group of ranks. Call "
                "torch.distributed.init_process_group first, or launch with torchrun."
            )
        rank, size = (fake.rank(), fake.size()) if fake else (ranks.rank, ranks.size)
        if size > num_stages:
            raise ArgumentError(
                f"Pipeline group size {size} cannot be larger than number of stages "
                f"{num_stages}. Pass the group of this pipeline's ranks."
            )
        check_wrappers(submodule, stage_index)
        self.submod, self.stage_index, self.num_stages = submodule, stage_index, num_stages
        self.device, self.group, self.dw_builder = device, group, dw_builder
        self.group_rank, self.group_size, self._ranks = rank, size, ranks
        self.stage_index_to_group_rank = {i: i % size for i in range(num_stages)}
        self.has_backward = False

    def __init_subclass__(cls) -> None:
        passes = ["forward_one_chunk", "backward_one_chunk", "backward_weight_one_chunk"]
        parts = ["forward_maybe_with_nosync", "backward_maybe_with_nosync"]
        refuse_overrides(cls, [*passes, *parts, "perform_reduce_grad", "scale_grads"])

    @property
    def is_first(self) -> bool:
        return self.stage_index == 0

    @property
    def is_last(self) -> bool:
        return self.stage_index == self.num_stages - 1

    def scale_grads(self, grad_scale_factor: float) -> None:
        """Divides the module's gradients by it."""
        for parameter in self.submod.parameters():
            if parameter.grad is not None:
                parameter.grad.div_(grad_scale_factor)


class PipelineStage(_PipelineStageBase):
    """A module that is called with the outputs of the stage before it.

    Every message says its own shapes, so the examples and `get_mesh` are not needed, but for
    `input_args` on the backend "fake".
    `dw_builder` is called after each backward pass, and returns what the schedule runs as W.
    """

    def __init__(
        self,
        submodule: nn.Module,
        stage_index: int,
        num_stages: int,
        device: Device,
        input_args: Any = None,
        output_args: Any = None,
        output_grads: Any = None,
        input_grads: Any = None,
        group: Any = None,
        dw_builder: WeightPassBuilder | None = None,
        get_mesh: Any = None,
    ) -> None:
        super().__init__(submodule, stage_index, num_stages, device, group, dw_builder)
        if fake_group(group):
            self._input_args = input_args


class _PipelineStage(_PipelineStageBase):
    """A stage of a pipe, which may read from any earlier one."""

    def __init__(
        self,
        stage_module: nn.Module,
        stage_index: int,
        pipe_info: PipeInfo,
        device: Device,
        group: Any = None,
    ) -> None:
        super().__init__(stage_module, stage_index, pipe_info.num_stages, device, group)
        module = unwrapped(stage_module)
        inner = next((each for each in module.modules() if isinstance(each, StageModule)), None)
        if inner is None or inner._stage_index != stage_index:
            raise ArgumentError(
                f"build_stage: the module is not stage {stage_index} of a pipe. Pass "
                f"pipe.get_stage_module({stage_index}), or use PipelineStage."
            )
        self.pipe_info, self._inputs = pipe_info, pipe_info.graph[stage_index]
        inner._split_model.model.to(torch.device(device))  # a capture runs all of it


def build_stage(
    stage_module: nn.Module,
    stage_index: int,
    pipe_info: PipeInfo,
    device: Device,
    group: Any = None,
) -> _PipelineStage:
    """For `pipe.get_stage_module(stage_index)`, which may be wrapped, and `pipe.info()`."""
    return _PipelineStage(stage_module, stage_index, pipe_info, device, group)
