"""Plans for clusters that do not exist, from Python and from the command line."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
import transformers as hf
from support import Gpt, token_loss, tokens

import headrace as hr

CONFIG = hf.LlamaConfig(
    hidden_size=4096,
    intermediate_size=14336,
    num_attention_heads=32,
    num_key_value_heads=8,
    num_hidden_layers=8,
    vocab_size=32000,
    use_cache=False,
)


def llama():
    with torch.device("meta"):
        return hf.LlamaForCausalLM(CONFIG)


def plan_for(cluster, model=None, rows=32, **options):
    ids = torch.ones(rows, 2048, dtype=torch.long, device="meta")
    with torch.autocast("cpu", torch.bfloat16):
        batch = {"input_ids": ids, "labels": ids}
        return hr.dry_run(model or llama(), cluster=cluster, kwargs=batch, **options)


def test_a_plan_fits_and_accounts_for_the_whole_state():
    model = llama()
    plan = plan_for("2x4xrtx4090", model)
    mesh = plan.mesh
    assert mesh["pp"] * mesh["dp"] * mesh["tp"] == len(plan.peak_bytes) == 8
    assert max(plan.peak_bytes) <= plan.choice.memory_limit < 24e9
    size = sum(each.nbytes for each in model.parameters())
    copies = 1 if plan.choice.fully_shard else mesh["dp"]
    state = sum(use.optimizer for use in plan.memory) * mesh["dp"] * mesh["tp"]
    assert state == pytest.approx(2 * size * copies, rel=0.02)
    multiplied = size / 4 - model.model.embed_tokens.weight.numel()
    assert plan.seconds > 6 * multiplied * 32 * 2048 / (8 * hr.Cluster("1x1xrtx4090").flops)
    assert plan.choice.alternatives
    assert all(each.is_meta and not hr.is_sharded(each) for each in model.parameters())


def test_the_same_inputs_give_the_same_plan():
    assert str(plan_for("1x4xh100")) == str(plan_for("1x4xh100"))


def test_a_slow_network_carries_only_stages():
    plan = plan_for(hr.Cluster(2, 2, "h100", network=hr.Link(1e9)))
    assert plan.mesh["pp"] % 2 == 0


def test_options_fix_what_the_planner_would_choose():
    plan = plan_for("1x8xh100", mesh={"tp": 2, "pp": 2}, microbatches=4, schedule="1f1b")
    assert plan.mesh == {"pp": 2, "dp": 2, "tp": 2}
    assert (plan.schedule.name, plan.schedule.microbatches) == ("1f1b", 4)


@pytest.mark.parametrize("limit", ["16GB", "16 GB", "14.9011612 GiB", 16e9])
def test_sizes(limit):
    assert hr.Cluster(1, 1, "h100", memory=limit).memory == pytest.approx(16e9)


def test_a_model_that_cannot_fit():
    with pytest.raises(hr.ArgumentError, match=r"(?s)no layout.*for weights.*would fit in"):
        plan_for("1x1xrtx4090")


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        ("8x8", "MACHINESxGPUSxKIND"),
        ("8x8xv100", '"v100".*a100, h100, h200, b200, l40s, rtx4090'),
        ("0x8xh100", "0"),
        ("9999x9999xh100", "16384"),
    ],
)
def test_bad_clusters(cluster, message):
    with pytest.raises(hr.ArgumentError, match=message):
        plan_for(cluster)


def test_a_model_with_weights_is_left_as_it_was():
    model = Gpt()
    before = {name: each.clone() for name, each in model.state_dict().items()}
    state = torch.get_rng_state(), tokens(), torch.get_rng_state()
    hr.dry_run(model, token_loss, "1x4xa100", args=(state[1],), target=state[1])
    assert torch.equal(torch.get_rng_state(), state[2])
    assert all(torch.equal(each, before[name]) for name, each in model.state_dict().items())
    assert all(each.grad is None for each in model.parameters())


def command(folder, *arguments):
    sizes = ["--cluster", "1x8xh100", "--batch", "16", "--length", "1024"]
    words = [sys.executable, "-m", "headrace", "plan", folder, *sizes, *arguments]
    return subprocess.run(words, capture_output=True, text=True, check=False)


def test_the_command(tmp_path):
    (tmp_path / "config.json").write_text(CONFIG.to_json_string(), encoding="utf-8-sig")
    run = command(tmp_path, "--json", "--svg", tmp_path / "plan.svg")
    assert run.returncode == 0, run.stderr
    plan = json.loads(run.stdout)
    assert plan["tokens_per_second"] == pytest.approx(16 * 1024 / plan["seconds"])
    assert max(plan["peak_bytes"]) <= plan["memory_limit"]
    assert "hr.Pipeline(" in plan["code"]
    assert "activations" in "".join(ElementTree.parse(tmp_path / "plan.svg").getroot().itertext())


def test_the_command_names_a_bad_config(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    run = command(tmp_path)
    assert run.returncode == 1
    assert "config.json" in run.stderr
    assert "model_type" in run.stderr
    assert "Traceback" not in run.stderr
