"""What the benchmarks share: each side runs in a process of its own, and prints JSON."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent


def output_of(arguments: list[str | Path], folder: Path, **variables: str) -> list[str]:
    """Runs Python to its end, with `folder` on its path, and returns the lines that it prints."""
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"} | variables
    result = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    if result.returncode != 0:
        sys.exit(f"{result.stderr}\nbench: failed: python {' '.join(map(str, arguments))}")
    return result.stdout.splitlines()


def measure(arguments: list[str | Path], folder: Path, **variables: str) -> Any:
    """The JSON that it prints last."""
    return json.loads(output_of(arguments, folder, **variables)[-1])


def processor() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return model[1] if model else platform.machine()


def parse_with_folder(parser: argparse.ArgumentParser, peer: str) -> argparse.Namespace:
    """Adds `--folder`, which must hold the workloads and the script `peer`."""
    parser.add_argument("--folder", type=Path, default=HERE.parents[1] / "shared/bench")
    arguments = parser.parse_args()
    if not all((arguments.folder / name).exists() for name in ("workloads.py", peer)):
        parser.error(
            f"the benchmark needs workloads.py and {peer}, which are not in "
            f"{arguments.folder}. Name their folder: make bench FOLDER=PATH"
        )
    return arguments
