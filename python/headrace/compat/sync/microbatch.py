"""Splits a call's inputs into micro-batches, and joins their outputs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from headrace._C import ArgumentError

__all__ = ["Batch", "NoChunk", "check", "gather", "scatter"]


class NoChunk:
    """Wraps an input that every micro-batch gets whole."""

    def __init__(self, inp: Tensor) -> None:
        if not isinstance(inp, Tensor):
            raise TypeError(
                f"NoChunk only supported for tensors, but this is {_kinds([inp])}. Pass it as it "
                "is: other values are never split."
            )
        self.tensor = inp


def _kinds(values: Sequence[Any]) -> str:
    return ", ".join(type(value).__name__ for value in values) or "nothing"


def _has_tensor(values: Sequence[Any]) -> bool:
    return any(isinstance(value, Tensor) for value in values)


class Batch:
    """One tensor, which makes it `atomic`, or a tuple or list with a tensor among its values."""

    def __init__(self, values: Any) -> None:
        self.atomic = isinstance(values, Tensor)
        self._items = tuple(values) if isinstance(values, (tuple, list)) else (values,)
        if not _has_tensor(self._items):
            raise TypeError(
                f"No tensors found in batch, which holds {_kinds(self._items)}. Each partition "
                "must return a tensor, or a tuple with one that is not nested further."
            )

    @property
    def tensor(self) -> Tensor:
        if not self.atomic:
            raise AttributeError("not atomic batch: it holds a tuple. Use `values`, or index it.")
        tensor: Tensor = self._items[0]
        return tensor

    @property
    def values(self) -> Any:
        return self._items[0] if self.atomic else self._items

    def find_tensor_idx(self) -> int:
        return [isinstance(item, Tensor) for item in self].index(True)

    def get_device(self) -> torch.device:
        device: torch.device = self[self.find_tensor_idx()].device
        return device

    def call(self, function: Callable[..., Any]) -> "Batch":
        return Batch(function(*self._items))

    def __repr__(self) -> str:
        return f"Batch[atomic={self.atomic}]({self.values!r})"

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int | slice) -> Any:
        return self._items[index]

    def __setitem__(self, index: int | slice, value: Any) -> None:
        items = list(self._items)
        items[index] = value
        if self.atomic and len(items) != 1:
            raise IndexError(f"An atomic batch holds one tensor, not {len(items)}. Make a new one.")
        self._items = tuple(items)


def check(first_device: torch.device, *inputs: Any) -> None:
    """Raises unless there is a tensor to split, and all such are on `first_device`."""
    if not _has_tensor(inputs):
        raise TypeError(
            f"Pipe: inputs do not have any tensors to split, only {_kinds(inputs)}. Pass one as an "
            "argument of its own, outside any tuple, list or NoChunk."
        )
    for i, value in enumerate(inputs):
        if isinstance(value, Tensor) and value.device != first_device:
            raise ArgumentError(
                "Pipe: All inputs should be on the same device as the first partition, but input "
                f"{i} is on {value.device}. Move it to {first_device}."
            )


def scatter(*inputs: Any, chunks: int) -> list[Batch]:
    """Splits tensors as `Tensor.chunk` does, which may give fewer parts, and repeats the rest."""
    parts = {i: each.chunk(chunks) for i, each in enumerate(inputs) if isinstance(each, Tensor)}
    counts = {len(each) for each in parts.values()} or {chunks}
    if len(counts) > 1:
        found = ", ".join(f"{len(parts[i])} for input {i} ({len(inputs[i])} rows)" for i in parts)
        raise ArgumentError(
            f"Pipe: Found different number of chunks produced for inputs: {found}. Wrap a tensor "
            "that is not batched in NoChunk."
        )
    whole = [each.tensor if isinstance(each, NoChunk) else each for each in inputs]
    rows = (
        [parts[i][k] if i in parts else each for i, each in enumerate(whole)]
        for k in range(counts.pop())
    )
    return [Batch(row[0] if len(row) == 1 else row) for row in rows]


def gather(outputs: Sequence[Batch]) -> Any:
    """Concatenates tensors, and lists other values by micro-batch."""
    forms = [(batch.atomic, [isinstance(item, Tensor) for item in batch]) for batch in outputs]
    for batch, form in zip(outputs, forms, strict=True):
        if form != forms[0]:
            raise TypeError(
                f"Pipe: Types for microbatch outputs do not match: ({_kinds(outputs[0][:])}) and "
                f"({_kinds(batch[:])}). Return tensors in the same places on every branch."
            )
    joined = tuple(
        torch.cat(column) if isinstance(column[0], Tensor) else list(column)
        for column in zip(*outputs, strict=True)
    )
    return joined[0] if outputs[0].atomic else joined
