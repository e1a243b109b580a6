"""Headrace's side of pipeline.py: prints median seconds a step for each schedule, as JSON."""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
from workloads import pipeline_workload

import headrace as hr

SCHEDULES = ["auto", "gpipe", "1f1b", "zb-h1", "zb-v"]
TOLERANCE = 1e-4


def median_seconds(step: Callable[[], object], warm_ups: int = 2, runs: int = 9) -> float:
    times = []
    for _ in range(warm_ups + runs):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_ups:])


def outcome(model: torch.nn.Module, loss: torch.Tensor) -> dict[str, torch.Tensor]:
    gradients = {f"the gradient of {name}": p.grad for name, p in model.named_parameters()}
    return {"the loss": loss.detach(), **gradients}


def plain_outcome(workload: str) -> dict[str, torch.Tensor]:
    work = pipeline_workload(workload)
    model = work.model()
    loss = work.loss_fn(model(work.x), work.target)
    loss.backward()
    return outcome(model, loss)


def check_and_time(workload: str, schedule: str, expected: dict[str, torch.Tensor]) -> float:
    work = pipeline_workload(workload)  # Seeded, so the weights and the batch are the same.
    model = work.model()
    pipe = hr.Pipeline(
        model, work.loss_fn, ranks=2, microbatches=work.microbatches, schedule=schedule
    )
    for name, value in outcome(model, pipe.step(work.x, target=work.target)).items():
        error = (value - expected[name]).norm() / expected[name].norm()
        if not error <= TOLERANCE:
            sys.exit(f"{workload}, {schedule}: {name} differs from PyTorch's by {error:.1e}.")
    return median_seconds(lambda: pipe.step(work.x, target=work.target))


def main() -> None:
    workload = sys.argv[1]
    torch.set_num_threads(2)
    expected = plain_outcome(workload)
    print(json.dumps({name: check_and_time(workload, name, expected) for name in SCHEDULES}))


if __name__ == "__main__":
    main()
