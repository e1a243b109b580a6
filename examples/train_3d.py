"""Trains a GPT with stages, replicas and sharded weights at once, beside a plain copy.

python examples/train_3d.py                      # eight ranks as threads
torchrun --nproc-per-node 8 examples/train_3d.py
"""

import argparse
import copy
import os
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import headrace as hr

VOCABULARY, LENGTH, WIDTH, HEADS, ROWS = 64, 16, 32, 4, 8

# Each block is cut by columns and then by rows, and the tied embedding by vocabulary.
PLAN = {
    **{f"blocks.*.{name}.*": [hr.Shard(0)] for name in ("query", "key", "value", "up")},
    **{f"blocks.*.{name}.weight": [hr.Shard(1)] for name in ("out", "down")},
    "tokens.weight": [hr.Shard(0)],
}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        normal = self.first(x)
        query, key, value = (
            layer(normal).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x.add(self.down(F.gelu(self.up(self.second(x)))))


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm = nn.LayerNorm(WIDTH)
        nn.init.normal_(self.tokens.weight, std=0.1)
        nn.init.normal_(self.places.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.places(torch.arange(tokens.size(1)))
        return F.linear(self.norm(self.blocks(x)), self.tokens.weight)


def next_token_loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def batch(step: int) -> tuple[Tensor, Tensor]:
    """Rows that count upwards from a random start."""
    starts = torch.randint(VOCABULARY, (ROWS, 1), generator=torch.Generator().manual_seed(step))
    text = (starts + torch.arange(LENGTH + 1)) % VOCABULARY
    return text[:, :-1], text[:, 1:]


class Trainer:
    def __init__(self, shape: tuple[int, int, int], model: nn.Module) -> None:
        mesh = hr.Mesh(shape, names=("pp", "dp", "tp"))
        hr.shard_module(model, mesh["tp"], PLAN)
        self.rows = slice(mesh["dp"].rank, None, mesh["dp"].size)
        self.pipe = hr.Pipeline(model, next_token_loss, mesh=mesh, microbatches=2)
        x, y = batch(0)
        self.pipe.prepare(x[self.rows], target=y[self.rows])
        self.optimizer = torch.optim.AdamW(self.pipe.parameters(), 3e-3)

    def step(self, x: Tensor, y: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.pipe.step(x[self.rows], target=y[self.rows])
        self.optimizer.step()
        return loss


def train(rank: int, start: nn.Module, steps: int, folder: Path) -> None:
    plain = copy.deepcopy(start)
    plain_optimizer = torch.optim.AdamW(plain.parameters(), 3e-3)
    trainer = Trainer((2, 2, 2), copy.deepcopy(start))
    for step in range(steps + 2):
        if step == steps:
            trainer.pipe.save(folder, trainer.optimizer)
            trainer = Trainer((2, 1, 4), copy.deepcopy(start))
            trainer.pipe.load(folder, trainer.optimizer)
        x, y = batch(step)
        loss = trainer.step(x, y)
        if rank > 0:
            continue
        plain_optimizer.zero_grad()
        expected = next_token_loss(plain(x), y)
        torch.autograd.backward(expected)
        plain_optimizer.step()
        mesh = "2 x 2 x 2" if step < steps else "2 x 1 x 4"
        print(f"step {step:2} on {mesh}  loss {loss:.5f}  plain {expected.detach():.5f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20, help="before it moves to another mesh")
    parser.add_argument("--checkpoint", type=Path, help="a folder that all ranks see")
    options = parser.parse_args()
    torch.manual_seed(0)
    run = partial(train, start=Gpt(), steps=options.steps)
    if "RANK" in os.environ:
        run(int(os.environ["RANK"]), folder=options.checkpoint or Path("train_3d"))
        return
    with tempfile.TemporaryDirectory() as scratch:
        hr.spawn(8, partial(run, folder=options.checkpoint or Path(scratch)))


if __name__ == "__main__":
    main()
