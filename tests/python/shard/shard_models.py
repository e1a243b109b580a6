"""A small GPT that knows nothing of sharding, and a plan for it."""

import torch
import torch.nn.functional as F
from torch import nn

from headrace import Replicate, Shard

WIDTH, HEADS, VOCABULARY, LENGTH = 16, 4, 21, 5


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        normal = self.first(x)
        heads = (
            layer(normal).view(*x.shape[:2], HEADS, -1).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.down(self.dropout(F.gelu(self.up(self.second(x)))))


class Gpt(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(Block(dropout), Block(dropout))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, tokens, targets):
        x = self.tokens(tokens) + self.places(torch.arange(tokens.size(1)))
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def by_columns_then_rows(before=(), prefix="blocks.*."):
    """`before` holds the placements of the mesh's earlier axes."""
    plan = {f"{prefix}{name}.*": [*before, Shard(0)] for name in ("query", "key", "value", "up")}
    return plan | {f"{prefix}{name}.weight": [*before, Shard(1)] for name in ("out", "down")}


def gpt_plan(first=None):
    before = [first or Replicate()]
    return by_columns_then_rows(before) | {"head.weight": [*before, Shard(0)]}


def batch(step, rows=5):
    generator = torch.Generator().manual_seed(step)
    return torch.randint(VOCABULARY, (2, rows, LENGTH), generator=generator).unbind()
