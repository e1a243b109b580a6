"""Headrace's side of sharding.py, under torchrun. The first rank prints one line of JSON."""

import json
import sys

import torch
from peer_sharding import microseconds
from workloads import SHARDED_OPS

import headrace as hr


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    mesh = hr.Mesh((2,))
    x, w = torch.randn(8, 8), torch.randn(8, 8)
    sharded = (
        hr.distribute_tensor(x, mesh, [hr.Shard(0)]),
        hr.distribute_tensor(w, mesh, [hr.Replicate()]),
    )
    rows = {}
    for name, op in SHARDED_OPS.items():
        if not torch.allclose(hr.full_tensor(op(*sharded)), op(x, w), atol=1e-5):
            sys.exit(f"{name}: the sharded result differs from the plain one.")
        rows[name] = {"plain": microseconds(op, x, w), "sharded": microseconds(op, *sharded)}
    if mesh.rank == 0:
        print(json.dumps(rows))


if __name__ == "__main__":
    main()
