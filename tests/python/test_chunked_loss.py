"""A linear layer and its cross-entropy run in chunks, with plain PyTorch's loss and gradients."""

import copy
import math
import re

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support import assert_close, assert_same_gradients, llama_twins, on_each_device
from torch import nn

import headrace as hr

pytestmark = on_each_device

CLASSES, WIDTH = 4099, 8


def length_on(device):
    """Three such rows of float32 logits take two chunks."""
    return 400 if device == "cpu" else 3000


def flat(logits, target, **options):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten(), **options)


def class_weights(logits):
    return torch.linspace(0.5, 2, CLASSES, device=logits.device)


def masked_mean(logits, target):
    losses = flat(logits, target, reduction="none")
    return (losses * (target.flatten() % 3)).mean()


def soft_targets(logits, target):
    wanted = F.one_hot(target.clamp(min=0), CLASSES) * 0.5 + 0.5 / CLASSES
    return F.cross_entropy(logits.flatten(0, 1), wanted.flatten(0, 1))


def with_z_loss(logits, target):
    kept = target.clamp(min=0)
    return flat(logits, kept) + 0.1 * logits.logsumexp(-1).square().mean()


def with_accuracy(logits, target):
    kept = target.clamp(min=0)
    return flat(logits, kept) + (logits.argmax(-1) == kept).float().mean()


LOSSES = {
    "plain": flat,
    "smoothed": lambda z, t: flat(z, t, label_smoothing=0.1),
    "weighted": lambda z, t: flat(z, t, weight=class_weights(z)),
    "weighted and smoothed": lambda z, t: flat(z, t, weight=class_weights(z), label_smoothing=0.2),
    "an ignored class": lambda z, t: flat(z, t.clamp(min=0), ignore_index=0),
    "capped": lambda z, t: flat((z / 1.5).tanh() * 1.5, t),
    "shifted": lambda z, t: flat(z.float()[..., :-1, :].contiguous(), t[:, 1:]),
    "capped and shifted": lambda z, t: flat(
        (z / 2).tanh()[:, 1:-2] * 2, t[:, 3:], label_smoothing=0.1
    ),
    "transposed": lambda z, t: F.cross_entropy(z.transpose(1, 2), t),
    "transposed and shifted": lambda z, t: F.cross_entropy(z[:, :-1].transpose(1, 2), t[:, 1:]),
    "by rows": masked_mean,
    "soft targets": soft_targets,
    "z-loss": with_z_loss,
    "accuracy": with_accuracy,
}


class Model(nn.Module):
    def __init__(self, loss, *, tied=True):
        super().__init__()
        self.embed, self.mix = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head, self.loss = nn.Linear(WIDTH, CLASSES, bias=not tied), loss
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens, labels):
        return self.loss(self.head(self.mix(self.embed(tokens)).tanh()), labels)


def batch(device, rows):
    tokens, labels = torch.randint(CLASSES, (2, rows, length_on(device)), device=device)
    labels[0, 5:90] = labels[-1, ::7] = -100
    return tokens, labels


def largest_value(text):
    """In elements, of those that a step makes."""
    made = re.findall(r"%\d+: \w+\[([\d, ]+)", text)
    return max(math.prod(map(int, sizes.split(","))) for sizes in made)


def head_rows(text):
    """The rows that the head's matmuls take, forward and backward."""
    total = 0
    for line in re.findall(r".*aten::(?:add)?mm_?\(.*", text):
        sizes = {int(n) for pair in re.findall(r"\[(\d+), (\d+)", line) for n in pair}
        if CLASSES in sizes or re.search(r"%(embed|head)\.weight", line):
            total += sum(sizes - {WIDTH, CLASSES})
    return total


@pytest.fixture
def stages(monkeypatch, capfd):
    """Gives the text of the stages that were compiled."""
    monkeypatch.setenv("HEADRACE_DUMP", "graph")
    return lambda: "".join(re.findall(r"== stage \d+ ==\n(?:[^=].*\n)*", capfd.readouterr().err))


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "biased"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_step(device, name, tied, stages):
    model = Model(LOSSES[name], tied=tied).to(device)
    plain, (tokens, labels) = copy.deepcopy(model), batch(device, 6)
    labels[3:] = labels[:3].roll(1, 0)  # as many count in each micro-batch, whatever the loss
    loss = hr.Pipeline(model, ranks=2, microbatches=2).step(tokens, labels)
    expected = plain(tokens, labels)
    expected.backward()
    assert_close(loss, expected, "loss")
    assert_same_gradients(model, plain)
    text, rows = stages(), 3 * length_on(device)
    assert name == "soft targets" or largest_value(text) < 0.6 * rows * CLASSES
    assert 2.9 * rows < head_rows(text) <= 3 * rows


