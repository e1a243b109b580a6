"""A model with its loss and a pipeline's options, from which each call is described."""

from collections.abc import Callable, Mapping
from typing import Any

from headrace import _C
from headrace._call import Call, Subject
from headrace._group import as_group
from headrace._loss import as_loss, own_loss
from headrace._options import (
    as_module,
    checked_devices,
    checked_spec,
    engine_options,
    marked_submodules,
)
from headrace._signature import signature_of


class Training:
    """`options` are all the keywords of `pipeline`, whose annotations explain a wrong one."""

    def __init__(
        self, pipeline: type, model: Any, loss_fn: Any, options: Mapping[str, Any]
    ) -> None:
        model = as_module(model)
        if not (loss_fn is None or callable(loss_fn)):
            raise TypeError(f"Pipeline: loss_fn is a {type(loss_fn).__name__}. Pass a function.")
        values = dict(options)
        self.signature = signature_of(model)
        marked = marked_submodules(model, values["split"])
        spec = checked_spec(values.pop("chunk_spec"), self.signature)
        is_static = values["static"] and values["compile"]
        self.subject = Subject(model, loss_fn, marked, spec, is_static, values["per_microbatch"])
        values["split"] = list(marked)
        values["devices"] = checked_devices(values["devices"])
        if values["group"] is not None:
            values["group"] = as_group(values["group"])
        self.options = engine_options(pipeline, **values)

    def call(
        self,
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        target: Any = None,
        finish: Callable[[Any, Any], Any] = lambda output, _: output,
    ) -> Call:
        positional = self.signature.by_name(args)
        if repeated := positional.keys() & kwargs.keys():
            raise TypeError(f'{name}: argument "{repeated.pop()}" is given twice.')
        return Call(name, self.subject, positional, kwargs, target, finish)

    def loss_call(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], target: Any
    ) -> Call:
        loss_fn = self.subject.loss_fn
        if loss_fn is not None:
            most = len(self.signature.positional)
            if target is None and len(args) > most and not self.signature.takes_more:
                raise TypeError(
                    f"{name}: the model takes {most} of these {len(args)} "
                    "arguments. Pass the loss's own as target=..."
                )
            return self.call(
                name, args, kwargs, target, lambda out, own: as_loss(loss_fn(out, own))
            )
        if target is not None:
            raise _C.ArgumentError(
                f"{name}: there is a target but no loss_fn to give it to. Pass a loss_fn, or pass "
                "the target as one of the model's arguments."
            )
        return self.call(name, args, kwargs, None, lambda output, _: own_loss(output))
