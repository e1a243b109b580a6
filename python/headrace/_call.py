"""One call of a pipeline, in the form that the engine takes."""

import gc
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from headrace import _C
from headrace._capturing import capturing
from headrace._effects import Effects, Watcher
from headrace._state import ModelState, identity
from headrace._tree import SCALARS, tensors_in, walk, with_tensors

_HOLE = torch.empty(0)


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    loss_fn: Any
    marked: Mapping[str, nn.Module]
    chunk_spec: Mapping[str, int | None]


@dataclass(kw_only=True)
class Result(Effects):
    outputs: list[Tensor]
    structure: Any  # the output, with a stand-in for each tensor
    repeatable: bool


class Call:
    """`function` is given `arguments`, with each tensor cut down to a micro-batch."""

    def __init__(
        self,
        name: str,
        subject: Subject,
        arguments: dict[str, Any],
        function: Callable[[dict[str, Any]], Any],
    ) -> None:
        self.name = name
        self._subject = subject
        self._arguments = arguments
        self._function = function
        self._reading = ModelState(subject.model, subject.loss_fn)
        self._watcher: Watcher | None = None
        self.state = self._reading.tensors
        self.parameter_count = self._reading.parameter_count
        self.attributes = self._reading.attributes
        self.inputs: list[tuple[str, Tensor, int | None]] = []
        self.arguments = repr([self._add(*argument) for argument in arguments.items()])

    def _add(self, name: str, argument: Any) -> list[Any]:
        """Adds the argument's tensors to the inputs, and returns all else about it."""
        facts: list[Any] = []
        for path, part, is_leaf in walk(argument, name):
            facts += path, type(part)
            if isinstance(part, Tensor):
                dim = self._subject.chunk_spec.get(name, 0 if part.dim() > 0 else None)
                self.inputs.append((path, part, dim))
            elif isinstance(part, SCALARS):
                facts.append(part)
            elif is_leaf and callable(part):
                facts.append(identity(part))
            elif isinstance(part, (set, frozenset)):
                facts.append(list(part))
            elif is_leaf:
                raise TypeError(
                    f'{self.name}: argument "{path}" is a {type(part).__name__}, which can be '
                    "neither split nor compared with the last call's. Pass a tensor or plain data."
                )
        return facts

    def run(self, tensors: list[Tensor]) -> Result:
        """Runs the model for a capture."""
        self._check_initialized()
        watcher = self._watcher = self._watcher or Watcher(self._reading)
        watcher.rewind()
        try:
            with capturing(self._subject.marked):
                output = self._function(with_tensors(self._arguments, tensors))
            effects = watcher.collect()
        except BaseException:
            watcher.rewind()
            raise
        return Result(
            replaced=effects.replaced,
            kept=effects.kept,
            outputs=tensors_in(output),
            structure=with_tensors(output, itertools.repeat(_HOLE)),
            repeatable=not watcher.random.has_moved() and self._is_unchanged(watcher),
        )

    def _is_unchanged(self, watcher: Watcher) -> bool:
        with watcher.released():
            after = ModelState(self._subject.model, self._subject.loss_fn)
        return after.attributes == self.attributes

    def _check_initialized(self) -> None:
        for name, tensor in self.state:
            if nn.parameter.is_lazy(tensor):
                raise _C.ArgumentError(
                    f'{self.name}: "{name}" is lazy and has no shape yet. Call the model first.'
                )

    @contextmanager
    def undone(self) -> Iterator["Call"]:
        """Afterwards, takes back what the model's Python code changed."""
        try:
            yield self
        finally:
            if self._watcher:
                self._watcher.release()
                self._watcher.rewind()

    def release(self, thorough: bool) -> None:
        if self._watcher:
            self._watcher.release()
        if thorough:
            gc.collect()
