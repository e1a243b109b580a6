"""One call of a schedule, as headrace/pipeline/local/stage.h describes it to the runtime."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from headrace import ArgumentError
from headrace._tree import read_structure, take_apart, tensors_in, with_tensors, write_structure
from headrace.compat.pipelining._split_model import Named, SplitModel, leaves_by_path
from headrace.compat.pipelining._stage_module import StageInput, StageModule
from headrace.compat.pipelining._wrappers import check_wrappers, replicated_parameters, unwrapped
from headrace.compat.pipelining.microbatch import merge_chunks, split_args_kwargs_into_chunks
from headrace.compat.pipelining.stage import _PipelineStageBase

Received = Sequence[tuple[list[Any], bytes]]  # by source, tensors and their structure


@dataclass
class Request:
    """What the caller has passed to a schedule and to this call of it."""

    args: tuple[Any, ...]
    kwargs: Named
    target: Any
    loss_kwargs: Named
    return_outputs: bool
    trains: bool
    microbatches: int
    loss_fn: Callable[..., Any] | None
    args_spec: Any
    kwargs_spec: Any
    output_spec: Any
    averages: bool


@dataclass
class Source:
    stage: int
    takes_all: bool = False
    outputs: list[int] = field(default_factory=list)
    arguments: list[int] = field(default_factory=list)


class Microbatch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: Named
    target: Any


def _split(request: Request, whole: Microbatch) -> tuple[list[Microbatch], bool]:
    """Says too whether anything was split. The target may have rows of its own, such as tokens."""
    count = request.microbatches
    args, kwargs = split_args_kwargs_into_chunks(
        whole.args, whole.kwargs, count, request.args_spec, request.kwargs_spec
    )
    targets = [own[0] for own in split_args_kwargs_into_chunks((whole.target,), None, count)[0]]
    parts = [Microbatch(*each) for each in zip(args, kwargs, targets, strict=False)]
    is_split = [
        any(a is not b for a, b in zip(tree_leaves(part), tree_leaves(value), strict=True))
        for part, value in [(parts[0][:2], whole[:2]), (parts[0].target, whole.target)]
    ]
    if all(is_split) and len(args) != len(targets):
        raise ArgumentError(
            f"The arguments have rows for {len(args)} micro-batches but the target for "
            f"{len(targets)}. Pass parts of the same batch."
        )
    return parts, any(is_split)


def _rows(microbatch: Microbatch) -> int:
    return next((len(each) for each in tensors_in(microbatch.target) if each.dim() > 0), 1)


def _detached(value: Any) -> Any:
    return with_tensors(value, [each.detach() for each in tensors_in(value)])


def _sendable(tensor: Tensor, stage: int) -> Tensor:
    """A wrapper, such as a collective's pending result, gives way to its values."""
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return tensor
    if hasattr(tensor, "placements"):
        raise ArgumentError(
            f"Stage {stage} returns a {type(tensor).__name__}, which cannot go to another stage. "
            "Return its to_local(), and wrap that again in the next stage."
        )
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _split_model_in(module: nn.Module) -> SplitModel | None:
    return next((m._split_model for m in module.modules() if isinstance(m, StageModule)), None)


class LocalStage:
    """A stage that takes all that the one before it returns."""

    def __init__(
        self, stage: _PipelineStageBase, parts: list[Microbatch], outputs: list[Any]
    ) -> None:
        self.index, self.device = stage.stage_index, torch.device(stage.device)
        self.dw_builder, self.module = stage.dw_builder, unwrapped(stage.submod)
        self.split_model = _split_model_in(self.module)
        self.is_opaque = self.split_model is not None
        self.sources = [] if stage.is_first else [Source(self.index - 1, takes_all=True)]
        self._is_last, self._parts, self._outputs = stage.is_last, parts, outputs

    def forward(self, index: int, received: Received) -> tuple[list[Tensor], bytes, list[Any]]:
        """Returns its outputs, their structure unless they are all tensors, and `_offered`."""
        part = self._parts[index]
        output = self.module(*(self._inputs(received) if self.index else part.args), **part.kwargs)
        if self._is_last:
            self._outputs.append(output)
            return [], b"", []
        values = tuple(output) if type(output) in (tuple, list) else (output,)
        tensors, structure = list(values), b""
        if not all(isinstance(each, Tensor) for each in values):
            tensors, holes = take_apart(values)
            structure = write_structure(holes)
        return [_sendable(each, self.index) for each in tensors], structure, self._offered(part)

    def named_weights(self) -> dict[str, Tensor]:
        """Those whose names mean the same on every rank."""
        if self.split_model is None:
            return {}
        own = {id(each) for each in self.module.parameters()}
        return {name: p for name, p in self.split_model.model.named_parameters() if id(p) in own}

    def _inputs(self, received: Received) -> Sequence[Any]:
        tensors, structure = received[0]
        return with_tensors(read_structure(structure), tensors) if structure else tensors

    def _offered(self, part: Microbatch) -> list[Any]:
        return []


