"""Times replicas beside DistributedDataParallel, and sharded weights beside DTensor, over Gloo."""

import argparse
import os
from importlib.metadata import version

from pipeline import TORCHRUN
from processes import HERE, measure, parse_with_folder, processor


def main() -> None:
    arguments = parse_with_folder(argparse.ArgumentParser(description=__doc__), "workloads.py")
    cores = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, cores)
    print(f"{processor()}, cores {cores}, PyTorch {version('torch')}")
    print("Forward and backward of gpt on two processes, with no shared memory.")
    command = [*TORCHRUN, HERE / "time_parallelism.py", "gpt"]
    seconds = measure(command, arguments.folder, HEADRACE_SHARED_MEMORY="0")
    print(f"\n{'':<40}{'ms a step':>10}{'x PyTorch':>11}")
    for name, value in seconds.items():
        kind = name.partition(",")[0]
        peer = min(v for k, v in seconds.items() if k.startswith(kind) and "Headrace" not in k)
        print(f"{name:<40}{value * 1000:10.1f}{peer / value:11.2f}", flush=True)


if __name__ == "__main__":
    main()
