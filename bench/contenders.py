"""The ways of running a workload's step that pipeline.py compares, under two torchrun processes."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import peer_pipeline
import torch
import torch.distributed as dist
from workloads import pipeline_workload

import headrace as hr

TOLERANCE = 1e-4
# Those that peer_pipeline.py also runs under torch.compile.
COMPILED_SCHEDULES = ["Schedule1F1B", "ScheduleInterleaved1F1B"]


@dataclass
class Contender:
    step: Callable[[], object]
    threads: int = 1  # with two, only the first process works


def check(workload: str, pipe: hr.Pipeline, loss: torch.Tensor) -> None:
    """Exits unless the loss and this process's gradients are plain PyTorch's."""
    work = pipeline_workload(workload)  # Seeded, so the weights and the batch are the same.
    model = work.model()
    expected = work.loss_fn(model(work.x), work.target)
    expected.backward()
    pairs = {"the loss": (loss, expected)}
    for name, parameter in pipe.named_parameters():
        gradient = parameter.grad
        assert gradient is not None
        whole = hr.full_tensor(gradient) if hr.is_sharded(gradient) else gradient
        pairs[f"the gradient of {name}"] = (whole, model.get_parameter(name).grad)
    for name, (ours, theirs) in pairs.items():
        error = (ours - theirs).norm() / theirs.norm()
        if not error <= TOLERANCE:
            sys.exit(f"{workload}: {name} differs from PyTorch's by {error:.1e}.")


def headrace(workload: str, threads: int, checked: bool = True) -> Contender:
    if threads == 2 and dist.get_rank() != 0:
        return Contender(lambda: None, threads)
    torch.set_num_threads(threads)
    work = pipeline_workload(workload)
    ranks = 2 if threads == 2 else None
    pipe = hr.Pipeline(work.model(), work.loss_fn, ranks=ranks, microbatches=work.microbatches)
    if checked:
        check(workload, pipe, pipe.step(work.x, target=work.target))
    return Contender(lambda: pipe.step(work.x, target=work.target), threads)


def pytorch(workload: str, compiled: bool) -> dict[str, Contender]:
    wrap = torch.compile if compiled else lambda module: module
    suffix = ", compiled" if compiled else ""
    schedules = COMPILED_SCHEDULES if compiled else peer_pipeline.LAYOUTS
    contenders = {
        name + suffix: Contender(peer_pipeline.pipelined(workload, name, wrap))
        for name in schedules
    }
    contenders["no pipeline" + suffix] = Contender(peer_pipeline.whole_batch(workload, wrap), 2)
    return contenders
