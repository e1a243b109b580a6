"""One call of a model, in the form that a capture and the pipeline's engine take."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from headrace import _C
from headrace._capturing import capturing
from headrace._chain import Chain
from headrace._checkpoint import named_tensors
from headrace._effects import Effects, Watcher
from headrace._layers import LayerList, layers_of, obstacle, pass_on
from headrace._state import ModelState, identity
from headrace._tree import SCALARS, take_apart, walk, with_tensors

if TYPE_CHECKING:
    from typing import Self


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    loss_fn: Any
    marked: Mapping[str, nn.Module]
    chunk_spec: Mapping[str, int | None]
    compile: bool


@dataclass(kw_only=True)
class Result(Effects):
    outputs: list[Tensor]
    structure: Any  # the output, with a stand-in for each tensor
    repeatable: bool


def describe(
    caller: str, name: str, argument: Any, strict: bool = True
) -> tuple[list[Any], list[tuple[str, Any]]]:
    """All about an argument but its tensors' types, and its tensors and callables by path."""
    facts: list[Any] = []
    parts = []
    for path, part, is_leaf in walk(argument, name):
        facts += path, type(part)
        if isinstance(part, Tensor):
            parts.append((path, part))
        elif isinstance(part, SCALARS):
            facts.append(part)
        elif is_leaf and callable(part):
            facts.append(identity(part))
            parts.append((path, part))
        elif isinstance(part, (set, frozenset)):
            facts.append(list(part))
        elif is_leaf and strict:
            raise TypeError(
                f'{caller}: argument "{path}" is a {type(part).__name__}, which can be '
                "neither split nor compared with the last call's. Pass a tensor or plain data."
            )
    return facts, parts


class Invocation(ABC):
    """What a capture needs of a call: the model's state, and a way to run."""

    def __init__(self, name: str, marked: Mapping[str, nn.Module]) -> None:
        self.name = name
        self._marked = marked
        self._reading = self._read()
        self._watcher: Watcher | None = None
        self.state = self._reading.tensors
        self.parameter_count = self._reading.parameter_count
        self.attributes = self._reading.attributes

    @abstractmethod
    def _read(self) -> ModelState: ...

    @abstractmethod
    def _invoke(self, tensors: list[Tensor]) -> Any: ...

    def run(self, tensors: list[Tensor]) -> Result:
        """Runs the model for a capture."""
        self._check_initialized()
        watcher = self._watcher = self._watcher or Watcher(self._reading)
        watcher.rewind()
        try:
            with self._capturing():
                output = self._invoke(tensors)
            effects = watcher.collect()
        except BaseException:
            watcher.rewind()
            raise
        outputs, structure = take_apart(output)
        return Result(
            replaced=effects.replaced,
            kept=effects.kept,
            outputs=outputs,
            structure=structure,
            repeatable=not watcher.random.has_moved() and self._is_unchanged(watcher),
        )

    def _capturing(self) -> AbstractContextManager[None]:
        return capturing(self._marked)

    def _is_unchanged(self, watcher: Watcher) -> bool:
        with watcher.released():
            after = self._read()
        return after.attributes == self.attributes

    def _check_initialized(self) -> None:
        for name, tensor in self.state:
            if nn.parameter.is_lazy(tensor):
                raise _C.ArgumentError(
                    f'{self.name}: "{name}" is lazy and has no shape yet. Call the model first.'
                )

    @contextmanager
    def undone(self) -> Iterator["Self"]:
        """Afterwards, takes back what the model's Python code changed."""
        try:
            yield self
        finally:
            self._undo()

    def _undo(self) -> None:
        if self._watcher:
            self._watcher.release()
            self._watcher.rewind()

    def release(self, thorough: bool) -> None:
        if self._watcher:
            self._watcher.release()
        if thorough:
            gc.collect()


class Call(Invocation):
    """`finish(output, target)` gives what the call is for: the loss, or the output itself."""

    is_whole = is_verbatim = False  # as in headrace/pipeline/call.h

    def __init__(
        self,
        name: str,
        subject: Subject,
        args: dict[str, Any],
        kwargs: dict[str, Any],
        target: Any,
        finish: Callable[[Any, Any], Any],
    ) -> None:
        self._subject = subject
        self._arguments = list(args.values()), kwargs
        self._target = target
        self._finish = finish
        super().__init__(name, subject.marked)
        self.inputs: list[tuple[str, Tensor, int | None]] = []
        facts = [self._add(*argument) for argument in (args | kwargs).items()]
        self._argument_count = len(self.inputs)
        # The model's own argument may be called "target" too.
        facts.append(self._add("target" + "'" * ("target" in args), target))
        self.arguments = repr([len(args), facts])
        self.unchained = obstacle(subject.model)

    def _add(self, name: str, argument: Any) -> list[Any]:
        """Adds the argument's tensors to the inputs, and returns all else about it."""
        facts, parts = describe(self.name, name, argument, strict=self._subject.compile)
        for path, part in parts:
            if isinstance(part, Tensor):
                dim = self._subject.chunk_spec.get(name, 0 if part.dim() > 0 else None)
                self.inputs.append((path, part, dim))
        return facts

    def _read(self) -> ModelState:
        return ModelState(self._subject.model, self._subject.loss_fn)

    def _invoke(self, tensors: list[Tensor]) -> Any:
        (args, kwargs), target = with_tensors((self._arguments, self._target), tensors)
        return self._finish(self._subject.model(*args, **kwargs), target)

    def outline(self) -> str:
        """The modules' types and training flags, in the same words in every process."""
        modules = self._reading.modules.values()
        loss = getattr(self._subject.loss_fn, "__qualname__", "")
        return repr([loss, *((type(each).__name__, each.training) for each in modules)])

    def stored(self) -> list[tuple[str, Tensor]]:
        """The state as a checkpoint names it."""
        return named_tensors(self.name, self._subject.model, self._subject.loss_fn)

    def chain(self) -> Chain:
        """The model's layers, for eager stages."""
        self._check_initialized()
        self._undo()  # a capture may have been refused
        model, arguments, target = self._subject.model, self._arguments, self._target
        finish = self._finish
        # A Sequential itself takes one argument, and hands a tuple on as one.
        spread = isinstance(model, LayerList) or sum(map(len, arguments)) > 1

        def start(layer: nn.Module, tensors: list[Tensor]) -> Any:
            args, kwargs = with_tensors(arguments, tensors)
            return layer(*args, **kwargs)

        chain = Chain(
            layers_of(model, self._subject.marked),
            start,
            partial(pass_on, spread=spread),
            lambda output, targets: finish(output, with_tensors(target, targets)),
            len(self.inputs) - self._argument_count,
        )
        for last in chain.layers[-1:]:  # the loss runs, and is recomputed, with the last layer
            last.guests = self._reading.loss_modules
        return chain
