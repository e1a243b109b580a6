"""Fine-tunes a Hugging Face language model, unmodified, on a text file.

python examples/finetune_hf.py README.md --compare
torchrun --nproc-per-node 2 examples/finetune_hf.py README.md --checkpoint run
"""

import argparse
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import headrace as hr


def parse_arguments() -> tuple[argparse.Namespace, torch.Tensor]:
    """The options, and every window of tokens in the text."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=64, help="tokens in each of the 8 rows")
    parser.add_argument("--ranks", type=int, help="threads, if no launcher starts processes")
    parser.add_argument("--checkpoint", type=Path, help="a folder to save to and resume from")
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    parser.add_argument(
        "--compare",
        action="store_true",
        help="also train an unpipelined copy, both without dropout",
    )
    options = parser.parse_args()
    if options.save_every < 1:
        parser.error("--save-every must be 1 or more.")
    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    if not 2 <= options.length <= len(tokens):
        parser.error(f"--length must be from 2 to the {len(tokens)} tokens of {options.text}.")
    return options, torch.tensor(tokens).unfold(0, options.length, 1)


def weights_of(model: str) -> str:
    if Path(model).is_dir():
        return model
    return snapshot_download(model, allow_patterns=["model*.safetensors*"])


def batch_of(tokens: torch.Tensor) -> dict[str, Any]:
    return {"input_ids": tokens, "labels": tokens, "use_cache": False}


def main() -> None:
    options, windows = parse_arguments()
    say = partial(print, flush=True) if os.environ.get("RANK", "0") == "0" else lambda _: None
    with hr.meta_parameters():  # each process will read only its own stages
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model))
    model.train(not options.compare)
    plain = AutoModelForCausalLM.from_pretrained(options.model) if options.compare else None
    pipe = hr.Pipeline(
        model, ranks=options.ranks, microbatches=4, weights=weights_of(options.model)
    )
    pipe.prepare(**batch_of(windows[[0] * 8]))
    say(pipe.plan)
    optimizers = [torch.optim.AdamW(each.parameters(), 5e-5) for each in (pipe, plain) if each]

    torch.manual_seed(0)  # so that all ranks draw the same batches
    if options.checkpoint and hr.is_checkpoint(options.checkpoint):
        if plain:
            hr.load(options.checkpoint, plain, optimizers[1])
        say(f"resuming after {pipe.load(options.checkpoint, optimizers[0])} steps")

    for step in range(pipe.steps, options.steps):
        batch = batch_of(windows[torch.randint(len(windows), (8,))])
        line = f"step {step:3}  loss {pipe.step(**batch):.4f}"
        if plain:
            loss = plain(**batch).loss
            loss.backward()
            line += f"  unpipelined {loss.detach():.4f}"
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        is_due = pipe.steps % options.save_every == 0 or pipe.steps == options.steps
        if options.checkpoint and is_due:
            pipe.save(options.checkpoint, optimizers[0])
        say(line)


if __name__ == "__main__":
    main()
