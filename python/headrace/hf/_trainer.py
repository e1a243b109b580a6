"""`transformers.Trainer`, with its steps run by a pipeline."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor, nn
from transformers import trainer as hf
from transformers.trainer_utils import sort_checkpoints

import headrace as hr
from headrace import _C
from headrace._export import why_not_exported
from headrace._function_call import RefuseGradients
from headrace._pretrained import is_peft
from headrace.hf._accelerator import PipelineAccelerator, Ranks
from headrace.hf._arguments import check_arguments
from headrace.hf._tracing import TracedStep

_Base: Any = object  # in use, a subclass of transformers.Trainer

_STATE = "headrace"  # within a checkpoint's folder: what only resuming needs
_USES_GRADIENTS = (
    "Trainer: training_step calls loss.backward() or uses .grad, but the gradients exist only "
    "after it. Call self.accelerator.backward(loss), and read or change them in a callback's "
    "on_pre_optimizer_step."
)


def _copied(inputs: Any) -> Any:
    """A loss function may pop the labels."""
    return dict(inputs) if isinstance(inputs, Mapping) else inputs


class TrainerMixin(_Base):  # type: ignore[misc]
    """Put it before any subclass of `transformers.Trainer` among a class's bases.

    `pipeline` holds options of `headrace.Pipeline`.
    """

    def __init__(
        self, *args: Any, pipeline: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._options = {} if pipeline is None else pipeline
        self._pipeline: hr.Pipeline | None = None
        self._batches: list[dict[str, Any]] = []
        self._unread: str | None = None  # a checkpoint that waits for the first batch
        super().__init__(*args, **kwargs)
        _ = self.pipeline  # which checks the options
        self.training_step = self._collect  # so that even a subclass's own is traced

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(f"{cls.__name__}: put TrainerMixin first among its bases.")

    @property
    def pipeline(self) -> hr.Pipeline:
        """The one that trains `model`."""
        if self._pipeline is None or self._pipeline._subject.model is not self.model:
            self._pipeline = hr.Pipeline(self.model, **self._options)
        return self._pipeline

    @property
    def _is_planned(self) -> bool:
        with suppress(hr.Error):
            return self.pipeline.plan is not None
        return False

    # One process for each replica, as far as Transformers can tell.

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        check_arguments(args, self._options)
        _ = args.device  # which joins the launcher's ranks, if Accelerate knows how
        self._ranks = Ranks(self._options)
        args._n_gpu = min(args.n_gpu, 1)
        args.accelerator_config.dispatch_batches = False
        if self._ranks.size > 1:
            local_rank = int(os.environ.get("LOCAL_RANK", self._ranks.rank))
            args.distributed_state = self._ranks.state_for(args.distributed_state, local_rank)
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = PipelineAccelerator
        self.accelerator.ranks = self._ranks
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=args.eval_use_gather_object
        )

    @contextmanager
    def _as_replica(self) -> Iterator[None]:
        """All ranks of a replica must draw the same batches."""
        state = self.args.distributed_state
        if self._ranks.size > 1:
            state.process_index = self._ranks.replica
        try:
            yield
        finally:
            if self._ranks.size > 1:
                state.process_index = self._ranks.rank

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._as_replica():
            return super()._get_dataloader(*args, **kwargs)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The pipeline places each stage."""

    def store_flos(self) -> None:
        self.current_flos *= self._ranks.count / self._ranks.size  # which is summed over all ranks
        super().store_flos()

    # Steps.

    @contextmanager
    def _running(self, forward: Callable[..., Any]) -> Iterator[hr.Pipeline]:
        training = self.pipeline._training
        subject = training.subject
        training.subject = dataclasses.replace(subject, forward=forward)
        try:
            yield self.pipeline
        finally:
            training.subject = subject

    def _traced_training_step(self) -> TracedStep:
        kind: Any = type(self)
        own = kind.training_step
        is_overridden = own is not transformers.Trainer.training_step

        def step(batch: Any) -> Any:
            with RefuseGradients(_USES_GRADIENTS) if is_overridden else nullcontext():
                return own(self, self.model, _copied(batch["inputs"]), batch["items"])

        self.model.train()
        return TracedStep(self, step, True)

    def _collect(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Keeps the batches of one update, and runs them together with the last."""
        self._batches.append({"inputs": _copied(inputs), "items": num_items_in_batch})
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        batches, self._batches = self._batches, []
        step = self._traced_training_step()
        scaler = self.accelerator.scaler
        scale = float(scaler.scale(torch.ones((), device=self.args.device))) if scaler else 1.0
        calls = [{"number": i, "inputs": each} for i, each in enumerate(batches)]
        with self._running(step.trace) as pipe:
            if self._takes_them_together(len(batches)):
                losses = list(pipe.accumulate(calls, scale / self._ranks.count))
            else:
                losses = [pipe.step(**each, loss_scale=scale) for each in calls]
        for number, batch in enumerate(batches):
            step.finish(number, batch, losses[number])
        return torch.stack(losses).sum().to(self.args.device)

    def _takes_them_together(self, count: int) -> bool:
        """Or else each batch is a step, which the pipeline splits into micro-batches."""
        if isinstance(self._options.get("mesh"), (str, dict)):
            return False
        threads = self._options.get("ranks") or len(self._options.get("devices") or ()) or 2
        ranks = self._ranks.size if self._ranks.size > 1 else threads
        return self._ranks.count > 1 or count >= 2 * ranks

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        self.accelerator.unscale_gradients()
        return self.pipeline.clip_grad_norm(self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if grad_norm is None:
            self.accelerator.unscale_gradients()
            return self.pipeline.clip_grad_norm(float("inf"))
        return grad_norm

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if not getattr(self.args, "predict_with_generate", False):
            return super().evaluation_loop(*args, **kwargs)
        if "weights" in self._options and self.train_dataset is not None and not self._is_planned:
            self._make_plan()
        with self.pipeline.gathered():
            return super().evaluation_loop(*args, **kwargs)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        predict = super().prediction_step
        if getattr(self.args, "predict_with_generate", False):
            return predict(model, inputs, *args, **kwargs)
        inputs = _copied(inputs)
        items = self._get_num_items_in_batch([inputs], self.args.device)

        def run(batch: Any) -> Any:
            # Counting them again would communicate.
            with patch.object(self, "_get_num_items_in_batch", lambda *_: batch["items"]):
                return predict(model, _copied(batch["inputs"]), *args, **kwargs)

        step, batch = TracedStep(self, run, False), {"inputs": inputs, "items": items}
        with self._running(step.trace) as pipe, torch.no_grad():
            result = pipe(number=0, inputs=batch)
        return step.finish(0, batch, result)

    # Checkpoints.

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._batches, self._unread = [], None
        if resume_from_checkpoint is True:  # a killed save lacks the file that is written last
            folders = sort_checkpoints(self.args.output_dir)
            whole = [each for each in folders if Path(each, hf.TRAINER_STATE_NAME).exists()]
            resume_from_checkpoint = whole[-1] if whole else True
        result = super().train(resume_from_checkpoint, *args, **kwargs)
        if unread := self._unread:
            raise hr.Error(f"Trainer: {unread} was not loaded, since the dataset gave no batch.")
        return result

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder = output_dir or self.args.output_dir
        if why_not_exported(self.model):
            with self.pipeline.gathered():
                if self.args.should_save:
                    super()._save(folder)
            return
        self.pipeline.export(folder)
        if not self.args.should_save:
            return
        if processor := self.processing_class or getattr(self.data_collator, "tokenizer", None):
            processor.save_pretrained(folder)
        torch.save(self.args, Path(folder, hf.TRAINING_ARGS_NAME))

    def _request(self, name: str, folder: str, with_optimizer: bool) -> Any:
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer) if with_optimizer else None
        request = self.pipeline._request(name, Path(folder, _STATE), optimizer)
        request.hub_files = {}
        if is_peft(self.model):  # whose base does not change
            frozen = {id(each) for each in self.model.parameters() if not each.requires_grad}
            frozen -= {id(p) for group in self.optimizer.param_groups for p in group["params"]}
            request.tensors = [each for each in request.tensors if id(each[1]) not in frozen]
        return request

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        args = self.args
        if _internal_call and output_dir and args.save_only_model and args.load_best_model_at_end:
            _C.save(self.pipeline._engine, self._request("Trainer.train", output_dir, False), False)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        _C.save(self.pipeline._engine, self._request("Trainer.train", output_dir, True), False)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, hf.SCHEDULER_NAME))

    def _save_rng_state(self, output_dir: str) -> None:
        if self._ranks.leads_replica:
            with self._as_replica():
                super()._save_rng_state(output_dir)
        if self._ranks.size > 1 and torch.distributed.is_initialized():
            torch.distributed.barrier()  # the first rank goes on to mark the checkpoint as whole

    def _load_rng_state(self, checkpoint: str | None) -> None:
        with self._as_replica():
            super()._load_rng_state(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Ours is loaded with the optimizer, once there is a plan."""
        folder = Path(resume_from_checkpoint)
        is_plain = "weights" not in self._options and not self._has_shards
        if hr.is_checkpoint(folder / _STATE):
            if is_plain and self._waits_for_batch and not self._is_planned:
                super()._load_from_checkpoint(resume_from_checkpoint, model)  # for callbacks
            return
        if (folder / hf.SCHEDULER_NAME).exists() and not any(folder.glob("optimizer*")):
            raise hr.ArgumentError(
                f"Trainer: {folder} has lost the optimizer's state, in {_STATE!r} or optimizer.pt. "
                f"Resume from another, or remove {hf.SCHEDULER_NAME} to start both afresh."
            )
        if not is_plain:
            raise self._foreign(resume_from_checkpoint)
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    @property
    def _has_shards(self) -> bool:
        return any(map(hr.is_sharded, self.model.parameters()))

    @property
    def _waits_for_batch(self) -> bool:
        """A stream may not give its first batch twice."""
        is_stream = isinstance(self.train_dataset, torch.utils.data.IterableDataset)
        return is_stream and not self.args.eval_on_start

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._unread = checkpoint
        if checkpoint is not None and not self._waits_for_batch:
            self._make_plan()
            self._resume(checkpoint)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        samples, items = super().get_batch_samples(*args, **kwargs)
        if self._unread is not None and samples:
            self._make_plan((samples, items))
            self._resume(self._unread)
        return samples, items

    def _resume(self, checkpoint: str) -> None:
        self._unread = None
        scheduler = Path(checkpoint, hf.SCHEDULER_NAME)
        if hr.is_checkpoint(Path(checkpoint, _STATE)):
            self._load(checkpoint, with_optimizer=scheduler.exists())
            if scheduler.exists():
                self.lr_scheduler.load_state_dict(torch.load(scheduler, weights_only=True))
        elif scheduler.exists() and self._has_shards:
            raise self._foreign(checkpoint)
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        if hr.is_checkpoint(Path(best, _STATE)):
            self._load(best, with_optimizer=False)
        else:
            super()._load_best_model()

    def _load(self, folder: str, with_optimizer: bool) -> None:
        with torch.random.fork_rng(devices=[]):
            _C.load(self.pipeline._engine, self._request("Trainer.train", folder, with_optimizer))

    def _make_plan(self, drawn: Any = None) -> None:
        """From what `get_batch_samples` has drawn, or else from the dataset's first batch."""
        with torch.random.fork_rng(devices=[]):
            samples, items = drawn or super().get_batch_samples(
                iter(self.get_train_dataloader()), 1, self.args.device
            )
            self.current_gradient_accumulation_steps = 1
            step = self._traced_training_step()
            with self._running(partial(step.trace, counts=False)) as pipe:
                pipe.prepare(number=0, inputs={"inputs": _copied(samples[0]), "items": items})

    @staticmethod
    def _foreign(checkpoint: str) -> Exception:
        return hr.ArgumentError(
            f"Trainer: {checkpoint} has no folder {_STATE!r}, so it resumes only into a whole, "
            "plain model. Resume it once with no weights= and no sharding, or start from its model."
        )


class Trainer(TrainerMixin, transformers.Trainer):
    """Stands in for `transformers.Trainer`, and takes `pipeline=` besides its arguments."""
