"""`headrace.hf.Trainer` on processes, under each layout, beside Transformers' own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import launch
import pytest
import transformers as hf
from hf_support import arguments, assert_same_logs, assert_same_weights, llama, logs_of, trainer_of

import headrace as hr
from headrace.hf import Trainer

SAVING = {"save_strategy": "steps", "save_steps": 3}


def train(_rank, folder, axes, options, resumes=None):
    model = llama()
    if axes:
        options = options | {"mesh": hr.Mesh(tuple(axes.values()), names=tuple(axes))}
    if "tp" in axes:
        plan = {"*.up_proj.*": [hr.Shard(0)], "*.down_proj.*": [hr.Shard(1)]}
        hr.shard_module(model, options["mesh"]["tp"], plan)
    replicas = axes.get("dp", 2 if options == {"fully_shard": True} else 1)
    args = arguments(folder, gradient_accumulation_steps=4 // replicas, **SAVING)
    trainer = trainer_of(Trainer, model, args, rows=48, pipeline=options)
    trainer.train(resumes)
    trainer.save_model()
    return logs_of(trainer)


@pytest.fixture(scope="module")
def plain():
    trainer = trainer_of(hf.Trainer, llama(), arguments(), rows=48)
    trainer.train()
    return trainer


def check(logs, folder, plain):
    """A mean of the replicas' losses in evaluation weighs their tokens otherwise."""
    pair = [[{k: v for k, v in each.items() if k != "eval_loss"} for each in logs[:-1]]]
    pair += [[{k: v for k, v in each.items() if k != "eval_loss"} for each in logs_of(plain)[:-1]]]
    assert_same_logs(*pair)
    assert_same_weights(hf.AutoModelForCausalLM.from_pretrained(folder), plain.model)


@pytest.mark.parametrize(
    ("ranks", "axes", "options"),
    [
        (2, {}, {}),
        (2, {}, {"fully_shard": True}),
        (2, {}, {"mesh": "auto"}),
        (2, {}, {"mesh": {"dp": 2}}),
        (2, {"pp": 1, "tp": 2}, {}),
        (4, {"pp": 2, "dp": 2}, {"schedule": "zb-v", "fully_shard": True}),
    ],
    ids=str,
)
def test_each_layout(ranks, axes, options, plain, tmp_path):
    for logs in launch.run("gloo", ranks, train, tmp_path, axes, options):
        check(logs, tmp_path, plain)


def test_resuming_on_another_number_of_ranks(plain, tmp_path):
    launch.run("gloo", 2, train, tmp_path / "first", {"dp": 2}, {"fully_shard": True})
    checkpoint = str(tmp_path / "first/checkpoint-3")
    logs = launch.run("gloo", 4, train, tmp_path, {}, {}, checkpoint)
    check(logs[0], tmp_path, plain)


PROGRAM = """
import json, sys
from hf_support import *
from headrace.hf import Trainer
args = arguments(sys.argv[1], use_cpu=sys.argv[2] == "True", save_strategy="epoch")
trainer = trainer_of(Trainer, llama(), args, rows=48)
trainer.train()
trainer.save_model()
trainer.save_state()
assert len({stage.rank for stage in trainer.pipeline.plan.stages}) == 2
"""


@pytest.mark.parametrize("use_cpu", [True, False])
def test_under_torchrun(use_cpu, plain, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    here = Path(__file__).parent
    hidden = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    ended = subprocess.run(
        [sys.executable, *launch.TORCHRUN, tmp_path / "program.py", tmp_path, str(use_cpu)],
        env=os.environ | hidden | {"PYTHONPATH": f"{here}:{here.parent}"},
        capture_output=True,
        text=True,
        timeout=launch.DEADLINE,
        check=False,
    )
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count("train_runtime") == 1
    history = json.loads((tmp_path / "trainer_state.json").read_text())["log_history"]
    losses = [
        [each["loss"] for each in logs if "loss" in each] for logs in (history, logs_of(plain))
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert_same_weights(hf.AutoModelForCausalLM.from_pretrained(tmp_path), plain.model)
