"""Writes a trained model as its own library would, from parts that an engine gathers in turn."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from headrace import _C
from headrace._checkpoint import named_tensors
from headrace._extras import extra_states
from headrace._pretrained import config_files, is_peft, is_pretrained

Tensors = dict[str, Tensor]
SHARD_BYTES = 5_000_000_000


def _outline(tensors: Tensors) -> Tensors:
    return {
        name: torch.empty(each.shape, dtype=each.dtype, device="meta")
        for name, each in tensors.items()
    }


def why_not_exported(model: nn.Module) -> str | None:
    if extras := extra_states(model, ""):
        name = next(iter(extras))
        return f'safetensors files cannot hold "{name}". Keep it in a buffer, or call save.'
    if getattr(model, "_hf_peft_config_loaded", False):
        return (
            "the model got its adapters from add_adapter or load_adapter. Wrap it with "
            "peft.get_peft_model, or call its save_pretrained inside gathered()."
        )
    return None


class Export:
    """One rank is shown each of `parts`, in order. The last is empty."""

    def __init__(self, caller: str, folder: Path, model: Any) -> None:
        self._caller, self._folder, self._model = caller, folder, model
        if reason := why_not_exported(model):
            raise _C.ArgumentError(f"{caller}: {reason}")
        self._state = dict(named_tensors(caller, model))
        self._adapter: Tensors = {}
        self._writer: _C.ExportWriter | None = None
        self._convert: Callable[[Tensors], Tensors] = lambda tensors: tensors
        self._parts = [{name: tensor} for name, tensor in self._state.items()]
        if is_peft(model):
            self._parts = [_adapter_of(model, self._state)]
        elif is_pretrained(model):
            from transformers.core_model_loading import revert_weight_conversion

            self._convert = lambda tensors: revert_weight_conversion(model, tensors)
            self._parts = _by_block(_without_ties(model, self._state))
        self.parts = [list(each.items()) for each in (*self._parts, {})]

    def visit(self, index: int, tensors: Tensors) -> None:
        if is_peft(self._model):
            self._adapter |= {name: each.to("cpu", copy=True) for name, each in tensors.items()}
            if index == len(self._parts):
                state = _outline(self._state) | self._adapter
                with _encoding_prompts(self._model, state):
                    self._model.save_pretrained(self._folder, state_dict=state)
            return
        if self._writer is None:
            outline = [
                each for part in self._parts for each in self._convert(_outline(part)).items()
            ]
            self._writer = _C.ExportWriter(self._caller, self._folder, outline, SHARD_BYTES)
        for name, tensor in self._convert(tensors).items():
            self._writer.write(name, tensor)
        if index == len(self._parts):
            self._writer.commit()
            if is_pretrained(self._model):
                self._write_configs()

    def close(self) -> None:
        """Removes what has not been committed."""
        self._writer = None

    def _write_configs(self) -> None:
        from transformers.dynamic_module_utils import custom_object_save

        if self._model.is_remote_code():
            custom_object_save(self._model, self._folder, config=self._model.config)
        for name, text in config_files(self._model).items():
            (self._folder / name).write_text(text, encoding="utf-8")


def _encoding_prompts(model: Any, state: Tensors) -> AbstractContextManager[Any]:
    """PEFT runs a prompt encoder to save its result, so that gets the gathered weights."""
    own = {name: each for name, each in state.items() if name.startswith("prompt_encoder.")}
    return _reparametrize_module(model, own)


def _adapter_of(model: Any, state: Tensors) -> Tensors:
    """What PEFT takes as it is, such as a resized embedding, and all under an adapter's name."""
    from peft import get_peft_model_state_dict

    outline = _outline(state)
    with patch.object(model, "get_prompt_embedding_to_save", lambda _: torch.empty(0)):
        taken = {
            id(each)
            for adapter in model.peft_config
            for each in get_peft_model_state_dict(model, outline, adapter).values()
        }
    return {
        name: tensor
        for name, tensor in state.items()
        if id(outline[name]) in taken or model.peft_config.keys() & name.split(".")
    }


def _without_ties(model: nn.Module, state: Tensors) -> Tensors:
    """Without the names that `from_pretrained` ties to others, or does not expect."""
    ties = getattr(model, "all_tied_weights_keys", {})
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    return {
        name: tensor
        for name, tensor in state.items()
        if name not in ignored and state.get(ties.get(name, "")) is not tensor
    }


def _by_block(state: Tensors) -> list[Tensors]:
    """The weights of sibling modules stay together, since a file may hold them fused."""
    blocks: dict[str, Tensors] = {}
    for name, tensor in state.items():
        blocks.setdefault(name.rsplit(".", 2)[0], {})[name] = tensor
    return list(blocks.values())
