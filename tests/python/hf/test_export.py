"""`export` writes what `from_pretrained` opens, and `generate` works inside `gathered()`."""

import copy

import launch
import peft
import pytest
import torch
import transformers as hf
from hf_support import assert_same_weights, llama, lora, mixtral, padded, sentences, with_lora
from safetensors.torch import load_file
from support import mlp, rows

import headrace as hr
from headrace import _export

BATCH = padded(sentences(8)) | {"use_cache": False}
PROMPT = {"input_ids": torch.tensor([[1, 5, 9]]), "max_new_tokens": 6, "do_sample": False}
LAYOUTS = {
    "stages": ({"pp": 4}, False),
    "fully sharded": ({"pp": 2, "dp": 2}, True),
    "shards": ({"pp": 2, "tp": 2}, False),
    "both": ({"dp": 2, "tp": 2}, True),
}


def descend(parameters):
    torch.optim.SGD(parameters, 0.5).step()


def train_and_export(rank, models, layout, folder):
    axes, fully_shard = LAYOUTS[layout]
    mesh, model = hr.Mesh(tuple(axes.values()), names=tuple(axes)), models[rank]
    if "tp" in axes:
        hr.shard_module(model, mesh["tp"], {"*.q_proj.*weight": [hr.Shard(0)]})
    pipe = hr.Pipeline(model, mesh=mesh, fully_shard=fully_shard, microbatches=2)
    pipe.step(**BATCH)  # on each replica, which gives the same mean
    descend(pipe.parameters())
    pipe.export(folder)
    with pipe.gathered():
        return model.generate(**PROMPT).tolist()


def stored_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("build", [llama, mixtral, lora])
def test_it_writes_what_save_pretrained_would(build, layout, tmp_path):
    reference = build()
    models = [copy.deepcopy(reference) for _ in range(4)]
    texts = launch.run("ordered", 4, train_and_export, models, layout, tmp_path / "ours")
    reference(**BATCH).loss.backward()
    descend(reference.parameters())
    reference.save_pretrained(tmp_path / "theirs")
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    assert {each.name for each in ours.iterdir()} == {each.name for each in theirs.iterdir()}
    torch.testing.assert_close(stored_in(ours), stored_in(theirs))
    if build is lora:
        opened = peft.PeftModel.from_pretrained(llama(), ours)
    else:
        opened = hf.AutoModelForCausalLM.from_pretrained(ours)
    assert_same_weights(opened, reference)
    assert texts == [opened.generate(**PROMPT).tolist()] * 4


def test_shards_and_one_file_replace_each_other(tmp_path, monkeypatch):
    model = llama()
    pipe = hr.Pipeline(model)
    for most, count in ((50_000, 3), (10**9, 1), (80_000, 2)):
        monkeypatch.setattr(_export, "SHARD_BYTES", most)
        model.lm_head.weight.detach().add_(1)
        pipe.export(tmp_path)
        assert len([*tmp_path.glob("*.safetensors*")]) == count + (count > 1)
        assert_same_weights(hf.AutoModelForCausalLM.from_pretrained(tmp_path), model, 0)


def test_an_adapter_keeps_the_modules_that_it_trains(tmp_path):
    model = with_lora(llama(), modules_to_save=["norm"], use_dora=True)
    pipe = hr.Pipeline(model)
    pipe.step(**BATCH)
    descend(pipe.parameters())
    pipe.export(tmp_path)
    assert_same_weights(peft.PeftModel.from_pretrained(llama(), tmp_path), model, 0)


def export_prompts(rank, models, layout, folder):
    pipe = hr.Pipeline(models[rank], fully_shard=layout)
    pipe.step(**BATCH)
    pipe.export(folder)


@pytest.mark.parametrize("fully_shard", [False, True])
def test_prompts_that_an_encoder_makes(fully_shard, tmp_path):
    config = peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8
    )
    model = peft.get_peft_model(llama(), config)
    models = [copy.deepcopy(model) for _ in range(2)]
    launch.run("ordered", 2, export_prompts, models, fully_shard, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    torch.testing.assert_close(stored_in(tmp_path / "ours"), stored_in(tmp_path / "theirs"))


def test_any_other_module(tmp_path):
    model = mlp()
    pipe = hr.Pipeline(model, torch.dist)
    pipe.step(rows(), target=rows())
    pipe.export(tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), model.state_dict())


def export_to(_rank, path):
    pipe = hr.Pipeline(mlp(), torch.nn.functional.mse_loss)
    pipe.step(torch.ones(4, 6), target=torch.ones(4, 6))
    with pytest.raises(hr.Error, match=r"Pipeline\.export"):
        pipe.export(path)
    pipe.step(torch.ones(4, 6), target=torch.ones(4, 6))


def test_a_failure_reaches_all_ranks(tmp_path):
    (tmp_path / "file").touch()
    launch.run("threads", 2, export_to, tmp_path / "file")


@pytest.mark.parametrize("build", [llama, mixtral])
def test_from_pretrained_opens_a_checkpoint_too(build, tmp_path):
    model = build()
    pipe = hr.Pipeline(model)
    for _ in range(2):
        pipe.save(tmp_path)
    assert_same_weights(hf.AutoModelForCausalLM.from_pretrained(tmp_path), model, 0)
    with pytest.raises(hr.ArgumentError, match="holds a checkpoint"):
        pipe.export(tmp_path)
