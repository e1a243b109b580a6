"""Times a fine-tuning step of a 135M Llama under Headrace, eager PyTorch and Inductor."""

import argparse
from importlib.metadata import version
from statistics import median

from processes import measure, parse_with_folder, processor

CONTENDERS = ["headrace", "eager", "inductor"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["bfloat16"], help="of real_step.py")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parse_with_folder(parser, "real_step.py")
    folder = arguments.folder
    print(f"{processor()}, two threads, PyTorch {version('torch')}")
    print(f"The contenders take turns. A figure is the median of {arguments.rounds} processes.")
    for workload in arguments.workloads:
        rounds = [
            [measure([folder / "real_step.py", workload, name], folder) for name in CONTENDERS]
            for _ in range(arguments.rounds)
        ]
        print(f"\n{workload:<12}{'s a step':>10}{'peak MB':>10}{'x the better peer':>20}")
        rows = [
            [median(run[key] for run in runs) for key in ("seconds", "peak MB")]
            for runs in zip(*rounds, strict=True)
        ]
        best = min(seconds for seconds, _ in rows[1:])
        for name, (seconds, peak) in zip(CONTENDERS, rows, strict=True):
            print(f"  {name:<10}{seconds:10.2f}{peak:10.0f}{best / seconds:20.2f}", flush=True)


if __name__ == "__main__":
    main()
