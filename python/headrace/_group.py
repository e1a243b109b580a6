"""Finds the ranks that this program runs on."""

import atexit
import hashlib
import os
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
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
        make = _subgroup_maker(group)
        needs_companion = ordered or "gloo" not in dist.get_backend_config(group)
        companion = make("gloo", range(group.size())) if needs_companion else None
        names = dist.get_process_group_ranks(group)
        _groups[group] = _C.c10d_group(group, companion, names, ordered, make)
    return _groups[group]


def fake_group(group: Any) -> Any:
    """That group of `torch.distributed`, or else the default one, if its backend is "fake"."""
    if not dist.is_available() or (group is None and _C.spawned_group()):
        return None
    group = dist.group.WORLD if group is None else group
    is_fake = isinstance(group, dist.ProcessGroup) and dist.get_backend(group) == "fake"
    return group if is_fake else None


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
    from torch._C._distributed_c10d import PrefixStore
    from torch.distributed.rendezvous import rendezvous

    backend = "gloo"
    # NCCL refuses two ranks on one GPU.
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    has_own_gpu = "LOCAL_RANK" in os.environ and torch.cuda.device_count() >= ranks_here
    if has_own_gpu and dist.is_nccl_available():
        backend = "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    try:
        store, rank, size = next(rendezvous("env://"))
        # torchrun's store still holds the addresses of the attempt before.
        attempt = PrefixStore(f"attempt {os.getenv('TORCHELASTIC_RESTART_COUNT', '0')}", store)
        dist.init_process_group(backend, store=attempt, rank=rank, world_size=size)
    except (ValueError, RuntimeError) as error:
        raise _C.Error(
            f"RANK and WORLD_SIZE are set, but the other ranks cannot be joined: {error}\n"
            "Launch with torchrun, or unset both to run alone."
        ) from error


def _subgroup_maker(group: Any) -> Callable[[str, Sequence[int]], Any]:
    """Makes a backend of that name over some of the group's ranks, which alone need to call it."""
    from torch._C._distributed_c10d import PrefixStore

    name = dist.get_backend(group)
    store = None if name in ("mpi", "fake") else group.get_group_store()  # they have none
    own, made = group.rank(), Counter[str]()

    def make(backend: str, ranks: Sequence[int]) -> Any:
        kind = {"gloo": "ProcessGroupGloo", "nccl": "ProcessGroupNCCL"}.get(backend, "")
        if store is None or not hasattr(dist, kind):
            return None
        key = f"headrace {backend} {hashlib.sha256(repr(list(ranks)).encode()).hexdigest()}"
        made[key] += 1
        keys = PrefixStore(f"{key} {made[key]}", store)
        return getattr(dist, kind)(keys, ranks.index(own), len(ranks))

    return make


@atexit.register
def _leave() -> None:
    """While Python still runs, since the messages under way hold its tensors."""
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    _C.leave_worlds("".join(traceback.format_exception_only(error)).strip() if error else None)
