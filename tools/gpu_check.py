"""Builds Headrace for this Python's PyTorch, tests and times it on a GPU, and writes one report.

It needs cmake, ninja, pytest and transformers in this Python, and no network.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build/gpu"
SITE = BUILD / "site"  # all that the later parts need of the build
# By workload, the GiB of its weights and their gradients: 1,236M in bfloat16 and 124M in float32.
STEP_WORKLOADS = {"llama-1b": 4.60, "gpt2": 0.93}
# How many times as fast as each of PyTorch's contenders.
STEP_TARGETS = {
    "llama-1b": {"inductor": 1.15},
    "gpt2": {"inductor": 1.15},
    "llama-small": {"inductor": 2, "inductor-graph": 1.1},
}
MACHINE = (
    "import torch; p = torch.cuda.get_device_properties(0); "
    "print(f'{p.name}, {p.total_memory >> 30} GiB, PyTorch {torch.__version__}')"
)


@dataclass
class Outcome:
    passed: bool
    text: str


def run(command: Sequence[str | Path], seconds: float) -> Outcome:
    """Its output. Past the time limit it is ended, with the processes that it started."""
    paths = {"PYTHONPATH": SITE, "LD_LIBRARY_PATH": SITE, "PATH": Path(sys.executable).parent}
    environment = os.environ | {
        name: os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
        for name, first in paths.items()
    }
    environment |= {"PYTHONUNBUFFERED": "1", "HEADRACE_CACHE": str(BUILD / "kernel-cache")}
    # Or ATen would stand in for a wrong kernel, and be tested and timed in its place.
    environment["PYTHONWARNINGS"] = "error:The generated kernel,error:Operators on cuda"
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            text = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            text = f"{process.communicate()[0]}\nStopped after {seconds} s."
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return Outcome(process.returncode == 0, text)


def run_together(commands: Sequence[Sequence[str | Path]], seconds: float) -> list[Outcome]:
    with ThreadPoolExecutor(len(commands)) as pool:
        return list(pool.map(lambda command: run(command, seconds), commands))


def summary(outcomes: Sequence[Outcome], text: str = "") -> Outcome:
    """`text`, or each one's last line, and then the end of each failure's output."""
    text = text or "\n".join(f"- {each.text.strip().rpartition(chr(10))[2]}" for each in outcomes)
    for each in outcomes:
        if not each.passed:
            text += "\n\n" + "\n".join(f"    {line}" for line in each.text.splitlines()[-80:])
    return Outcome(all(each.passed for each in outcomes), text)


def build(options: argparse.Namespace) -> Outcome:
    settings = [f"-DPython_EXECUTABLE={sys.executable}", "-DHEADRACE_PYTHON=ON"]
    settings += ["-DHEADRACE_CLI=OFF", "-DHEADRACE_MPI=OFF", "-DCMAKE_SKIP_RPATH=ON"]
    if options.json:
        settings.append(f"-DNLOHMANN_JSON_INCLUDE_DIR={options.json.resolve()}")
    for command in (["cmake", "-G", "Ninja", "-B", BUILD, *settings], ["cmake", "--build", BUILD]):
        if not (outcome := run(command, 3600)).passed:
            return summary([outcome])
    shutil.rmtree(SITE, ignore_errors=True)
    shutil.copytree(ROOT / "python", SITE, ignore=shutil.ignore_patterns("*.so", "bindings"))
    shutil.copy(BUILD / "headrace/libheadrace.so", SITE)
    for name in ("_C.so", "torch_version.txt"):
        shutil.copy(BUILD / "python/bindings" / name, SITE / "headrace")
    return summary([run([sys.executable, "-c", "import headrace; print(headrace.__file__)"], 120)])


def pytest(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider", *arguments]


def tests(_options: argparse.Namespace) -> Outcome:
    """In several processes, since most of their time goes to NVRTC."""
    kernels, slow = "tests/python/test_cuda_kernels.py", ["every_operator", "awkward", "llama"]
    commands = [pytest(kernels, "-k", name) for name in (*slow, f"not ({' or '.join(slow)})")]
    for name in ("test_chunked_loss", "test_mixed_precision", "test_devices", "compat/test_sync_*"):
        commands.append(pytest(*map(str, ROOT.glob(f"tests/python/{name}.py"))))
    return summary(run_together(commands, 240))


def nccl(_options: argparse.Namespace) -> Outcome:
    return summary([run(pytest("tests/python/distributed/test_nccl.py"), 240)])


def records(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    lines = (line for each in outcomes for line in each.text.splitlines())
    return [json.loads(line) for line in lines if line.startswith('{"workload"')]


def table(rows: Sequence[dict[str, Any]]) -> str:
    columns = list(rows[0]) if rows else []
    cells = [columns, ["---"] * len(columns), *([row[name] for name in columns] for row in rows)]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in cells)


def verdict(what: str, value: float, target: float) -> str:
    outcome = "met" if value >= target else "MISSED"
    return f"\n- {what}: {value:.2f}. The target is {target}: {outcome}."


def is_right(error: float | str) -> bool:
    """For a relative error in bfloat16, or the text of an exception."""
    return isinstance(error, float) and error < 0.05


def fusion(options: argparse.Namespace) -> Outcome:
    outcome = run([sys.executable, options.folder / "gpu_fusion.py"], 150)
    rows = records([outcome])
    text = table(rows) + "\n"
    if ratios := [row["inductor ms"] / row["headrace ms"] for row in rows if row["headrace ms"]]:
        text += verdict("Times as fast as Inductor, geometric mean", geometric_mean(ratios), 1.1)
        text += verdict("At worst", min(ratios), 0.95)
    outcome.passed &= all(is_right(row["error"]) for row in rows)
    return summary([outcome], text)


def steps(options: argparse.Namespace) -> Outcome:
    """They warm up together, and the script has each time its steps alone."""
    pairs = [(w, c) for w, targets in STEP_TARGETS.items() for c in (*targets, "headrace:1")]
    script = options.folder / "gpu_steps.py"
    outcomes = run_together([[sys.executable, script, *pair] for pair in pairs], 240)
    rows = records(outcomes)
    text = table(rows) + "\n"
    found = {(row["workload"], row["contender"]): row for row in rows}
    for (workload, peer), theirs in found.items():
        if peer == "headrace:1" or not (ours := found.get((workload, "headrace:1"))):
            continue
        what = f"{workload}, times as fast as {peer}"
        text += verdict(what, theirs["ms"] / ours["ms"], STEP_TARGETS[workload][peer])
        if workload in STEP_WORKLOADS:
            above = [row["peak GiB"] - STEP_WORKLOADS[workload] for row in (theirs, ours)]
            what = f"{workload}, Inductor's memory above weights and gradients over ours"
            text += verdict(what, above[0] / above[1], 2)
    result = summary(outcomes, text)
    result.passed &= all(is_right(row["gradient error"]) for row in rows)
    return result


def predictions(_options: argparse.Namespace) -> Outcome:
    outcome = run([sys.executable, ROOT / "bench/predictions.py"], 240)
    rows = records([outcome])
    text = table(rows) + "\n"
    for kind, target in (("time", 0.85), ("memory", 0.95)) if rows else ():
        worst = max(abs(row[f"{kind} error"]) for row in rows)
        text += verdict(f"One less the worst error in {kind}", 1 - worst, target)
    return summary([outcome], text)


PARTS: dict[str, Callable[[argparse.Namespace], Outcome]] = {
    part.__name__: part for part in (build, tests, nccl, fusion, steps, predictions)
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--folder", type=Path, default=ROOT.parent / "shared/bench")
    parser.add_argument("--json", type=Path, help="a folder that holds nlohmann/json.hpp")
    parser.add_argument("--report", type=Path, default=BUILD / "report.md")
    options = parser.parse_args()
    options.folder = options.folder.resolve()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {', '.join(unknown)}. Name any of {', '.join(PARTS)}.")
    options.parts = [name for name in PARTS if name in (options.parts or PARTS)]
    for part in {"fusion", "steps"} & set(options.parts):
        if not (options.folder / f"gpu_{part}.py").exists():
            parser.error(
                f"the part {part} needs gpu_{part}.py, which is not in {options.folder}. Name its "
                'folder with FOLDER=PATH, or run other parts: PARTS="build tests nccl".'
            )
    if "build" not in options.parts and not SITE.exists():
        parser.error(f"{SITE} is missing. Run the part build first.")
    return options


def main() -> None:
    options = parse_options()
    machine = run([sys.executable, "-c", MACHINE], 120)
    if not machine.passed and options.parts != ["build"]:
        sys.exit(
            f"{machine.text}\ngpu-check: {sys.executable} has no PyTorch that sees a GPU. Name one "
            "that has with PYTHON=PATH."
        )
    report = f"# GPU check\n\n{machine.text.strip() if machine.passed else 'No GPU.'}\n"
    options.report.parent.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in options.parts:
        start = time.monotonic()
        outcome = PARTS[name](options)
        state = "passed" if outcome.passed else "FAILED"
        section = f"\n## {name}: {state} in {time.monotonic() - start:.0f} s\n\n{outcome.text}\n"
        print(section, flush=True)
        options.report.write_text(report := report + section, encoding="utf-8")
        failed += [] if outcome.passed else [name]
        if failed == ["build"]:
            break
    print(f"The report is in {options.report}.")
    if failed:
        sys.exit(f"gpu-check: failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
