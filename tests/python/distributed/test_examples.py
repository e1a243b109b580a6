"""The examples under their launchers, killed midway and resumed."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import launch
import pytest
import transformers as hf

import headrace as hr

ROOT = Path(__file__).parents[3]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "LC_ALL": "C.UTF-8"}


def output_of(command):
    result = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


def kill_a_rank_after_a_save(command, folder):
    with subprocess.Popen(command, env=ENVIRONMENT) as launcher:
        try:
            deadline = time.monotonic() + 600
            while not hr.is_checkpoint(folder):
                assert launcher.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.01)
            tasks = Path(f"/proc/{launcher.pid}/task").glob("*/children")
            ranks = [int(pid) for task in tasks for pid in task.read_text().split()]
            os.kill(ranks[-1], signal.SIGKILL)
            assert launcher.wait(120) != 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                launcher.terminate()


def test_train_gpt_under_mpirun(tmp_path):
    launch.require("mpi")
    program = [ROOT / "build/dev/examples/train_gpt", "--steps", "60", ROOT / "README.md"]
    command = [*launch.MPIRUN, "--mca", "btl", "self,vader", "-n", "2", *program]
    command += ["--checkpoint", tmp_path / "run"]
    kill_a_rank_after_a_save(command, tmp_path / "run")

    resumed = output_of(command)

    assert resumed.count("Sample:") == 1
    done = int(re.search(r"Resuming after (\d+) steps", resumed)[1])
    assert done in (20, 40)
    step, loss = re.search(r"step +(\d+) +loss (\S+)", resumed).groups()
    assert int(step) == done + 1
    assert float(loss) < 4  # an untrained model's is above 5.5


def test_finetune_hf_under_torchrun(tmp_path):
    config = hf.GPT2Config(
        n_layer=2, n_embd=16, n_head=2, vocab_size=384, bos_token_id=1, eos_token_id=1
    )
    hf.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    hf.ByT5Tokenizer().save_pretrained(tmp_path)
    script = [ROOT / "examples/finetune_hf.py", ROOT / "README.md", f"--model={tmp_path}"]
    script += ["--steps=60", "--save-every=5"]
    command = [*TORCHRUN, "--nproc-per-node=2", *script, "--checkpoint", tmp_path / "run"]
    kill_a_rank_after_a_save(command, tmp_path / "run")

    resumed, whole = output_of(command), output_of([sys.executable, *script])

    done = int(re.search(r"resuming after (\d+) steps", resumed)[1])
    assert 5 <= done < 60
    actual, expected = (list(map(float, re.findall(r"loss (\S+)", t))) for t in (resumed, whole))
    assert actual == pytest.approx(expected[done:], rel=1e-4)
