"""Prints as JSON lines how a plan's time and memory compare with a GPU's, for `make gpu-check`."""

import json
import time
from statistics import median

import torch

import headrace as hr
from architectures import ARCHITECTURES


def compare(name: str) -> dict[str, str | float]:
    before = torch.cuda.memory_allocated()
    model, batch = ARCHITECTURES[name](True)
    batch = {key: torch.cat([each] * 8).cuda() for key, each in batch.items()}
    pipe, times = hr.Pipeline(model.cuda(), ranks=1, microbatches=2), []
    for _ in range(7):
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            pipe.step(**batch).item()
        times.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() - before
    return {
        "workload": name,
        "time error": round(pipe.plan.seconds / median(times[2:]) - 1, 3),
        "memory error": round(pipe.plan.peak_bytes[0] / peak - 1, 3),
    }


if __name__ == "__main__":
    for each in ARCHITECTURES:
        print(json.dumps(compare(each)), flush=True)
