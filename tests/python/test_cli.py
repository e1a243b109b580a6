"""The native `headrace` command, run as a user would."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pytest

COMMAND = Path(sys.executable).with_name("headrace")
SIZES = "--ranks 4 --microbatches 8"
ROOT = Path(__file__).parents[2]
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)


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
    assert len(report(f"auto {SIZES}")["placement"]) == 16
    assert report(f"auto {SIZES} --objective span")["name"] == "zb-v"
    assert report(f"auto {SIZES} --memory 2.5")["peak_memory"] <= 2.5


@pytest.mark.parametrize("name", ["interleaved", "looped-bfs", "interleaved-zb", "auto"])
def test_stages_per_rank_is_honoured(name: str) -> None:
    placement = report(f"{name} {SIZES} --stages-per-rank 3")["placement"]
    assert sorted(placement) == sorted([0, 1, 2, 3] * 3)


def test_auto_beats_every_named_schedule_that_fits() -> None:
    setting = f"{SIZES} --cost 2,2.2,1.3,0.1"
    found = report(f"auto {setting} --memory 3")
    assert (found["name"], found["peak_memory"] <= 3) == ("auto", True)
    assert found["step"] < min(report(f"{name} {setting}")["step"] for name in ("v-half", "v-min"))


def test_kept_for_w_decides_how_much_overlaps_in_little_memory() -> None:
    steps = [report(f"auto {SIZES} --memory 2 --kept-for-w {kept}")["step"] for kept in (0, 1)]
    assert steps[0] < steps[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Subcommands:"),
        ("draw", "draw"),
        (f"schedule zb {SIZES}", 'unknown schedule "zb". Choose from gpipe, '),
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
        (f"schedule 1f1b {SIZES} --csv --json", "at most 1"),
        (f"schedule 1f1b {SIZES} --svg a.svg --csv", "at most 1"),
        (f"schedule 1f1b {SIZES} --svg absent/a.svg", 'cannot write "absent/a.svg": No such file'),
        (f"schedule 1f1b {SIZES} --trace a.png", ".svg for a picture or .json for Perfetto"),
        (f"schedule 1f1b {SIZES} --trace a.json --cost 1e90,1,1", "in a larger unit"),
        (f"schedule 1f1b {SIZES} --memory nan", "--memory is nan"),
        ("check", "FILE is required"),
        ("check absent.csv", 'cannot read "absent.csv": No such file'),
        (f"schedule gpipe {SIZES} --memory 4", "gpipe needs memory 8 but --memory is 4"),
        (f"schedule zb-v {SIZES} --stages-per-rank 3", "zb-v has 2 stages per rank, not 3"),
        (f"schedule auto {SIZES} --stages-per-rank 0", "stages per rank is 0 but must be at least"),
        (f"schedule interleaved {SIZES} --stages-per-rank 99999", "over the limit of 65536"),
        (f"schedule auto {SIZES} --memory 0.5", "The least that works is 1."),
    ],
)
def test_bad_input_is_explained(arguments: str, message: str) -> None:
    result = run(arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message.lower() in result.stderr.lower()


def test_help_lists_the_schedules_that_an_error_offers() -> None:
    names = re.search(r"Choose from (.*), or auto", run(f"schedule zb {SIZES}").stderr)[1]
    assert names in " ".join(output("schedule --help").split())


@pytest.mark.parametrize("subcommand", ["", "schedule", "check", "info"])
def test_the_examples_in_the_help_run(subcommand: str) -> None:
    text = output(f"{subcommand} --help")
    examples = re.findall(r"^  headrace ([^>\n]*)(?:> (.*))?$", text, re.MULTILINE)
    assert examples
    for arguments, file in examples:
        Path(file or "printed").write_text(output(arguments))


@pytest.mark.parametrize("form", ["", "--csv", "--json"])
def test_check_agrees_with_schedule(form: str) -> None:
    saved = output(f"schedule zb-v {SIZES} --csv").replace(",", ",,")
    Path("zb-v").write_text(saved, encoding="utf-8-sig", newline="\r\n")
    options = f"--cost 3,2,1,0.1 --kept-for-w 0.25 --objective span {form}"
    assert output(f"check zb-v {options}") == output(f"schedule zb-v {SIZES} {options}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0F0,0B0\n1F0,,1Q0\n", '"mine.csv", row 2, column 3 (C2): "1Q0" is not an action'),
        ("0F0,0B0\n1F0\n", "1B0 is missing"),
        ("0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1\n", "deadlock"),
        ("0F0,0F1,0B0,0B1\n", "mine.csv needs memory 2 but --memory is 1"),
    ],
)
def test_check_explains_a_bad_schedule(text: str, message: str) -> None:
    Path("mine.csv").write_text(text)
    result = run("check mine.csv --memory 1 --svg mine.svg")
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert not Path("mine.svg").exists()


def test_pictures_are_valid_whatever_the_file_is_called() -> None:
    name = "<a>&\"']]>\x1b\udcff.csv"
    shown = "<a>&\"']]>\ufffd\ufffd.csv"
    Path(name).write_text("0F0,0B0\n1F0,1B0\n")
    assert output(f"check {name} --svg a.svg").startswith(shown)
    assert json.loads(output(f"check {name} --json"))["name"] == shown
    titles = [title.text for title in ElementTree.parse("a.svg").iter(f"{SVG}title")]
    assert titles == [shown, "0F0: 0 to 1", "0B0: 4 to 6", "1F0: 1 to 2", "1B0: 2 to 4"]
    output(f"check {name} --trace a.json")
    assert json.loads(Path("a.json").read_bytes())["traceEvents"][0]["args"]["name"] == shown


def test_a_large_schedule_gives_small_pictures() -> None:
    arguments = "schedule 1f1b --ranks 256 --microbatches 2048"
    assert len(output(arguments).splitlines()) < 50
    output(f"{arguments} --svg large.svg")
    assert len(list(ElementTree.parse("large.svg").iter())) < 500


def test_the_readmes_picture_is_what_its_command_draws() -> None:
    found = re.search(r"`headrace (schedule .* --svg) (\S+)`", (ROOT / "README.md").read_text())
    output(f"{found[1]} today.svg")
    assert Path("today.svg").read_bytes() == (ROOT / found[2]).read_bytes(), f"Run {found[0]}"


def ask_a_copy_for_its_cmake_dir(prefix: Path) -> subprocess.CompletedProcess[str]:
    """Through a link, as a command on the path often is."""
    (prefix / "bin").mkdir()
    Path("link").symlink_to(shutil.copy(COMMAND, prefix / "bin"))
    return subprocess.run(["./link", "info", "--cmake-dir"], capture_output=True, text=True)


@pytest.mark.parametrize(
    "package", [".", "lib/python{}.{}/site-packages/headrace".format(*sys.version_info), "headrace"]
)
def test_cmake_dir_is_found_from_the_command(tmp_path: Path, package: str) -> None:
    folder = tmp_path / "a prefix" / package / "lib/cmake/Headrace"
    folder.mkdir(parents=True)
    (folder / "HeadraceConfig.cmake").touch()
    assert ask_a_copy_for_its_cmake_dir(tmp_path / "a prefix").stdout == f"{folder}\n"


def test_cmake_dir_says_how_to_get_one(tmp_path: Path) -> None:
    result = ask_a_copy_for_its_cmake_dir(tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert "run `cmake --install BUILD --prefix PREFIX`" in result.stderr


def test_info_names_the_versions_and_the_cache(tmp_path: Path) -> None:
    text = output("info", HEADRACE_CACHE=str(tmp_path))
    assert output("--version").strip() in text
    assert metadata.version("torch").split("+")[0] in text
    assert "threads, c10d" in text
    assert str(tmp_path) in text
