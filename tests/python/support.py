"""Small models, and comparisons with plain PyTorch tensor by tensor."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import headrace as hr

SCHEDULES = ["gpipe", "1f1b", "zb-h1", "zb-v"]
FAMILIES = [
    *SCHEDULES,
    "interleaved",
    "looped-bfs",
    "zb-h2",
    "interleaved-zb",
    "v-half",
    "v-min",
    "dualpipe-v",
]

needs_gpu = pytest.mark.gpu
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript"
)


def assert_close(actual, expected, name="", tolerance=1e-4, scale=None):
    """By relative error in norm. `scale` is the norm to use for what is only rounding."""
    assert (actual is None) == (expected is None), name
    if expected is None:
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    wide = torch.promote_types(expected.dtype, torch.float64)
    error = (actual.detach().to(wide) - expected.detach().to(wide)).norm()
    size = expected.detach().to(wide).norm()
    if scale is not None and size < 1e-5 * scale:
        size = scale
    assert error <= tolerance * size, f"{name}: an error of {error} in a norm of {size}"


def gradients(model):
    return {
        name: p.grad if p.grad is None else p.grad.clone() for name, p in model.named_parameters()
    }


def assert_same_gradients(model, reference, tolerance=1e-4):
    actual, expected = gradients(model), gradients(reference)
    assert actual.keys() == expected.keys()
    largest = max(each.norm() for each in expected.values() if each is not None)
    for name in expected:
        assert_close(actual[name], expected[name], name, tolerance, scale=largest)


def seeded_step(model, seed, **options):
    torch.manual_seed(seed)
    model.zero_grad()
    pipe = hr.Pipeline(model, F.mse_loss, microbatches=4, **options)
    return pipe.step(torch.ones(8, 6), target=torch.zeros(8, 6)), gradients(model)


class Twins:
    """A pipelined model and a plain copy, which must agree after every step."""

    def __init__(self, model, loss_fn=F.mse_loss, **options):
        self.model, self.reference, self.loss_fn = model, copy.deepcopy(model), loss_fn
        self.pipe = hr.Pipeline(model, loss_fn, **{"ranks": 2, "microbatches": 4, **options})

    def both(self, change):
        change(self.model)
        change(self.reference)

    def step(self, *args, target=None, **kwargs):
        expected = self.reference(*args, **kwargs)
        if self.loss_fn:
            expected = self.loss_fn(expected, target)
        expected = getattr(expected, "loss", expected)
        if isinstance(expected, tuple):
            expected = expected[0] / expected[1]
        expected.backward()
        assert_close(self.pipe.step(*args, target=target, **kwargs), expected, "loss")
        assert_same_gradients(self.model, self.reference)
        return self


class Around(nn.Module):
    """Two layers around `function(self, hidden, x)`, with the given members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function, self.first, self.last = function, nn.Linear(6, 6), nn.Linear(6, 6)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.last(self.function(self, self.first(x), x))


def mlp(depth=8):
    return nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(depth)))


def rows(count=8):
    return torch.randn(count, 6)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        parts = self.qkv(self.norm1(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Gpt(nn.Module):
    """Its embedding and head are tied."""

    def __init__(self, depth=3, width=16, vocabulary=31):
        super().__init__()
        self.embed, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(32, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens) + self.positions(torch.arange(tokens.size(1), device=tokens.device))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def llama_twins(width=32, hidden=None, heads=4, layers=2, vocabulary=64):
    """Two equal ones, with grouped keys and a tied head."""
    import transformers as hf  # which takes seconds, in each process that a test starts

    config = hf.LlamaConfig(
        hidden_size=width,
        intermediate_size=hidden or 2 * width,
        num_attention_heads=heads,
        num_key_value_heads=heads // 2,
        num_hidden_layers=layers,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = hf.LlamaForCausalLM(config)
    return model, copy.deepcopy(model)


def layered_gpt(depth=3, width=16, vocabulary=31):
    """A Sequential whose embedding and head are tied."""
    blocks = (Block(width) for _ in range(depth))
    model = nn.Sequential(nn.Embedding(vocabulary, width), *blocks, nn.Linear(width, vocabulary))
    model[-1].weight = model[0].weight
    return model


class Apply(nn.Module):
    """A layer that computes `function(self, *arguments)`, with the given members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *arguments, **keywords):
        return self.function(self, *arguments, **keywords)


def around(function, **members):
    """A Sequential of three layers, the middle one an `Apply`."""
    return nn.Sequential(nn.Linear(6, 6), Apply(function, **members), nn.Linear(6, 6))


def assert_same_buffers(model, reference):
    for (name, actual), expected in zip(model.named_buffers(), reference.buffers(), strict=True):
        assert_close(actual, expected, name)


def tokens(count=8, length=5):
    return torch.randint(31, (count, length))


def token_loss(logits, target, **options):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten(), **options)
