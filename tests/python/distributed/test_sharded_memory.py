"""What a fully sharded rank holds, in processes of its own."""

import ctypes
from pathlib import Path

import launch
import torch
import transformers as hf
from peak_memory import megabytes

import headrace as hr


def llama():
    sizes = {"hidden_size": 640, "intermediate_size": 1696, "num_attention_heads": 10}
    config = hf.LlamaConfig(num_hidden_layers=24, vocab_size=256, use_cache=False, **sizes)
    return hf.LlamaForCausalLM(config)


def train_and_save(_rank, source, folder):
    """Returns in MB the rise in memory, from before any weight is read, and the prediction."""
    with torch.device("meta"):
        model = llama()
    tokens = torch.randint(256, (2, 8))
    torch.optim.AdamW([torch.zeros(1)])  # which imports half of PyTorch
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    pipe = hr.Pipeline(model, weights=source, fully_shard=True, microbatches=2)
    pipe.prepare(input_ids=tokens, labels=tokens)
    optimizer = torch.optim.AdamW(pipe.parameters(), fused=True)
    for _ in range(3):
        pipe.step(input_ids=tokens, labels=tokens)
        pipe.clip_grad_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()
    pipe.save(folder, optimizer)
    pipe.load(folder, optimizer)
    return megabytes("VmHWM") - before, pipe.plan.peak_bytes[0] >> 20


def test_each_of_four_ranks_holds_under_a_third_of_the_training_state(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path / "source")
    state = 4 * sum(each.nbytes for each in model.parameters()) >> 20
    del model
    results = launch.run(
        "gloo", 4, train_and_save, tmp_path / "source", tmp_path / "trained", fresh=True
    )
    print(state, results)
    assert all(state / 4 < peak < state / 3 for peak, _ in results), (state, results)
    # Weights and gradients are half of the state.
    assert all(state / 8 < predicted < state / 6 for _, predicted in results), (state, results)
