"""Prints how many MB two steps of a Llama raise the resident memory above its weights.

python peak_memory.py CASE headrace|plain
"""

import re
import sys
from pathlib import Path

import torch
import transformers as hf

import headrace as hr

# name: (layers, vocabulary, micro-batches, whether the model checkpoints its layers)
CASES = {
    "deep": (24, 256, 8, False),
    "checkpointed": (24, 256, 8, True),
    "vocabulary": (2, 65536, 2, False),
}


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def main(case, contender):
    layers, vocabulary, microbatches, checkpoints = CASES[case]
    sizes = {"hidden_size": 128, "intermediate_size": 344, "num_attention_heads": 4}
    model = hf.LlamaForCausalLM(
        hf.LlamaConfig(num_hidden_layers=layers, vocab_size=vocabulary, use_cache=False, **sizes)
    )
    if checkpoints:
        model.activation_checkpointing_enable()
    tokens = torch.randint(vocabulary, (8, 512))
    pipe = hr.Pipeline(model, ranks=2, microbatches=microbatches)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    for _ in range(2):
        if contender == "headrace":
            pipe.step(input_ids=tokens, labels=tokens)
        else:
            model(input_ids=tokens, labels=tokens).loss.backward()
        model.zero_grad()
    print(megabytes("VmHWM") - before)


if __name__ == "__main__":
    main(*sys.argv[1:])
