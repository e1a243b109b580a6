"""Finds the weights that `weights=` names, and gives them a Hugging Face model's own names."""

import copy
import json
import os
import re
import warnings
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from headrace import _C
from headrace._buffers import rehearse
from headrace._pretrained import is_peft, is_pretrained

Stored = dict[str, _C.LazyTensor]
Name = str | os.PathLike[str]

_ADAPTER_CONFIG = "adapter_config.json"
_PEFT_PREFIX = "base_model.model."
_PEFT_INFIXES = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def convert_weights(model: Any, weights: Name) -> Stored | None:
    """As `checkpoint::Conversion`."""
    if Path(weights).name == ".metadata":
        stored = _distributed_checkpoint(Path(weights).parent)
        return stored if not is_pretrained(model) else _converted(model, stored) or stored
    if not (is_pretrained(model) or is_peft(model)):
        return None
    path = _fetched(weights)
    _adopt_generation_config(model.get_base_model() if is_peft(model) else model, path)
    if is_peft(model):
        stored = _for_peft(model, path)
    elif _C.is_checkpoint(path):
        stored = _C.stored_tensors(path)
        stored |= _converted(model, stored)
    else:
        stored = _converted(model, _opened(path))
    return stored | _new_tensors(model, stored, weights) if stored else None


def _fetched(name: Name) -> Path:
    """A text that names no file is a model on the hub."""
    if os.path.exists(name) or not isinstance(name, str) or not re.fullmatch(r"\w[\w./-]*", name):
        return Path(name)
    from huggingface_hub import snapshot_download

    try:
        for files in ("model*.safetensors", "adapter_model.safetensors", "pytorch_model*.bin"):
            folder = Path(snapshot_download(name, allow_patterns=[files, "*.json"]))
            if any(folder.glob(files)):
                break
    except Exception as error:  # of the network, the hub or the disk
        raise _C.ArgumentError(
            f'Pipeline: weights names "{name}", which does not exist here, and the hub says: '
            f"{error}\nPass a folder, or the name of a model that you may download."
        ) from error
    return folder


def _adopt_generation_config(model: Any, path: Path) -> None:
    """As `from_pretrained` does, unless the model has been given one."""
    own = getattr(model, "generation_config", None)
    if own is None or not (path / "generation_config.json").exists():
        return
    if own == type(own).from_model_config(model.config):
        model.generation_config = type(own).from_pretrained(path)


def _lazy(tensor: Tensor) -> _C.LazyTensor:
    return _C.LazyTensor(tensor.to("meta"), tensor.clone)


def _opened(path: Path) -> Stored:
    pickles = sorted(path.glob("pytorch_model*.bin"))
    if not pickles or any(path.glob("*.safetensors")):
        return _C.stored_tensors(path)
    try:
        states = [torch.load(each, "cpu", weights_only=True, mmap=True) for each in pickles]
        return {name: _lazy(tensor) for state in states for name, tensor in state.items()}
    except Exception as error:  # unpickling raises many kinds
        raise _C.ArgumentError(
            f"Pipeline: {pickles[0]} cannot be read as plain tensors ({error}). Convert it to "
            "safetensors first."
        ) from error


def _distributed_checkpoint(folder: Path) -> Stored:
    import torch.distributed.checkpoint as dcp

    def read(name: str, outline: Tensor) -> Tensor:
        state = {name: torch.empty_like(outline, device="cpu")}
        dcp.load(state, checkpoint_id=folder, no_dist=True)  # type: ignore[attr-defined]
        return state[name]

    try:
        entries = dcp.filesystem.FileSystemReader(folder).read_metadata().state_dict_metadata
    except Exception as error:  # unpickling raises many kinds
        raise _C.ArgumentError(
            f"Pipeline: {folder} cannot be read as a distributed checkpoint ({error!r}). Pass the "
            ".metadata file of one."
        ) from error
    outlines = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
        for name, entry in entries.items()
        if isinstance(entry, dcp.metadata.TensorStorageMetadata)
    }
    stored = {n: _C.LazyTensor(each, partial(read, n, each)) for n, each in outlines.items()}
    # PyTorch's own recipes nest the model's state.
    nested = {
        n.removeprefix("app.model."): t for n, t in stored.items() if n.startswith("app.model.")
    }
    return nested or stored


