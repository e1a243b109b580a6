"""Finding a meta model's values in other people's files, and making those that no file holds."""

import json
import random
import tempfile
import threading

import pytest
import torch
import transformers
from checkpoint_support import Tied, assert_equal
from safetensors.torch import save_file
from torch import nn

import headrace as hr
from headrace._buffers import initialize_buffers


def llama(kind=transformers.LlamaForCausalLM):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    return kind(transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True))


def gpt2(kind=transformers.GPT2LMHeadModel):
    return kind(transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=2, n_head=2))


def bert():
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    return transformers.BertForMaskedLM(transformers.BertConfig(**sizes, num_attention_heads=2))


def on_meta(build, *args):
    with torch.device("meta"):
        return build(*args)


def holding(named):
    """A model with meta tensors like these under these names, tied where they are the same."""
    model, twins = nn.Module(), {tensor: tensor.to("meta") for _, tensor in named}
    for name, tensor in named:
        path, _, key = name.rpartition(".")
        if path and not hasattr(model, path):
            model.add_module(path, nn.Module())
        model.get_submodule(path).register_buffer(key, twins[tensor])
    return model


def read(path, model):
    """A save makes a pipeline read its weights, and needs no model that can run."""
    with tempfile.TemporaryDirectory() as folder:
        hr.Pipeline(model, ranks=1, weights=path).save(folder)
    return values(model)


def read_like(path, named):
    return read(path, holding(named))


def values(model):
    return [each.detach() for each in dict.fromkeys(model.state_dict(keep_vars=True).values())]


@pytest.mark.parametrize("form", ["checkpoint", "folder", "file", "shards", "shards alone"])
def test_each_form(tmp_path, form):
    model = llama()
    if form == "checkpoint":
        hr.Pipeline(model).save(tmp_path)
    else:
        model.save_pretrained(tmp_path, max_shard_size="5KB" if "shards" in form else "1GB")
    if form == "shards alone":
        (tmp_path / "model.safetensors.index.json").unlink()
    path = tmp_path / "model.safetensors" if form == "file" else tmp_path
    assert_equal(read(path, on_meta(llama)), values(model))


def test_the_base_models_prefix_may_be_absent_or_present(tmp_path):
    model = gpt2()
    model.transformer.save_pretrained(tmp_path / "base")
    model.save_pretrained(tmp_path / "whole")
    assert_equal(read(tmp_path / "base", on_meta(gpt2)), values(model))
    base = on_meta(gpt2, transformers.GPT2Model)
    assert_equal(read(tmp_path / "whole", base), values(model.transformer))


