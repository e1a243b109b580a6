"""Headrace's side of fusion.py. Each measurement prints one line of JSON."""

import json
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from workloads import FUSIONS, gpt

import headrace as hr
from contenders import TOLERANCE

RUNS = 20  # as many as the peer's


def median_seconds(call: Callable[[], object]) -> float:
    """Of `RUNS` calls, after two that warm up."""
    return statistics.median(timeit.repeat(call, number=1, repeat=2 + RUNS)[2:])


def both_passes(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], cotangent: Tensor
) -> list[Tensor]:
    output = function(*inputs)
    return [output, *torch.autograd.grad(output, inputs, cotangent)]


def prepared(name: str) -> tuple[Callable[..., Tensor], list[Tensor], Tensor]:
    function, shapes = FUSIONS[name]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    return function, inputs, torch.randn(shapes[0])


def check(name: str, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        error = (ours - theirs).norm() / theirs.norm()
        if not error <= TOLERANCE:
            what = f"the gradient of input {index - 1}" if index else "the output"
            sys.exit(f"{name}: {what} differs from PyTorch's by {error:.1e}.")


def moving_seconds(inputs: Sequence[Tensor], cotangent: Tensor) -> float:
    """Of reading the inputs and writing the output, then reading the inputs and the cotangent and
    writing the gradients, at the speed of a copy between buffers of that total size."""
    elements = 3 * sum(each.numel() for each in inputs) + 2 * cotangent.numel()
    source, target = torch.ones(2, elements // 2)
    return median_seconds(partial(target.copy_, source))


def steady_calls() -> dict[str, dict[str, float]]:
    seconds = {}
    for name in FUSIONS:
        function, inputs, cotangent = prepared(name)
        run = partial(both_passes, hr.compile(function), inputs, cotangent)
        static = partial(both_passes, hr.compile(function, static=True), inputs, cotangent)
        check(name, run(), both_passes(function, inputs, cotangent))
        seconds[name] = {
            "headrace": median_seconds(run),
            "static": median_seconds(static),
            "bytes": moving_seconds(inputs, cotangent),
        }
    return seconds


def first_calls() -> dict[str, float]:
    """In the peer's order and after an eager call, as it measures Inductor's."""
    seconds = {}
    for name in FUSIONS:
        function, inputs, cotangent = prepared(name)
        both_passes(function, inputs, cotangent)
        start = time.perf_counter()
        both_passes(hr.compile(function), inputs, cotangent)
        seconds[name] = time.perf_counter() - start
    return seconds


def bytes_saved_by(block: Callable[[Tensor], Tensor], x: Tensor, weights: list[Tensor]) -> int:
    """What autograd is given to keep, each storage once, without the weights."""
    storages: dict[int, torch.UntypedStorage] = {}

    def pack(tensor: Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    block(x)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: x):
        block(x)
    for weight in weights:
        storages.pop(weight.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def saved_bytes() -> dict[str, int]:
    from functorch.compile import aot_module, min_cut_rematerialization_partition, nop
    from torch._inductor.decomposition import select_decomp_table

    work = gpt()
    block = work.units[1]
    x = work.units[0](work.x.chunk(work.microbatches)[0]).detach().requires_grad_()
    theirs = partial(aot_module, block, nop, partition_fn=min_cut_rematerialization_partition)
    blocks = {
        "eager": block,
        "PyTorch's min-cut": theirs(),
        "PyTorch's min-cut, Inductor's decompositions": theirs(
            decompositions=select_decomp_table()
        ),
        "Headrace's save-all": hr.compile(block, "save-all"),
        "Headrace's min-cut": hr.compile(block),
    }
    weights = list(block.parameters())
    return {name: bytes_saved_by(each, x, weights) for name, each in blocks.items()}


MEASUREMENTS: dict[str, Callable[[], Any]] = {
    "steady": steady_calls,
    "first": first_calls,
    "saved": saved_bytes,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(json.dumps(MEASUREMENTS[sys.argv[1]]()))
