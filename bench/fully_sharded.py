"""Times fully sharded training beside PyTorch's FSDP2, as two processes over Gloo."""

import argparse
from importlib.metadata import version

from pipeline import TORCHRUN
from processes import HERE, measure, parse_with_folder, processor

CONTENDERS = ["headrace", "fsdp2"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["gpt", "llama"])
    arguments = parse_with_folder(parser, "real_step.py")
    print(f"{processor()}, two processes, PyTorch {version('torch')}")
    for workload in arguments.workloads:
        command = [*TORCHRUN, HERE / "time_fully_sharded.py", workload]
        seconds = measure(command, arguments.folder)
        print(f"\n{workload:<12}{'s a step':>10}{'x FSDP2':>10}{'peak MB a rank':>16}")
        for name in CONTENDERS:
            peak, lead = (
                measure([*command, name], arguments.folder),
                seconds["fsdp2"] / seconds[name],
            )
            print(f"  {name:<10}{seconds[name]:10.3f}{lead:10.2f}{peak:16}", flush=True)


if __name__ == "__main__":
    main()
