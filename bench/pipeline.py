"""Times a training step of Headrace beside PyTorch's pipeline schedules, on the same two cores."""

import argparse
import os
import sys
from importlib.metadata import version
from pathlib import Path

from processes import HERE, measure, parse_with_folder, processor

NO_PIPELINE = "no pipeline, two threads"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]

Seconds = dict[str, float]


def measure_pytorch(workload: str, folder: Path, compiled: bool) -> Seconds:
    command = [*TORCHRUN, folder / "peer_pipeline.py", workload]
    seconds = measure(command, folder)
    if compiled:
        extra = measure([*command, "--compile"], folder)
        seconds |= {f"{name}, compiled": value for name, value in extra.items()}
    return seconds


def print_table(workload: str, theirs: Seconds, ours: Seconds) -> None:
    best = min((name for name in theirs if name.startswith("Schedule")), key=theirs.__getitem__)
    plain = min(value for name, value in theirs.items() if name.startswith(NO_PIPELINE))
    print(f"\n{workload:<50}{'ms a step':>10}{'x best schedule':>17}{'x no pipeline':>15}")
    for side, rows in (("PyTorch", theirs), ("Headrace", ours)):
        for name, value in rows.items():
            ratios = f"{theirs[best] / value:17.2f}{plain / value:15.2f}"
            print(f"  {side:<9}{name:<39}{value * 1000:10.2f}{ratios}")
    speed_up = theirs[best] / ours["auto"]
    print(f"{workload}: Headrace is {speed_up:.2f} times as fast as PyTorch's best, {best}.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="default: all that workloads.py has")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    arguments = parse_with_folder(parser, "peer_pipeline.py")
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(arguments.folder))
    from workloads import PIPELINES

    if unknown := set(arguments.workloads) - set(PIPELINES):
        parser.error(f"no workload is called {min(unknown)}. Choose from {', '.join(PIPELINES)}.")
    arguments.workloads = arguments.workloads or list(PIPELINES)
    return arguments


def main() -> None:
    arguments = parse_arguments()
    cores = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, cores)  # Both sides inherit it.
    print(f"{processor()}, cores {cores}, PyTorch {version('torch')}")
    print("Forward and backward on two ranks: the median of 9 steps after 2 warm-ups.")
    print("Headrace is timed before and after PyTorch, and its figure is the mean of the two.")
    for workload in arguments.workloads:
        sys.stdout.flush()
        # Timed around PyTorch's much longer run, so that a drifting machine favours neither.
        before = measure([HERE / "time_headrace.py", workload], arguments.folder)
        theirs = measure_pytorch(workload, arguments.folder, arguments.compile)
        after = measure([HERE / "time_headrace.py", workload], arguments.folder)
        ours = {name: (before[name] + after[name]) / 2 for name in before}
        print_table(workload, theirs, ours)


if __name__ == "__main__":
    main()
