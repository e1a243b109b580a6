"""Fine-tunes a real model on two processes beside plain PyTorch, with a loop, Trainer and LoRA.

It compares the losses, what the exported models generate, and a run that is killed and resumed.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import transformers as hf

from processes import HERE, measure, processor

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
PROMPT = "Subject to the terms and conditions of this License, each"


def generated(name: str, folder: Path) -> tuple[list[int], list[float]]:
    """The tokens, and by how much each one's logit beat the next best."""
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForCausalLM.from_pretrained(folder / "model", dtype="float32")
    prompt = tokenizer(PROMPT, return_tensors="pt")
    options = {"use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(**prompt, max_new_tokens=24, do_sample=False, **options)
    best = [logits[0].topk(2) for logits in result.logits]
    return [int(each.indices[0]) for each in best], [float(-each.values.diff()) for each in best]


def agreement(tokens: list[int], reference: list[int], margins: list[float]) -> str:
    for i, (own, theirs) in enumerate(zip(tokens, reference, strict=False)):
        if own != theirs:
            return f"the first {i} tokens; the next led by {margins[i]:.3f} in PyTorch's logits"
    return f"all {len(tokens)} tokens"


def distance(run: Any, reference: Any) -> float:
    return float(max(abs(loss / reference["losses"][i] - 1) for i, loss in run["losses"].items()))


def compare(way: str, name: str, steps: int, root: Path) -> None:
    def command(side: str, folder: str) -> list[Any]:
        launcher = TORCHRUN if side == "headrace" else []
        return [*launcher, HERE / "finetune_job.py", way, side, name, root / folder, str(steps)]

    plain, ours = (measure(command(side, side), HERE) for side in ("plain", "headrace"))
    kill = [sys.executable, *command("headrace", "resumed"), str(steps // 2 + 1)]
    if subprocess.run(kill, capture_output=True, check=False).returncode == 0:
        sys.exit("bench: the run was not killed.")
    resumed = measure(command("headrace", "resumed"), HERE)
    theirs, own = (median(each["seconds"][2:]) for each in (plain, ours))
    first, *_, last = plain["losses"].values()
    print(f"{way}: {theirs:.2f} s a step in plain PyTorch, {own:.2f} s here: {theirs / own:.2f}x")
    print(f"  The loss falls from {first:.3f} to {last:.3f}, within {distance(ours, plain):.2%}.")
    print(f"  The {len(resumed['losses'])} resumed steps are within {distance(resumed, ours):.2%}.")
    reference = generated(name, root / "plain")
    for each in ("headrace", "resumed"):
        same = agreement(generated(name, root / each)[0], *reference)
        print(f"  The {each} model generates as PyTorch's does for {same}.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", default=["loop", "float32", "trainer", "lora"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=12)
    arguments = parser.parse_args()
    hf.logging.disable_progress_bar()
    print(f"{processor()}, two cores")
    for way in arguments.ways:
        with tempfile.TemporaryDirectory() as root:
            compare(way, arguments.model, arguments.steps, Path(root))


if __name__ == "__main__":
    main()
