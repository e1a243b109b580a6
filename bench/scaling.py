"""Times planning from an empty kernel cache, and how planning and a step grow with the work."""

import argparse
import statistics
import tempfile
from pathlib import Path

from processes import HERE, measure, parse_with_folder

RUNS = 3
SIZES = {"as it is": (1, 1), "10 x the layers": (10, 1), "10 x the micro-batches": (1, 10)}


def run(folder: Path, cache: str, workload: str, sizes: tuple[int, int]) -> dict[str, float]:
    command: list[str | Path] = [HERE / "time_scaling.py", workload, *map(str, sizes)]
    return dict(measure(command, folder, HEADRACE_CACHE=cache))


def report(folder: Path, workload: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        cold = run(folder, cache, workload, (1, 1))["plan"]
        rounds = [
            {name: run(folder, cache, workload, sizes) for name, sizes in SIZES.items()}
            for _ in range(RUNS)
        ]
    print(f"\n{workload}: planned and compiled from an empty cache in {cold:.2f} s")
    for name in SIZES:
        cells = ""
        for what in ("plan", "step"):
            seconds, base = (
                statistics.median(each[size][what] for each in rounds)
                for size in (name, "as it is")
            )
            cells += f"   {what} {seconds * 1000:9.2f} ms, x {seconds / base:4.1f}"
        print(f"  {name:<24}{cells}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["gpt", "tiny"])
    arguments = parse_with_folder(parser, "workloads.py")
    for workload in arguments.workloads:
        report(arguments.folder, workload)


if __name__ == "__main__":
    main()