@pytest.mark.parametrize("name", ["plain", "smoothed", "capped and shifted", "by rows", "z-loss"])
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "biased"])
def test_a_compiled_function_scales_its_gradients_afterwards(device, name, tied):
    model = Model(LOSSES[name], tied=tied).to(device)
    plain, fast, inputs = copy.deepcopy(model), hr.compile(model), batch(device, 3)
    losses = [each(*inputs) for each in (fast, plain)]
    for loss in losses:
        (loss * -2.5).backward(retain_graph=True)
        loss.exp().log().backward()
    assert_close(*losses)
    assert_same_gradients(model, plain)
    report, rows = fast.explain(*inputs), inputs[0].numel()
    text = "\n".join(report.forward.steps + report.backward.steps)
    assert largest_value(text) < 0.6 * rows * CLASSES
    assert 2.9 * rows < head_rows(text) <= 3 * rows


@pytest.mark.parametrize("differentiates", [False, True])
def test_a_call_of_the_pipeline(device, differentiates, stages):
    model = Model(flat).to(device)
    plain, inputs = copy.deepcopy(model), batch(device, 6)
    with torch.set_grad_enabled(differentiates):
        losses = [f(*inputs) for f in (hr.Pipeline(model, ranks=2, microbatches=2), plain)]
    assert_close(*losses)
    if differentiates:
        for loss in losses:
            loss.square().backward()
        assert_same_gradients(model, plain)
    assert largest_value(stages()) < inputs[0].numel() // 2 * CLASSES


@pytest.mark.parametrize(
    "options",
    [
        {"checkpoint": "always"},
        {"ranks": 1},
        {"ranks": 3, "split": ["mix", "head"], "schedule": "zb-h1"},
    ],
    ids=str,
)
def test_unequal_micro_batches_of_which_one_has_no_target(device, options):
    model = Model(flat).to(device)
    plain, (tokens, labels) = copy.deepcopy(model), batch(device, 10)
    labels[4:7] = -100
    pipe = hr.Pipeline(model, **{"ranks": 2, "microbatches": 3, **options})
    loss, expected = pipe.step(tokens, labels, loss_scale=4.0), plain(tokens, labels)
    (4 * expected).backward()
    assert_close(loss, expected)
    assert_same_gradients(model, plain)
    assert "embed.weight" in pipe.plan.stages[-1].parameters


@pytest.mark.parametrize("frozen", ["head", "mix"])
def test_frozen_layers(device, frozen, stages):
    model = Model(flat, tied=False).to(device)
    for layer in (model.embed, getattr(model, frozen)):
        layer.requires_grad_(False)
    plain, inputs = copy.deepcopy(model), batch(device, 3)
    hr.Pipeline(model, ranks=2, microbatches=1).step(*inputs)
    plain(*inputs).backward()
    assert_same_gradients(model, plain)
    assert head_rows(stages()) == 2 * inputs[0].numel()


class Further(Model):
    """Its loss also gets the model, which has more layers."""

    def __init__(self, loss):
        super().__init__(lambda logits, labels: loss(self, logits, labels))
        self.temperature, self.again = nn.Parameter(torch.tensor(0.3)), nn.Embedding(CLASSES, 4)
        self.last = nn.Linear(4, 1)


def cut_after_the_head(_model, logits, labels):
    hr.pipe_split()
    return flat(logits, labels)


def feed_later_layers(model, logits, labels):
    loss, guesses = flat(logits, labels.clamp(min=0)), logits.argmax(-1)
    hr.pipe_split()
    return loss + model.last(model.again(guesses)).square().mean()


def weigh_by_later_layers(model, logits, labels):
    losses = flat(logits, labels, reduction="none")
    return (losses * model.last(model.again(labels.clamp(min=0))).detach().flatten()).mean()