def _converted(model: Any, stored: Stored, names: set[str] | None = None) -> Stored:
    """By Transformers' tables. `names` are those that the model had before PEFT changed it."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    known = dict.fromkeys(names or model.state_dict(keep_vars=True), True)
    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    found: Stored = {}
    sources: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(stored, key=loading.dot_natural_key):
        for tables in ((renamings, converters), ([], [])):
            name, pattern = loading.rename_source_key(key, *tables, model.base_model_prefix, known)
            if name in known:
                if pattern is None:
                    found[name] = stored[key]
                else:
                    sources.setdefault(name, []).append((key, pattern))
                break

    def convert(name: str, get: Callable[[_C.LazyTensor], Tensor]) -> dict[str, Tensor]:
        converter: Any = copy.deepcopy(by_pattern[sources[name][0][1]])
        for key, pattern in sources[name]:
            converter.add_tensor(name, key, pattern, partial(get, stored[key]))
        try:
            results = converter.convert(name, model=model, config=model.config)
        except (RuntimeError, KeyError, ValueError) as error:
            raise _C.ArgumentError(
                f'Pipeline: "{sources[name][0][0]}" and its like do not make up "{name}": {error}\n'
                "Pass the weights of this model."
            ) from error
        return {key: each[0] if isinstance(each, list) else each for key, each in results.items()}

    def read(name: str, result: str) -> Tensor:
        return convert(name, _C.LazyTensor.read)[result]

    for name in sources:
        for result, outline in convert(name, lambda each: each.outline).items():
            found[result] = _C.LazyTensor(outline, partial(read, name, result))
    return found


def _for_peft(model: Any, path: Path) -> Stored:
    """From the weights of its base, or from an adapter's folder, which names that base."""
    names = list(model.state_dict(keep_vars=True))
    adapter: Stored = {}
    if (path / _ADAPTER_CONFIG).exists():
        adapter = _C.stored_tensors(path)
        config = json.loads((path / _ADAPTER_CONFIG).read_bytes())
        path = _fetched(config.get("base_model_name_or_path") or model.name_or_path)
    stored = _opened(path)
    if _C.is_checkpoint(path) and stored.keys() >= set(names):
        return stored
    prefix = _PEFT_PREFIX if names[0].startswith(_PEFT_PREFIX) else "base_model."
    plain = {name: _PEFT_INFIXES.sub("", name.removeprefix(prefix)) for name in names}
    base = _converted(model.get_base_model(), stored, set(plain.values()))
    found = {name: base[plain[name]] for name in names if plain[name] in base}
    infix = re.compile(rf"(\.modules_to_save)?\.{re.escape(model.active_adapter)}(?=\.|$)")
    own = {infix.sub("", name): name for name in names}
    if unknown := adapter.keys() - own.keys():
        raise _C.ArgumentError(
            f'Pipeline: the adapter has "{min(unknown)}", which the model lacks. Wrap the model '
            "with that adapter's config."
        )
    return found | {own[key]: tensor for key, tensor in adapter.items()}


def _unsaved(model: Any) -> Any:
    """The names of weights that never change, such as sinusoids."""
    return getattr(model, "_keys_to_ignore_on_save", None) or ()


def _initializers(model: Any) -> Iterator[tuple[nn.Module, Callable[[nn.Module], Any]]]:
    """For the modules that may be new: plain LoRA layers, and those outside the model's layers."""
    base = model.get_base_model() if is_peft(model) else model
    for name, module in base.named_modules():
        if hasattr(module, "reset_lora_parameters"):
            for adapter, config in getattr(model, "peft_config", {}).items():
                how = getattr(config, "init_lora_weights", None)
                if how in (True, "gaussian"):
                    yield module, partial(_reset_lora, adapter=adapter, how=how)
        elif f"{name}.weight" in _unsaved(base) or (
            name and module._parameters and not re.search(r"\.\d+\.|lora_|embed", f".{name}.")
        ):
            yield module, base._init_weights


def _reset_lora(layer: Any, adapter: str, how: Any) -> None:
    layer.reset_lora_parameters(adapter, how)


def _initial_value(
    module: nn.Module, initialize: Callable[[nn.Module], Any], tensor: Tensor, seed: int
) -> Tensor:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        return rehearse(module, initialize, {id(tensor)}, torch.nan)[id(tensor)].detach()


def _new_tensors(model: Any, stored: Stored, weights: Name) -> Stored:
    """Initializes a new head or adapter that is on the meta device, as its library would."""
    named = list(model.named_parameters(remove_duplicate=False))
    given = {id(each) for name, each in named if name in stored}
    missing = {id(p): n for n, p in named if p.is_meta and id(p) not in given}
    made: Stored = {}
    for module, initialize in _initializers(model) if missing else ():
        for tensor in module.parameters():
            if (name := missing.get(id(tensor))) is None:
                continue
            # PEFT's copy of a head begins as that head.
            seed = (torch.initial_seed() + zlib.crc32(_PEFT_INFIXES.sub("", name).encode())) % 2**63
            value = _initial_value(module, initialize, tensor, seed)
            if not value.isnan().any():
                made[name] = _lazy(value)
    unsaved = tuple(_unsaved(model))
    if heads := [name for name in made if "lora_" not in name and not name.endswith(unsaved)]:
        warnings.warn(
            f"The weights at {weights} lack {', '.join(heads)}. Those are newly initialized.",
            stacklevel=2,
        )
    return made
