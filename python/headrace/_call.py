"""One call of a model, in the form that a capture and the pipeline's engine take."""

import gc
import itertools
import os
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from headrace import _C
from headrace._capturing import capturing
from headrace._chain import Chain
from headrace._checkpoint import named_tensors
from headrace._layers import LayerList, layers_of, obstacle, pass_on
from headrace._snapshot import Snapshot, generator_savers
from headrace._state import ModelState
from headrace._tree import SCALARS, Substitute, take_apart, walk, with_tensors

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))
_serials: dict[int, tuple[int, Any]] = {}
_next_serial = itertools.count()


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    loss_fn: Any
    marked: Mapping[str, nn.Module]
    chunk_spec: Mapping[str, int | None]
    is_static: bool
    per_microbatch: bool
    forward: Callable[..., Any] | None = None  # what to run in place of the model, and calls it


class Result(NamedTuple):
    """As in headrace/graph/subject.h."""

    outputs: list[Tensor]
    structure: Any  # the output, with a stand-in for each tensor
    replaced: list[tuple[int, Tensor]]


def describe(caller: str, name: str, argument: Any) -> list[Any]:
    """All about an argument but its tensors' types, for code that does not run in each call."""
    facts: list[Any] = []
    for path, part, is_leaf in walk(argument, name):
        facts += path, type(part)
        if isinstance(part, SCALARS):
            facts.append(part)
        elif is_leaf and callable(part):
            facts.append(identity(part))
        elif isinstance(part, (set, frozenset)):
            facts.append(list(part))
        elif is_leaf and not isinstance(part, Tensor):
            raise TypeError(
                f'{caller}: argument "{path}" is a {type(part).__name__}, which static=True cannot '
                "compare with the last call's. Pass a tensor or plain data, or leave static out."
            )
    return facts


def identity(value: Any) -> int:
    """Like `id`, but not given again to a later object at the same address."""
    key = id(value)
    if key not in _serials:
        try:
            alive = weakref.ref(value, partial(_serials.pop, key))
        except TypeError:  # it cannot be watched, so it is kept
            alive = value
        _serials[key] = next(_next_serial), alive
    return _serials[key][0]


