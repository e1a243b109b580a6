"""The program behind `make demo`, as `make build` leaves it."""

import os
import re
import subprocess
from pathlib import Path

import pytest

PROGRAM = Path(__file__).parents[2] / "build/dev/examples/train_gpt"


def train_gpt(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {"LC_ALL": "C.UTF-8"}
    return subprocess.run(
        [PROGRAM, *arguments], capture_output=True, encoding="utf-8", env=environment, timeout=300
    )


def error_of(*arguments: str | Path) -> str:
    result = train_gpt(*arguments)
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr


def test_loss_falls_and_the_sample_is_safe_to_print(tmp_path: Path) -> None:
    text = tmp_path / 'the miller\'s "notes".txt'
    text.write_bytes(b"Water \x1b[2J turns \xff the \xc2\x9b wheel.\a\n" * 50)

    result = train_gpt("--seconds", "4", text)

    assert result.returncode == 0, result.stderr
    report, sample = result.stdout.split("Sample:\n", 1)
    assert "stage" in report.lower()
    losses = [float(loss) for loss in re.findall(r"loss (\S+) +\d+ tokens/s", report)]
    assert losses[-1] < losses[0] - 1
    assert "?" in sample
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", sample)


def test_shortest_text_trains(tmp_path: Path) -> None:
    (tmp_path / "text").write_text("a" * 33)
    result = train_gpt("--seconds", "0.1", tmp_path / "text")
    assert result.returncode == 0, result.stderr


def test_missing_file(tmp_path: Path) -> None:
    assert f'cannot read "{tmp_path}/absent": No such file' in error_of(tmp_path / "absent")


def test_directory(tmp_path: Path) -> None:
    assert f'"{tmp_path}" is a directory' in error_of(tmp_path)


@pytest.mark.parametrize(
    ("size", "message"), [(0, "is empty"), (32, "needs at least 33 bytes, and it has 32")]
)
def test_too_little_text(tmp_path: Path, size: int, message: str) -> None:
    (tmp_path / "text").write_text("a" * size)
    assert message in error_of(tmp_path / "text")


@pytest.mark.parametrize("seconds", ["0", "-1", "soon", "5m", "nan"])
def test_bad_seconds(seconds: str) -> None:
    assert f'positive number, not "{seconds}"' in error_of("--seconds", seconds, __file__)


@pytest.mark.parametrize("arguments", [[], ["--help"], ["--seconds"], ["--seconds", "1"]])
def test_usage(arguments: list[str]) -> None:
    assert "usage: train_gpt" in error_of(*arguments)