@pytest.mark.parametrize(
    ("loss", "ranks", "last_stage"),
    [
        (cut_after_the_head, 2, []),
        (feed_later_layers, 2, ["again.weight", "last.weight", "last.bias"]),
        (lambda model, z, t: flat(z / model.temperature.exp(), t), 3, None),
        (weigh_by_later_layers, 4, None),
    ],
)
def test_a_loss_that_spans_stages(device, loss, ranks, last_stage):
    model, inputs = Further(loss).to(device), batch(device, 3)
    expected = model(*inputs)
    weights = list(model.parameters())
    wanted = torch.autograd.grad(expected, weights, allow_unused=True)
    for is_step in (True, False):
        model.zero_grad()
        pipe = hr.Pipeline(model, ranks=ranks, microbatches=1)
        actual = pipe.step(*inputs) if is_step else pipe(*inputs)
        if not is_step:
            actual.backward()
        assert_close(actual, expected)
        for weight, gradient in zip(weights, wanted, strict=True):
            assert_close(weight.grad, gradient)
        assert last_stage is None or sorted(pipe.plan.stages[-1].parameters) == sorted(last_stage)


class Penalised(torch.autograd.Function):
    """Its gradient is not linear in the cotangent, nor zero in rows that the loss leaves out."""

    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return logits.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 1e-6 * ctx.saved_tensors[0]


NEEDING_MORE = {
    "a penalty in the backward pass": lambda z, t: flat(Penalised.apply(z), t),
    "the same, shifted": lambda z, t: flat(Penalised.apply(z)[:, :-1], t[:, 1:]),
    "a cotangent that follows from the loss": lambda z, t: (
        flat(z, t, reduction="none").view(3, -1).mean(1).square().mean()
    ),
    "rows that the shift leaves out": lambda z, t: (
        flat(z[:, :-1], t[:, 1:]) + z.logsumexp(-1).mean()
    ),
    "two shifts": lambda z, t: flat(z[:, :-1], t[:, 1:]) + flat(z[:, 2:], t[:, 2:]),
    "mixed rows": lambda z, t: flat(z - z.mean(1, keepdim=True), t),
}


@pytest.mark.parametrize("name", NEEDING_MORE)
def test_losses_that_need_more_than_a_chunk_stay_right(device, name):
    model = Model(NEEDING_MORE[name]).to(device)
    plain, inputs = copy.deepcopy(model), batch(device, 3)
    (3 * plain(*inputs)).backward()
    (3 * hr.compile(model)(*inputs)).backward()
    assert_same_gradients(model, plain)
    model.zero_grad()
    hr.Pipeline(model, ranks=2, microbatches=1).step(*inputs, loss_scale=3.0)
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16"])
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_hugging_face(device, architecture, precision, stages):
    model, _ = llama_twins(vocabulary=2 * CLASSES, layers=1)
    if architecture == "gemma2":
        sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "num_hidden_layers": 1}
        config = hf.Gemma2Config(vocab_size=2 * CLASSES, final_logit_softcapping=2.0, **sizes)
        model = hf.Gemma2ForCausalLM(config)
    model.to(device, torch.bfloat16 if precision == "bfloat16" else torch.float32)
    tokens, labels = (each.view(-1, 40) for each in batch(device, 3))
    plain, inputs = (
        copy.deepcopy(model),
        {"input_ids": tokens, "labels": labels, "use_cache": False},
    )
    with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
        loss = hr.Pipeline(model, ranks=2, microbatches=1).step(**inputs)
        expected = plain(**inputs).loss
    expected.backward()
    assert_close(loss, expected)
    assert_same_gradients(model, plain, 1e-4 if precision == "float32" else 2e-2)
    assert largest_value(stages()) < 0.6 * tokens.numel() * 2 * CLASSES


@pytest.mark.parametrize("target", [CLASSES, -1])
def test_a_target_that_is_no_class_changes_nothing(device, target):
    if device != "cpu":
        pytest.skip("a failed assertion ends the process's use of the GPU, as in plain PyTorch")
    model, (tokens, labels) = Model(flat), batch(device, 3)
    labels[2, -1] = target
    with pytest.raises(IndexError, match=f"Target {target} is out of bounds"):
        hr.Pipeline(model, ranks=2, microbatches=1).step(tokens, labels)
    assert all(each.grad is None for each in model.parameters())
