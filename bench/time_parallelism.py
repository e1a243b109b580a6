"""Prints as JSON the seconds a step of replicas and of sharded weights, ours and PyTorch's."""

import json
import sys
from collections.abc import Callable
from functools import partial

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)
from workloads import pipeline_workload

import headrace as hr
from contenders import Contender, check
from time_steps import median_seconds

# The dimension of each layer's weight that is sharded. Each side's better plan counts.
PLANS = {"feed-forward": {"up": 0, "down": 1}, "all": {"up": 0, "down": 1, "qkv": 0, "out": 1}}


def after_zero_grad(model: nn.Module, step: Callable[[], object]) -> Contender:
    def both() -> None:
        model.zero_grad()
        step()

    return Contender(both)


def own_rows() -> slice:
    return slice(dist.get_rank(), None, 2)


def ours(workload: str, axis: str, plan: dict[str, int]) -> Contender:
    work, mesh = pipeline_workload(workload), hr.Mesh((1, 2), names=("pp", axis))
    model, rows = work.model(), own_rows() if axis == "dp" else slice(None)
    if plan:
        placements = {f"*.{name}.weight": [hr.Shard(dim)] for name, dim in plan.items()}
        placements |= {f"*.{name}.bias": [hr.Shard(0)] for name, dim in plan.items() if dim == 0}
        hr.shard_module(model, mesh[axis], placements)
    pipe = hr.Pipeline(model, work.loss_fn, mesh=mesh)
    step = partial(pipe.step, work.x[rows], target=work.target[rows])
    check(workload, pipe, step())
    return after_zero_grad(model, step)


def distributed_data_parallel(workload: str) -> Contender:
    work = pipeline_workload(workload)
    model = nn.parallel.DistributedDataParallel(work.model(), gradient_as_bucket_view=True)
    x, target = work.x[own_rows()], work.target[own_rows()]
    return after_zero_grad(model, lambda: work.loss_fn(model(x), target).backward())


def dtensor(workload: str, plan: dict[str, int]) -> Contender:
    work, mesh = pipeline_workload(workload), init_device_mesh("cpu", (2,))
    model = work.model()
    styles: dict[str, Callable[[], ParallelStyle]] = {
        "up": ColwiseParallel,
        "down": RowwiseParallel,
        "qkv": partial(ColwiseParallel, output_layouts=Replicate()),
        "out": partial(RowwiseParallel, input_layouts=Replicate()),
    }
    for block in [each for each in model.modules() if hasattr(each, "qkv")]:
        parallelize_module(block, mesh, {name: styles[name]() for name in plan})
    return after_zero_grad(model, lambda: work.loss_fn(model(work.x), work.target).backward())


def main() -> None:
    workload = sys.argv[1]
    dist.init_process_group("gloo")
    contenders = {
        "replicas, Headrace": ours(workload, "dp", {}),
        "replicas, DistributedDataParallel": distributed_data_parallel(workload),
    }
    for name, plan in PLANS.items():
        contenders[f"sharded, Headrace, {name}"] = ours(workload, "tp", plan)
        contenders[f"sharded, DTensor, {name}"] = dtensor(workload, plan)
    seconds = median_seconds(contenders)
    if dist.get_rank() == 0:
        print(json.dumps(seconds))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
