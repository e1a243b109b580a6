"""Prints how far one contender's steps raise the resident memory of both processes, in bytes."""

import re
import sys
from pathlib import Path

import peer_pipeline
import torch
import torch.distributed as dist

from contenders import Contender, headrace

STEPS = 5


def status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    workload, name = sys.argv[1:]
    dist.init_process_group("gloo")
    if name in peer_pipeline.LAYOUTS:
        contender = Contender(peer_pipeline.pipelined(workload, name, lambda module: module))
    else:
        contender = headrace(workload, threads=2 if name == "threads" else 1, checked=False)
    torch.set_num_threads(contender.threads)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS") - status("RssFile")
    for _ in range(STEPS):
        contender.step()
    # Pages of libraries do not count.
    growth = torch.tensor(status("VmHWM") - status("RssFile") - before)
    dist.all_reduce(growth)
    if dist.get_rank() == 0:
        print(growth.item())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
