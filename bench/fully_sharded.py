"""Times fully sharded training beside PyTorch's FSDP2, as two processes over Gloo."""

import argparse
from importlib.metadata import version
from statistics import median

from pipeline import TORCHRUN
from processes import HERE, measure, parse_with_folder, processor

CONTENDERS = ["headrace", "fsdp2"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["gpt", "llama"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parse_with_folder(parser, "real_step.py")
    print(f"{processor()}, two processes, PyTorch {version('torch')}")
    print(f"The contenders take turns. A figure is the median of {arguments.rounds} runs.")
    for workload in arguments.workloads:
        command = [*TORCHRUN, HERE / "time_fully_sharded.py", workload]
        rounds = [
            [measure([*command, name], arguments.folder) for name in CONTENDERS]
            for _ in range(arguments.rounds)
        ]
        rows = [
            [median(run[key] for run in runs) for key in ("seconds", "peak MB")]
            for runs in zip(*rounds, strict=True)
        ]
        print(f"\n{workload:<12}{'s a step':>10}{'peak MB a rank':>16}{'x FSDP2':>10}")
        for name, (seconds, peak) in zip(CONTENDERS, rows, strict=True):
            print(f"  {name:<10}{seconds:10.3f}{peak:16.0f}{rows[1][0] / seconds:10.2f}", flush=True)


if __name__ == "__main__":
    main()
