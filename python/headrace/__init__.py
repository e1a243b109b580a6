"""Headrace trains an unmodified PyTorch model as a pipeline, with the same gradients."""

import torch as _torch  # loads the libraries that the extension links to

from headrace import _C
from headrace._backward import stage_backward, stage_backward_input, stage_backward_weight
from headrace._C import (
    Action,
    ArgumentError,
    CaptureError,
    CompileReport,
    Error,
    Mesh,
    Namespace,
    Pass,
    PassReport,
    Plan,
    RankError,
    Schedule,
    SkipError,
    StagePlan,
    is_checkpoint,
    make_schedule,
)
from headrace._checkpoint import load
from headrace._compile import CompiledFunction, CompiledModule, compile
from headrace._group import spawn
from headrace._pipeline import Pipeline, pipe_split
from headrace._skip import inspect_skip_layout, pop, skippable, stash, verify_skippables
from headrace._weights import meta_parameters

if _torch.__version__.partition("+")[0] != _C.torch_version:
    raise ImportError(
        f"Headrace was built for PyTorch {_C.torch_version}, but {_torch.__version__} is "
        "installed. Rebuild it: pip install --force-reinstall --no-deps --no-build-isolation ."
    )

__version__ = _C.version
__all__ = [
    "Action",
    "ArgumentError",
    "CaptureError",
    "CompileReport",
    "CompiledFunction",
    "CompiledModule",
    "Error",
    "Mesh",
    "Namespace",
    "Pass",
    "PassReport",
    "Pipeline",
    "Plan",
    "RankError",
    "Schedule",
    "SkipError",
    "StagePlan",
    "compile",
    "inspect_skip_layout",
    "is_checkpoint",
    "load",
    "make_schedule",
    "meta_parameters",
    "pipe_split",
    "pop",
    "skippable",
    "spawn",
    "stage_backward",
    "stage_backward_input",
    "stage_backward_weight",
    "stash",
    "verify_skippables",
]
