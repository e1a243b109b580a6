"""The native `headrace` command, run as a user would."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import pytest

COMMAND = Path(sys.executable).with_name("headrace")
SIZES = "--ranks 4 --microbatches 8"


def run(arguments: str, **environment: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [COMMAND, *arguments.split()],
        capture_output=True,
        text=True,
        timeout=60,
        env={**os.environ, **environment},
        check=False,
    )


def output(arguments: str, **environment: str) -> str:
    result = run(arguments, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def report(arguments: str) -> dict[str, Any]:
    return json.loads(output(f"schedule {arguments} --json"))


def test_default_output_is_a_timeline_with_bubble_and_memory() -> None:
    text = output("schedule 1f1b --ranks 2 --microbatches 2")
    assert "rank 0 F0-F1-......B0----...B1----\n" in text
    assert "peak memory  2\n" in text
    assert "bubble       0.3333 (by step)\n" in text


def test_csv_prints_only_the_actions() -> None:
    text = output("schedule 1f1b --ranks 2 --microbatches 2 --csv")
    assert text == "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n"


def test_json_times_every_action() -> None:
    result = report("zb-h1 --ranks 2 --microbatches 1 --cost 1,2,3,0.5")
    assert (result["name"], result["placement"], result["step"]) == ("zb-h1", [0, 1], 10)
    assert result["timeline"][1] == [
        {"action": "1F0", "start": 1.5, "end": 2.5},
        {"action": "1I0", "start": 2.5, "end": 4.5},
        {"action": "1W0", "start": 4.5, "end": 7.5},
    ]


def test_objective_selects_the_bubble() -> None:
    assert report(f"zb-v {SIZES} --objective span")["bubble"] == 0
    assert report(f"zb-v {SIZES}")["bubble"] == pytest.approx(1 - 24 / 25.5)


def test_auto_picks_the_stage_count_and_respects_memory() -> None:
    assert report(f"auto {SIZES}")["name"] == "zb-v"
    assert report(f"auto {SIZES} --memory 2.5")["peak_memory"] <= 2.5


def test_kept_for_w_decides_how_much_overlaps_in_little_memory() -> None:
    steps = [report(f"auto {SIZES} --memory 2 --kept-for-w {kept}")["step"] for kept in (0, 1)]
    assert steps[0] < steps[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Subcommands:"),
        ("draw", "draw"),
        (f"schedule zb {SIZES}", "Choose from gpipe, 1f1b, zb-h1, zb-v, or auto."),
        ("schedule 1f1b --ranks 4", "--microbatches is required"),
        ("schedule 1f1b --ranks 0 --microbatches 8", "ranks is 0 but must be at least 1"),
        ("schedule 1f1b --ranks two --microbatches 8", "--ranks"),
        ("schedule auto --ranks 1000 --microbatches 1000000", "over the limit of 4194304"),
        (f"schedule 1f1b {SIZES} --cost 1,1", "must be F,I,W or F,I,W,LATENCY"),
        (f"schedule 1f1b {SIZES} --cost 1,1,1,", '--cost is "1,1,1,"'),
        (f"schedule 1f1b {SIZES} --cost 1,-1,1", '--cost is "1,-1,1"'),
        (f"schedule 1f1b {SIZES} --cost 1,nan,1", '--cost is "1,nan,1"'),
        (f"schedule 1f1b {SIZES} --kept-for-w 2", "--kept-for-w is 2 but must be from 0 to 1"),
        (f"schedule 1f1b {SIZES} --objective fast", "--objective"),
        (f"schedule 1f1b {SIZES} --csv --json", "excludes"),
        (f"schedule gpipe {SIZES} --memory 4", "gpipe needs memory 8 but --memory is 4"),
        (f"schedule auto {SIZES} --memory 0.5", "The least that works is 1."),
    ],
)
def test_bad_input_is_explained(arguments: str, message: str) -> None:
    result = run(arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message.lower() in result.stderr.lower()


def test_help_lists_the_schedules_and_its_examples_run() -> None:
    text = output("schedule --help")
    assert "gpipe, 1f1b, zb-h1, zb-v" in text
    examples = text.split("Examples:")[1].strip().splitlines()
    assert examples
    for example in examples:
        assert output(example.strip().removeprefix("headrace ").split(">")[0])


def test_info_names_the_versions_and_the_cache(tmp_path: Path) -> None:
    text = output("info", HEADRACE_CACHE=str(tmp_path))
    assert output("--version").strip() in text
    assert metadata.version("torch").split("+")[0] in text
    assert "threads" in text
    assert str(tmp_path) in text
