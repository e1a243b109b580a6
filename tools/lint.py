"""Runs the linters, or the formatters, on the whole repository or a part of it."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import layers
import tidy

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ["headrace", "cli", "python", "examples", "tests", "bench", "tools"]


def select(names: list[str]) -> list[Path]:
    """The files that `names` stand for, from the repository root."""
    found = set()
    for name in names:
        if name in layers.LAYERS:
            paths = [ROOT / "headrace" / name, ROOT / "tests" / name]
        else:
            paths = [Path(name).resolve()]
        if not any(path.exists() and path.is_relative_to(ROOT) for path in paths):
            sys.exit(f"lint: {name} is neither a path in the repository nor one of its layers.")
        found.update(file for path in paths for file in (path, *path.rglob("*")))
    files = (file.relative_to(ROOT) for file in found)
    return sorted(file for file in files if file.parts and file.parts[0] in FOLDERS)


def run(command: str, files: list[Path]) -> bool:
    tool, *options = command.split()
    return not files or subprocess.run([tidy.BIN / tool, *options, *files]).returncode == 0


def check_layers() -> bool:
    messages = list(layers.violations(ROOT))
    for message in messages:
        print(message)
    return not messages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="files, folders, or layers (with their tests)")
    parser.add_argument("--format", action="store_true", help="rewrite the files instead")
    arguments = parser.parse_args()

    files = select(arguments.only or [str(ROOT / folder) for folder in FOLDERS])
    cpp = [file for file in files if file.suffix in (".h", ".cpp")]
    python = [file for file in files if file.suffix in (".py", ".pyi")]
    package = [Path("python/headrace")] if any(file.parts[0] == "python" for file in python) else []
    os.chdir(ROOT)

    if arguments.format:
        passed = {
            "clang-format": run("clang-format -i", cpp),
            "ruff check": run("ruff check --quiet --select I --fix", python),
            "ruff format": run("ruff format --quiet", python),
        }
    else:
        passed = {
            "layers": check_layers(),
            "clang-format": run("clang-format --dry-run --Werror", cpp),
            "ruff check": run("ruff check --quiet", python),
            "ruff format": run("ruff format --quiet --diff", python),
            "mypy": run("mypy --strict --no-error-summary", package),
            "clang-tidy": not cpp or tidy.check(cpp),
        }
    if failed := [name for name, ok in passed.items() if not ok]:
        sys.exit(f"lint: failed: {', '.join(failed)}.")
    print(f"lint: {len(cpp)} C++ and {len(python)} Python files are in order.")


if __name__ == "__main__":
    main()
