"""Prints as JSON a pipeline's predicted and measured peak, and a steady step's new memory.

python planned_memory.py CASE
"""

import ctypes
import json
import resource
import sys
from pathlib import Path

import torch
import transformers as hf
from peak_memory import megabytes

import headrace as hr

# name: (the model's type, its dtype, whether under autocast, the pipeline's options)
CASES = {
    "llama": ("llama", torch.float32, False, {}),
    "autocast": ("llama", torch.float32, True, {"schedule": "gpipe"}),
    "recomputed": ("llama", torch.bfloat16, False, {"schedule": "gpipe", "checkpoint": "always"}),
    "gpt2": ("gpt2", torch.float32, False, {"schedule": "zb-v"}),
    "convnext": ("convnext", torch.float32, False, {"schedule": "1f1b"}),
}


def build(kind, dtype):
    if kind == "convnext":
        model = hf.ConvNextForImageClassification(hf.ConvNextConfig(depths=[2, 2, 4, 2]))
        images = torch.randn(16, 3, 128, 128)
        return model, {"pixel_values": images, "labels": torch.randint(2, (16,))}
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4}
    config = hf.AutoConfig.for_model(
        kind, num_hidden_layers=12, vocab_size=512, use_cache=False, **sizes
    )
    tokens = torch.randint(512, (32 // dtype.itemsize, 512))  # about as many bytes in each case
    model = hf.AutoModelForCausalLM.from_config(config).to(dtype).eval()
    return model, {"input_ids": tokens, "labels": tokens}


def main(case):
    kind, dtype, autocasts, options = CASES[case]
    model, batch = build(kind, dtype)
    pipe = hr.Pipeline(model, ranks=2, microbatches=4, **options)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocasts):
        pipe.prepare(**batch)
        predicted = sum(pipe.plan.peak_bytes)
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = megabytes("VmRSS")
        for _ in range(3):
            model.zero_grad()
            faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            pipe.step(**batch)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
    measured = ((megabytes("VmHWM") - before) << 20) + sum(p.nbytes for p in model.parameters())
    new = faults * resource.getpagesize()
    print(json.dumps({"predicted": predicted, "measured": measured, "new": new}))


if __name__ == "__main__":
    main(*sys.argv[1:])
