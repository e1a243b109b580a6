"""The Python face of headrace::Pipeline."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from headrace import _C
from headrace._call import Call, Subject
from headrace._layers import LayerList, obstacle
from headrace._tree import with_tensors


def pipe_split() -> None:
    """In a model's forward pass, ends one stage and begins the next. Otherwise does nothing."""
    _C.mark("")


class Pipeline:
    """Trains `model` as a pipeline, with the gradients that it would get unsplit.

    `loss_fn(output, target)` returns the loss, or a pair of a sum and a count. Without one, the
    loss is the model's output or its `loss` field. docs/pipeline.md describes the options.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        loss_fn: Callable[..., Any] | None = None,
        *,
        ranks: int | None = None,
        devices: Sequence[str | int | torch.device] | None = None,
        microbatches: int | None = None,
        split: str | Sequence[str] = "auto",
        schedule: str | _C.Schedule = "auto",
        memory: float | None = None,
        compile: bool = True,
        checkpoint: str = "never",
        reduction: str = "mean",
        chunk_spec: Mapping[str | int, int | None] | None = None,
        deferred_batch_norm: bool = False,
    ) -> None:
        model = _as_module(model)
        if not (loss_fn is None or callable(loss_fn)):
            raise TypeError(f"Pipeline: loss_fn is a {type(loss_fn).__name__}. Pass a function.")
        entry = model if obstacle(model) else next(model.children(), model)
        self._formals = inspect.signature(entry.forward).parameters
        if isinstance(model, nn.Sequential) and len(self._formals) == 1 and not self._takes_more():
            self._formals = inspect.signature(model.forward).parameters
        self._positional = [
            name
            for name, formal in self._formals.items()
            if formal.kind <= formal.POSITIONAL_OR_KEYWORD
        ]
        marked = _submodules(model, split)
        spec = {self._name(key): dim for key, dim in _checked_spec(chunk_spec).items()}
        self._check_names(spec)
        self._subject = Subject(model, loss_fn, marked, spec, compile)
        self._engine = _C.Engine(
            _options(
                ranks=ranks,
                devices=_devices(devices),
                microbatches=microbatches,
                split=list(marked),
                schedule=schedule,
                memory=memory,
                compile=compile,
                checkpoint=checkpoint,
                reduction=reduction,
                deferred_batch_norm=deferred_batch_norm,
            )
        )

    def step(
        self, *args: Any, target: Any = None, loss_scale: float | Tensor = 1, **kwargs: Any
    ) -> Tensor:
        """Adds the batch's gradients, times `loss_scale`, to each `.grad` and returns its loss.

        If it raises, it has changed no gradient and no buffer, unless a gradient hook raised.
        """
        call = self._loss_call("Pipeline.step", args, kwargs, target)
        return self._engine.step(call, float(loss_scale))

    def prepare(self, *args: Any, target: Any = None, **kwargs: Any) -> None:
        """Plans and compiles for such a batch, as the first `step` would."""
        with self._loss_call("Pipeline.prepare", args, kwargs, target).undone() as call:
            self._engine.prepare(call)

    def verify(self, *args: Any, target: Any = None, **kwargs: Any) -> None:
        """Raises if a gradient differs from the unsplit model's. Changes nothing."""
        with self._loss_call("Pipeline.verify", args, kwargs, target).undone() as call:
            self._engine.verify(call)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The forward pass alone. In grad mode it is differentiable, and pipelined backward too."""
        call = self._call("Pipeline", args, kwargs, None, lambda output, _: output)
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
        return self._subject.model.named_parameters()

    def parameters(self) -> Iterator[nn.Parameter]:
        return self._subject.model.parameters()

    def clip_grad_norm(self, max_norm: float) -> Tensor:
        """Scales the gradients down to that norm, and returns the norm that they had."""
        return _C.clip_grad_norm(list(self.parameters()), max_norm)

    def recapture(self) -> None:
        """Call after changing Python state that the model reads and a capture does not watch."""
        self._engine.recapture()

    def _name(self, argument: str | int) -> str:
        """A positional argument goes by its parameter's name, if it has one."""
        if isinstance(argument, int) and 0 <= argument < len(self._positional):
            return self._positional[argument]
        return str(argument)

    def _takes_more(self) -> bool:
        """Whether the model takes arguments that it does not name."""
        kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        return any(formal.kind in kinds for formal in self._formals.values())

    def _check_names(self, chunk_spec: Mapping[str, int | None]) -> None:
        if self._takes_more():
            return
        names = [*self._formals, "target"]
        for name in chunk_spec:
            if name not in names:
                raise _C.ArgumentError(
                    f'Pipeline: chunk_spec names "{name}", but the arguments are '
                    f"{', '.join(names)}."
                )

    def _call(
        self,
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        target: Any,
        finish: Callable[[Any, Any], Any],
    ) -> Call:
        positional = {self._name(i): argument for i, argument in enumerate(args)}
        if repeated := positional.keys() & kwargs.keys():
            raise TypeError(f'{name}: argument "{repeated.pop()}" is given twice.')
        return Call(name, self._subject, positional, kwargs, target, finish)

    def _loss_call(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], target: Any
    ) -> Call:
        loss_fn = self._subject.loss_fn
        if loss_fn is not None:
            if target is None and len(args) > len(self._positional) and not self._takes_more():
                raise TypeError(
                    f"{name}: the model takes {len(self._positional)} of these {len(args)} "
                    "arguments. Pass the loss's own as target=..."
                )
            return self._call(
                name, args, kwargs, target, lambda out, own: _as_loss(loss_fn(out, own))
            )
        if target is not None:
            raise _C.ArgumentError(
                f"{name}: there is a target but no loss_fn to give it to. Pass a loss_fn, or pass "
                "the target as one of the model's arguments."
            )
        return self._call(name, args, kwargs, None, lambda output, _: _own_loss(output))


