"""`shard_module(..., "auto")` finds Megatron's layout from the graph alone."""

import copy
from fnmatch import fnmatch

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support import assert_close
from torch import nn

import headrace as hr

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
ROWS, COLUMNS = hr.Shard(0), hr.Shard(1)


def text(config, builder=hf.AutoModelForCausalLM):
    ids = torch.randint(3, 96, (4, 8))
    return builder.from_config(config), {"input_ids": ids, "labels": ids}


def llama():
    sizes = {"intermediate_size": 176, "num_key_value_heads": 2, "vocab_size": 96}
    return text(hf.LlamaConfig(use_cache=False, **sizes, **SIZES))


def gpt2():
    return text(hf.GPT2Config(vocab_size=96, n_positions=8, use_cache=False, **SIZES))


def bert():
    config = hf.BertConfig(vocab_size=96, intermediate_size=256, **SIZES)
    return text(config, hf.AutoModelForMaskedLM)


def t5():
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 256, "num_heads": 4, "num_layers": 2}
    config = hf.T5Config(vocab_size=96, decoder_start_token_id=0, use_cache=False, **sizes)
    return text(config, hf.AutoModelForSeq2SeqLM)


def vit():
    config = hf.ViTConfig(image_size=16, patch_size=4, intermediate_size=256, **SIZES)
    batch = {"pixel_values": torch.randn(4, 3, 16, 16), "labels": torch.randint(2, (4,))}
    return hf.ViTForImageClassification(config), batch


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.down = self.block(3, 32), self.block(32, 64)
        self.up, self.last = self.block(96, 32), nn.Conv2d(32, 3, 1)

    @staticmethod
    def block(inputs, outputs):
        first, second = (nn.Conv2d(size, outputs, 3, padding=1) for size in (inputs, outputs))
        return nn.Sequential(first, nn.GroupNorm(8, outputs), nn.SiLU(), second, nn.SiLU())

    def forward(self, x):
        skip = self.first(x)
        low = F.interpolate(self.down(F.avg_pool2d(skip, 2)), scale_factor=2)
        return F.mse_loss(self.last(self.up(torch.cat([low, skip], 1))), x)


def unet():
    return UNet(), {"x": torch.randn(2, 3, 8, 8)}


def loss_of(output):
    return getattr(output, "loss", output)


def sharded(build):
    """Its placements, once it has given the plain model's gradients."""
    reference, batch = build()
    models = [copy.deepcopy(reference.eval()) for _ in range(2)]
    loss_of(reference(**batch)).backward()
    largest = max(each.grad.norm() for each in reference.parameters())

    def main(rank):
        mesh = hr.Mesh((1, 2), names=("pp", "tp"))
        model = hr.shard_module(models[rank], mesh["tp"], "auto", kwargs=batch)
        hr.Pipeline(model, mesh=mesh, microbatches=2).step(**batch)
        for name, each in model.named_parameters():
            expected = reference.get_parameter(name).grad
            assert_close(hr.full_tensor(each.grad), expected, name, scale=largest)
        return {name: hr.placements(each)[0] for name, each in model.named_parameters()}

    return hr.spawn(2, main)[0]


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (llama, {"*.[qkv]_proj.*": ROWS, "*.o_proj.*": COLUMNS}),
        (llama, {"*.gate_proj.*": ROWS, "*.up_proj.*": ROWS, "*.down_proj.*": COLUMNS}),
        (
            gpt2,
            {
                "*.c_attn.weight": hr.FactorShard(1, (3, 64), 1),
                "*.c_fc.weight": COLUMNS,
                "*.c_proj.weight": ROWS,
            },
        ),
        (
            bert,
            {
                "*.self.*.weight": ROWS,
                "*.intermediate.dense.weight": ROWS,
                "*.output.dense.weight": COLUMNS,
            },
        ),
        (
            t5,
            {"*.[qkv].weight": ROWS, "*.o.weight": COLUMNS, "*.wi.*": ROWS, "*.wo.*": COLUMNS},
        ),
        (
            vit,
            {
                "*.[qkv]_proj.weight": ROWS,
                "*.o_proj.weight": COLUMNS,
                "*.fc1.weight": ROWS,
                "*.fc2.weight": COLUMNS,
            },
        ),
        (unet, {"down.0.weight": ROWS, "down.3.weight": COLUMNS}),
    ],
)
def test_the_layout_of(build, expected):
    found = sharded(build)
    for pattern, placement in expected.items():
        matching = {name: each for name, each in found.items() if fnmatch(name, pattern)}
        assert matching, (pattern, [*found])
        assert matching == dict.fromkeys(matching, placement)


def test_a_mesh_of_two_axes_is_refused():
    def main(_rank):
        model, batch = unet()
        hr.shard_module(model, hr.Mesh((1, 2)), "auto", kwargs=batch)

    with pytest.raises(hr.ArgumentError, match="one axis"):
        hr.spawn(2, main)
