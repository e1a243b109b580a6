"""Fine-tunes a Hugging Face language model, unmodified, on a text file.

python examples/finetune_hf.py README.md --precision bfloat16 --compare
torchrun --nproc-per-node 2 examples/finetune_hf.py README.md --checkpoint run
"""

import argparse
import os
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import headrace as hr


def parse_arguments() -> tuple[argparse.Namespace, torch.Tensor]:
    """The options, and every window of tokens in the text."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument(
        "--precision",
        choices=["float32", "bfloat16"],
        default="float32",
        help="of the arithmetic; the weights and the optimizer stay in float32",
    )
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=256, help="tokens in each of the 8 rows")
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


def batch_of(tokens: torch.Tensor) -> dict[str, Any]:
    return {"input_ids": tokens, "labels": tokens, "use_cache": False}


def main() -> None:
    options, windows = parse_arguments()
    say = partial(print, flush=True) if os.environ.get("RANK", "0") == "0" else lambda _: None
    config = AutoConfig.from_pretrained(options.model)
    with hr.meta_parameters():  # each process will read only its own stages
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.train(not options.compare)
    pipe = hr.Pipeline(model, ranks=options.ranks, microbatches=4, weights=options.model)
    # The pipeline takes the machine's GPUs, unless it is told how many threads to be.
    device = "cuda" if torch.cuda.is_available() and options.ranks is None else "cpu"
    precision = partial(torch.autocast, device, torch.bfloat16, options.precision == "bfloat16")
    with precision():
        pipe.prepare(**batch_of(windows[[0] * 8]))
    say(pipe.plan)
    optimizer = torch.optim.AdamW(pipe.parameters(), 5e-5, fused=True)
    if options.compare:
        plain = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
        plain_optimizer = torch.optim.AdamW(plain.parameters(), 5e-5, fused=True)

    torch.manual_seed(0)  # so that all ranks draw the same batches
    if options.checkpoint and hr.is_checkpoint(options.checkpoint):
        if options.compare:
            hr.load(options.checkpoint, plain, plain_optimizer)
        say(f"resuming after {pipe.load(options.checkpoint, optimizer)} steps")

    for step in range(pipe.steps, options.steps):
        tokens = windows[torch.randint(len(windows), (8,))]
        start = time.perf_counter()
        with precision():
            loss = pipe.step(**batch_of(tokens))
        optimizer.step()
        optimizer.zero_grad()
        line = f"step {step:3}  loss {loss:.4f}"
        if device == "cuda":
            torch.cuda.synchronize()
        rate = tokens.numel() / (time.perf_counter() - start)
        if options.compare:
            with precision():
                loss = plain(**batch_of(tokens.to(device))).loss
            loss.backward()
            plain_optimizer.step()
            plain_optimizer.zero_grad()
            line += f"  unpipelined {loss.detach():.4f}"
        is_due = pipe.steps % options.save_every == 0 or pipe.steps == options.steps
        if options.checkpoint and is_due:
            pipe.save(options.checkpoint, optimizer)
        say(f"{line}  {rate:,.0f} tokens/s")


if __name__ == "__main__":
    main()
