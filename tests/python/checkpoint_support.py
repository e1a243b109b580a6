"""A model with every kind of state, and exact comparisons of all that a checkpoint restores."""

import copy
import json
import zlib

import torch
from torch import nn

INDEX = "headrace.index.json"


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        self.norm = nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 5)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.tensor(0.5), persistent=False)

    def forward(self, tokens):
        return (self.head(self.norm(self.embed(tokens))) * self.scale).square().mean()


def batch():
    return torch.randint(5, (8,))


def stepped(model, optimizer, count=1):
    def closure():
        optimizer.zero_grad()
        loss = model(batch())
        loss.backward()
        return loss

    for _ in range(count):
        optimizer.step(closure)
    return optimizer


def snapshot(model, optimizer):
    return copy.deepcopy((model.state_dict(), optimizer.state_dict(), torch.get_rng_state()))


def assert_equal(actual, expected, where=""):
    assert type(actual) is type(expected), where
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_equal(actual[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, (list, tuple)):
        assert_equal(dict(enumerate(actual)), dict(enumerate(expected)), where)
    elif isinstance(expected, torch.Tensor):
        assert actual.dtype == expected.dtype, where
        assert torch.equal(actual, expected), where
    else:
        assert actual == expected, where


def index_of(folder):
    return json.loads((folder / INDEX).read_text())


def write_index(folder, index):
    """With the right checksum, as another program that follows the docs would."""
    body = json.dumps({key: index[key] for key in index if key != "crc32"})[:-1]
    (folder / INDEX).write_text(f'{body},\n "crc32": {zlib.crc32(body.encode())}\n}}\n')
