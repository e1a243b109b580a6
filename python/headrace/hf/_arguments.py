"""Refuses by name what a trainer cannot honour on a pipeline."""

from collections.abc import Mapping
from typing import Any

from headrace import _C

_OWN_KERNELS = "Headrace compiles the model itself"
_OWN_LAYOUT = 'Headrace lays the model out itself, as with pipeline={"fully_shard": True}'
_FULL_EVAL = "the weights keep their dtype. bf16 and fp16 apply to evaluation too"
_REFUSED = {
    "deepspeed": _OWN_LAYOUT,
    "fsdp": _OWN_LAYOUT,
    "parallelism_config": _OWN_LAYOUT,
    "torch_compile": _OWN_KERNELS,
    "use_liger_kernel": _OWN_KERNELS,
    "auto_find_batch_size": 'a plan keeps to pipeline={"memory_limit": ...} by itself',
    "activation_offloading": 'a plan keeps to pipeline={"memory_limit": ...} by itself',
    "bf16_full_eval": _FULL_EVAL,
    "fp16_full_eval": _FULL_EVAL,
    "debug": "the model's code sees no values",
    "save_on_each_node": "all ranks save to one folder",
    "enable_jit_checkpoint": "all ranks must save at the same step",
}
_REFUSED_OPTIONS = {
    "static": "the trainer's code must run in each step",
    "per_microbatch": "the result would not be that of transformers.Trainer",
    "deferred_batch_norm": "the result would not be that of transformers.Trainer",
}


def _refuse(name: str, reason: str) -> None:
    raise _C.ArgumentError(f"Trainer: {name} is not supported, since {reason}. Leave it out.")


def check_arguments(args: Any, options: Any) -> None:
    for name, reason in _REFUSED.items():
        if getattr(args, name, None):
            _refuse(name, reason)
    optim = getattr(args.optim, "value", args.optim)
    if "lomo" in optim or "layerwise" in optim:
        _refuse(f'optim="{optim}"', "it updates the weights during the backward pass")
    if args.accelerator_config.dispatch_batches:
        _refuse("dispatch_batches", "each rank loads its own batches")
    if not isinstance(options, Mapping):
        raise TypeError(f"Trainer: pipeline is {options!r}. Pass a dict of Pipeline's options.")
    for name, reason in _REFUSED_OPTIONS.items():
        if options.get(name):
            _refuse(f'pipeline["{name}"]', reason)
    if not options.get("compile", True):
        _refuse('pipeline["compile"]=False', "eager stages need a Sequential")
