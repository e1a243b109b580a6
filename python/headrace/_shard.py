"""The Python face of sharded tensors. docs/reference-sharding.md describes them."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from headrace import _C
from headrace._C import FactorShard, Mesh, Partial, Replicate, Shard
from headrace._call import Call, Subject
from headrace._options import as_arguments
from headrace._sharded_methods import teach_tensors
from headrace._signature import signature_of

Placement: TypeAlias = Replicate | Shard | Partial | FactorShard
Module = TypeVar("Module", bound=nn.Module)


def distribute_tensor(tensor: Tensor, mesh: Mesh, placements: Sequence[Placement]) -> Tensor:
    """A sharded copy of the first rank's values. A leaf that requires grad gives a new one."""
    teach_tensors()
    return _C.distribute_tensor(tensor, mesh, _checked("distribute_tensor", placements))


def from_local(
    local: Tensor, mesh: Mesh, placements: Sequence[Placement], shape: Sequence[int] | None = None
) -> Tensor:
    """The sharded tensor of which `local` is this rank's shard.

    The ranks compare their shapes, unless the whole `shape` is given.
    """
    teach_tensors()
    return _C.from_local(local, mesh, _checked("from_local", placements), shape)


def to_local(tensor: Tensor, grad_placements: Sequence[Placement] | None = None) -> Tensor:
    """This rank's shard, over the same memory.

    Its gradient is taken to be laid out as the tensor is, or as `grad_placements` say.
    """
    given = None if grad_placements is None else _checked("to_local", grad_placements)
    return _C.to_local(tensor, given)


def full_tensor(tensor: Tensor) -> Tensor:
    """A plain copy of the whole, on every rank."""
    return _C.full_tensor(tensor)


def redistribute(tensor: Tensor, placements: Sequence[Placement]) -> Tensor:
    """The tensor itself if it has those placements, and else a copy that has."""
    return _C.redistribute(tensor, _checked("redistribute", placements))


def placements(tensor: Tensor) -> tuple[Placement, ...]:
    """One for each axis of the tensor's mesh."""
    return tuple(_C.placements(tensor))


def shard_module(
    module: Module,
    mesh: Mesh,
    plan: Mapping[str, Sequence[Placement]] | str,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Module:
    """Distributes the parameters and buffers in place, and returns the module.

    `plan` maps patterns of their names, in which `*` is any text, to placements. The others are
    replicated. A pattern that matches nothing is an error. "auto" shards the large weights with
    the least communication, which it finds from one call on `args` and `kwargs`.
    """
    teach_tensors()
    if isinstance(plan, str):
        plan = _find_sharding(module, mesh, plan, args, kwargs)
    named = itertools.chain(
        module.named_parameters(remove_duplicate=False),
        module.named_buffers(remove_duplicate=False),
    )
    patterns = [(pattern, _checked("shard_module", each)) for pattern, each in plan.items()]
    _C.shard_tensors(list(named), mesh, patterns)
    parameter = next(module.parameters(), None)
    for each in module.modules():
        if isinstance(each, nn.modules.dropout._DropoutNd):
            each.register_forward_pre_hook(functools.partial(_replicate_input, mesh, parameter))
    return module


def _find_sharding(
    module: nn.Module, mesh: Mesh, plan: str, args: Any, kwargs: Any
) -> dict[str, list[Placement]]:
    args, kwargs = as_arguments("shard_module", args, kwargs) if plan == "auto" else ((), {})
    subject = Subject(module, None, {}, {}, is_static=False, per_microbatch=False)
    positional = signature_of(module).by_name(args)
    call = Call("shard_module", subject, positional, kwargs, None, lambda output, _: output)
    with call.undone():
        return dict(_C.find_sharding(call, mesh, plan))


def _replicate_input(
    mesh: Mesh, parameter: Tensor | None, dropout: nn.Module, args: tuple[Any, ...]
) -> Tensor | None:
    """On a plain tensor, each rank would draw a mask of its own."""
    if not dropout.training or len(args) != 1 or _C.is_sharded(args[0]):
        return None
    if parameter is not None:  # a pipeline shows it without the replicas' axis
        if not _C.is_sharded(parameter):
            return None
        mesh = _C.mesh_of(parameter)
    return from_local(args[0], mesh, [Replicate()] * len(mesh.shape), shape=args[0].shape)


def register_rule(op: Any, rule: str, whole: str = "") -> None:
    """Gives an operator a rule such as "ik,kj->ij", with a term for each tensor.

    `op` is one of `torch.ops`, a `torch.library.custom_op` or "namespace::name". A letter that a
    result lacks is summed over, unless it is among `whole`, which are never cut.
    """
    op = getattr(op, "_opoverload", op)
    name = op._name if isinstance(op, torch._ops.OpOverload) else op
    name = op._qualified_op_name if isinstance(op, torch._ops.OpOverloadPacket) else name
    if not isinstance(name, str):
        raise TypeError(f'register_rule: op is {op!r}. Pass an operator or "namespace::name".')
    _C.register_rule(name, rule, whole)


@contextmanager
def count_collectives() -> Iterator[_C.CollectiveCount]:
    """Counts this rank's collectives within the block: `.total`, and `.counts` by name."""
    count = _C.CollectiveCount()
    try:
        yield count
    finally:
        count.stop()


def _checked(caller: str, given: Any) -> list[Placement]:
    if isinstance(given, Sequence) and all(isinstance(each, Placement) for each in given):
        return list(given)
    raise TypeError(
        f"{caller}: placements is {given!r}. Pass a list with a Shard, Replicate or Partial of "
        "Headrace's for each axis of the mesh."
    )
