"""Chooses how many layers each partition gets, by profiling copies of them."""

from typing import Any

import torch
from torch import nn

from headrace.compat.sync._balance import blockpartition
from headrace.compat.sync._balance.profile import profile_sizes, profile_times

__all__ = ["balance_by_size", "balance_by_time"]

Device = torch.device | str | int | None


def _chosen(device: Device) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return torch.device(device)


def balance_by_time(
    partitions: int,
    module: nn.Sequential,
    sample: Any,
    *,
    timeout: float = 1.0,
    device: Device = None,
) -> list[int]:
    """Evens out the time of forward and backward, measured for about `timeout` seconds."""
    blockpartition.check(len(module), partitions)
    times = profile_times(module, sample, timeout, _chosen(device))
    return [len(block) for block in blockpartition.solve(times, partitions)]


def balance_by_size(
    partitions: int,
    module: nn.Sequential,
    input: Any,
    *,
    chunks: int = 1,
    param_scale: float = 2.0,
    device: Device = None,
) -> list[int]:
    """Evens out the bytes of a micro-batch's activations plus `param_scale` times the parameters'.

    The scale counts gradients and optimizer state too: 2 for plain SGD, 4 for Adam.
    """
    blockpartition.check(len(module), partitions)
    sizes = profile_sizes(module, input, chunks, param_scale, _chosen(device))
    return [len(block) for block in blockpartition.solve(sizes, partitions)]