def test_a_snapshot_in_the_hubs_cache_may_link_to_its_blobs_alone(tmp_path):
    model = llama()
    snapshot, blobs = tmp_path / "repo" / "snapshots" / "1a2b", tmp_path / "repo" / "blobs"
    model.save_pretrained(snapshot, max_shard_size="5KB")
    blobs.mkdir()
    for number, file in enumerate(sorted(snapshot.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../blobs/{number}")
    assert_equal(read(snapshot, on_meta(llama)), values(model))
    link = min(snapshot.glob("*.safetensors"))
    (tmp_path / "blobs").mkdir()
    elsewhere = link.resolve().rename(tmp_path / "blobs" / "0")
    link.unlink()
    link.symlink_to(elsewhere)
    with pytest.raises(ValueError, match="leads out of its folder"):
        read(snapshot, on_meta(llama))


def test_values_come_in_the_models_dtype_and_strides(tmp_path):
    stored = torch.randn(2, 3).bfloat16()
    save_file({"a": stored, "extra": torch.ones(1)}, tmp_path / "w.safetensors")
    (value,) = read_like(tmp_path, [("a", torch.empty(3, 2, device="meta").T)])
    assert_equal(value, stored.float())
    assert value.stride() == (1, 2)


@pytest.mark.parametrize(
    ("stored", "wanted", "message"),
    [
        (["a"], ["a", "b", "c", "d", "e"], 'lack "b", "c", "d" and 1 more. They hold "a"'),
        (["x.w", "y.w"], ["w"], '"w" could be "x.w" or "y.w"'),
        (["w"], ["x.w", "y.w"], 'could be the model\'s "x.w" or its "y.w"'),
        (["a", "ema.b"], ["a", "b"], 'lack "b". It cannot be their "ema.b"'),
        (["a", "b"], ["x.a", "y.b"], 'lack "x.a"'),
        (["x.a", "b"], ["x.a", "x.b"], 'lack "x.b"'),
    ],
)
def test_names_that_are_missing_or_ambiguous(tmp_path, stored, wanted, message):
    save_file({name: torch.ones(1) for name in stored}, tmp_path / "w.safetensors")
    with pytest.raises(ValueError, match=f"^Pipeline: .*{message}"):
        read_like(tmp_path, [(name, torch.ones(1)) for name in wanted])


def test_values_that_do_not_fit(tmp_path):
    like = torch.ones(2)
    stored = {"a": like, "b": -like, "int": like.char(), "f8": like.to(torch.float8_e4m3fn)}
    save_file(stored, tmp_path / "w.safetensors")
    with pytest.raises(ValueError, match=r'"a" has the shape \[2\] in .*w.safetensors" but \[3\]'):
        read_like(tmp_path, [("a", torch.ones(3))])
    with pytest.raises(ValueError, match='ties "b" to "a", but they differ'):
        read_like(tmp_path, [("a", like), ("b", like)])
    for name in ("int", "f8"):
        with pytest.raises(ValueError, match="not quantized"):
            read_like(tmp_path, [(name, like)])


def test_folders_that_do_not_serve(tmp_path):
    def assert_refused(message):
        with pytest.raises(ValueError, match=message):
            read_like(folder, [("a", torch.ones(1))])

    folder = tmp_path / "model"
    assert_refused("does not exist")
    folder.mkdir()
    assert_refused("holds no .safetensors file")
    for file in (folder / "1.safetensors", folder / "2.safetensors", tmp_path / "0.safetensors"):
        save_file({"a": torch.ones(1)}, file)
    assert_refused('"a" is in both')
    for weight_map, message in [
        ({"a": "../0.safetensors"}, "is not in that folder"),
        ({"a": "3.safetensors"}, '3.safetensors" is missing'),
        ({"b": "1.safetensors"}, '1.safetensors" is damaged: it lacks "b"'),
        ([], 'index.json" is damaged'),
    ]:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        assert_refused(message)


def test_a_file_of_another_kind_is_told_its_way_out(tmp_path):
    pointer, pickle, index = (tmp_path / name for name in ("w.safetensors", "w.bin", "w.json"))
    pointer.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 80\n")
    torch.save({"a": torch.ones(1)}, pickle)
    index.write_text(json.dumps({"weight_map": {"a": pointer.name}}))
    for file, advice in [(pointer, "git lfs pull"), (pickle, "convert"), (index, "the folder")]:
        with pytest.raises(ValueError, match=f"{file.name}.* no safetensors file.*{advice}"):
            read_like(file, [("a", torch.ones(1))])


def test_what_the_safetensors_package_writes_is_read(tmp_path):
    stored = {
        "scalar": torch.tensor(2.0),
        "empty": torch.ones(0, 3),
        "also empty": torch.ones(2, 0, dtype=torch.int64),
        'größe/"层\\\0[': torch.tensor([True, False, True]),
        "float16": torch.randn(3).half(),
    }
    save_file(stored, tmp_path / "w.safetensors", metadata={"note": '{["' * 100})
    assert_equal(read_like(tmp_path, list(stored.items())), list(stored.values()))


def test_a_checkpoints_checksums_hold_for_weights(tmp_path):
    hr.Pipeline(nn.Linear(2, 2)).save(tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    with pytest.raises(ValueError, match='"weight" has the checksum'):
        read(tmp_path, nn.Linear(2, 2))


def test_a_fuzzed_header_is_refused_by_name_or_read_rightly(tmp_path):
    file, data = tmp_path / "w.safetensors", torch.arange(6.0)
    numbers = [0, 1, 2, 3, 6, 8, 24, 32, -1, 1.5, 2**31, 2**62, 2**63 - 1, 2**63, 2**64, None, "6"]
    dice = random.Random(6)
    outcomes = set()
    for trial in range(1000):
        header = {
            "a": {"dtype": "F32", "shape": [6], "data_offsets": [0, 24]},
            "b": {"dtype": "I64", "shape": [1], "data_offsets": [24, 32]},
        }
        for _ in range(dice.choice([1, 2])):
            key = dice.choice(["dtype", "shape", "data_offsets"])
            usual = dice.choices(numbers, k=dice.randrange(4))
            if key == "dtype":
                usual = dice.choice(["F4", "F6_E2M3", "F64", "U8", "BOOL", ""])
            header[dice.choice("ab")][key] = dice.choice([usual, usual, dice.choice(numbers), {}])
        text = json.dumps(header).encode()
        file.write_bytes(len(text).to_bytes(8, "little") + text + data.numpy().tobytes() + bytes(8))
        try:
            assert_equal(read_like(file, [("a", data)]), [data], f"trial {trial}")
            outcomes.add("read")
        except hr.ArgumentError as error:
            outcomes.add("refused" if file.name in str(error) else str(error))
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("build", [llama, bert])
def test_a_hugging_face_model_initializes_its_buffers_and_nothing_else(build):
    expected, model = dict(build().named_buffers()), on_meta(build)
    parameters, generator = list(model.parameters()), torch.get_rng_state()
    initialize_buffers(model)
    assert expected
    assert_equal(dict(model.named_buffers()), expected)
    assert all(a is b and a.is_meta for a, b in zip(model.parameters(), parameters, strict=True))
    assert torch.equal(torch.get_rng_state(), generator)


def test_real_parameters_are_not_initialized_again():
    model = llama()
    layer = model.model.norm
    layer.weight.data.fill_(3)
    layer.register_buffer("unknown", torch.ones(2, device="meta"), persistent=False)
    before = [each.clone() for each in values(model)]
    with pytest.raises(ValueError, match=r'"model.norm.unknown" .* headrace.meta_parameters\(\)'):
        initialize_buffers(model)
    assert_equal(values(model), before)


def test_another_models_buffer_is_named():
    with pytest.raises(ValueError, match='the buffer "scale" is on the meta device'):
        initialize_buffers(on_meta(Tied))


def test_meta_parameters():
    shared = nn.Parameter(torch.ones(2), requires_grad=False)
    shared.note = "kept"
    elsewhere = []
    with hr.meta_parameters():
        model, pair, large = Tied(), nn.ParameterList([shared, shared]), llama()
        thread = threading.Thread(target=lambda: elsewhere.append(nn.Linear(2, 2)))
        thread.start()
        thread.join()
    for module in (model, large):
        assert all(type(p) is nn.Parameter and p.is_meta for p in module.parameters())
        assert all(p.requires_grad and p.is_leaf for p in module.parameters())
        assert not any(each.is_meta for each in module.buffers())
    assert model.head.weight is model.embed.weight
    assert large.lm_head.weight is large.model.embed_tokens.weight
    assert_equal(dict(large.named_buffers()), dict(llama().named_buffers()))
    assert pair[0] is pair[1]
    assert (pair[0].is_meta, pair[0].requires_grad, pair[0].note) == (True, False, "kept")
    assert not any(each.is_meta for each in (shared, elsewhere[0].weight, nn.Linear(2, 2).weight))