class Invocation(ABC):
    """What a trace needs of a call: the model's state, and a way to run.

    As a context, it takes the results of a call that fails out of the model.
    """

    # Whether a graph may run without the code, or after the code has run for a later micro-batch.
    _runs_apart: bool

    def __init__(self, name: str, reading: ModelState, marked: Mapping[str, nn.Module]) -> None:
        self.name = name
        self._marked = marked
        self._reading = reading
        self._snapshot: Snapshot | None = None
        self._undoers: list[Callable[[], None]] = []
        self._savers: list[Callable[[], Any]] = []
        self.state = reading.tensors
        self.parameter_count = reading.parameter_count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and self._snapshot:
            self._undo_arguments()
            self._snapshot.restore_tensors()

    @abstractmethod
    def _substitute(self, tensors: list[Tensor]) -> Substitute: ...

    @abstractmethod
    def _invoke(self, arguments: Any) -> Any: ...

    @abstractmethod
    def _originals(self) -> list[Tensor]: ...

    def _begin(self) -> Snapshot:
        if self._snapshot is None:
            for name, tensor in self.state:
                if nn.parameter.is_lazy(tensor):
                    raise _C.ArgumentError(
                        f'{self.name}: "{name}" is lazy and has no shape yet. Call the model first.'
                    )
            self._snapshot = Snapshot(self._reading)
        return self._snapshot

    def run(self, tensors: list[Tensor]) -> Result:
        """Runs the model for a trace."""
        snapshot = self._begin()
        arguments = self._substitute(tensors)
        with self._capturing(dict(zip(map(id, tensors), self._originals(), strict=False))):
            output = self._invoke(arguments.value)
        if torch.is_grad_enabled() and (name := snapshot.take_new_parameter()):
            raise _C.ArgumentError(
                f'{self.name}: the model creates "{name}" as it runs, so that parameter would get '
                "no gradient. Call the model once first."
            )
        outputs, structure = take_apart(output)
        if self._runs_apart:
            return Result(outputs, structure, snapshot.take_replaced())
        self._undoers += arguments.write_back()
        return Result(outputs, structure, [])

    def _capturing(self, originals: Mapping[int, Tensor]) -> AbstractContextManager[None]:
        return capturing(self._marked, originals)

    def _flags(self) -> list[bool]:
        return [module.training for module in self._reading.modules.values()]

    def _undo_arguments(self) -> None:
        while self._undoers:
            self._undoers.pop()()

    def rewind(self) -> None:
        """Takes back what the model's code has done to its modules and arguments."""
        self._undo_arguments()
        if self._snapshot:
            self._snapshot.restore()
        for saver in self._savers:
            saver()

    @contextmanager
    def undone(self, *roots: Any) -> Iterator[Self]:
        """The random generators that `roots` refer to are rewound too."""
        self._savers = generator_savers(*roots)
        try:
            yield self
        finally:
            self.rewind()

    @staticmethod
    def collect_garbage() -> None:
        gc.collect(1)  # none is collected during a run, so all of its garbage is young

    @staticmethod
    def locate() -> str:
        """The innermost line that is neither PyTorch's nor ours, or else PyTorch's."""
        frame: FrameType | None = sys._getframe()
        fallback = None
        while frame is not None and frame.f_code is not Invocation.run.__code__:
            if not frame.f_code.co_filename.startswith(_LIBRARIES):
                return f"{frame.f_code.co_filename}:{frame.f_lineno}"
            if frame.f_code.co_name == "forward":
                fallback = fallback or f"{frame.f_code.co_filename}:{frame.f_lineno}"
            frame = frame.f_back
        return fallback or ""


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
        super().__init__(name, ModelState(subject.model, subject.loss_fn), subject.marked)
        self._subject = subject
        self._arguments = list(args.values()), kwargs
        self._target = target
        self._finish = finish
        self._runs_apart = subject.is_static or subject.per_microbatch
        self._is_exact = not subject.per_microbatch
        self.inputs: list[tuple[str, Tensor, int | None, bool]] = []
        for argument in (args | kwargs).items():
            self._add(*argument)
        self._argument_count = len(self.inputs)
        # The model's own argument may be called "target" too.
        self._add("target" + "'" * ("target" in args), target)
        self.key = ""
        if subject.is_static:
            named = *args.items(), *kwargs.items(), ("target", target)
            self.key = repr([len(args), self._flags(), *(describe(name, *each) for each in named)])
        self.has_loss_fn = subject.loss_fn is not None
        self.unchained = "it is run by a trainer" if subject.forward else obstacle(subject.model)

    def _add(self, name: str, argument: Any) -> None:
        spec = self._subject.chunk_spec
        for path, part, _ in walk(argument, name):
            if isinstance(part, Tensor):
                dim = spec.get(name, 0 if part.dim() > 0 else None)
                self.inputs.append((path, part, dim, name in spec))

    def keep_whole(self, tensors: list[Tensor]) -> None:
        """Those inputs have no rows to split."""
        ids = set(map(id, tensors))
        self.inputs = [
            (*each[:2], None, True) if id(each[1]) in ids else each for each in self.inputs
        ]

    def join(self, first: "Call") -> None:
        """Makes it one of several micro-batches, which are taken back together."""
        self._runs_apart, self._is_exact, self._snapshot = True, False, first._begin()

    def _substitute(self, tensors: list[Tensor]) -> Substitute:
        return Substitute((self._arguments, self._target), tensors)

    def _originals(self) -> list[Tensor]:
        return [each[1] for each in self.inputs]

    def _invoke(self, arguments: Any) -> Any:
        (args, kwargs), target = arguments
        forward = self._subject.forward or self._subject.model
        return self._finish(forward(*args, **kwargs), target)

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
        self._begin()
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
            self._is_exact,
            rewinds=True,
        )
        for last in chain.layers[-1:]:  # the loss runs, and is recomputed, with the last layer
            last.guests = self._reading.loss_modules
        return chain
