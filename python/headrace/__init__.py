"""Headrace trains an unmodified PyTorch model as a pipeline, with the same gradients."""

from headrace import _torch_release  # noqa: F401

# isort: split
from headrace import _C, views
from headrace._backward import stage_backward, stage_backward_input, stage_backward_weight
from headrace._C import (
    Action,
    ArgumentError,
    CaptureError,
    Cluster,
    CollectiveCount,
    CompileReport,
    Error,
    FactorShard,
    LayoutChoice,
    Link,
    MemoryUse,
    Mesh,
    Namespace,
    Partial,
    Pass,
    PassReport,
    Plan,
    RankError,
    Replicate,
    Schedule,
    Shard,
    SkipError,
    StagePlan,
    is_checkpoint,
    is_sharded,
    local_ranges,
    make_schedule,
    mesh_of,
)
from headrace._checkpoint import load
from headrace._compile import CompiledFunction, CompiledModule, compile
from headrace._dry_run import dry_run
from headrace._group import spawn
from headrace._meta import meta_parameters
from headrace._pipeline import Pipeline, pipe_split
from headrace._shard import (
    count_collectives,
    distribute_tensor,
    from_local,
    full_tensor,
    placements,
    redistribute,
    register_rule,
    shard_module,
    to_local,
)
from headrace._skip import inspect_skip_layout, pop, skippable, stash, verify_skippables

__version__ = _C.version
__all__ = [
    "Action",
    "ArgumentError",
    "CaptureError",
    "Cluster",
    "CollectiveCount",
    "CompileReport",
    "CompiledFunction",
    "CompiledModule",
    "Error",
    "FactorShard",
    "LayoutChoice",
    "Link",
    "MemoryUse",
    "Mesh",
    "Namespace",
    "Partial",
    "Pass",
    "PassReport",
    "Pipeline",
    "Plan",
    "RankError",
    "Replicate",
    "Schedule",
    "Shard",
    "SkipError",
    "StagePlan",
    "compile",
    "count_collectives",
    "distribute_tensor",
    "dry_run",
    "from_local",
    "full_tensor",
    "inspect_skip_layout",
    "is_checkpoint",
    "is_sharded",
    "load",
    "local_ranges",
    "make_schedule",
    "mesh_of",
    "meta_parameters",
    "pipe_split",
    "placements",
    "pop",
    "redistribute",
    "register_rule",
    "shard_module",
    "skippable",
    "spawn",
    "stage_backward",
    "stage_backward_input",
    "stage_backward_weight",
    "stash",
    "to_local",
    "verify_skippables",
    "views",
]