def _as_module(model: Any) -> nn.Module:
    if isinstance(model, (list, tuple)) or type(model) is nn.ModuleList:
        if len(model) > 0 and all(isinstance(layer, nn.Module) for layer in model):
            return LayerList(model)
    elif isinstance(model, nn.Module):
        return model
    raise TypeError(
        f"Pipeline: model is a {type(model).__name__}. Pass an nn.Module, or a list of one or more."
    )


def _checked_spec(spec: Any) -> Mapping[str | int, int | None]:
    if spec is None:
        return {}
    if isinstance(spec, Mapping) and all(isinstance(dim, int | None) for dim in spec.values()):
        return spec
    raise TypeError(
        f"Pipeline: chunk_spec is {spec!r}. Pass a dict from an argument's name or position to the "
        'dimension to split or None, such as {"mask": None}.'
    )


def _devices(devices: Any) -> list[torch.device]:
    if devices is None:
        return []
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise _C.ArgumentError(
            f"Pipeline: devices is {devices!r} but must be a list with a device for each rank."
        )
    if found := [_device(each) for each in devices]:
        return found
    raise _C.ArgumentError("Pipeline: devices is empty. Name one for each rank, or leave it out.")


def _device(device: Any) -> torch.device:
    try:
        return torch.device(device)
    except (RuntimeError, TypeError, ValueError) as error:
        raise _C.ArgumentError(
            f"Pipeline: devices names {device!r}, which is no device here. Pass names such as "
            '"cpu" and "cuda:0", or the indices of GPUs that this machine has.'
        ) from error


def _options(**values: Any) -> _C.PipelineOptions:
    options = _C.PipelineOptions()
    for name, value in values.items():
        try:
            setattr(options, name, value)
        except TypeError:
            wanted = inspect.signature(Pipeline).parameters[name].annotation
            raise TypeError(f"Pipeline: {name} is {value!r} but must be {wanted}.") from None
    return options


def _submodules(model: nn.Module, split: str | Sequence[str]) -> dict[str, nn.Module]:
    if split == "auto":
        return {}
    if not isinstance(split, Iterable):
        raise TypeError(f'Pipeline: split is {split!r}. Pass "auto" or a list of names.')
    if isinstance(split, str):
        raise _C.ArgumentError(f'Pipeline: split is "auto" or a list of names. Pass ["{split}"].')
    known = dict(model.named_modules(remove_duplicate=False))
    del known[""]
    for name in split:
        if name not in known:
            near = difflib.get_close_matches(str(name), known) or list(known)[:3]
            raise _C.ArgumentError(
                f"Pipeline: split names {name!r}, which is no submodule of the model. "
                f"Choose from model.named_modules(), such as {', '.join(map(repr, near))}."
            )
    return {name: known[name] for name in split}


def _as_loss(loss: Any) -> Any:
    if isinstance(loss, Tensor):
        return loss
    if isinstance(loss, (tuple, list)) and len(loss) == 2 and isinstance(loss[0], Tensor):
        return loss[0], torch.as_tensor(loss[1])
    raise _C.ArgumentError(
        f"Pipeline.step: the loss is a {type(loss).__name__}. It must be a tensor, or a pair of a "
        "sum and a count, from loss_fn, the model's output or its loss field."
    )


def _own_loss(output: Any) -> Any:
    if isinstance(output, Mapping):
        return _as_loss(output.get("loss"))
    if isinstance(output, (tuple, list)) and output and not hasattr(output, "loss"):
        return _as_loss(_loss_among(output))
    return _as_loss(getattr(output, "loss", output))


def _loss_among(outputs: Sequence[Any]) -> Any:
    """The first, or the pair if the second is a count."""
    second = outputs[1] if len(outputs) == 2 else None
    if not isinstance(second, (int, float, Tensor)) or torch.as_tensor(second).numel() != 1:
        return outputs[0]
    if torch.as_tensor(second).is_floating_point():
        raise _C.ArgumentError(
            "Pipeline.step: the model returns two numbers, which could be (sum, count) or a loss "
            "and a metric. Pass a loss_fn that returns the loss, or the pair."
        )
    return outputs
