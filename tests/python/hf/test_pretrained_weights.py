"""`weights=` takes what `from_pretrained` takes."""

import huggingface_hub
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers as hf
from hf_support import (
    SIZES,
    TEXT,
    assert_same_weights,
    bert,
    classified,
    llama,
    lora,
    mixtral,
    padded,
    sentences,
    with_lora,
)
from safetensors.torch import load_file, save_file

import headrace as hr

BATCH = padded(sentences(4))


def qwen():
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**sizes, **TEXT))


def llava():
    vision = hf.CLIPVisionConfig(image_size=8, patch_size=4, num_hidden_layers=2, **SIZES)
    config = hf.LlavaConfig(vision_config=vision, text_config=hf.LlamaConfig(**TEXT))
    return hf.LlavaForConditionalGeneration(config)


def filled(build, weights, batch=BATCH, wrap=lambda model: model):
    with torch.device("meta"):
        model = build()
    model = wrap(model)
    hr.Pipeline(model, weights=weights).prepare(**batch)
    return model


@pytest.mark.parametrize("build", [mixtral, qwen, llava])
def test_keys_that_transformers_converts(build, tmp_path):
    model = build()
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    assert_same_weights(filled(build, tmp_path), model, 0)


def test_gamma_and_beta_in_another_dtype(tmp_path):
    model = bert().half()
    legacy = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in model.state_dict().items()
    }
    save_file(legacy, tmp_path / "model.safetensors")
    assert_same_weights(filled(bert, tmp_path, classified(sentences(4))), model.float(), 0)


def test_a_new_head_is_initialized_as_transformers_would(tmp_path):
    base = bert(hf.BertForMaskedLM)
    base.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="lack.*classifier.weight.*newly initialized"):
        model = filled(bert, tmp_path, classified(sentences(4)))
    assert_same_weights(model.bert.encoder, base.bert.encoder, 0)
    assert model.bert.pooler.dense.weight.std().item() == pytest.approx(0.02, rel=0.1)
    assert not model.classifier.bias.any()


def test_a_missing_expert_or_layer_is_refused(tmp_path):
    mixtral().save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    for part in ("layers.1.block_sparse_moe.experts.2.w1", "layers.3.input_layernorm"):
        save_file(
            {k: v for k, v in stored.items() if part not in k}, tmp_path / "model.safetensors"
        )
        with pytest.raises(hr.ArgumentError, match=part[:8]):
            filled(mixtral, tmp_path)


def test_a_peft_wrapper_gets_its_base_and_a_new_adapter(tmp_path):
    llama().save_pretrained(tmp_path)
    model = filled(llama, tmp_path, wrap=lambda m: with_lora(m, modules_to_save=["norm"]))
    torch.testing.assert_close(model(**BATCH).logits, llama()(**BATCH).logits)
    adapters = [each for name, each in model.named_parameters() if "lora_A" in name]
    assert all(each.std() > 0.05 for each in adapters)
    assert not torch.equal(adapters[0], adapters[1])


def test_an_adapters_folder_names_its_base(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    with_lora(base, init_lora_weights=False).save_pretrained(tmp_path / "adapter")
    expected = peft.PeftModel.from_pretrained(llama(), tmp_path / "adapter")
    assert_same_weights(filled(llama, tmp_path / "adapter", wrap=with_lora), expected, 0)


def test_a_checkpoint_of_a_peft_model(tmp_path):
    model = lora()
    hr.Pipeline(model).save(tmp_path)
    assert_same_weights(filled(llama, tmp_path, wrap=with_lora), model, 0)


def test_a_name_on_the_hub(tmp_path, monkeypatch):
    def download(name, **_):
        if name != "makers/llama":
            raise OSError("404")
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    llama().save_pretrained(tmp_path)
    assert_same_weights(filled(llama, "makers/llama"), llama(), 0)
    with pytest.raises(hr.ArgumentError, match=r"makers/lama.*does not exist here.*404"):
        filled(llama, "makers/lama")


def test_pickled_tensors(tmp_path):
    torch.save(llama().state_dict(), tmp_path / "pytorch_model.bin")
    assert_same_weights(filled(llama, tmp_path), llama(), 0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_distributed_checkpoint(is_nested, tmp_path):
    state = {"model": llama().state_dict(), "step": 3}
    dcp.save({"app": state} if is_nested else state, checkpoint_id=tmp_path, no_dist=True)
    assert_same_weights(filled(llama, tmp_path / ".metadata"), llama(), 0)
    with pytest.raises(hr.ArgumentError, match=r"name its \.metadata file"):
        filled(llama, tmp_path)


def test_the_generation_config_comes_with_the_weights(tmp_path):
    model = llama()
    model.generation_config.eos_token_id = [2, 7]
    model.save_pretrained(tmp_path)
    assert filled(llama, tmp_path).generation_config.eos_token_id == [2, 7]


def test_weights_that_are_never_saved(tmp_path):
    def marian():
        sizes = {"vocab_size": 64, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
        return hf.MarianMTModel(hf.MarianConfig(pad_token_id=0, decoder_start_token_id=0, **sizes))

    model = marian()
    model.save_pretrained(tmp_path)
    assert_same_weights(filled(marian, tmp_path), model, 0)
