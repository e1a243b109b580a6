"""What the tests of sharded tensors share. Their ranks are the threads of `spawn`."""

import itertools

import torch

import headrace as hr
from headrace import Partial, Replicate, Shard

SHAPE = (3, 2)


def on_mesh(main, *args, shape=SHAPE):
    """Each rank's result of `main(mesh, *args)`."""
    names = ("dp", "tp", "sp")[: len(shape)]
    ranks = int(torch.tensor(shape).prod())
    return hr.spawn(ranks, lambda _: main(hr.Mesh(shape, names), *args))


def every_placement(dims, pending=True, axes=2):
    """All layouts of a tensor with that many dimensions."""
    choices = [Replicate(), *map(Shard, range(dims)), *[Partial()] * pending]
    return list(itertools.product(choices, repeat=axes))


def numbers(*shape, seed=0):
    """The same on every rank, whatever the other threads draw."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def spread(whole, mesh, placements):
    """`whole`, with no communication. Every term of a pending sum is a real one."""
    shard = whole.detach()
    for placement, index, ranks in zip(placements, mesh.coordinate, mesh.shape, strict=True):
        if isinstance(placement, Shard):
            size = shard.size(placement.dim)
            chunk = -(-size // ranks)
            start = min(size, chunk * index)
            shard = shard.narrow(placement.dim, start, min(chunk, size - start))
        elif isinstance(placement, Partial):
            shard = shard + (ranks - 1) if index == 0 else torch.full_like(shard, -1)
    sharded = hr.from_local(shard.clone(), mesh, placements, shape=whole.shape)
    return sharded.requires_grad_(whole.requires_grad)


def whole(tensor):
    return hr.full_tensor(tensor) if hr.is_sharded(tensor) else tensor


def assert_same(actual, expected, what=""):
    actual = whole(actual.detach())
    alike = actual.shape == expected.shape and actual.dtype == expected.dtype
    if not (alike and torch.allclose(actual, expected, rtol=1e-9, atol=1e-9, equal_nan=True)):
        raise AssertionError(f"{what}: got\n{actual}\nbut expected\n{expected}")


def collectives(function, *args):
    """The result, and the collectives that it took by name."""
    with hr.count_collectives() as count:
        result = function(*args)
    return result, {name: times for name, times in count.counts.items() if times}
