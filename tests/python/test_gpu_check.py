"""tools/gpu_check.py, with scripts that stand in for the benchmarks."""

import argparse
import json
import subprocess
import sys

import pytest

import gpu_check


def folder_with(tmp_path, script, text):
    (tmp_path / script).write_text(text)
    return argparse.Namespace(folder=tmp_path)


@pytest.mark.parametrize(("error", "passes"), [(0.003, True), (0.4, False), ("Error()", False)])
def test_fusion_reports_its_targets_and_fails_on_wrong_gradients(tmp_path, error, passes):
    rows = [
        {"workload": "a", "inductor ms": 4.0, "headrace ms": 1.0, "error": 0.0},
        {"workload": "b", "inductor ms": 0.9, "headrace ms": 1.0, "error": error},
    ]
    script = "".join(f"print({json.dumps(row)!r})\n" for row in rows)
    outcome = gpu_check.fusion(folder_with(tmp_path, "gpu_fusion.py", script))
    assert outcome.passed == passes
    assert "geometric mean: 1.90. The target is 1.1: met." in outcome.text
    assert "At worst: 0.90. The target is 0.95: MISSED." in outcome.text


def test_steps_reports_those_that_ran_and_why_one_did_not(tmp_path):
    script = """
import json, sys, warnings
workload, contender = sys.argv[1:]
is_ours = contender == "headrace:1"
if is_ours and workload == "llama-1b":
    warnings.warn("The generated kernel for aten::add differs from ATen")
print(json.dumps({"workload": workload, "contender": contender, "ms": 80 if is_ours else 100,
                  "peak GiB": 2.93 if is_ours else 3.93, "gradient error": 0.01}))
"""
    outcome = gpu_check.steps(folder_with(tmp_path, "gpu_steps.py", script))
    assert not outcome.passed
    assert "gpt2, times as fast as inductor: 1.25. The target is 1.15: met." in outcome.text
    assert "small, times as fast as inductor: 1.25. The target is 2: MISSED." in outcome.text
    assert "as inductor-graph: 1.25. The target is 1.1: met." in outcome.text
    assert "over ours: 1.50. The target is 2: MISSED." in outcome.text
    assert "UserWarning: The generated kernel for aten::add" in outcome.text


def test_a_part_that_hangs_is_stopped():
    outcome = gpu_check.run(["sh", "-c", "echo begun; sleep 100 & wait"], seconds=0.5)
    assert (outcome.passed, outcome.text) == (False, "begun\n\nStopped after 0.5 s.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["speed"], "there is no part speed"), (["steps", "--folder=."], "needs gpu_steps.py")],
)
def test_bad_arguments(arguments, message):
    command = [sys.executable, gpu_check.__file__, *arguments]
    assert message in subprocess.run(command, capture_output=True, text=True).stderr
