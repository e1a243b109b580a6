"""Groups a Sequential's layers into partitions, and places them."""

import itertools
from collections.abc import Sequence

import torch
from torch import nn

from headrace._C import ArgumentError

__all__ = ["partition_model"]


def partition_model(
    module: nn.Sequential,
    balance: Sequence[int],
    devices: Sequence[torch.device | str | int] | None = None,
) -> nn.Sequential:
    """Moves `balance[i]` layers to `devices[i]`: by default GPU i, or the CPU if there are none."""
    if sum(balance) != len(module) or any(count < 1 for count in balance):
        raise ArgumentError(
            f"partition_model: balance is {list(balance)}, but must be positive numbers that add "
            f"up to the module's {len(module)} layers."
        )
    if devices is None:
        devices = range(torch.cuda.device_count()) or ["cpu"] * len(balance)
    if len(devices) < len(balance):
        raise ArgumentError(
            f"partition_model: {len(balance)} partitions need as many devices, and there are "
            f"{len(devices)}. Pass one for each in devices, where they may repeat."
        )
    layers = iter(module)
    groups = [nn.Sequential(*itertools.islice(layers, count)) for count in balance]
    return nn.Sequential(*(group.to(devices[i]) for i, group in enumerate(groups)))
