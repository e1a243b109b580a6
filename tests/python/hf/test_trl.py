"""TRL's trainers, on threads and on processes, give their own logs and weights."""

import os

import launch
import pytest
import transformers as hf
from hf_support import TEXT, arguments, assert_same_logs, assert_same_weights, logs_of, with_lora

import headrace as hr
from headrace.hf import TrainerMixin

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
WORDS = ["one", "two and", "three more", "four", "five or so", "six", "seven", "eight in all"]


def trained(kind, has_lora, options=None, **changes):
    import datasets
    import trl

    hf.set_seed(0)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT | {"vocab_size": 384}))
    pairs = [(a, b) for a in WORDS[:4] for b in WORDS[4:]]
    more = {}
    if kind == "SFT":
        rows = [{"text": f"{a} {b}"} for a, b in pairs]
    else:
        rows = [{"prompt": f"Say {a}: ", "chosen": a, "rejected": b} for a, b in pairs]
        if not has_lora:
            more["ref_model"] = hf.LlamaForCausalLM(model.config)
    base = getattr(trl, f"{kind}Trainer")
    if options is not None:
        base, more["pipeline"] = type("Pipelined", (TrainerMixin, base), {}), options
    usual = {"per_device_train_batch_size": 2, "bf16": False, "max_length": 32}
    trainer = base(
        model=with_lora(model) if has_lora else model,
        args=arguments(kind=getattr(trl, f"{kind}Config"), **usual | changes),
        train_dataset=datasets.Dataset.from_list(rows),
        eval_dataset=datasets.Dataset.from_list(rows[:4]),
        processing_class=hf.ByT5Tokenizer(),
        **more,
    )
    trainer.train()
    return trainer


@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_on_threads(kind, has_lora, accumulation):
    changes = {"gradient_accumulation_steps": accumulation, "max_steps": 4}
    ours, theirs = (trained(kind, has_lora, options, **changes) for options in ({}, None))
    assert_same_logs(logs_of(ours), logs_of(theirs), 1e-3)
    assert_same_weights(ours.model, theirs.model, 1e-3)


def test_batches_of_one_row():
    changes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "max_steps": 2}
    ours, theirs = (trained("SFT", False, options, **changes) for options in ({}, None))
    assert_same_weights(ours.model, theirs.model, 1e-3)


def on_a_rank(_rank, kind, axis):
    options = {"mesh": hr.Mesh((2,), names=(axis,))}
    steps = 2 if axis == "dp" else 4
    trainer = trained(kind, True, options, gradient_accumulation_steps=steps, eval_strategy="no")
    return logs_of(trainer)


@pytest.mark.parametrize("axis", ["pp", "dp"])
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_on_processes(kind, axis):
    expected = logs_of(trained(kind, True, eval_strategy="no"))
    for logs in launch.run("gloo", 2, on_a_rank, kind, axis):
        if axis == "dp":  # whose means are over other groups of rows
            for each in (*logs, *expected):
                for key in each.keys() - {"loss", "grad_norm", "num_tokens", "rewards/margins"}:
                    del each[key]
        assert_same_logs(logs, expected, 1e-3)
