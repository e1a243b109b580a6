"""Fine-tunes a Hugging Face language model, unmodified, on a text file.

python examples/finetune_hf.py README.md --compare
"""

import argparse
import copy
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import headrace as hr


def parse_arguments() -> tuple[argparse.Namespace, torch.Tensor]:
    """The options, and every window of tokens in the text."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=64, help="tokens in each of the 8 rows")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument(
        "--compare",
        action="store_true",
        help="also train an unpipelined copy, both without dropout",
    )
    options = parser.parse_args()
    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    if not 2 <= options.length <= len(tokens):
        parser.error(f"--length must be from 2 to the {len(tokens)} tokens of {options.text}.")
    return options, torch.tensor(tokens).unfold(0, options.length, 1)


def main() -> None:
    options, windows = parse_arguments()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model).train(not options.compare)
    plain = copy.deepcopy(model) if options.compare else None
    optimizers = [torch.optim.AdamW(each.parameters(), 5e-5) for each in (model, plain) if each]
    pipe = hr.Pipeline(model, ranks=options.ranks, microbatches=4)

    for step in range(options.steps):
        tokens = windows[torch.randint(len(windows), (8,))]
        batch = {"input_ids": tokens, "labels": tokens, "use_cache": False}
        line = f"step {step:3}  loss {pipe.step(**batch):.4f}"
        if plain:
            loss = plain(**batch).loss
            loss.backward()
            line += f"  unpipelined {loss.detach():.4f}"
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        print(f"{pipe.plan}\n{line}" if step == 0 else line, flush=True)


if __name__ == "__main__":
    main()
