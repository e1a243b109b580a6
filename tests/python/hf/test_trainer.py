"""`headrace.hf.Trainer` on threads gives the logs and weights of `transformers.Trainer`."""

import shutil

import peft
import pytest
import torch
import transformers as hf
from hf_support import (
    arguments,
    assert_same_logs,
    assert_same_weights,
    bert,
    llama,
    logs_of,
    lora,
    mixtral,
    padded,
    sentences,
    trainer_of,
)

import headrace as hr
from headrace.hf import Trainer, TrainerMixin


def compare(build, tolerance=1e-4, kinds=(Trainer, hf.Trainer), more=None, **changes):
    ours, theirs = trainers = [
        trainer_of(kind, build(), arguments(**changes), **more or {}) for kind in kinds
    ]
    for trainer in trainers:
        trainer.train()
    assert_same_logs(logs_of(ours), logs_of(theirs), tolerance)
    assert_same_weights(ours.model, theirs.model, tolerance)
    assert len(ours.pipeline.plan.stages) > 1
    return trainers


@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("build", [llama, lora, bert, mixtral])
def test_logs_and_weights(build, accumulation):
    compare(build, gradient_accumulation_steps=accumulation, max_steps=6)


@pytest.mark.parametrize(
    "changes",
    [
        {"label_smoothing_factor": 0.1},
        {"max_grad_norm": 0, "lr_scheduler_type": "cosine", "optim": "adafactor"},
        {"activation_checkpointing": True, "eval_on_start": True},
        {"include_num_input_tokens_seen": "non_padding", "logging_steps": 3},
    ],
    ids=str,
)
def test_arguments(changes):
    compare(llama, **changes)


def test_a_short_last_batch_in_evaluation():
    compare(llama, more={"evaluated": 5}, max_steps=2)


def test_bfloat16():
    compare(llama, 3e-2, more={"compute_metrics": None}, bf16=True)