class StageOfPipe(LocalStage):
    """The model's arguments come from this rank's keywords, or else from the first stage."""

    split_model: SplitModel

    def __init__(
        self, stage: _PipelineStageBase, parts: list[Microbatch], outputs: list[Any]
    ) -> None:
        super().__init__(stage, parts, outputs)
        at_hand = leaves_by_path(parts[0].kwargs)
        self._awaited = [
            each
            for each in stage._inputs or ()
            if self.index > 0 and (each.stage is not None or each.name not in at_hand)
        ]
        sources = {each.stage or 0: Source(each.stage or 0) for each in self._awaited}
        for each in self._awaited:
            source = sources[each.stage or 0]
            (source.arguments if each.stage is None else source.outputs).append(each.position)
        self.sources = list(sources.values())

    def _inputs(self, received: Received) -> Sequence[Any]:
        arrived: dict[tuple[int | None, int], Tensor | None] = {}
        for source, (tensors, _) in zip(self.sources, received, strict=True):
            keys = [(source.stage, i) for i in source.outputs]
            arrived.update(
                zip([*keys, *((None, i) for i in source.arguments)], tensors, strict=True)
            )
        return [self._present(arrived[each.stage, each.position], each) for each in self._awaited]

    def _present(self, tensor: Tensor | None, wanted: StageInput) -> Tensor:
        if tensor is None:
            raise ArgumentError(
                f'Stage {self.index} reads the argument "{wanted.name}". Pass it on the first '
                "stage's rank, or by keyword on this one."
            )
        return tensor

    def _offered(self, part: Microbatch) -> list[Any]:
        if self.index > 0:
            return []
        positional, keywords = self.split_model.bind(part.args, part.kwargs)
        given = leaves_by_path(positional | keywords)
        return [given.get(path) for path in self.split_model.example_tensors()]


class LocalBatch:
    """After the call, the last stage's rank has the `output` and the `losses`."""

    def __init__(self, stages: Sequence[_PipelineStageBase], request: Request) -> None:
        args = request.args if stages[0].is_first else ()
        target = request.target if stages[-1].is_last else None
        if request.trains and stages[-1].is_last and target is None:
            raise ArgumentError("There is a loss_fn but no target. Pass target= on this rank.")
        parts, is_split = _split(request, Microbatch(args, request.kwargs, target))
        self._request, self._parts = request, parts
        self._outputs: list[Any] = []  # from the last stage's forward until its loss
        self._chunks: list[Any] = []
        self.output: Any = None
        self.losses: list[Any] = []
        self.stages = [
            (LocalStage if stage._inputs is None else StageOfPipe)(stage, parts, self._outputs)
            for stage in stages
        ]
        self.microbatches = len(parts) if is_split else None
        self.given = [tensors_in((part, request.loss_kwargs)) for part in parts]
        self.rows, self.averages = [_rows(part) for part in parts], request.averages
        self._find_weights(stages)

    def loss(self, index: int) -> Tensor | None:
        request, output = self._request, self._outputs.pop()
        if request.return_outputs:
            self._chunks.append(_detached(output))
        target = self._parts[index].target
        if request.loss_fn is None or target is None:
            return None
        loss = request.loss_fn(output, target, **request.loss_kwargs)
        self.losses.append(_detached(loss))
        if request.trains and not isinstance(loss, Tensor):
            raise ArgumentError(f"loss_fn returned a {type(loss).__name__}. Return a tensor.")
        return loss if request.trains else None

    def finish(self) -> None:
        if self._chunks:
            self.output = merge_chunks(self._chunks, self._request.output_spec)

    def _find_weights(self, stages: Sequence[_PipelineStageBase]) -> None:
        modules = [stage.submod for stage in stages]
        if isinstance(self._request.loss_fn, nn.Module):
            modules.append(self._request.loss_fn)
        self.weights = [each for each in nn.ModuleList(modules).parameters() if each.requires_grad]
        self.named = {k: v for stage in self.stages for k, v in stage.named_weights().items()}
        replicated = {}
        for stage in stages:
            check_wrappers(stage.submod, stage.stage_index)
            for name, parameter in replicated_parameters(stage.submod).items():
                replicated[id(parameter)] = (f"{name} of stage {stage.stage_index}", parameter)
        self.replicated = dict(replicated.values())
