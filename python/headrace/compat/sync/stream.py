"""One interface to CUDA streams and to the CPU, which runs everything at once."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor

__all__ = [
    "AbstractStream",
    "CPUStream",
    "CPUStreamType",
    "as_cuda",
    "current_stream",
    "default_stream",
    "get_device",
    "is_cuda",
    "new_stream",
    "record_stream",
    "use_device",
    "use_stream",
    "wait_stream",
]


class CPUStreamType:
    """`CPUStream` is its one instance."""

    def __repr__(self) -> str:
        return "CPUStream"

    def __reduce__(self) -> str:
        return "CPUStream"


CPUStream = CPUStreamType()
AbstractStream = torch.cuda.Stream | CPUStreamType


def is_cuda(stream: AbstractStream) -> bool:
    return stream is not CPUStream


def as_cuda(stream: AbstractStream) -> torch.cuda.Stream:
    return cast(torch.cuda.Stream, stream)


def new_stream(device: torch.device) -> AbstractStream:
    if device.type != "cuda":
        return CPUStream
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def current_stream(device: torch.device) -> AbstractStream:
    return torch.cuda.current_stream(device) if device.type == "cuda" else CPUStream


def default_stream(device: torch.device) -> AbstractStream:
    return torch.cuda.default_stream(device) if device.type == "cuda" else CPUStream


def get_device(stream: AbstractStream) -> torch.device:
    return as_cuda(stream).device if is_cuda(stream) else torch.device("cpu")


def use_device(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def use_stream(stream: AbstractStream) -> AbstractContextManager[Any]:
    return torch.cuda.stream(as_cuda(stream)) if is_cuda(stream) else nullcontext()


def wait_stream(source: AbstractStream, target: AbstractStream) -> None:
    """Makes `source` wait for what has been queued on `target`."""
    if is_cuda(target) and is_cuda(source):
        as_cuda(source).wait_stream(as_cuda(target))
    elif is_cuda(target):
        as_cuda(target).synchronize()


def record_stream(tensor: Tensor, stream: AbstractStream) -> None:
    """Keeps the tensor's whole storage from being reused until `stream` is done with it."""
    if is_cuda(stream) and tensor.is_cuda:
        tensor.record_stream(as_cuda(stream))
