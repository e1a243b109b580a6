"""Hands a `Pipe`'s partitions and micro-batches to the runtime."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headrace import _C
from headrace._chain import Chain
from headrace._tree import take_apart, tensors_in, with_tensors
from headrace.compat.sync.microbatch import Batch


class Settings(NamedTuple):
    devices: tuple[torch.device, ...]
    checkpoint: str
    deferred_batch_norm: bool

    def options(self) -> _C.PipelineOptions:
        options = _C.PipelineOptions()
        options.devices = list(self.devices)
        options.checkpoint = self.checkpoint
        options.deferred_batch_norm = self.deferred_batch_norm
        options.per_microbatch = True
        return options


class Ranks:
    """A thread per partition, started by the first run. A copy or a forked child starts its own."""

    def __init__(self) -> None:
        self._started: tuple[tuple[int, Settings], _C.ClockedPipeline] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Ranks, ()

    def _runtime(self, settings: Settings) -> _C.ClockedPipeline:
        key = (os.getpid(), settings)
        if self._started is None or self._started[0] != key:
            self._started = key, _C.ClockedPipeline(settings.options())
        return self._started[1]

    def run(
        self, partitions: nn.Module, batches: Sequence[Batch], settings: Settings, training: bool
    ) -> list[Batch]:
        """The batches must differ only in their tensors, as those of `scatter` do."""
        _, structure = take_apart(batches[0].values)
        chain = Chain(
            {f"partitions.{name}": each for name, each in partitions.named_children()},
            start=lambda first, tensors: _advance(first, with_tensors(structure, tensors)),
            advance=_advance,
        )
        weights: list[Tensor] = [each for each in partitions.parameters() if each.requires_grad]
        outputs = self._runtime(settings).forward(
            chain, weights, [tensors_in(batch.values) for batch in batches], training
        )
        return [Batch(with_tensors(form, tensors)) for tensors, form in outputs]


def _advance(partition: nn.Module, values: Any) -> Any:
    return Batch(values).call(partition).values
