"""Unmodified models of many kinds split automatically."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support import Twins, assert_close, tokens
from torch import nn

SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TEXT = {"vocab_size": 31, "bos_token_id": 0, "eos_token_id": 0}


def text_batch():
    ids = tokens(8, 6)
    mask = torch.arange(6) < torch.tensor([6, 6, 3, 5, 2, 6, 4, 6])[:, None]
    labels = ids.masked_fill(~mask, -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def image_batch():
    return {"pixel_values": torch.randn(8, 3, 8, 8), "labels": torch.randint(2, (8,))}


HUGGING_FACE = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(
            n_layer=2, n_embd=16, n_head=2, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **TEXT
        )
    ),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=1, **SMALL, **TEXT)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(vocab_size=31, **SMALL, **NO_DROPOUT)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=31,
            d_model=16,
            d_kv=8,
            d_ff=32,
            num_layers=2,
            num_heads=2,
            dropout_rate=0.0,
            decoder_start_token_id=0,
        )
    ),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **SMALL)),
    "resnet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    ).eval(),
}


@pytest.mark.parametrize("name", HUGGING_FACE)
def test_hugging_face(name):
    batch = image_batch if name in ("vit", "resnet") else text_batch
    twins = Twins(HUGGING_FACE[name](), None, ranks=3).step(**batch()).step(**batch())
    arguments = batch()
    with torch.no_grad():
        output, expected = twins.pipe(**arguments), twins.reference(**arguments)
    assert type(output) is type(expected)
    assert output.keys() == expected.keys()
    assert_close(output.logits, expected.logits)
    assert_close(output.loss, expected.loss)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(2))
        self.norm = nn.GroupNorm(2, 4)
        self.up = nn.ModuleList(nn.ConvTranspose2d(4, 4, 2, 2) for _ in range(2))
        self.merge = nn.ModuleList(nn.Conv2d(8, 4, 1) for _ in range(2))

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(F.relu(down(x), inplace=True))
            x = F.max_pool2d(skips[-1], 2)
        x = self.norm(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return x


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_unet(layout):
    x, y = torch.randn(2, 6, 4, 8, 8)
    twins = Twins(UNet().to(memory_format=layout), ranks=3, schedule="zb-v")
    twins.step(x.contiguous(memory_format=layout), target=y)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(6, 6, 2, batch_first=True),
        lambda: nn.GRU(6, 6, 2, batch_first=True),
        lambda: nn.TransformerEncoderLayer(6, 2, 12, dropout=0, batch_first=True),
    ],
)
def test_torchs_own_layers(make):
    twins = Twins(make(), lambda out, y: F.mse_loss(out[0] if isinstance(out, tuple) else out, y))
    twins.step(torch.randn(8, 5, 6), target=torch.randn(8, 5, 6))
