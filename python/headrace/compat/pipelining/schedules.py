"""The original's schedule classes, each the name of one of Headrace's families."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from headrace import _C, ArgumentError, Error
from headrace._group import as_group, fake_group
from headrace.compat.pipelining._batch import LocalBatch, Request
from headrace.compat.pipelining._fake import for_absent_stages, with_absent_stages
from headrace.compat.pipelining._wrappers import replica_group
from headrace.compat.pipelining.stage import _PipelineStageBase, refuse_overrides

__all__ = [
    "PipelineScheduleMulti",
    "PipelineScheduleSingle",
    "Schedule1F1B",
    "ScheduleDualPipeV",
    "ScheduleGPipe",
    "ScheduleInterleaved1F1B",
    "ScheduleInterleavedZeroBubble",
    "ScheduleLoopedBFS",
    "ScheduleZBVZeroBubble",
    "get_schedule_class",
]

LossFunction = Callable[..., Any]
_DEFAULT_TIMEOUT = 1800.0  # seconds, as torch.distributed's


def _timeout_of(stage: _PipelineStageBase) -> float:
    """The process group's own, where its backend tells."""
    if fake_group(stage.group):
        return _DEFAULT_TIMEOUT  # its options are a null pointer
    group = stage.group or (dist.group.WORLD if dist.is_available() else None)
    try:
        backend = group._get_backend(torch.device(stage.device))  # type: ignore[union-attr]
        return float(backend.options._timeout.total_seconds())
    except (AttributeError, RuntimeError):
        return _DEFAULT_TIMEOUT


