"""A program finds the ranks of its launcher, and never runs alone under one."""

import os
import subprocess
import sys

import launch
import pytest

import headrace as hr
from headrace import _C
from headrace._group import world

PROGRAM = """
import os, torch, headrace as hr
mesh = hr.Mesh((2,))
total = torch.tensor([mesh.rank + 1])
ranks = mesh.group._communicator
ranks.wait(ranks.all_reduce(total))
os.write(1, f"{mesh.rank}:{total.item()} ".encode())
"""
TORCHRUN = [sys.executable, *launch.TORCHRUN]


@pytest.mark.parametrize(
    ("transport", "launcher"),
    [("gloo", TORCHRUN), ("mpi", [*launch.MPIRUN, "-n", "2", sys.executable])],
    ids=["torchrun", "mpirun"],
)
def test_a_program_joins_its_launchers_ranks_and_exits(tmp_path, transport, launcher):
    launch.require(transport)
    (tmp_path / "program.py").write_text(PROGRAM)
    ended = subprocess.run(
        [*launcher, tmp_path / "program.py"],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=launch.DEADLINE,
    )
    assert (ended.returncode, sorted(ended.stdout.split())) == (0, ["0:3", "1:3"]), ended.stderr


RESTARTING = """
import os, torch, headrace as hr
pipe = hr.Pipeline(torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in "ab")), torch.dist)
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
for step in range(2):
    pipe.step(torch.ones(4, 2), target=torch.zeros(4, 2))
    if attempt < 2 and os.environ["RANK"] == str(attempt):
        os._exit(1)
os.write(1, f"{attempt} ".encode())
"""


def test_torchrun_starts_the_ranks_again_after_one_has_exited(tmp_path):
    (tmp_path / "program.py").write_text(RESTARTING)
    ended = subprocess.run(
        [*TORCHRUN, "--max-restarts=2", tmp_path / "program.py"],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=launch.DEADLINE,
    )
    assert (ended.returncode, ended.stdout.split()) == (0, ["2", "2"]), ended.stderr


@pytest.mark.parametrize(
    ("find", "variables", "message"),
    [
        (world, {"RANK": "0", "WORLD_SIZE": "2"}, "(?s)cannot be joined: .*MASTER_ADDR.*torchrun"),
        (_C.launched_group, {"RANK": "0", "WORLD_SIZE": "2"}, "Pass a group from c10d_group"),
        (world, {"SLURM_STEP_NUM_TASKS": "4"}, "srun started 4 tasks without MPI"),
    ],
)
def test_a_launcher_that_cannot_be_joined_is_an_error(monkeypatch, find, variables, message):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(hr.Error, match=message):
        find()


def test_one_task_of_srun_is_no_launch(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    monkeypatch.setenv("PMIX_RANK", "0")
    assert world() is None
