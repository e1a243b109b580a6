"""One stage of a pipe, as a module that can be called on its own."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from headrace import _C, ArgumentError
from headrace._tree import with_tensors
from headrace.compat.pipelining._ownership import Part
from headrace.compat.pipelining._split_model import (
    Arguments,
    Named,
    OneRank,
    SplitModel,
    leaves_by_path,
)


class StageInput(NamedTuple):
    """An earlier stage's output or, with no `stage`, a tensor among the model's arguments."""

    name: str
    stage: int | None
    position: int
    shape: tuple[int, ...]  # in the example


@dataclass
class PipeInfo:
    graph: tuple[tuple[StageInput, ...], ...]  # where each stage's inputs come from
    num_stages: int
    has_loss_and_backward: bool = False
    num_chunks: int = 1


def inputs_of(stage: _C.StageSignature, model: SplitModel) -> tuple[StageInput, ...]:
    paths = list(model.example_tensors())
    return tuple(
        StageInput(
            paths[each.index] if each.stage is None else f"stage{each.stage}[{each.index}]",
            each.stage,
            each.index,
            tuple(each.sizes),
        )
        for each in stage.inputs
    )


def _is_like(value: Any, example: Any) -> bool:
    if isinstance(value, Tensor) or isinstance(example, Tensor):
        return isinstance(value, Tensor) and isinstance(example, Tensor)
    return bool(value == example)


class StageModule(Part):
    """Takes the tensors that it reads, and returns those that later stages or the caller read.

    Both are in the order of their first use, and a single output is not put in a tuple. The
    model's arguments may also go by name, and the first stage can be called as the model is.
    """

    def __init__(
        self,
        model: SplitModel,
        members: set[str],
        index: int,
        graph: Sequence[tuple[StageInput, ...]],
    ) -> None:
        super().__init__(model.model, members)
        self._split_model, self._stage_index, self._stage_inputs = model, index, graph[index]
        self._is_last_stage = index + 1 == len(graph)
        self._rank = OneRank(static=True)  # a trace runs the code of all the stages

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self._ordered(args, kwargs)
        call = self._split_model.call(f"Stage {self._stage_index}", self._example_for(inputs))
        # Each stage's capture runs all of the model's Python, whose changes are due only once.
        with nullcontext() if self._is_last_stage else call.undone():
            outputs = _C.forward_stage(self._rank.engine, call, self._stage_index, inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def extra_repr(self) -> str:
        return f"inputs: {', '.join(each.name for each in self._stage_inputs) or 'none'}"

    def _ordered(self, args: Sequence[Any], kwargs: Named) -> list[Tensor]:
        example = self._split_model.example[0] | self._split_model.example[1]
        are_own = len(example) != len(args) == len(self._stage_inputs) and not kwargs
        if self._stage_index == 0 and not (are_own and all(isinstance(a, Tensor) for a in args)):
            positional, keywords = self._split_model.bind(args, kwargs)
            args, kwargs = (), positional | keywords
        named = leaves_by_path(kwargs)
        self._check_constants(named, leaves_by_path(example))
        inputs = list(args)
        for i, each in enumerate(self._stage_inputs):
            if each.name in named:
                inputs.insert(i, named[each.name])
        if not all(isinstance(each, Tensor) for each in inputs):
            kinds = ", ".join(type(each).__name__ for each in inputs)
            raise TypeError(
                f"Stage {self._stage_index} takes tensors ({self.extra_repr()}) but was given "
                f"{kinds}. Spread a tuple with *."
            )
        return inputs

    def _check_constants(self, given: Named, example: Named) -> None:
        for path, value in given.items():
            if path not in example or not _is_like(value, example[path]):
                raise ArgumentError(
                    f'Stage {self._stage_index}: argument "{path}" is not as in the example, which '
                    "the stages follow. Split the model with it, or call the pipe itself."
                )

    def _example_for(self, inputs: Sequence[Tensor]) -> Arguments:
        """The first size that differs from the example's shows how the rows have changed."""
        pairs = list(zip(inputs, self._stage_inputs, strict=False))
        ratios = (
            (size, old)
            for tensor, each in pairs
            for size, old in zip(tensor.shape, each.shape, strict=False)
            if size != old > 0
        )
        tensors = self._split_model.scaled_example(*next(ratios, (1, 1)))
        for tensor, each in pairs:
            if each.stage is None and tensor.requires_grad:
                tensors[each.position] = tensors[each.position].detach().requires_grad_()
        example: Arguments = with_tensors(self._split_model.example, tensors)
        return example
