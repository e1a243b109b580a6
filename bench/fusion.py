"""Times hr.compile beside Inductor and eager PyTorch, forward plus backward, on one thread."""

import argparse
import json
import tempfile
from importlib.metadata import version
from statistics import geometric_mean

from processes import HERE, measure, output_of, parse_with_folder, processor

Rows = dict[str, dict[str, float]]  # by workload and column


def print_table(title: str, rows: Rows, ratios: dict[str, tuple[str, str]]) -> None:
    """Times in milliseconds, then each of `ratios` of two of them, with its geometric mean."""
    columns = list(next(iter(rows.values())))
    print(f"\n{title:<18}" + "".join(f"{name:>14}" for name in (*columns, *ratios)))
    for workload, row in rows.items():
        cells = [row[name] * 1000 for name in columns]
        cells += [row[above] / row[below] for above, below in ratios.values()]
        print(f"  {workload:<16}" + "".join(f"{cell:14.2f}" for cell in cells))
    means = (geometric_mean(row[a] / row[b] for row in rows.values()) for a, b in ratios.values())
    print(f"  {'geometric mean':<{16 + 14 * len(columns)}}" + "".join(f"{m:14.2f}" for m in means))


def main() -> None:
    folder = parse_with_folder(
        argparse.ArgumentParser(description=__doc__), "peer_fusion.py"
    ).folder
    print(f"{processor()}, one thread, PyTorch {version('torch')}")
    print("Forward and backward: the median of 20 calls, once values and gradients are checked.")
    print("Headrace is timed before and after PyTorch, and its figure is the mean of the two.")
    print('"moving" is the time to copy the inputs, output and gradients.', flush=True)
    with tempfile.TemporaryDirectory() as cache:
        script = HERE / "time_fusion.py"
        cold, warm, before = (
            measure([script, what], folder, HEADRACE_CACHE=cache)
            for what in ("first", "first", "steady")
        )
        peer = [json.loads(line) for line in output_of([folder / "peer_fusion.py"], folder)]
        after, saved = (
            measure([script, what], folder, HEADRACE_CACHE=cache) for what in ("steady", "saved")
        )

    steady, first = {}, {}
    for theirs in peer:
        name = theirs["workload"]
        ours = {key: (before[name][key] + after[name][key]) / 2 for key in before[name]}
        steady[name] = {
            "Headrace": ours["headrace"],
            "static": ours["static"],
            "Inductor": theirs["inductor"],
            "eager": theirs["eager"],
            "moving": ours["bytes"],
        }
        first[name] = {
            "empty cache": cold[name],
            "warm cache": warm[name],
            "Inductor": theirs["inductor first call"],
        }
    speed_ups = {f"x {other}": (other, "Headrace") for other in ("Inductor", "eager", "moving")}
    speed_ups["static x Ind."] = "Inductor", "static"
    print_table("ms a call", steady, speed_ups)
    print_table("ms, first call", first, {"x Inductor": ("Inductor", "empty cache")})
    print("\nbytes saved for backward by a gpt block, for one micro-batch, without its weights")
    for name, count in saved.items():
        print(f"  {name:<46}{count:>12,}")


if __name__ == "__main__":
    main()
