"""Data parallelism around a stage's module: what the runtime does in its place, or refuses."""

from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from headrace import ArgumentError

# By name, since their modules are slow to import.
_SHARDING_WRAPPERS = {"FSDPModule", "FullyShardedDataParallel"}
_DDP_EXTRAS = {
    "_comm_hooks": "a communication hook",
    "mixed_precision": "mixed_precision",
    "_delay_all_reduce_params": "delay_all_reduce_named_params",
    "_forward_hooks": "a forward hook",
    "_forward_pre_hooks": "a forward pre-hook",
}


def unwrapped(module: nn.Module) -> nn.Module:
    """The runtime averages the gradients itself, so DDP's own code does not run."""
    inner: nn.Module = module.module if isinstance(module, DistributedDataParallel) else module
    return inner


def replica_group(module: nn.Module) -> Any:
    """None unless it is wrapped in DDP."""
    return module.process_group if isinstance(module, DistributedDataParallel) else None


def replicated_parameters(module: nn.Module) -> dict[str, Tensor]:
    if not isinstance(module, DistributedDataParallel):
        return {}
    return {
        name: parameter
        for name, parameter in module.module.named_parameters()
        if parameter.requires_grad and name not in module.parameters_to_ignore
    }


def check_wrappers(module: nn.Module, index: int) -> None:
    if isinstance(module, DistributedDataParallel):
        for attribute, extra in _DDP_EXTRAS.items():
            if getattr(module, attribute, None):
                raise ArgumentError(
                    f"Stage {index}: its DistributedDataParallel has {extra}, which would have no "
                    "effect, since Headrace averages the gradients itself. Leave it out."
                )
    for kind in {type(each) for each in unwrapped(module).modules()}:
        names = {base.__name__ for base in kind.__mro__}
        if names & _SHARDING_WRAPPERS or names & {"DistributedDataParallel", "DDP"}:
            raise ArgumentError(
                f"Stage {index} holds a {kind.__name__}, whose hooks would not see the stage's "
                "gradients. For replicas, wrap the stage's whole module in one "
                "DistributedDataParallel."
            )
