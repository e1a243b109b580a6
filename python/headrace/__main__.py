"""`python -m headrace plan FOLDER`: a dry run of a Hugging Face model, from its config.json."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

import headrace as hr

_PRECISIONS = {"mixed": torch.float32, "bfloat16": torch.bfloat16, "float32": torch.float32}
_MOST_TOKENS = 1 << 27


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number of 1 or more")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m headrace")
    plan = parser.add_subparsers(required=True, dest="command").add_parser(
        "plan", description="Picks the fastest layout that fits a cluster. It needs no weights."
    )
    plan.add_argument("folder", type=Path, help="with a language model's config.json")
    plan.add_argument("--cluster", required=True, help="MACHINESxGPUSxKIND, as in 8x8xh100")
    plan.add_argument("--batch", type=_count, required=True, help="rows in a step, over all ranks")
    plan.add_argument("--length", type=_count, required=True, help="tokens in a row")
    plan.add_argument("--memory-limit", help="for each rank, as in 70GB")
    plan.add_argument(
        "--precision",
        choices=_PRECISIONS,
        default="mixed",
        help="mixed, the default, is float32 weights under bfloat16 autocast",
    )
    plan.add_argument("--json", action="store_true", help="prints JSON in place of the report")
    plan.add_argument("--svg", type=Path, metavar="FILE", help="draws the timeline and the memory")
    return parser


def _language_model(folder: Path, dtype: torch.dtype) -> nn.Module:
    try:
        import transformers as hf
    except ImportError as error:
        raise hr.Error("It builds the model with Transformers. Install that.") from error
    path = folder / "config.json" if folder.is_dir() else folder
    try:
        fields = json.loads(path.read_bytes())
        kind = fields.pop("model_type")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise hr.ArgumentError(
            f"{path} cannot be read as a config ({error!r}). Pass a folder with Hugging Face's "
            'config.json, a JSON object that names its "model_type".'
        ) from error
    try:
        config = hf.AutoConfig.for_model(kind, **fields)
        builders = (
            (hf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, hf.AutoModelForSeq2SeqLM),
            (hf.MODEL_FOR_MASKED_LM_MAPPING, hf.AutoModelForMaskedLM),
        )
        fitting = (builder for mapping, builder in builders if type(config) in mapping)
        builder: Any = next(fitting, hf.AutoModelForCausalLM)
        config.use_cache = False
        with torch.device("meta"):
            model: nn.Module = builder.from_config(config, dtype=dtype)
    except Exception as error:  # Transformers checks a config with many kinds
        raise hr.ArgumentError(f"{path} describes no language model: {error}") from error
    return model.train()


def _as_json(plan: hr.Plan, tokens: int) -> dict[str, Any]:
    choice = plan.choice
    assert choice is not None
    kinds = ("weights", "gradients", "optimizer", "activations")
    return {
        "cluster": choice.cluster,
        "mesh": plan.mesh,
        "fully_shard": choice.fully_shard,
        "experts": choice.experts,
        "microbatches": plan.schedule.microbatches,
        "schedule": plan.schedule.name,
        "stages": [
            {"rank": s.rank, "parameters": s.parameters, "memory_budget": s.memory_budget}
            for s in plan.stages
        ],
        "barriers": plan.barriers,
        "memory_limit": choice.memory_limit,
        "memory": [{kind: getattr(use, kind) for kind in kinds} for use in plan.memory],
        "peak_bytes": plan.peak_bytes,
        "seconds": plan.seconds,
        "tokens_per_second": tokens / plan.seconds,
        "alternatives": choice.alternatives,
        "code": choice.code,
    }


def _plan(arguments: argparse.Namespace) -> None:
    cluster = hr.Cluster(arguments.cluster)
    if arguments.batch * arguments.length > _MOST_TOKENS:
        raise hr.ArgumentError(
            f"--batch times --length is more than {_MOST_TOKENS} tokens. Plan a smaller step, and "
            "accumulate several."
        )
    if arguments.svg and arguments.svg.suffix.lower() != ".svg":
        raise hr.ArgumentError(f"--svg is {arguments.svg}. End the name with .svg.")
    model = _language_model(arguments.folder, _PRECISIONS[arguments.precision])
    most = getattr(model.config, "max_position_embeddings", arguments.length)
    if arguments.length > most and not getattr(model.config, "rope_parameters", None):
        raise hr.ArgumentError(
            f"--length is {arguments.length}, but the model has {most} positions."
        )
    tokens = torch.ones(arguments.batch, arguments.length, dtype=torch.long)
    with torch.autocast("cpu", torch.bfloat16, enabled=arguments.precision == "mixed"):
        plan = hr.dry_run(
            model,
            cluster=cluster,
            kwargs={"input_ids": tokens, "labels": tokens},
            memory_limit=arguments.memory_limit,
        )
    print(json.dumps(_as_json(plan, tokens.numel()), indent=1) if arguments.json else plan)
    if arguments.svg:
        plan.trace(arguments.svg)


def main() -> None:
    arguments = _parser().parse_args()
    try:
        _plan(arguments)
    except hr.Error as error:
        sys.exit(f"headrace plan: {error}")
    except (ValueError, TypeError, AttributeError) as error:
        sys.exit(f"headrace plan: the model's forward pass raises {error!r}. Check its config.")


if __name__ == "__main__":
    main()
