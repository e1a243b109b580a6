"""Times what a sharded tensor adds to an operator, beside DTensor, on two processes."""

import argparse
import json
from importlib.metadata import version
from pathlib import Path

from processes import HERE, measure, output_of, parse_with_folder, processor

TORCHRUN: list[str | Path] = [
    *("-m", "torch.distributed.run"),
    *("--nproc-per-node", "2", "--master-addr", "127.0.0.1"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    folder = parse_with_folder(parser, "peer_sharding.py").folder
    print(f"{processor()}, two processes of one thread, PyTorch {version('torch')}")
    print("An 8 by 8 tensor cut by rows, from Python: the best of 5 times 1000 calls.")
    print("Headrace is timed before and after DTensor, and its figure is the mean of the two.")
    script = [*TORCHRUN, HERE / "time_sharding.py"]
    before = measure(script, folder)
    peer = output_of([*TORCHRUN, folder / "peer_sharding.py"], folder)
    after = measure(script, folder)

    columns = "plain", "Headrace adds", "DTensor adds", "ratio"
    print(f"\n{'microseconds':<14}" + "".join(f"{name:>15}" for name in columns))
    for theirs in (json.loads(line) for line in peer if line.startswith("{")):
        runs = before[theirs["op"]], after[theirs["op"]]
        ours = sum(run["sharded"] - run["plain"] for run in runs) / 2
        added = theirs["dtensor"] - theirs["plain"]
        cells = theirs["plain"], ours, added, ours / added
        print(f"  {theirs['op']:<12}" + "".join(f"{cell:15.2f}" for cell in cells))


if __name__ == "__main__":
    main()
