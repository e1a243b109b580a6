"""Hugging Face's `Trainer` on a pipeline. It needs Transformers and Accelerate."""

from headrace.hf._trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]
