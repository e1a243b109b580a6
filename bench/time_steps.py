"""Prints each contender's median seconds a step as JSON. They take turns, round after round."""

import json
import math
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode
from workloads import pipeline_workload

from contenders import Contender, headrace, pytorch

ROUNDS = 9
TURN_SECONDS = 0.25  # so that the barriers around a turn count for nothing
SQUARE = 1536


def take_turn(contender: Contender, steps: int) -> float:
    """Seconds a step, by the first process's clock."""
    torch.set_num_threads(contender.threads)
    dist.barrier()
    start = time.perf_counter()
    for _ in range(steps):
        contender.step()
    dist.barrier()
    seconds = torch.tensor((time.perf_counter() - start) / steps)
    dist.broadcast(seconds, 0)
    return seconds.item()


def steps_in_turn(contender: Contender) -> int:
    warm_ups = [take_turn(contender, 1) for _ in range(2)]
    return math.ceil(TURN_SECONDS / warm_ups[-1])


def median_seconds(contenders: dict[str, Contender], count: int = ROUNDS) -> dict[str, float]:
    steps = {name: steps_in_turn(each) for name, each in contenders.items()}
    rounds = [
        {name: take_turn(each, steps[name]) for name, each in contenders.items()}
        for _ in range(count)
    ]
    return {name: statistics.median(each[name] for each in rounds) for name in contenders}


def operations_in_matmuls(workload: str) -> int:
    work = pipeline_workload(workload)
    with FlopCounterMode(display=False) as counter:
        work.loss_fn(work.model()(work.x), work.target).backward()
    counts = counter.get_flop_counts()["Global"]
    return int(counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm])


def main() -> None:
    workload = sys.argv[1]
    dist.init_process_group("gloo")
    a, b, c = torch.randn(3, SQUARE, SQUARE)
    contenders = {
        "threads": headrace(workload, threads=2),
        **pytorch(workload, compiled=False),
        "processes": headrace(workload, threads=1),
        **(pytorch(workload, compiled=True) if "--compile" in sys.argv else {}),
        "floor": Contender(lambda: torch.mm(a, b, out=c)),
    }
    seconds = median_seconds(contenders)
    # The workload's products, at the rate that both cores reach on large ones.
    seconds["floor"] *= operations_in_matmuls(workload) / (2 * 2 * SQUARE**3)
    if dist.get_rank() == 0:
        print(json.dumps(seconds))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
