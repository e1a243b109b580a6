"""Times training steps of several architectures through each interface, beside plain PyTorch.

A step has clipping and AdamW. Each pair takes turns in one process, and a figure is a median.
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

import headrace as hr
import headrace.hf
from architectures import ARCHITECTURES
from processes import processor

STEPS, WARM_UPS = 6, 2


def autocast(is_half: bool) -> Any:
    return torch.autocast("cpu", torch.bfloat16, is_half)


def seconds_of(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def loops(model: nn.Module, batch: dict[str, Tensor], is_half: bool) -> tuple[float, float, float]:
    """Seconds a step of plain PyTorch and of a pipeline, and the plan's error without AdamW."""
    plain, pipe = copy.deepcopy(model), hr.Pipeline(model, ranks=2)
    optimizers = [torch.optim.AdamW(m.parameters(), 1e-5, fused=True) for m in (plain, model)]

    def plain_step() -> None:
        with autocast(is_half):
            loss = plain(**batch)["loss"]
        loss.backward()

    def update(optimizer: torch.optim.Optimizer) -> None:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1)
        optimizer.step()
        optimizer.zero_grad()

    steps = [plain_step, autocast(is_half)(partial(pipe.step, **batch))]
    rounds = [
        [
            (seconds_of(step), seconds_of(partial(update, optimizer)))
            for step, optimizer in zip(steps, optimizers, strict=True)
        ]
        for _ in range(STEPS)
    ][WARM_UPS:]
    theirs, ours = (median(sum(each[side]) for each in rounds) for side in (0, 1))
    return theirs, ours, pipe.plan.seconds / median(each[1][0] for each in rounds) - 1


def trainer(kind: Any, model: nn.Module, batch: dict[str, Tensor], is_half: bool) -> float:
    ends: list[float] = []

    class Clock(hf.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        args = hf.TrainingArguments(
            folder,
            per_device_train_batch_size=len(rows),
            max_steps=STEPS,
            bf16=is_half,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        run = kind(copy.deepcopy(model), args, train_dataset=rows * STEPS, callbacks=[Clock])
        run.remove_callback(hf.PrinterCallback)
        run.train()
    return median(ends[i] - ends[i - 1] for i in range(WARM_UPS, STEPS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--sizes", nargs="*", default=["small", "large"])
    parser.add_argument("--precisions", nargs="*", default=["float32", "bfloat16"])
    parser.add_argument("--no-trainer", action="store_true")
    arguments = parser.parse_args()
    print(f"{processor()}, two threads. Milliseconds a step of PyTorch, of Headrace, their ratio.")
    for name in arguments.names:
        for size in arguments.sizes:
            for precision in arguments.precisions:
                torch.manual_seed(0)
                job = *ARCHITECTURES[name](size == "large"), precision == "bfloat16"
                theirs, ours, error = loops(*job)
                line = (
                    f"{name:<8}{size:<6}{precision:<9} loop {1e3 * theirs:6.0f} {1e3 * ours:6.0f}"
                )
                line += f" {theirs / ours:5.2f}   plan.seconds {error:+4.0%}"
                if not arguments.no_trainer:
                    theirs, ours = (trainer(k, *job) for k in (hf.Trainer, headrace.hf.Trainer))
                    line += f"   Trainer {1e3 * theirs:6.0f} {1e3 * ours:6.0f} {theirs / ours:5.2f}"
                print(line, flush=True)


if __name__ == "__main__":
    main()
