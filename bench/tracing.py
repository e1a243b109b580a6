"""Times what tracing adds to a step, and what a new sequence length costs."""

import argparse
import random
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import transformers as hf

import headrace as hr
from processes import parse_with_folder, processor

SECONDS = 4
LENGTHS = 50


def seconds_for(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(name: str, make: Callable[..., hr.Pipeline], *args: Any, **kwargs: Any) -> None:
    """`prepare` on a known batch does all that a step does before its stages run."""
    traced, static = make(), make(static=True)
    calls = [partial(f, *args, **kwargs) for f in (traced.step, traced.prepare, static.prepare)]
    for call in calls:
        call()
    rounds: list[list[float]] = []
    while len(rounds) < 3 or sum(each[0] for each in rounds) < SECONDS:
        rounds.append([seconds_for(call) for call in calls])
    step, with_trace, without = map(median, zip(*rounds, strict=True))
    trace = with_trace - without
    print(f"{name:<12}{step * 1000:12.2f}{trace * 1000:12.2f}{trace / step:8.1%}", flush=True)


def llama(width: int, hidden: int, layers: int, heads: int, keys: int, vocabulary: int) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": keys, "vocab_size": vocabulary}
    config = hf.AutoConfig.for_model("llama", tie_word_embeddings=True, use_cache=False, **sizes)
    return hf.AutoModelForCausalLM.from_config(config)


def vary_lengths(longest: int) -> None:
    pipe = hr.Pipeline(llama(128, 336, 24, 4, 2, 4096), ranks=2, microbatches=8)
    ratios, peaks = [], []
    for length in [longest, *random.Random(0).sample(range(longest // 2, longest), LENGTHS)]:
        ids = torch.randint(4096, (8, length))
        mask = torch.arange(length) < torch.randint(length // 2, length + 1, (8, 1))
        labels = ids.masked_fill(~mask, -100)
        step = partial(pipe.step, input_ids=ids, attention_mask=mask, labels=labels)
        ratios.append(seconds_for(step) / seconds_for(step))
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    print(
        f"{LENGTHS} lengths up to {longest}: a new one takes {median(ratios[1:]):.2f} times a "
        f"known one, and the peak memory is {peaks[-1] / peaks[0]:.2f} times the longest one's",
        flush=True,
    )


def main() -> None:
    arguments = parse_with_folder(argparse.ArgumentParser(description=__doc__), "real_step.py")
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(arguments.folder))
    from workloads import pipeline_workload

    torch.set_num_threads(2)
    print(f"{processor()}, two threads, PyTorch {torch.__version__}")
    for longest in (256, 512):  # first, while the process's peak is theirs
        vary_lengths(longest)
    print(f"\n{'':<12}{'ms a step':>12}{'ms to trace':>12}{'share':>8}")
    for name in ("gpt", "mlp", "tiny"):
        work = pipeline_workload(name)
        options = {"ranks": 2, "microbatches": work.microbatches}
        make = partial(hr.Pipeline, work.model(), work.loss_fn, **options)
        compare(name, make, work.x, target=work.target)
    make = partial(hr.Pipeline, llama(576, 1536, 30, 9, 3, 49152), ranks=2, microbatches=4)
    ids = torch.randint(49152, (8, 256))
    with torch.autocast("cpu", torch.bfloat16):
        compare("Llama", make, input_ids=ids, labels=ids)


if __name__ == "__main__":
    main()
