"""Recognises the models of Transformers and PEFT, without importing either."""

import copy
import sys
from typing import Any

from torch import nn


def _is_instance(value: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_pretrained(model: nn.Module) -> bool:
    return _is_instance(model, "transformers.modeling_utils", "PreTrainedModel")


def is_peft(model: nn.Module) -> bool:
    return _is_instance(model, "peft.peft_model", "PeftModel")


def config_files(model: Any) -> dict[str, str]:
    """The texts that `from_pretrained` needs beside the weights, by their files' names."""
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    files = {"config.json": config.to_json_string()}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files
