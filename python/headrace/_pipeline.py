"""The Python face of headrace::Pipeline."""

import atexit
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from headrace import _C
from headrace._buffers import initialize_buffers
from headrace._call import Call
from headrace._checkpoint import Request, as_path
from headrace._export import Export
from headrace._group import world
from headrace._options import unpacked_batches
from headrace._row_lists import RowLists
from headrace._sharded_methods import teach_tensors
from headrace._stale import guard, note_gathered
from headrace._training import Training
from headrace._tree import with_tensors
from headrace._weights import convert_weights

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def pipe_split() -> None:
    """In a model's forward pass, ends one stage and begins the next. Otherwise does nothing."""
    _C.mark("")


class Pipeline:
    """Trains `model` as a pipeline, with the gradients that it would get unsplit.

    `loss_fn(output, target)` returns the loss, or a pair of a sum and a count. Without one, the
    loss is the model's output or its `loss` field. docs/reference-pipeline.md has the options.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        loss_fn: Callable[..., Any] | None = None,
        *,
        ranks: int | None = None,
        devices: Sequence[str | int | torch.device] | None = None,
        group: "ProcessGroup | _C.Group | None" = None,
        mesh: _C.Mesh | str | dict[str, int] | None = None,
        microbatches: int | None = None,
        split: str | Sequence[str] = "auto",
        schedule: str | _C.Schedule = "auto",
        memory: float | None = None,
        compile: bool = True,
        checkpoint: str = "never",
        reduction: str = "mean",
        chunk_spec: Mapping[str | int, int | None] | None = None,
        deferred_batch_norm: bool = False,
        weights: str | PathLike[str] | None = None,
        timeout: float = 600,
        per_microbatch: bool = False,
        static: bool = False,
        fully_shard: bool | None = None,
        memory_limit: float | str | None = None,
    ) -> None:
        options = {name: value for name, value in locals().items() if name in _OPTIONS}
        self._training = Training(Pipeline, model, loss_fn, options)
        self._subject = self._training.subject
        model = self._subject.model
        asks_launcher = _C.asks_launcher(self._training.options)
        self._engine = _C.Engine(
            self._training.options,
            world() if asks_launcher else None,
            None if weights is None else partial(convert_weights, model, weights),
        )
        if fully_shard or isinstance(mesh, (str, dict)):
            teach_tensors()
        if weights is not None:
            initialize_buffers(model)
        if self._engine.spans_processes():
            guard(self, [each for each in (model, loss_fn) if isinstance(each, nn.Module)])

    def step(
        self, *args: Any, target: Any = None, loss_scale: float | Tensor = 1, **kwargs: Any
    ) -> Tensor:
        """Adds the batch's gradients, times `loss_scale`, to each `.grad` and returns its loss.

        If it raises, it has changed no gradient and no buffer, unless a gradient hook raised.
        """
        call = self._joint_call("Pipeline.step", args, kwargs, target)
        with self._describing("Pipeline.step"):
            scale = float(loss_scale)
        with call:
            return self._engine.step(call, scale)

    def accumulate(
        self, batches: Iterable[Mapping[str, Any] | Sequence[Any]], loss_scale: float | Tensor = 1
    ) -> Tensor:
        """Adds the gradients of the sum of the batches' losses, and returns the losses.

        Each is one micro-batch, of any shape: a dict of `step`'s keywords, or `(*args, target)`.
        """
        name = "Pipeline.accumulate"
        with self._describing(name):
            calls = [
                self._training.loss_call(name, *each) for each in unpacked_batches(name, batches)
            ]
            scale = float(loss_scale)
        with ExitStack() as stack:
            for call in calls:
                stack.enter_context(call).join(calls[0])
            return self._engine.accumulate(calls, scale)

    def prepare(self, *args: Any, target: Any = None, **kwargs: Any) -> None:
        """Plans and compiles for such a batch, as the first `step` would."""
        call = self._joint_call("Pipeline.prepare", args, kwargs, target)
        with call.undone():
            self._engine.prepare(call)

    def verify(
        self, *args: Any, target: Any = None, tolerance: float | None = None, **kwargs: Any
    ) -> None:
        """Raises if a gradient differs from the plain model's on the whole batch. Changes nothing.

        `tolerance` is the relative error to allow. By default it suits the model's precision.
        """
        with self._describing("Pipeline.verify", is_apart=True):
            call = self._training.loss_call("Pipeline.verify", args, kwargs, target)
            tolerance = None if tolerance is None else float(tolerance)
        with call.undone(self._subject.model, self._subject.loss_fn):
            self._engine.verify(call, tolerance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The forward pass alone. Within one process it is differentiable."""
        with self._describing("Pipeline", is_apart=True):
            call = self._training.call("Pipeline", args, kwargs)
        with call:
            tensors, structure = self._engine.forward(call)
        return with_tensors(structure, tensors)

    @property
    def plan(self) -> _C.Plan:
        """The stages and the schedule. Raises before the first batch."""
        return self._engine.plan()

    def trace(self, path: str | PathLike[str]) -> None:
        """Writes the last step's measured timeline: `.svg` to look at, or `.json` for Perfetto."""
        self._engine.trace(path)

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Those that this process holds. Across processes, that needs a plan."""
        named = dict(self._subject.model.named_parameters())
        held = self._engine.held("Pipeline.parameters", named.items())
        return ((name, named[name]) for name in held)

    def parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def clip_grad_norm(self, max_norm: float) -> Tensor:
        """Scales the gradients down to that norm over all ranks, and returns their norm."""
        return self._engine.clip_grad_norm(self._subject.model.named_parameters(), max_norm)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Inside, each process has the whole trained model, to read. Call it on all ranks."""
        with self._describing("Pipeline.gathered", is_apart=True):
            call = self._training.call("Pipeline.gathered", (), {})
        gathering = self._engine.gather(call)
        try:
            yield
        finally:
            gathering.end()
            note_gathered(self)

    def recapture(self) -> None:
        """Under `static=True`, call it after changing Python state that the model reads."""
        self._engine.recapture()

    @property
    def steps(self) -> int:
        """The steps that have succeeded, counted on from a loaded checkpoint's."""
        return self._engine.steps()

    def save(
        self, path: str | PathLike[str], optimizer: Any = None, *, background: bool = False
    ) -> None:
        """Writes the model, the optimizer, `steps` and the default generator to a folder.

        `optimizer` may be a list of optimizers, schedulers, scalers and other objects with a
        `state_dict`. With `background`, it returns once it has a copy of all that. If it fails or
        is killed, the checkpoint that was there stays whole.
        """
        _C.save(self._engine, self._request("Pipeline.save", path, optimizer), background)
        if background:
            _saving.add(self._engine)

    def finish_save(self) -> None:
        """Waits for a save that is in the background, and raises on all ranks if it has failed."""
        self._engine.finish_save("Pipeline.finish_save")

    def load(self, path: str | PathLike[str], optimizer: Any = None) -> int:
        """Restores what `save` wrote, under whatever layout, and returns `steps`.

        A checkpoint that is damaged or of another model is refused before anything changes.
        """
        return _C.load(self._engine, self._request("Pipeline.load", path, optimizer))

    def export(self, path: str | PathLike[str]) -> None:
        """Writes the model as its `save_pretrained` would, or else as safetensors files.

        Call it on all ranks. None of them holds the whole model.
        """
        name = "Pipeline.export"
        with self._describing(name):
            export = Export(name, Path(as_path(name, path)), self._subject.model)
            call = self._training.call(name, (), {})
        with closing(export):
            _C.show(self._engine, call, export.parts, export.visit)

    def _request(self, name: str, path: str | PathLike[str], optimizer: Any) -> Request:
        with self._describing(name):
            return Request(name, path, self._subject.model, self._subject.loss_fn, optimizer)

    @contextmanager
    def _describing(self, name: str, *, is_apart: bool = False) -> Iterator[None]:
        """If a call fails before it reaches the engine, tells the other ranks."""
        try:
            yield
        except BaseException as error:
            self._engine.withdraw(name, f"{type(error).__name__}: {error}", is_apart)
            raise

    def _joint_call(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], target: Any
    ) -> Call:
        """For the batch that all replicas' rows make up."""
        with self._describing(name):
            call = self._training.loss_call(name, args, kwargs, target)
            if not self._engine.joins_replicas():
                return call
            named = self._training.signature.by_name(args) | kwargs
            lists = RowLists(name, named | {"target": target}, self._subject.chunk_spec)
            if not lists.has_lists:
                return call
            message = lists.message()
        messages = self._engine.tell_replicas(name, message)
        with self._describing(name):
            batch, whole = lists.joined((args, kwargs, target), messages)
            call = self._training.loss_call(name, *batch)
            call.keep_whole(whole)
            return call


_OPTIONS = Pipeline.__init__.__kwdefaults__ or {}
_saving: weakref.WeakSet[_C.Engine] = weakref.WeakSet()


@atexit.register
def _leave_saves() -> None:
    for engine in _saving:
        engine.leave_save(isinstance(getattr(sys, "last_value", None), _C.RankError))
