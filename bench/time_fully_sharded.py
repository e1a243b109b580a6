"""Prints as JSON the seconds of a fully sharded step, ours and FSDP2's, which take turns.

Given a contender after the workload, it prints that one's peak memory in MB.
"""

import json
import os
import resource
import sys
from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.distributed as dist
from real_step import batch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from workloads import pipeline_workload

import headrace as hr
from contenders import Contender
from time_parallelism import after_zero_grad, own_rows
from time_steps import median_seconds
from tracing import llama


def with_fsdp2(model: nn.Module, layers: Iterable[nn.Module], dtype: torch.dtype) -> None:
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    mesh = init_device_mesh("cpu", (2,))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)


def gpt(is_ours: bool) -> Contender:
    work = pipeline_workload("gpt")
    model, x, target = work.model(), work.x[own_rows()], work.target[own_rows()]
    if is_ours:
        pipe = hr.Pipeline(model, work.loss_fn, fully_shard=True)
        return after_zero_grad(model, partial(pipe.step, x, target=target))
    with_fsdp2(model, model, torch.float32)
    return after_zero_grad(model, lambda: work.loss_fn(model(x), target).backward())


def fine_tuning(is_ours: bool) -> Contender:
    """The step of real_step.py in bfloat16, with clipping and AdamW."""
    torch.manual_seed(0)
    model = llama(576, 1536, 30, 9, 3, 49152)
    data = {name: each[own_rows()] for name, each in batch(8, 256, False).items()}
    clip: Callable[[float], object]
    if is_ours:
        pipe = hr.Pipeline(model, fully_shard=True)
        compute = torch.autocast("cpu", torch.bfloat16)(partial(pipe.step, **data))
        clip = pipe.clip_grad_norm
    else:
        with_fsdp2(model, model.model.layers, torch.bfloat16)
        compute = lambda: model(**data).loss.backward()  # noqa: E731
        clip = partial(nn.utils.clip_grad_norm_, list(model.parameters()))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        compute()
        clip(1.0)
        optimizer.step()

    return after_zero_grad(model, step)


def main(workload: str, name: str | None = None) -> None:
    dist.init_process_group("gloo")
    torch.set_num_threads(1)
    make = {"gpt": gpt, "llama": fine_tuning}[workload]
    if name is None:
        contenders = {"headrace": make(True), "fsdp2": make(False)}
        result: object = median_seconds(contenders, 9 if workload == "gpt" else 5)
    else:
        contender = make(name == "headrace")
        for _ in range(2):  # the second has the optimizer's state
            contender.step()
        peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        result = peak.item()
    if dist.get_rank() == 0:
        print(json.dumps(result), flush=True)
    dist.barrier()
    os._exit(0)  # with FSDP2's model alive, Python's own exit sometimes aborts


if __name__ == "__main__":
    main(*sys.argv[1:])
