"""Models that no rank holds whole: filled from `weights`, saved, and resumed in another layout."""

import json
import re
from pathlib import Path

import launch
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from ranks_support import error_of, normal, randomized, words
from safetensors.torch import save_file
from support import Gpt, assert_close, layered_gpt, mlp, token_loss
from torch import nn

import headrace as hr


def make_gpt(kind):
    return (Gpt if kind["compile"] else layered_gpt)(depth=4)


def train(pipe, optimizer, steps):
    losses = []
    for step in steps:
        losses.append(pipe.step(words(step, 8, 5), target=words(step + 50, 8, 5)))
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses)


def prepared(model, **options):
    pipe = hr.Pipeline(model, token_loss, microbatches=4, **options)
    pipe.prepare(words(0, 8, 5), target=words(0, 8, 5))
    return pipe, torch.optim.AdamW(pipe.parameters(), 1e-2)


def train_and_save(_rank, kind, folder, shape):
    mesh = hr.Mesh(shape, names=("pp", "dp"))
    pipe, optimizer = prepared(randomized(make_gpt(kind)), mesh=mesh, **kind)
    train(pipe, optimizer, range(3))
    pipe.save(folder, optimizer)
    return train(pipe, optimizer, range(3, 6))


def resume(_rank, kind, folder):
    with torch.device("meta"):
        model = make_gpt(kind)
    identities = [id(each) for each in model.parameters()]
    pipe, optimizer = prepared(model, weights=folder, **kind)
    assert pipe.load(folder, optimizer) == 3
    losses = train(pipe, optimizer, range(3, 6))
    pipe.verify(words(0, 8, 5), target=words(1, 8, 5))
    held = dict(pipe.named_parameters())
    assert [id(each) for each in model.parameters()] == identities
    assert all(each.is_meta != (name in held) for name, each in model.named_parameters())
    return losses


@pytest.mark.parametrize(
    ("first", "shape", "second"), [("gloo", (4, 1), "mpi"), ("ordered", (2, 2), "threads")]
)
def test_saved_by_four_ranks_and_resumed_by_two_or_one(first, shape, second, kind, tmp_path):
    expected = launch.run(first, 4, train_and_save, kind, tmp_path, shape)[0]
    for losses in [*launch.run(second, 2, resume, kind, tmp_path), resume(0, kind, tmp_path)]:
        assert_close(losses, expected)
    plain = make_gpt(kind)
    optimizer = torch.optim.AdamW(plain.parameters())
    hr.load(tmp_path, plain, optimizer)
    for step, wanted in enumerate(expected, start=3):
        loss = token_loss(plain(words(step, 8, 5)), words(step + 50, 8, 5))
        assert_close(loss, wanted)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def load_what_one_rank_finds_damaged(_rank, folder):
    pipe, optimizer = prepared(randomized(Gpt(depth=4), seed=1))
    before = [each.clone() for each in pipe.parameters()]
    error = error_of(pipe.load, folder, optimizer)
    assert all(map(torch.equal, before, pipe.parameters()))
    train(pipe, optimizer, range(1))
    return str(error)


def test_no_rank_loads_if_one_cannot(tmp_path):
    launch.run("threads", 2, train_and_save, {"compile": True}, tmp_path, (2, 1))
    victim = max(tmp_path.rglob("*.safetensors"))
    damaged = bytearray(victim.read_bytes())
    damaged[-5] ^= 1
    victim.write_bytes(damaged)
    for message in launch.run("threads", 2, load_what_one_rank_finds_damaged, tmp_path):
        assert victim.name in message


def save_too_early(_rank, folder):
    return str(error_of(hr.Pipeline(mlp(), F.mse_loss).save, folder))


def test_saving_needs_a_plan(tmp_path):
    assert "Call prepare first" in launch.run("threads", 2, save_too_early, tmp_path)[1]


def step_from_hugging_face(_rank, folder):
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(folder))
    pipe, tokens = hr.Pipeline(model, weights=folder), words(0, 4, 6)
    loss = pipe.step(input_ids=tokens, labels=tokens, use_cache=False)
    return loss, {name: each.grad for name, each in pipe.named_parameters()}


def test_a_sharded_hugging_face_folder(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = hf.LlamaConfig(num_hidden_layers=2, vocab_size=31, tie_word_embeddings=True, **sizes)
    plain, tokens = hf.LlamaForCausalLM(config), words(0, 4, 6)
    plain.save_pretrained(tmp_path, max_shard_size="8KB")
    expected = plain(input_ids=tokens, labels=tokens).loss
    expected.backward()
    (loss, first), (_, second) = launch.run("gloo", 2, step_from_hugging_face, tmp_path)
    assert_close(loss, expected)
    for name, parameter in plain.named_parameters():
        assert_close((first | second)[name], parameter.grad, name)


def test_a_new_head_keeps_its_values_and_a_missing_weight_is_named(tmp_path):
    plain = mlp(3)
    save_file(plain[:2].state_dict(), tmp_path / "body.safetensors")
    with torch.device("meta"):
        model = mlp(3)
    x = normal(0, 8, 6)
    pipe = hr.Pipeline(model, F.mse_loss, weights=tmp_path / "body.safetensors")
    with pytest.raises(hr.ArgumentError, match=r"2\.0\.weight"):
        pipe(x)
    model[2] = plain[2]
    with pytest.warns(UserWarning, match=r'no values for "2\.0\.weight"'):
        assert_close(pipe(x), plain(x))


WIDTH, DEPTH = 4096, 16
GIGABYTE = DEPTH * WIDTH * WIDTH * 4


def resident_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure_growth(_rank, folder):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(DEPTH)))
    x = torch.ones(4, WIDTH)
    before = resident_bytes("VmRSS")
    pipe = hr.Pipeline(model, F.mse_loss, microbatches=4, weights=folder)
    pipe.prepare(x, target=2 * x)
    loaded = resident_bytes("VmHWM") - before
    loss = pipe.step(x, target=2 * x)
    return loss.item(), loaded, resident_bytes("VmHWM") - before


def test_no_rank_grows_by_more_than_two_fifths_of_a_gigabyte_model(tmp_path):
    files = {f"{i}.weight": f"model-{i}.safetensors" for i in range(DEPTH)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    try:
        for name, file in files.items():
            save_file({name: torch.eye(WIDTH)}, tmp_path / file)
        results = launch.run("gloo", 4, measure_growth, tmp_path, fresh=True)
    finally:
        for file in files.values():
            (tmp_path / file).unlink(missing_ok=True)
    print([(loaded / GIGABYTE, peak / (2 * GIGABYTE)) for _, loaded, peak in results])
    for loss, loaded, peak in results:
        assert loss == 1
        assert loaded <= 0.4 * GIGABYTE
        assert peak <= 0.4 * 2 * GIGABYTE  # one process needs the weights and their gradients
