"""`Pipe`, and how it divides a Sequential into partitions."""

import itertools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn

from headrace._C import ArgumentError
from headrace._layers import obstacle
from headrace._skip import verify_skippables
from headrace.compat.sync import microbatch
from headrace.compat.sync._ranks import Ranks, Settings

__all__ = ["Pipe", "PipeSequential", "WithDevice"]

_CPU = torch.device("cpu")


class PipeSequential(nn.Sequential):
    """Takes several inputs, and spreads a tuple that a layer returns over the next's arguments."""

    def forward(self, *inputs: Any) -> Any:
        value = inputs[0] if len(inputs) == 1 else inputs
        for layer in self:
            value = layer(*inputs)
            inputs = value if isinstance(value, tuple) else (value,)
        return value


class WithDevice(nn.Module):
    """A child that `Pipe` moves to `device` and runs there, whether or not it has parameters."""

    def __init__(self, module: nn.Module, device: torch.device | str | int) -> None:
        super().__init__()
        self._module, self._device = module, torch.device(device)

    @property
    def module(self) -> nn.Module:
        return self._module

    @property
    def device(self) -> torch.device:
        return self._device

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class Result:
    """A call's output, behind the methods of a local RRef."""

    value: Any

    def local_value(self) -> Any:
        return self.value

    def to_here(self, timeout: float | None = None) -> Any:
        return self.value

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        if dist_autograd_ctx_id != -1:
            raise ArgumentError(
                f"Pipe: backward() is given the distributed autograd context {dist_autograd_ctx_id}"
                ", but there is no RPC here. Leave it out, and read the gradients from .grad."
            )
        if not isinstance(self.value, Tensor):
            raise ArgumentError(
                "Pipe: backward() needs an output of one tensor, and this is a tuple. Compute a "
                "loss from local_value()."
            )
        torch.autograd.backward(self.value, retain_graph=retain_graph)


def _verify(module: nn.Sequential) -> None:
    if not isinstance(module, nn.Sequential):
        raise TypeError(
            f"Pipe: module must be nn.Sequential to be partitioned, not {type(module).__name__}. "
            "headrace.Pipeline takes any model."
        )
    first_places: dict[int, int] = {}
    for i, child in enumerate(module):
        if (first := first_places.setdefault(id(child), i)) != i:
            raise ArgumentError(
                f"Pipe: module with duplicate children is not supported, and children {first} and "
                f"{i} are the same. To share its parameters, wrap each in a module of its own."
            )
    verify_skippables(module)
    if reason := _more_than_layers(module):
        warnings.warn(f"Pipe runs only the children of its module, but {reason}.", stacklevel=3)


def _more_than_layers(module: nn.Sequential) -> str:
    return "" if type(module) is PipeSequential else obstacle(module)


def _layers_in(child: nn.Module) -> list[nn.Module]:
    if isinstance(child, nn.Sequential) and not _more_than_layers(child):
        return list(child)
    return [child]


def _device_of(name: str, child: nn.Module) -> torch.device:
    """After every `WithDevice` has been moved, since one may have taken shared parameters along."""
    devices = [parameter.device for parameter in child.parameters()]
    if isinstance(child, WithDevice):
        devices.append(torch.empty(0, device=child.device).device)  # "cuda" gains its index
    if len(set(devices)) > 1:
        raise ArgumentError(
            f"Pipe: child {name} is on {' and '.join(sorted({str(each) for each in devices}))}. "
            "It should have all parameters on a single device, please use .to() to place the "
            "module on a single device"
        )
    return next(itertools.chain(devices, (buffer.device for buffer in child.buffers())), _CPU)


def _partition(module: nn.Sequential) -> tuple[nn.ModuleList, list[torch.device]]:
    for child in module:
        if isinstance(child, WithDevice):
            child.to(child.device)
    groups: list[list[nn.Module]] = []
    devices: list[torch.device] = []
    for name, child in module.named_children():
        device = _device_of(name, child)
        if device == _CPU or devices[-1:] != [device]:
            groups.append([])
            devices.append(device)
        groups[-1] += _layers_in(child.module if isinstance(child, WithDevice) else child)
    return nn.ModuleList(PipeSequential(*layers) for layers in groups), devices


def _deny_moving(call: str) -> NoReturn:
    raise TypeError(
        f"Pipe.{call}: denied to move parameters and buffers, because Pipe should manage device "
        "placement. Move the children before making the Pipe."
    )


class Pipe(nn.Module):
    """Runs a Sequential as a pipeline over its children's devices, in `chunks` micro-batches.

    Neighbours on one GPU form a partition, and so does each child on the CPU. In training mode,
    `checkpoint` says which micro-batches are recomputed in the backward pass: "always",
    "except_last" or "never". With `deferred_batch_norm`, running statistics are updated once per
    call, from the whole batch.
    """

    def __init__(
        self,
        module: nn.Sequential,
        chunks: int = 1,
        checkpoint: str = "except_last",
        deferred_batch_norm: bool = False,
    ) -> None:
        super().__init__()
        self.chunks, self.checkpoint = int(chunks), str(checkpoint)
        if self.chunks < 1:
            raise ArgumentError(f"Pipe: number of chunks must be positive integer, not {chunks}.")
        if self.checkpoint not in ("always", "except_last", "never"):
            raise ArgumentError(
                "Pipe: checkpoint is not one of 'always', 'except_last', or 'never', but "
                f"{self.checkpoint!r}."
            )
        _verify(module)
        self.partitions, self.devices = _partition(module)
        self._deferred_batch_norm = bool(deferred_batch_norm)
        self._ranks = Ranks()

    def __iter__(self) -> Iterator[nn.Module]:
        return (layer for each in self.partitions for layer in cast(PipeSequential, each))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: int) -> nn.Module:
        return list(self)[index]

    def cuda(self, device: Any = None) -> NoReturn:
        _deny_moving("cuda")

    def cpu(self) -> NoReturn:
        _deny_moving("cpu")

    def to(self, *args: Any, **kwargs: Any) -> "Pipe":
        """Casts, and refuses a device or a tensor."""
        places = (*args[:1], kwargs.get("device"), kwargs.get("tensor"))
        if any(isinstance(each, (torch.device, str, int, Tensor)) for each in places):
            _deny_moving("to")
        return super().to(*args, **kwargs)

    def forward(self, *inputs: Any) -> Result:
        """Splits tensors on dimension 0, unless they are in `NoChunk`, and repeats other values."""
        microbatch.check(self.devices[0] if self.devices else _CPU, *inputs)
        if not self.devices:
            return Result(inputs[0] if len(inputs) == 1 else inputs)
        batches = microbatch.scatter(*inputs, chunks=self.chunks)
        settings = Settings(tuple(self.devices), self.checkpoint, self._deferred_batch_norm)
        outputs = self._ranks.run(self.partitions, batches, settings, self.training)
        return Result(microbatch.gather(outputs))
