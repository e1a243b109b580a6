"""Times a training step of Headrace beside PyTorch's pipeline schedules, on the same two cores."""

import argparse
import os
import sys
from importlib.metadata import version
from pathlib import Path

from chart import draw
from processes import HERE, measure, parse_with_folder, processor

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
OURS = ["threads", "processes"]

Seconds = dict[str, float]


def best(seconds: Seconds, kind: str) -> float:
    return min(value for name, value in seconds.items() if name.startswith(kind))


def print_times(workload: str, seconds: Seconds) -> None:
    print(f"\n{workload:<50}{'ms a step':>10}{'x best schedule':>17}{'x no pipeline':>15}")
    for name, value in sorted(seconds.items(), key=lambda item: item[1]):
        side = "Headrace" if name in OURS else "" if name == "floor" else "PyTorch"
        ratios = f"{best(seconds, 'Schedule') / value:17.2f}"
        ratios += f"{best(seconds, 'no pipeline') / value:15.2f}"
        print(f"  {side:<9}{name:<39}{value * 1000:10.2f}{ratios}", flush=True)


def print_memory(workload: str, folder: Path) -> None:
    command = [*TORCHRUN, HERE / "measure_memory.py", workload]
    peaks = [
        f"{name} {measure([*command, name], folder) / 1e6:.0f}" for name in [*OURS, "Schedule1F1B"]
    ]
    print(f"  Peak memory beyond the weights, in MB: {', '.join(peaks)}", flush=True)


def bars(seconds: Seconds) -> Seconds:
    return {
        "PyTorch, best schedule": best(seconds, "Schedule"),
        "PyTorch, no pipeline": best(seconds, "no pipeline"),
        "Headrace, processes": seconds["processes"],
        "Headrace, threads": seconds["threads"],
        "MKL's matmuls alone": seconds["floor"],
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="default: all that workloads.py has")
    parser.add_argument(
        "--compile",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="also time PyTorch under torch.compile",
    )
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the times in")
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
    print("Forward and backward on two ranks: medians over rounds in which all take a turn.")
    flags = ["--compile"] if arguments.compile else []
    times = {}
    for workload in arguments.workloads:
        command = [*TORCHRUN, HERE / "time_steps.py", workload, *flags]
        times[workload] = measure(command, arguments.folder)
        print_times(workload, times[workload])
        print_memory(workload, arguments.folder)
    if arguments.chart:
        arguments.chart.write_text(draw({name: bars(each) for name, each in times.items()}))


if __name__ == "__main__":
    main()
