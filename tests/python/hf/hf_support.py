"""Small Hugging Face models, data of uneven lengths, and runs of a trainer."""

import tempfile

import torch
import transformers as hf
from support import assert_close

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
TEXT = {"vocab_size": 64, "num_hidden_layers": 4, "num_key_value_heads": 2, **SIZES}
TIMES = ("runtime", "per_second", "preparation_time")


def llama():
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(tie_word_embeddings=True, **TEXT))


def mixtral():
    torch.manual_seed(0)
    return hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=4, **TEXT))


def bert(kind=hf.BertForSequenceClassification):
    torch.manual_seed(0)
    quiet = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return kind(hf.BertConfig(vocab_size=64, num_hidden_layers=2, **quiet, **SIZES))


def with_lora(model, **options):
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, **{"target_modules": ["q_proj", "v_proj"], **options})
    return peft.get_peft_model(model, config)


def lora():
    return with_lora(llama())


def sentences(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 12, (count,), generator=generator)
    return [{"input_ids": torch.randint(1, 64, (n,), generator=generator)} for n in lengths]


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    mask = ids.ne(0).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def classified(rows):
    batch = padded(rows)
    return batch | {"labels": batch["input_ids"][:, 0] % 2}


def accuracy(prediction):
    logits = prediction.predictions
    logits = logits[0] if isinstance(logits, tuple) else logits
    return {"accuracy": (logits.argmax(-1) == prediction.label_ids).mean(), "rows": len(logits)}


def arguments(folder=None, kind=hf.TrainingArguments, **changes):
    usual = {
        "per_device_train_batch_size": 3,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 4,
        "num_train_epochs": 2,
        "learning_rate": 3e-3,
        "adam_epsilon": 1e-4,  # or else rounding decides the sign of some updates
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "warmup_steps": 1,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return kind(str(folder or tempfile.mkdtemp()), **usual | changes)


def trainer_of(kind, model, args, rows=42, evaluated=8, **more):
    is_classifier = isinstance(model, hf.BertForSequenceClassification)
    return kind(
        model=model,
        args=args,
        data_collator=classified if is_classifier else padded,
        train_dataset=sentences(rows),
        eval_dataset=sentences(evaluated, seed=1),
        **{"compute_metrics": accuracy, **more},
    )


def logs_of(trainer):
    history = trainer.state.log_history
    return [{k: v for k, v in each.items() if not k.endswith(TIMES)} for each in history]


def assert_same_logs(actual, expected, tolerance=1e-4):
    assert [each.keys() for each in actual] == [each.keys() for each in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        for key, value in theirs.items():
            assert abs(ours[key] - value) <= tolerance * max(abs(value), 0.1), (key, ours, theirs)


def assert_same_weights(model, reference, tolerance=1e-4):
    actual, expected = model.state_dict(), reference.state_dict()
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_close(actual[name], tensor, name, tolerance, scale=1)