def test_a_subclass_with_its_own_loss():
    class Penalized(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            loss = loss + self.state.global_step * 0.01 * outputs.logits.square().mean()
            self.log({"rows": len(inputs["labels"])})
            return (loss, outputs) if return_outputs else loss

    class Pipelined(TrainerMixin, Penalized):
        pass

    compare(llama, kinds=(Pipelined, Penalized))


def test_a_subclass_with_its_own_training_step():
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.accelerator.backward(model(**inputs).logits.square().mean())
        return hf.Trainer.training_step(self, model, inputs, num_items_in_batch)

    kinds = [
        type("Own", (base,), {"training_step": training_step}) for base in (Trainer, hf.Trainer)
    ]
    compare(llama, kinds=kinds, max_steps=3)


@pytest.mark.parametrize(
    "misuse", [lambda model, _: model.lm_head.weight.grad, lambda _, loss: loss.backward()]
)
def test_a_training_step_that_needs_gradients_is_refused(misuse):
    class Own(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            misuse(model, model(**inputs).loss)
            return super().training_step(model, inputs, num_items_in_batch)

    with pytest.raises(hr.CaptureError, match="on_pre_optimizer_step"):
        trainer_of(Own, llama(), arguments()).train()


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="first among"):
        type("Wrong", (hf.Trainer, TrainerMixin), {})


def test_callbacks_see_the_same_events_and_gradients():
    events = []

    class Recorder(hf.TrainerCallback):
        def on_train_begin(self, *_, **__):
            events.append([])

        def on_substep_end(self, *_, **__):
            events[-1].append(0)

        def on_pre_optimizer_step(self, args, state, control, model, **_):
            events[-1].append(model.lm_head.weight.grad.norm().item())
            control.should_training_stop = state.global_step == 4

    compare(llama, more={"callbacks": [Recorder]})
    assert events[0] == pytest.approx(events[1], rel=1e-4)


def test_predict():
    ours, theirs = (each.predict(sentences(7)) for each in compare(bert, max_steps=2))
    assert ours.predictions == pytest.approx(theirs.predictions, abs=1e-5)


@pytest.mark.parametrize("writer", [Trainer, hf.Trainer])
@pytest.mark.parametrize("build", [llama, lora])
def test_resuming_ignores_a_save_that_was_killed(build, writer, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 3}
    whole = trainer_of(writer, build(), arguments(tmp_path, **saving))
    whole.train()
    shutil.rmtree(tmp_path / "checkpoint-8")
    (tmp_path / "checkpoint-6/trainer_state.json").unlink()
    resumed = trainer_of(Trainer, build(), arguments(tmp_path, **saving), pipeline={"ranks": 3})
    resumed.train(resume_from_checkpoint=True)
    assert_same_logs(logs_of(resumed)[:-1], logs_of(whole)[:-1])
    assert_same_weights(resumed.model, whole.model)


def test_resuming_without_the_optimizers_state_is_refused(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 2}
    trainer_of(Trainer, llama(), arguments(tmp_path, **saving)).train()
    shutil.rmtree(tmp_path / "checkpoint-2/headrace")
    with pytest.raises(hr.ArgumentError, match="lost the optimizer's state"):
        trainer_of(Trainer, llama(), arguments(tmp_path, **saving)).train(True)


def test_resuming_from_a_stream_that_runs_once(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __init__(self):
            self.rows = iter(sentences(60))

        def __iter__(self):
            return self.rows

    models = llama(), llama()
    for model, start in zip(models, (None, str(tmp_path / "checkpoint-2")), strict=True):
        args = arguments(
            tmp_path, save_strategy="steps", save_steps=2, max_steps=4, eval_strategy="no"
        )
        Trainer(model, args, padded, Stream()).train(start)
    assert_same_weights(*models)


def test_saving_after_some_of_an_adapter_is_frozen():
    class Freezer(hf.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            next(each for each in model.parameters() if each.requires_grad).requires_grad_(False)

    compare(lora, more={"callbacks": [Freezer]}, max_steps=2, save_strategy="steps", save_steps=2)


def test_saving_a_model_that_export_refuses(tmp_path):
    model = llama()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    trainer = trainer_of(Trainer, model, arguments(tmp_path, max_steps=2))
    trainer.train()
    trainer.save_model()
    opened = llama()
    opened.load_adapter(str(tmp_path))
    assert_same_weights(opened, model, 0)


@pytest.mark.parametrize("save_only_model", [False, True])
def test_the_best_model_is_loaded_at_the_end(save_only_model):
    best = {"metric_for_best_model": "loss", "greater_is_better": True}
    saving = {"save_strategy": "epoch", "save_only_model": save_only_model}
    ours, _ = compare(llama, load_best_model_at_end=True, learning_rate=1e-3, **best, **saving)
    saved = hf.AutoModelForCausalLM.from_pretrained(ours.state.best_model_checkpoint)
    assert_same_weights(saved, ours.model, 0)


def test_a_model_on_the_meta_device(tmp_path):
    llama().save_pretrained(tmp_path)
    with torch.device("meta"):
        empty = llama()
    ours = trainer_of(Trainer, empty, arguments(), pipeline={"weights": tmp_path})
    theirs = trainer_of(hf.Trainer, llama(), arguments())
    for trainer in (ours, theirs):
        trainer.train()
    assert_same_weights(ours.model, theirs.model)


@pytest.mark.parametrize(
    ("changes", "options", "name"),
    [
        ({"torch_compile": True}, {}, "torch_compile"),
        ({"auto_find_batch_size": True}, {}, "auto_find_batch_size"),
        ({"optim": "lomo"}, {}, "lomo"),
        ({}, {"static": True}, "static"),
        ({}, {"schedule": "fastest"}, "fastest"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(changes, options, name):
    with pytest.raises(hr.ArgumentError, match=name):
        trainer_of(Trainer, llama(), arguments(**changes), pipeline=options)


def test_a_loss_that_depends_on_a_gathered_metric_is_refused():
    class Normalized(Trainer):
        def compute_loss(self, model, inputs, **_):
            count = self.accelerator.gather_for_metrics(inputs["attention_mask"].sum())
            return model(**inputs).loss / count.sum()

    with pytest.raises(hr.Error, match="for metrics alone"):
        trainer_of(Normalized, llama(), arguments()).train()
