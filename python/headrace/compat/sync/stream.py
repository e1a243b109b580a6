"""The runtime's streams, as CUDA's own and as one for the CPU, which runs everything at once."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor

from headrace import _C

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


def _from_runtime(stream: torch.Stream) -> AbstractStream:
    if stream.device.type != "cuda":
        return CPUStream
    return torch.cuda.Stream(  # type: ignore[no-untyped-call]
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


def _for_runtime(stream: AbstractStream) -> torch.Stream:
    return as_cuda(stream) if is_cuda(stream) else _C.default_stream(torch.device("cpu"))


def new_stream(device: torch.device) -> AbstractStream:
    return _from_runtime(_C.new_stream(device))


def current_stream(device: torch.device) -> AbstractStream:
    return _from_runtime(_C.current_stream(device))


def default_stream(device: torch.device) -> AbstractStream:
    return _from_runtime(_C.default_stream(device))


def get_device(stream: AbstractStream) -> torch.device:
    return as_cuda(stream).device if is_cuda(stream) else torch.device("cpu")


def use_device(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def use_stream(stream: AbstractStream) -> AbstractContextManager[Any]:
    return torch.cuda.stream(as_cuda(stream)) if is_cuda(stream) else nullcontext()


def wait_stream(source: AbstractStream, target: AbstractStream) -> None:
    """Makes `source` wait for what has been queued on `target`."""
    _C.wait_stream(_for_runtime(source), _for_runtime(target))


def record_stream(tensor: Tensor, stream: AbstractStream) -> None:
    """Keeps the tensor's whole storage from being reused until `stream` is done with it."""
    _C.record_stream(tensor, _for_runtime(stream))
