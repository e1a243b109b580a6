"""Measures each layer's time and memory. Only copies of the layers and the sample are run."""

# mypy: allow-untyped-calls

import copy
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from headrace._C import ArgumentError
from headrace._tree import tensors_in, with_tensors
from headrace.compat.sync.microbatch import Batch, scatter
from headrace.compat.sync.stream import CPUStream, current_stream, wait_stream

__all__ = ["layerwise_sandbox", "profile_sizes", "profile_times"]

# Runs a layer on a batch, and returns the output and what that cost.
_Measure = Callable[[nn.Module, Batch, torch.device], tuple[Batch, float]]


def layerwise_sandbox(module: nn.Sequential, device: torch.device) -> Iterator[nn.Module]:
    """A copy of each layer in turn, on `device` and in training mode."""
    return (copy.deepcopy(layer).to(device).train() for layer in module)


def _fresh(batch: Batch, device: torch.device) -> Batch:
    """Copies with a history of their own, to which a layer may write."""
    leaves = [each.detach().requires_grad_(each.requires_grad) for each in tensors_in(batch.values)]
    return Batch(with_tensors(batch.values, (each.to(device, copy=True) for each in leaves)))


def _profile(
    module: nn.Sequential, batch: Batch, device: torch.device, measure: _Measure
) -> list[float]:
    costs = []
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        for layer in layerwise_sandbox(module, device):
            batch, cost = measure(layer, _fresh(batch, device), device)
            costs.append(cost)
    return costs


def _now(device: torch.device) -> float:
    wait_stream(CPUStream, current_stream(device))
    return time.perf_counter()


def _seconds(layer: nn.Module, batch: Batch, device: torch.device) -> tuple[Batch, float]:
    start = _now(device)
    batch = batch.call(layer)
    if outputs := [each for each in tensors_in(batch.values) if each.requires_grad]:
        # A later layer that pops a tensor leads back into this graph.
        torch.autograd.backward(outputs, [each.detach() for each in outputs], retain_graph=True)
    return batch, _now(device) - start


def profile_times(
    module: nn.Sequential, sample: Any, timeout: float, device: torch.device
) -> list[float]:
    """Each layer's best time in seconds, over two passes or as many as start within `timeout`."""
    for name, parameter in module.named_parameters():
        if parameter.grad is not None:
            raise ArgumentError(
                f"balance_by_time: some parameter already has gradient: {name}. Balance the model "
                "before training it, or call zero_grad()."
            )
    deadline = time.perf_counter() + timeout
    best = _profile(module, Batch(sample), device, _seconds)
    while True:
        best = list(map(min, best, _profile(module, Batch(sample), device, _seconds)))
        if time.perf_counter() >= deadline:
            return best


def _storages_in(value: Any) -> dict[StorageWeakRef, int]:
    """With their sizes. It does not keep them alive."""
    storages = (
        each.untyped_storage() for each in tensors_in(value) if each.layout == torch.strided
    )
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}


class _Allocations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages_in((args, kwargs))
        self.sizes |= {key: size for key, size in _storages_in(result).items() if key not in given}
        return result

    def live_bytes(self, device: torch.device) -> int:
        unit = 512 if device.type == "cuda" else 64  # to which the allocator rounds
        live = (size for storage, size in self.sizes.items() if not storage.expired())
        return sum(math.ceil(size / unit) * unit for size in live)


def profile_sizes(
    module: nn.Sequential, input: Any, chunks: int, param_scale: float, device: torch.device
) -> list[float]:
    """The bytes that each layer's forward pass leaves allocated, plus its parameters', scaled."""

    def measure(layer: nn.Module, batch: Batch, device: torch.device) -> tuple[Batch, float]:
        with _Allocations() as allocations:
            batch = batch.call(layer)
        weights = sum(parameter.nbytes for parameter in layer.parameters())
        return batch, allocations.live_bytes(device) + param_scale * weights

    return _profile(module, scatter(*Batch(input), chunks=chunks)[0], device, measure)
