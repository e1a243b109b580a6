"""`pipeline`, with both of PyTorch's signatures, and the `Pipe` that it returns."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar, Token
from typing import Any, ClassVar

from torch import nn
from torch.utils._pytree import tree_leaves

from headrace import ArgumentError, pipe_split
from headrace._tree import with_tensors
from headrace.compat.pipelining._ownership import members_by_stage
from headrace.compat.pipelining._split_model import Arguments, OneRank, SplitModel
from headrace.compat.pipelining._split_points import SplitPoint, annotate_split_points, markers_for
from headrace.compat.pipelining._stage_module import PipeInfo, StageModule, inputs_of
from headrace.compat.pipelining.microbatch import merge_chunks
from headrace.compat.pipelining.stage import Device, _PipelineStage, build_stage

__all__ = [
    "ArgsChunkSpec",
    "KwargsChunkSpec",
    "Pipe",
    "PipeInfo",
    "SplitPoint",
    "annotate_split_points",
    "pipe_split",
    "pipeline",
]


class _ChunkSpecContext:
    current: ClassVar[ContextVar[Any]]

    def __init__(self, chunk_dims: Any) -> None:
        self._chunk_dims = chunk_dims
        self._tokens: list[Token[Any]] = []

    def __enter__(self) -> None:
        self._tokens.append(self.current.set(self._chunk_dims))

    def __exit__(self, *error: object) -> None:
        self.current.reset(self._tokens.pop())


class ArgsChunkSpec(_ChunkSpecContext):
    """Within it, `pipeline` splits the positional arguments along these dimensions."""

    current = ContextVar("args_chunk_spec", default=None)


class KwargsChunkSpec(_ChunkSpecContext):
    """Within it, `pipeline` splits the keyword arguments along these dimensions."""

    current = ContextVar("kwargs_chunk_spec", default=None)


class Pipe(nn.Module):
    """A model in stages, which share its tensors. `pipeline` makes one."""

    has_loss_and_backward = False

    def __init__(self, model: SplitModel, num_chunks: int = 1, output_spec: Any = None) -> None:
        super().__init__()
        stages = model.find_stages()
        self.training = model.model.training
        self.num_stages, self.num_chunks = len(stages), num_chunks
        self._split_model, self._output_spec = model, output_spec
        self._graph = tuple(inputs_of(stage, model) for stage in stages)
        self._rank = OneRank(num_chunks if output_spec is None else 1)
        self.split_gm = nn.ModuleDict(
            {
                f"submod_pp_{i}": StageModule(model, members, i, self._graph)
                for i, members in enumerate(members_by_stage(model.model, stages))
            }
        )

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The model's outputs, as a flat tuple."""
        arguments = self._split_model.bind(args, kwargs)
        if self._output_spec is None or self.num_chunks == 1:
            return tuple(tree_leaves(self._run(arguments)))
        outputs = [self._run(each) for each in self._split_model.split(arguments, self.num_chunks)]
        return tuple(tree_leaves(merge_chunks(outputs, self._output_spec)))

    def get_stage_module(self, stage_idx: int) -> nn.Module:
        if not 0 <= stage_idx < self.num_stages:
            raise ArgumentError(
                f"Invalid stage index {stage_idx}! Pass one from 0 to {self.num_stages - 1}."
            )
        return self.split_gm[f"submod_pp_{stage_idx}"]

    def build_stage(self, stage_index: int, device: Device, group: Any = None) -> _PipelineStage:
        """That stage, for a schedule."""
        module = self.get_stage_module(stage_index)
        return build_stage(module, stage_index, self.info(), device, group)

    def info(self) -> PipeInfo:
        return PipeInfo(self._graph, self.num_stages, num_chunks=self.num_chunks)

    def print_readable(self) -> None:
        print(self)

    def train(self, mode: bool = True) -> "Pipe":
        super().train(mode)
        self._split_model.model.train(mode)
        return self

    def _run(self, arguments: Arguments) -> Any:
        call = self._split_model.call("Pipe", arguments, is_split=self._rank.microbatches > 1)
        with call:
            tensors, structure = self._rank.engine.forward(call)
        return with_tensors(structure, tensors)


def pipeline(module: nn.Module, *args: Any, **kwargs: Any) -> Pipe:
    """Splits `module` at its `pipe_split()` markers and at `split_spec`, and leaves it unchanged.

    `pipeline(module, mb_args, mb_kwargs=None, split_spec=None)` takes an example micro-batch.

    `pipeline(module, num_chunks, example_args, example_kwargs=None, split_spec=None)` takes an
    example batch, and the keywords `args_chunk_spec`, `kwargs_chunk_spec` and `output_chunk_spec`.
    """
    if "num_chunks" in kwargs or (args and isinstance(args[0], int)):
        return _pipeline_of_batch(module, *args, **kwargs)
    return _pipeline_of_microbatch(module, *args, **kwargs)


def _pipeline_of_microbatch(
    module: nn.Module,
    mb_args: Sequence[Any],
    mb_kwargs: Mapping[str, Any] | None = None,
    split_spec: Mapping[str, SplitPoint] | None = None,
    split_policy: Any = None,
) -> Pipe:
    _check(module, mb_args, split_policy)
    return Pipe(SplitModel(module, markers_for(module, split_spec or {}), mb_args, mb_kwargs or {}))


def _pipeline_of_batch(
    module: nn.Module,
    num_chunks: int,
    example_args: Sequence[Any] = (),
    example_kwargs: Mapping[str, Any] | None = None,
    split_spec: Mapping[str, SplitPoint] | None = None,
    split_policy: Any = None,
    *,
    args_chunk_spec: Sequence[Any] | None = None,
    kwargs_chunk_spec: Mapping[str, Any] | None = None,
    output_chunk_spec: Any = None,
) -> Pipe:
    _check(module, example_args, split_policy)
    if num_chunks < 1:
        raise ArgumentError(f"pipeline: num_chunks is {num_chunks} but must be at least 1.")
    model = SplitModel(
        module,
        markers_for(module, split_spec or {}),
        example_args,
        example_kwargs or {},
        num_chunks,
        args_chunk_spec or ArgsChunkSpec.current.get(),
        kwargs_chunk_spec or KwargsChunkSpec.current.get(),
    )
    return Pipe(model, num_chunks, output_chunk_spec)


def _check(module: Any, args: Any, split_policy: Any) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"pipeline: module is a {type(module).__name__}. Pass an nn.Module.")
    if not isinstance(args, (tuple, list)):
        raise TypeError(
            f"pipeline: the example's arguments are a {type(args).__name__}. Pass a tuple, as in "
            "(x,)."
        )
    if split_policy is not None:
        raise ArgumentError(
            "pipeline: a split_policy edits a torch.fx graph, and Headrace makes none. Pass a "
            "split_spec, or let headrace.Pipeline balance the stages."
        )
