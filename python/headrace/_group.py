"""Finds the ranks that this program runs on."""

import atexit
import os
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from headrace import _C

Result = TypeVar("Result")

_groups: weakref.WeakKeyDictionary[Any, _C.Group] = weakref.WeakKeyDictionary()


def spawn(ranks: int, main: Callable[[int], Result]) -> list[Result]:
    """Runs `main(rank)` on that many threads, with all of them as its world, and lists the results.

    If a rank raises, those that wait for it raise `RankError`, and `spawn` raises the original.
    """
    return _C.spawn(ranks, main)


def as_group(group: Any, *, ordered: bool = False) -> _C.Group:
    """Our group for one of ours or of `torch.distributed`.

    `ordered`, on the first call for a group, drives even Gloo as NCCL must be driven.
    """
    if isinstance(group, _C.Group):
        return group
    if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
        raise _C.ArgumentError(
            "`group` must be a torch.distributed ProcessGroup that holds this rank, "
            f"not {type(group).__name__}."
        )
    if group not in _groups:
        has_gloo = "gloo" in dist.get_backend_config(group)
        companion = _companion(group) if ordered or not has_gloo else None
        _groups[group] = _C.c10d_group(
            group, companion, dist.get_process_group_ranks(group), ordered
        )
    return _groups[group]


def world() -> _C.Group | None:
    """The ranks of `spawn`, else of `torch.distributed`, else of the launcher, else nothing."""
    if spawned := _C.spawned_group():
        return spawned
    if not dist.is_available():
        return _C.launched_group()
    if not dist.is_initialized() and os.environ.get("RANK") and os.environ.get("WORLD_SIZE"):
        _join_torchrun()
    return as_group(dist.group.WORLD) if dist.is_initialized() else _C.launched_group()


def _join_torchrun() -> None:
    backend = "gloo"
    # NCCL refuses two ranks on one GPU.
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    has_own_gpu = "LOCAL_RANK" in os.environ and torch.cuda.device_count() >= ranks_here
    if has_own_gpu and dist.is_nccl_available():
        backend = f"cpu:gloo,cuda:{_pairwise_nccl()}"
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    try:
        dist.init_process_group(backend)
    except (ValueError, RuntimeError) as error:
        raise _C.Error(
            f"RANK and WORLD_SIZE are set, but the other ranks cannot be joined: {error}\n"
            "Launch with torchrun, or unset both to run alone."
        ) from error


def _pairwise_nccl() -> str:
    """The name of the NCCL backend that gives each pair of ranks a stream of its own."""
    if not hasattr(dist, "ProcessGroupNCCL2"):
        return "nccl"
    return "nccl-lazy" if dist.ProcessGroupNCCL is dist.ProcessGroupNCCL2 else "nccl-legacy"


def _companion(group: Any) -> Any:
    """A Gloo backend over the same ranks, for alarms and roll calls."""
    if not dist.is_gloo_available() or dist.get_backend(group) == "mpi":  # which has no store
        return None
    store = torch._C._distributed_c10d.PrefixStore("headrace", group.get_group_store())
    return dist.ProcessGroupGloo(
        store, group.rank(), group.size(), dist.constants.default_pg_timeout
    )


@atexit.register
def _leave() -> None:
    """While Python still runs, since the messages under way hold its tensors."""
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    _C.leave_worlds("".join(traceback.format_exception_only(error)).strip() if error else None)
