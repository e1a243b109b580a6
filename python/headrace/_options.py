"""Checks what `Pipeline` is given, and puts it in the engine's terms."""

import difflib
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from headrace import _C
from headrace._layers import LayerList
from headrace._signature import Signature


def as_module(model: Any) -> nn.Module:
    if isinstance(model, (list, tuple)) or type(model) is nn.ModuleList:
        if len(model) > 0 and all(isinstance(layer, nn.Module) for layer in model):
            return LayerList(model)
    elif isinstance(model, nn.Module):
        return model
    raise TypeError(
        f"Pipeline: model is a {type(model).__name__}. Pass an nn.Module, or a list of one or more."
    )


def checked_spec(spec: Any, signature: Signature) -> dict[str, int | None]:
    """By the arguments' names."""
    if spec is None:
        return {}
    if not (isinstance(spec, Mapping) and all(isinstance(d, int | None) for d in spec.values())):
        raise TypeError(
            f"Pipeline: chunk_spec is {spec!r}. Pass a dict from an argument's name or position to "
            'the dimension to split or None, such as {"mask": None}.'
        )
    dims = {signature.name(key): dim for key, dim in spec.items()}
    names = [*signature.names, "target"]
    for name in dims:
        if name not in names and not signature.takes_more:
            raise _C.ArgumentError(
                f'Pipeline: chunk_spec names "{name}", but the arguments are {", ".join(names)}.'
            )
    return dims


def checked_devices(devices: Any) -> list[torch.device]:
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


def engine_options(pipeline: type, /, **values: Any) -> _C.PipelineOptions:
    """A value of the wrong type is explained by the annotations of `pipeline`."""
    options = _C.PipelineOptions()
    for name, value in values.items():
        try:
            setattr(options, name, value)
        except TypeError:
            wanted = inspect.signature(pipeline).parameters[name].annotation
            raise TypeError(f"Pipeline: {name} is {value!r} but must be {wanted}.") from None
    return options


def marked_submodules(model: nn.Module, split: str | Sequence[str]) -> dict[str, nn.Module]:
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


def as_arguments(caller: str, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not isinstance(args, (tuple, list)) or not isinstance(kwargs, Mapping | None):
        raise TypeError(
            f"{caller}: args is a {type(args).__name__} and kwargs a {type(kwargs).__name__}. Pass "
            "the model's arguments as a tuple and a dict, as in args=(x,)."
        )
    if not args and not kwargs:
        raise _C.ArgumentError(f"{caller}: it traces one call of the model. Pass args or kwargs.")
    return tuple(args), dict(kwargs or {})


def unpacked_batches(
    caller: str, batches: Any
) -> list[tuple[tuple[Any, ...], dict[str, Any], Any]]:
    """The positional arguments, keywords and target of each."""
    forms = "a dict of step's keywords, or a tuple (*args, target)"
    if isinstance(batches, (Mapping, Tensor, str)) or not isinstance(batches, Iterable):
        raise TypeError(
            f"{caller}: batches is a {type(batches).__name__}. Pass a list, each item {forms}."
        )
    unpacked: list[tuple[tuple[Any, ...], dict[str, Any], Any]] = []
    for i, batch in enumerate(batches):
        if isinstance(batch, Mapping):
            keywords = dict(batch)
            unpacked.append(((), keywords, keywords.pop("target", None)))
        elif isinstance(batch, (tuple, list)) and len(batch) > 1:
            unpacked.append((tuple(batch[:-1]), {}, batch[-1]))
        else:
            raise TypeError(
                f"{caller}: batch {i} is a {type(batch).__name__}, but must be {forms}, "
                "where the target may be None."
            )
    if not unpacked:
        raise _C.ArgumentError(f"{caller}: batches is empty. Pass one or more.")
    return unpacked
