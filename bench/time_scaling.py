"""Prints the seconds that planning and a step take, with a workload's layers or batch repeated."""

import copy
import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
from workloads import pipeline_workload

import headrace as hr

SECONDS = 2


def seconds_for(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    work = pipeline_workload(sys.argv[1])
    layers, microbatches = map(int, sys.argv[2:])
    first, *middle, last = work.units
    count = len(work.units) * layers - 2
    model = torch.nn.Sequential(
        first, *(copy.deepcopy(middle[i % len(middle)]) for i in range(count)), last
    )
    x, target = (torch.cat([each] * microbatches) for each in (work.x, work.target))
    torch.set_num_threads(2)
    pipe = hr.Pipeline(model, work.loss_fn, ranks=2, microbatches=work.microbatches * microbatches)
    plan = seconds_for(lambda: pipe.prepare(x, target=target))
    steps: list[float] = []
    while len(steps) < 3 or sum(steps) < SECONDS:
        steps.append(seconds_for(lambda: pipe.step(x, target=target)))
    print(json.dumps({"plan": plan, "step": statistics.median(steps[1:])}))


if __name__ == "__main__":
    main()
