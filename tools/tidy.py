"""Runs clang-tidy on a folder at a time, so that LibTorch's headers are parsed once for each."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

BIN = Path(sys.executable).parent


def compiler_flags(build: Path) -> list[str]:
    """The include folders and the standard that CMake uses for any target."""
    configure = [BIN / "cmake", "--preset", "dev", "-B", build]
    subprocess.run(configure, check=True, stdout=subprocess.DEVNULL)
    flags = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"].replace("-isystem ", "-isystem"))
        flags |= dict.fromkeys(w for w in words if w.startswith(("-I", "-isystem", "-std=")))
    return list(flags)


def units(files: list[Path]) -> list[list[Path]]:
    """The files of each folder together, except that every example is a program of its own."""
    groups = defaultdict(list)
    for file in files:
        groups[file if file.parts[0] == "examples" else file.parent].append(file)
    return list(groups.values())


def check_unit(files: list[Path], flags: list[str]) -> bool:
    paths = [str(file.resolve()) for file in files]
    with TemporaryDirectory() as scratch:
        unit = Path(scratch, "unit.cpp")
        unit.write_text("".join(f'#include "{path}"  // NOLINT\n' for path in paths))
        only_these = "|".join(map(re.escape, paths))
        options = ["--quiet", "--config-file=.clang-tidy", f"--header-filter={only_these}"]
        result = subprocess.run(
            [BIN / "clang-tidy", *options, unit, "--", *flags], capture_output=True, text=True
        )
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def check(files: list[Path]) -> bool:
    """Prints the findings in `files`, given from the repository root. True if there are none."""
    jobs = int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or os.cpu_count() or 1)
    with TemporaryDirectory() as build, ThreadPoolExecutor(jobs) as pool:
        flags = compiler_flags(Path(build))
        return all(list(pool.map(lambda unit: check_unit(unit, flags), units(files))))
