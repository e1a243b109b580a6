"""One fine-tuning run for finetune.py: `finetune_job.py WAY SIDE MODEL FOLDER STEPS [KILL_AT]`.

It resumes from FOLDER if it can, leaves the trained model there, and prints its steps as JSON.
"""

import json
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf
from torch import Tensor

import headrace as hr
import headrace.hf

ROWS, LENGTH, ACCUMULATION, RATE = 8, 256, 4, 5e-5
TEXT = Path(__file__).resolve().parents[1] / "LICENSE"


class Steps(hf.TrainerCallback):
    """Each one's loss and seconds."""

    def __init__(self, kill_at: int) -> None:
        self.kill_at = kill_at
        self.losses: dict[int, float] = {}
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self.start)

    def on_log(self, _args: Any, state: Any, _control: Any, logs: Any, **__: Any) -> None:
        if "loss" in logs:
            self.note(state.global_step, logs["loss"])

    def note(self, step: int, loss: float) -> None:
        self.losses[step] = loss
        if step == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)


def with_trainer(is_ours: bool, model: Any, rows: Tensor, folder: Path, steps: Steps) -> None:
    args = hf.TrainingArguments(
        str(folder / "run"),
        per_device_train_batch_size=ROWS // ACCUMULATION,
        gradient_accumulation_steps=ACCUMULATION,
        num_train_epochs=1,
        learning_rate=10 * RATE if isinstance(model, peft.PeftModel) else RATE,
        bf16=True,
        use_cpu=True,
        logging_steps=1,
        save_steps=len(rows) // ROWS // 2,
        save_total_limit=1,
        disable_tqdm=True,
    )
    kind = headrace.hf.Trainer if is_ours else hf.Trainer
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = kind(model, args, train_dataset=data, callbacks=[steps])
    trainer.train(resume_from_checkpoint=any(folder.glob("run/checkpoint-*")))
    trainer.save_model(str(folder / "model"))


def with_a_loop(
    is_ours: bool, model: Any, rows: Tensor, folder: Path, steps: Steps, is_mixed: bool = True
) -> None:
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=is_mixed)
    batches = rows.split(ROWS)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    pipe = hr.Pipeline(model, microbatches=ACCUMULATION) if is_ours else None
    if pipe and hr.is_checkpoint(folder / "run"):
        autocast(pipe.prepare)(input_ids=batches[0], labels=batches[0])
        pipe.load(folder / "run", optimizer)
    for step in range(pipe.steps if pipe else 0, len(batches)):
        steps.on_step_begin()
        if pipe:
            loss = autocast(pipe.step)(input_ids=batches[step], labels=batches[step])
            pipe.clip_grad_norm(1)
        else:
            loss = torch.zeros(())
            for part in batches[step].chunk(ACCUMULATION):
                own = autocast(model)(input_ids=part, labels=part).loss / ACCUMULATION
                own.backward()
                loss += own.detach()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        steps.on_step_end()
        steps.note(step + 1, loss.item())
        if pipe and step + 1 == len(batches) // 2:
            pipe.save(folder / "run", optimizer)
    (pipe.export if pipe else model.save_pretrained)(folder / "model")


def main(way: str, side: str, name: str, folder: str, count: str, kill_at: str = "0") -> None:
    hf.set_seed(0)
    tokens = hf.AutoTokenizer.from_pretrained(name)(TEXT.read_text(), verbose=False).input_ids
    windows = torch.tensor(tokens).unfold(0, LENGTH, 1)
    rows = windows[torch.randint(len(windows), (ROWS * int(count),))]
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    if way == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    steps = Steps(int(kill_at))
    loops = {"loop": with_a_loop, "float32": partial(with_a_loop, is_mixed=False)}
    run: Any = loops.get(way, with_trainer)
    run(side == "headrace", model.train(), rows, Path(folder), steps)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps({"losses": steps.losses, "seconds": steps.seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
