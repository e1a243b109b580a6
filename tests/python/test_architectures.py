"""Unmodified models of many kinds split automatically."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support import Apply, Twins, around, assert_close, assert_same_buffers, rows, tokens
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


EXPERTS = {"num_key_value_heads": 1, "num_experts_per_tok": 2, **SMALL, **TEXT}


def mixtral(**options):
    return hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=4, **EXPERTS, **options))


HUGGING_FACE = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(
            n_layer=2, n_embd=16, n_head=2, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **TEXT
        )
    ),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=1, **SMALL, **TEXT)),
    "phi3": lambda: hf.Phi3ForCausalLM(hf.Phi3Config(pad_token_id=0, **SMALL, **TEXT)),
    "mixtral": mixtral,
    "qwen3-moe": lambda: hf.Qwen3MoeForCausalLM(
        hf.Qwen3MoeConfig(num_experts=4, moe_intermediate_size=16, **EXPERTS)
    ),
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
    assert twins.pipe.plan.barriers == []
    arguments = batch()
    with torch.no_grad():
        output, expected = twins.pipe(**arguments), twins.reference(**arguments)
    assert type(output) is type(expected)
    assert output.keys() == expected.keys()
    assert_close(output.logits, expected.logits)
    assert_close(output.loss, expected.loss)


def test_a_routers_balance_loss():
    twins = Twins(mixtral(output_router_logits=True, router_aux_loss_coef=1.0), None)
    twins.step(**text_batch()).step(**text_batch())
    (barrier,) = twins.pipe.plan.barriers
    assert "modeling_mixtral.py" in barrier
    assert "one more forward pass" in barrier


def test_experts_in_a_loop():
    twins = Twins(mixtral(experts_implementation="eager"), None)
    twins.step(**text_batch()).step(**text_batch())
    assert "depends on a weight" in twins.pipe.plan.barriers[0]


def test_llava_with_images_in_some_rows():
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(image_size=8, patch_size=4, **SMALL),
        text_config=hf.LlamaConfig(**SMALL, **TEXT),
        image_token_id=30,
    )
    twins = Twins(hf.LlavaForConditionalGeneration(config), None)
    for with_image in (range(8), [0, 1, 2, 5, 6]):
        ids = tokens(8, 6) % 30
        ids[list(with_image), 1:5] = 30
        twins.step(input_ids=ids, pixel_values=torch.randn(len(with_image), 3, 8, 8), labels=ids)
        assert len(with_image) < 8 or twins.pipe.plan.barriers == []


def test_batch_norm_in_training():
    twins = Twins(HUGGING_FACE["resnet"]().train(), None).step(**image_batch())
    assert_same_buffers(twins.model, twins.reference)
    assert "batch_norm" in twins.pipe.plan.barriers[0]


@pytest.mark.parametrize("count", [77, torch.tensor(77)])
def test_num_items_in_batch(count):
    twins = Twins(HUGGING_FACE["llama"](), None).step(**text_batch(), num_items_in_batch=count)
    assert twins.pipe.plan.barriers == []


@pytest.mark.parametrize("first", ["prepare", "verify", "step"])
def test_hooks_that_transformers_installs_on_first_use(first):
    twins, ids = Twins(HUGGING_FACE["llama"](), None), tokens(6)
    getattr(twins.pipe, first)(input_ids=ids, labels=ids, output_hidden_states=True)
    expected = twins.reference(ids, output_hidden_states=True).hidden_states
    for model in (twins.pipe, twins.model):
        torch.testing.assert_close(model(ids, output_hidden_states=True).hidden_states, expected)


def test_reentrant_checkpoints_after_a_frozen_embedding():
    twins = Twins(HUGGING_FACE["llama"](), None)
    for model in (twins.model, twins.reference):
        model.model.embed_tokens.requires_grad_(False)
        model.gradient_checkpointing_enable({"use_reentrant": True})
        model.enable_input_require_grads()
    twins.step(**text_batch()).step(**text_batch())
    assert twins.pipe.plan.barriers == []


def test_a_cache_that_is_passed_in_grows():
    twins, caches = Twins(HUGGING_FACE["llama"](), None), (hf.DynamicCache(), hf.DynamicCache())
    with torch.no_grad():
        for length in (4, 1, 1):
            ids = tokens(8, length)
            output = twins.pipe(ids, past_key_values=caches[0])
            assert_close(output.logits, twins.reference(ids, past_key_values=caches[1]).logits)
    assert caches[0].get_seq_length() == 6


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


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        partial(nn.LSTM, 6, 6, 2),
        partial(nn.GRU, 6, 6, 2),
        partial(nn.TransformerEncoderLayer, 6, 2, 12, dropout=0),
    ],
)
def test_torchs_own_layers(make, batch_first):
    def loss_fn(out, y):
        return F.mse_loss(out[0] if isinstance(out, tuple) else out, y)

    twins = Twins(make(batch_first=batch_first), loss_fn)
    twins.step(torch.randn(8, 5, 6), target=torch.randn(8, 5, 6))
    assert twins.pipe.plan.barriers == []


def each_row_in_place(m, h):
    out = torch.zeros(len(h), 6)
    for i in range(len(h)):
        out[i] = m.inner(h[i]).softmax(0)
    return out


def with_a_kernel_for_each_row(_m, h):
    kernels = h[:, :4].reshape(-1, 2, 1)
    return F.conv1d(h.reshape(1, -1, 3), kernels, groups=len(h)).view(h.shape)


ROW_WISE = {
    "a loop and a stack": lambda m, h: torch.stack([m.inner(row).cumsum(0) for row in h]),
    "a loop that writes": each_row_in_place,
    "chunks": lambda m, h: torch.cat([m.inner(part).tanh() for part in h.split(3)]),
    "a kernel for each row": with_a_kernel_for_each_row,
    "a transform of some rows": lambda _m, h: torch.cat([h[:3], torch.fft.fft(h[3:]).abs()]),
    "a function of weights": lambda m, h: h * m.inner.weight.logcumsumexp(0).sum(1),
    "an inverse for each row": lambda _m, h: h.exp().diag_embed().inverse().sum(1),
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_layers_that_only_seem_to_mix_rows_keep_their_overlap(name):
    twins = Twins(around(ROW_WISE[name], inner=nn.Linear(6, 6)), ranks=2)
    for count in (8, 11):
        assert twins.step(rows(count), target=rows(count)).pipe.plan.barriers == []


ROW_WISE_MODULES = {
    "gru": lambda: Apply(lambda m, h: m.inner(h)[0], inner=nn.GRU(6, 6, batch_first=True)),
    "instance norm": lambda: nn.InstanceNorm1d(5, affine=True),
    "a class token": lambda: Apply(
        lambda m, h: torch.cat([m.token.repeat(len(h), 1, 1), h[:, 1:]], 1),
        token=nn.Parameter(torch.ones(1, 1, 6)),
    ),
    "one_hot": lambda: Apply(lambda _m, h: h * F.one_hot(h.argmax(-1), 6)),
}


@pytest.mark.parametrize("name", ROW_WISE_MODULES)
def test_eager_layers_that_only_seem_to_mix_rows_keep_their_overlap(name):
    model = nn.Sequential(nn.Linear(6, 6), ROW_WISE_MODULES[name](), nn.Linear(6, 6))
    x, y = torch.randn(2, 8, 5, 6)
    assert Twins(model, ranks=2, compile=False).step(x, target=y).pipe.plan.barriers == []
