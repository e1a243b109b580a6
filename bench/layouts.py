"""Times every kind of layout on two ranks, and compares the planner's choice with the best.

torchrun --nproc-per-node 2 bench/layouts.py [NAME...]
"""

import sys
import time
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

import headrace as hr
from architectures import ARCHITECTURES, OTHERS

LAYOUTS: list[dict[str, Any]] = [
    {"mesh": "auto"},
    *({"mesh": {"pp": 2}, "microbatches": count} for count in (2, 4, 8, 16)),
    *({"mesh": {"dp": 2}, "microbatches": count, "fully_shard": False} for count in (1, 2, 4)),
    {"mesh": {"dp": 2}, "fully_shard": True},
    {"mesh": {"tp": 2}},
]


def seconds_of(pipe: hr.Pipeline, batch: dict[str, torch.Tensor]) -> float:
    """Of a step that follows one of its own, as in training, and not another layout's."""
    for _ in range(2):
        for parameter in pipe.parameters():
            parameter.grad = None
        start = time.perf_counter()
        pipe.step(**batch)
    return time.perf_counter() - start


def compare(name: str) -> None:
    pipes = []
    for options in LAYOUTS:
        torch.manual_seed(0)
        model, batch = (ARCHITECTURES | OTHERS)[name](False)
        pipes.append(hr.Pipeline(model, **options))
        pipes[-1].prepare(**batch)
    rounds = [[seconds_of(pipe, batch) for pipe in pipes] for _ in range(11)][2:]
    times = [median(each) for each in zip(*rounds, strict=True)]
    if dist.get_rank() > 0:
        return
    print(
        f"{name}: the choice, first below, is {times[0] / min(times) - 1:.0%} slower than the best"
    )
    for pipe, seconds in zip(pipes, times, strict=True):
        plan = pipe.plan
        kind = f"{plan.mesh}, {plan.schedule.microbatches} micro-batches"
        kind += ", fully sharded" * bool(plan.choice and plan.choice.fully_shard)
        print(f"  {1e3 * seconds:6.0f} ms, predicted {plan.seconds / seconds - 1:+4.0%}: {kind}")


if __name__ == "__main__":
    for each in sys.argv[1:] or ARCHITECTURES | OTHERS:
        compare(each)