class _PipelineSchedule:
    _family: ClassVar[str | None] = None

    def __init__(
        self,
        stages: Sequence[_PipelineStageBase],
        n_microbatches: int,
        loss_fn: LossFunction | None,
        chunk_specs: tuple[Any, Any, Any],
        scale_grads: bool,
        needs_grad_mode: bool = True,
    ) -> None:
        self._check_stages(stages)
        self._stages = sorted(stages, key=lambda stage: stage.stage_index)
        self._n_microbatches, self._loss_fn, self.scale_grads = n_microbatches, loss_fn, scale_grads
        self._args_chunk_spec, self._kwargs_chunk_spec, self._output_merge_spec = chunk_specs
        self._has_backward, self._needs_grad_mode = loss_fn is not None, needs_grad_mode
        first = self._stages[0]
        self.rank, self.pp_group_size = first.group_rank, first.group_size
        self._num_stages = first.num_stages
        schedule = self._make_schedule()
        self.stage_index_to_group_rank = {i: schedule.rank_of(i) for i in range(schedule.stages)}
        self._check_placement()
        for stage in self._stages:
            stage.stage_index_to_group_rank = self.stage_index_to_group_rank
        self._replicas = self._replica_group()
        is_replicated = self._replicas is not None and not fake_group(self._replicas)
        replicas = as_group(self._replicas) if is_replicated else None
        self._is_alone = first._ranks.size < self.pp_group_size
        self._running = with_absent_stages(self._stages) if self._is_alone else self._stages
        if self._is_alone:
            schedule = _C.on_one_rank(schedule)
        self._runner = _C.LocalRunner(schedule, first._ranks, replicas, _timeout_of(first))

    def __init_subclass__(cls) -> None:
        parts = ["_split_inputs", "_merge_outputs", "_compute_loss", "_maybe_compute_loss"]
        refuse_overrides(cls, ["_step_microbatches", "_calculate_single_rank_operations", *parts])

    def step(
        self,
        *args: Any,
        target: Any = None,
        losses: list[Any] | None = None,
        return_outputs: bool = True,
        loss_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Runs a whole batch, and with a `loss_fn` adds its gradients to `.grad`.

        The first stage takes `args`, and every stage of this rank `kwargs`. The last stage's rank
        takes `target`, has `losses` filled with each micro-batch's, and returns the output. If one
        rank raises, all do, and no gradient has changed.
        """
        name = f"{type(self).__name__}.{'eval' if self._is_evaluating() else 'step'}"
        request = Request(
            args=args,
            kwargs=kwargs,
            target=target,
            loss_kwargs=loss_kwargs or {},
            return_outputs=return_outputs,
            trains=self._has_backward,
            microbatches=self._n_microbatches,
            loss_fn=self._loss_fn,
            args_spec=self._args_chunk_spec,
            kwargs_spec=self._kwargs_chunk_spec,
            output_spec=self._output_merge_spec,
            averages=bool(self.scale_grads),
        )
        if self._is_alone:
            request = for_absent_stages(self._stages, request)
        batch = self._run(name, request, losses)
        if losses is not None and self._stages[-1].is_last:
            losses[:] = batch.losses
        return batch.output

    def eval(
        self, *args: Any, target: Any = None, losses: list[Any] | None = None, **kwargs: Any
    ) -> Any:
        """As `step`, with the forward pass alone and grad mode off."""
        had_backward, self._has_backward = self._has_backward, False
        try:
            return self.step(*args, target=target, losses=losses, **kwargs)
        finally:
            self._has_backward = had_backward

    def _is_evaluating(self) -> bool:
        return self._loss_fn is not None and not self._has_backward

    def _run(self, name: str, request: Request, losses: Any) -> LocalBatch:
        batches, has_grad_mode = [], torch.is_grad_enabled()

        def describe() -> LocalBatch:  # within the call, so that the other ranks hear of an error
            self._check_call(name, losses, has_grad_mode)
            for stage in self._stages:
                stage.has_backward = request.trains
            batches.append(LocalBatch(self._running, request))
            return batches[0]

        self._runner.run(name, request.trains, describe)
        return batches[0]

    def _check_call(self, name: str, losses: Any, has_grad_mode: bool) -> None:
        needs_mode = self._needs_grad_mode or torch.is_inference_mode_enabled()
        if self._has_backward and needs_mode and not has_grad_mode:
            raise Error(f"{name} requires gradients to be enabled, but they are not. Call eval.")
        if losses is not None and not isinstance(losses, list):
            raise TypeError(f"{name}: losses is a {type(losses).__name__}. Pass a list.")
        if self._replica_group() is not self._replicas:
            raise ArgumentError(
                f"{name}: a stage's DistributedDataParallel has changed since the schedule was "
                "made. Make a new schedule."
            )

    def _check_stages(self, stages: Any) -> None:
        name = type(self).__name__
        if not isinstance(stages, (list, tuple)) or not stages:
            raise TypeError(f"{name}: stages is {stages!r}. Pass a list of this rank's stages.")
        for stage in stages:
            if not isinstance(stage, _PipelineStageBase):
                raise TypeError(
                    f"{name} was given a {type(stage).__module__}.{type(stage).__name__} for a "
                    "stage. Make it with headrace.compat.pipelining's PipelineStage."
                )
            if (stage.num_stages, stage.group_size) != (stages[0].num_stages, stages[0].group_size):
                raise ArgumentError(
                    f"{name}: the stages differ in num_stages or in their group. Pass the same."
                )

    def _make_schedule(self) -> _C.Schedule:
        name, ranks, own = type(self).__name__, self.pp_group_size, len(self._stages)
        if self._family is None:
            raise TypeError(f"{name} is only a base class. Use one of {', '.join(_CLASSES)}.")
        if own * ranks != self._num_stages:
            raise ArgumentError(
                f"{name}: num_stages is {self._num_stages}, but {ranks} ranks with {own} each have "
                f"{own * ranks}. Give every rank the same number of stages."
            )
        try:
            return _C.make_schedule(self._family, ranks, self._n_microbatches, own)
        except ArgumentError as error:
            raise ArgumentError(f"{name}: {error}") from None

    def _check_placement(self) -> None:
        due = [i for i, rank in self.stage_index_to_group_rank.items() if rank == self.rank]
        given = [stage.stage_index for stage in self._stages]
        if given != due:
            raise ArgumentError(
                f"{type(self).__name__}: rank {self.rank} has the stages {given}, but this "
                f"schedule runs {due} there. Build those."
            )

    def _replica_group(self) -> Any:
        groups = {replica_group(stage.submod) for stage in self._stages} - {None}
        if len(groups) > 1:
            raise ArgumentError(
                f"{type(self).__name__}: the stages of rank {self.rank} are replicated over "
                "different groups. Give each DistributedDataParallel the same process_group."
            )
        return groups.pop() if groups else None


class PipelineScheduleSingle(_PipelineSchedule):
    """One stage on each rank. `scale_grads` averages the micro-batches' losses."""

    def __init__(
        self,
        stage: _PipelineStageBase,
        n_microbatches: int,
        loss_fn: LossFunction | None = None,
        args_chunk_spec: Any = None,
        kwargs_chunk_spec: Any = None,
        output_merge_spec: Any = None,
        scale_grads: bool = True,
    ) -> None:
        specs = (args_chunk_spec, kwargs_chunk_spec, output_merge_spec)
        super().__init__([stage], n_microbatches, loss_fn, specs, scale_grads)
        self._stage = stage


class PipelineScheduleMulti(_PipelineSchedule):
    """Several stages on each rank. The transport orders its receives: `defer_pp_recv` is unused."""

    def __init__(
        self,
        stages: Sequence[_PipelineStageBase],
        n_microbatches: int,
        loss_fn: LossFunction | None = None,
        args_chunk_spec: Any = None,
        kwargs_chunk_spec: Any = None,
        output_merge_spec: Any = None,
        scale_grads: bool = True,
        backward_requires_autograd: bool = True,
        defer_pp_recv: bool = False,
    ) -> None:
        specs = (args_chunk_spec, kwargs_chunk_spec, output_merge_spec)
        super().__init__(
            stages, n_microbatches, loss_fn, specs, scale_grads, backward_requires_autograd
        )


class ScheduleGPipe(PipelineScheduleSingle):
    """All forward passes, and then all backward passes."""

    _family = "gpipe"


class Schedule1F1B(PipelineScheduleSingle):
    """Forward and backward passes take turns."""

    _family = "1f1b"


class ScheduleLoopedBFS(PipelineScheduleMulti):
    """Stage i is on rank i % ranks, and takes all micro-batches before the rank's next stage."""

    _family = "looped-bfs"

    def __init__(
        self,
        stages: Sequence[_PipelineStageBase],
        n_microbatches: int,
        loss_fn: LossFunction | None = None,
        output_merge_spec: Any = None,
        scale_grads: bool = True,
        backward_requires_autograd: bool = True,
        defer_pp_recv: bool = False,
    ) -> None:
        super().__init__(
            stages,
            n_microbatches,
            loss_fn,
            output_merge_spec=output_merge_spec,
            scale_grads=scale_grads,
            backward_requires_autograd=backward_requires_autograd,
        )


class ScheduleInterleaved1F1B(PipelineScheduleMulti):
    """Stage i is on rank i % ranks, and forward and backward passes take turns."""

    _family = "interleaved"


class ScheduleInterleavedZeroBubble(PipelineScheduleMulti):
    """As `ScheduleInterleaved1F1B`, with the weights' gradients put off into the bubbles."""

    _family = "interleaved-zb"


class ScheduleZBVZeroBubble(PipelineScheduleMulti):
    """Rank r has the stages r and num_stages - 1 - r, and weights' gradients fill the bubbles."""

    _family = "zb-v"


class ScheduleDualPipeV(PipelineScheduleMulti):
    """Placed as `ScheduleZBVZeroBubble`, with each forward pass paired with a backward one."""

    _family = "dualpipe-v"


_CLASSES: dict[str, type[_PipelineSchedule]] = {
    each.__name__: each
    for base in (PipelineScheduleSingle, PipelineScheduleMulti)
    for each in base.__subclasses__()
}


def get_schedule_class(schedule_name: str) -> type[_PipelineSchedule]:
    """By its name without "Schedule", as in "1F1B", in any case."""
    classes = {name.removeprefix("Schedule"): each for name, each in _CLASSES.items()}
    classes |= {each.__name__: each for each in (PipelineScheduleSingle, PipelineScheduleMulti)}
    for name, each in classes.items():
        if name.lower() == schedule_name.lower():
            return each
    raise ArgumentError(f"Unknown schedule name '{schedule_name}'. Choose from {list(classes)}.")
