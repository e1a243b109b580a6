"""A model with its markers and its example, as calls for the engine."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from headrace import _C, ArgumentError
from headrace._call import Call, Subject
from headrace._signature import Signature
from headrace._tree import tensors_in, walk, with_tensors
from headrace.compat.pipelining._split_points import Marker, SplitPoint, marking
from headrace.compat.pipelining.microbatch import (
    TensorChunkSpec,
    _default_spec,
    _is_replicated,
    split_args_kwargs_into_chunks,
)

Named = dict[str, Any]
Arguments = tuple[Named, Named]  # the positional ones, by their parameters' names, and the keywords


class OneRank:
    """An engine that runs the stages in turn, on all intra-op threads. A copy starts anew."""

    def __init__(self, microbatches: int = 1, static: bool = False) -> None:
        options = _C.PipelineOptions()
        options.ranks, options.microbatches, options.per_microbatch = 1, microbatches, True
        options.static = static
        self.microbatches, self.static, self.engine = microbatches, static, _C.Engine(options)

    def __reduce__(self) -> tuple[Any, ...]:
        return OneRank, (self.microbatches, self.static)


class VerbatimCall(Call):
    """A forward pass. Without `dims`, which go by the paths of the tensors, it is not split."""

    is_verbatim = True

    def __init__(
        self,
        name: str,
        model: nn.Module,
        markers: Sequence[Marker],
        arguments: Arguments,
        dims: Mapping[str, int | None] | None = None,
    ) -> None:
        subject = Subject(
            model, loss_fn=None, marked={}, chunk_spec={}, is_static=True, per_microbatch=True
        )
        super().__init__(name, subject, *arguments, None, lambda output, _: output)
        self._markers = markers
        self.unchained = "its stages are cut at markers"
        self.is_whole = dims is None
        self.inputs = [
            (path, tensor, (dims or {}).get(path), True) for path, tensor, *_ in self.inputs
        ]

    @contextmanager
    def _capturing(self, originals: Mapping[int, Tensor]) -> Iterator[None]:
        with super()._capturing(originals), marking(self._markers):
            yield


def leaves_by_path(named: Named) -> Named:
    return {
        path: part
        for name, value in named.items()
        for path, part, is_leaf in walk(value, name)
        if is_leaf
    }


class SplitModel:
    """What a pipe and its stage modules share. It keeps the first of the example's `chunks`."""

    def __init__(
        self,
        model: nn.Module,
        markers: Sequence[Marker],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        chunks: int = 1,
        args_spec: Sequence[Any] | None = None,
        kwargs_spec: Mapping[str, Any] | None = None,
    ) -> None:
        self.model, self._markers = model, markers
        self._signature = Signature(model.forward)
        self._example_count = len(args)
        self._keywords = [name for name in self._signature.names if name in kwargs]
        self._keywords += [name for name in kwargs if name not in self._signature.names]
        self._specs = self._named_specs(args_spec, kwargs_spec or {})
        example = self.bind(args, kwargs)
        if chunks > 1:
            example = self.split(example, chunks)[0]
        self.example: Arguments = with_tensors(
            example, [each.detach().clone() for each in tensors_in(example)]
        )
        self._weights_type = self._type_of_weights()

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Positional arguments past the example's stand for its keywords, in the model's order."""
        extra = args[self._example_count :]
        if len(extra) <= len(self._keywords):
            args, keywords = (
                args[: self._example_count],
                dict(zip(self._keywords, extra, strict=False)),
            )
        else:
            keywords = {}
        positional = self._signature.by_name(args)
        if repeated := (positional | keywords).keys() & kwargs.keys():
            raise TypeError(f'Pipe: argument "{repeated.pop()}" is given twice.')
        return positional, keywords | dict(kwargs)

    def split(self, arguments: Arguments, chunks: int) -> list[Arguments]:
        positional, keywords = arguments
        named = positional | keywords
        specs = {name: self._specs.get(name, _default_spec(each)) for name, each in named.items()}
        _, parts = split_args_kwargs_into_chunks((), named, chunks, None, specs)
        return [({name: part.pop(name) for name in positional}, part) for part in parts]

    def call(self, name: str, arguments: Arguments, is_split: bool = False) -> VerbatimCall:
        dims = self._dims(arguments) if is_split else None
        return VerbatimCall(name, self.model, self._markers, arguments, dims)

    def find_stages(self) -> list[_C.StageSignature]:
        """Their marks name the childless modules that they call."""
        markers = [
            Marker(module, SplitPoint.BEGINNING, name)
            for name, module in self.model.named_modules()
            if name and not any(True for _ in module.children())
        ]
        call = VerbatimCall("pipeline", self.model, [*markers, *self._markers], self.example)
        with call.undone():
            return _C.find_stages(call)

    def example_tensors(self) -> dict[str, Tensor]:
        """By path, in the order that the engine numbers them."""
        leaves = leaves_by_path(self.example[0] | self.example[1])
        return {path: leaf for path, leaf in leaves.items() if isinstance(leaf, Tensor)}

    def scaled_example(self, numerator: int, denominator: int) -> list[Tensor]:
        """Its tensors, with their rows scaled, and moved or cast if the weights have been."""
        dims, tensors = self._dims(self.example), self.example_tensors()
        rows = {path: tensors[path].size(dim) for path, dim in dims.items() if dim is not None}
        old = next(iter(rows.values()), 0)
        new, rest = divmod(old * numerator, denominator)
        for path, dim in dims.items():
            if dim is not None and rows[path] == old != new and rest == 0:
                picks = torch.arange(new, device=tensors[path].device) % old
                tensors[path] = tensors[path].index_select(dim, picks)
        now = self._type_of_weights()
        if now is None or now == self._weights_type:
            return list(tensors.values())
        device, dtype = now
        return [
            each.to(device, dtype if each.is_floating_point() else each.dtype)
            for each in tensors.values()
        ]

    def _type_of_weights(self) -> tuple[torch.device, torch.dtype] | None:
        return next(((each.device, each.dtype) for each in self.model.parameters()), None)

    def _named_specs(
        self, args_spec: Sequence[Any] | None, kwargs_spec: Mapping[str, Any]
    ) -> Named:
        if args_spec is not None and len(args_spec) != self._example_count:
            raise ArgumentError(
                f"pipeline: there are {len(args_spec)} chunk specs for {self._example_count} "
                "positional arguments. Give one for each."
            )
        if unknown := kwargs_spec.keys() - set(self._keywords):
            raise ArgumentError(
                f"pipeline: there is a chunk spec for {unknown.pop()!r}, but the example's "
                f"keywords are {self._keywords}. Add it to them, or leave it out."
            )
        specs = self._signature.by_name(args_spec or ()) | dict(kwargs_spec)
        return dict(TensorChunkSpec.from_dict(specs))

    def _dims(self, arguments: Arguments) -> dict[str, int | None]:
        """By the path of each tensor. A container's spec holds for all that is in it."""
        given = {
            path: None if _is_replicated(part) else part.split_dim
            for name, spec in self._specs.items()
            for path, part, _ in walk(spec, name)
            if _is_replicated(part) or isinstance(part, TensorChunkSpec)
        }
        dims = {}
        for path, leaf in leaves_by_path(arguments[0] | arguments[1]).items():
            if isinstance(leaf, Tensor):
                own = (dim for key, dim in given.items() if f"{path}[".startswith(f"{key}["))
                dims[path] = next(own, 0 if leaf.dim() > 0 else None)
        return dims
