"""Runs a trainer's own step as the code that a pipeline traces.

A loss function that gathers metrics, as TRL's do, reads values that a trace does not have. It then
gets stand-ins, and what it does to the trainer is taken back. After the step it runs once more, on
the outputs that the model turned out to have. It must give the same loss there.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

import headrace as hr


@dataclass
class _Run:
    """One trace of the step."""

    outputs: list[Any] = field(default_factory=list)  # of the models, in the order of their calls
    has_metrics: bool = False


class TracedStep:
    """`step(inputs)` is the trainer's method. If it `trains`, it calls `backward`."""

    def __init__(self, trainer: Any, step: Callable[[Any], Any], trains: bool) -> None:
        self._trainer, self._step, self._trains = trainer, step, trains
        models = (trainer.model, getattr(trainer, "ref_model", None))
        self._models = [each for each in models if isinstance(each, nn.Module)]
        self._runs: dict[int, _Run] = {}

    @property
    def has_metrics(self) -> bool:
        return any(run.has_metrics for run in self._runs.values())

    def trace(self, number: int, inputs: Any, *, counts: bool = True) -> Any:
        """For the batch of that number. Unless it `counts`, it leaves the trainer as it was."""
        run = self._runs[number] = _Run()
        trainer, logs = self._trainer, []
        before = dict(vars(trainer))
        with ExitStack() as stack:
            stack.enter_context(_plain_trl_kernels())
            if "_metrics" in before:
                stack.enter_context(
                    patch.object(trainer, "_metrics", copy.deepcopy(trainer._metrics))
                )
            stack.enter_context(patch.object(trainer, "log", lambda *args: logs.append(args)))
            for model in self._models:
                hook = model.register_forward_hook(lambda _m, _a, out: run.outputs.append(out))
                stack.enter_context(hook)
            result = self._call(inputs, partial(self._stand_in, run))
            metrics = vars(trainer).get("_metrics")
        if run.has_metrics or not counts:
            vars(trainer).update(before)
            return result
        run.outputs.clear()
        if metrics is not None:
            trainer._metrics = metrics
        for args in logs:
            trainer.log(*args)
        return result

    def finish(self, number: int, inputs: Any, result: Any) -> Any:
        """After the pipeline's call, which had that result."""
        run = self._runs.get(number)
        if run is None or not run.has_metrics:
            return result
        outputs = iter(run.outputs)
        with ExitStack() as stack, torch.no_grad():
            for model in self._models:
                stack.enter_context(patch.object(model, "forward", lambda *_, **__: next(outputs)))
            again = self._call(inputs, None)
        loss, expected = (result, again) if self._trains else (result[0], again[0])
        if loss is not None and not torch.allclose(
            loss.float().cpu(), expected.float().cpu(), rtol=2e-2, atol=1e-3, equal_nan=True
        ):
            raise hr.Error(
                f"Trainer: the loss is {float(expected)} with the values that it gathers, "
                f"and {float(loss)} without. Use gather_for_metrics for metrics alone."
            )
        return result

    def _call(self, inputs: Any, gather: Callable[[Tensor, bool], Tensor] | None) -> Any:
        losses: list[Tensor] = []
        with self._trainer.accelerator.diverted(losses.append, gather):
            result = self._step(inputs)
        if not self._trains:
            return result
        if not losses:
            raise hr.Error("Trainer: training_step never calls self.accelerator.backward(loss).")
        total = sum(losses[1:], losses[0])
        # It may report another loss than it trains on.
        return total if result.is_set_to(total) else total + (result - total).detach()

    def _stand_in(self, run: _Run, tensor: Tensor, is_metric: bool) -> Tensor:
        run.has_metrics |= is_metric
        count = self._trainer.accelerator.num_processes
        if run.has_metrics:
            shape = tensor.shape or (1,)
            return torch.ones(
                count * shape[0], *shape[1:], dtype=tensor.dtype, device=tensor.device
            )
        if count > 1:
            raise hr.Error(
                "Trainer: compute_loss gathers values from the other replicas, which a step cannot "
                'do. Use gather_for_metrics for metrics, or pass pipeline={"mesh": "auto"}, under '
                "which it sees the whole batch."
            )
        return tensor


@contextmanager
def _plain_trl_kernels() -> Iterator[None]:
    """A trace cannot see into Triton's."""
    with ExitStack() as stack:
        if module := sys.modules.get("trl.kernels.chunked_logprob"):
            stack.enter_context(patch.object(module, "_TRITON_AVAILABLE", False, create=True))
        yield
