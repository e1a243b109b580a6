"""In half precision, a weight is cast once in a step and its gradient is rounded at most once."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from support import (
    Gpt,
    assert_close,
    assert_same_gradients,
    gradients,
    llama_twins,
    on_each_device,
    token_loss,
)
from torch import nn

import headrace as hr

pytestmark = on_each_device


def errors(model, exact):
    truth = gradients(exact)
    return torch.stack([(g - truth[name]).norm() for name, g in gradients(model).items()])


class Weighted(nn.Module):
    """Each gradient is a sum of exact terms, which are large and cancel between micro-batches."""

    def __init__(self):
        super().__init__()
        self.embed, self.linear, self.norm = (
            nn.Embedding(5, 24),
            nn.Linear(24, 40),
            nn.LayerNorm(24),
        )
        self.scale = nn.Parameter(torch.ones(24))

    def forward(self, x, tokens):
        return torch.cat((self.linear(x), self.embed(tokens), x * self.scale, self.norm(x)), 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_terms_that_cancel_over_64_micro_batches_lose_nothing(device, dtype):
    def loss_fn(output, factors):
        return (output * factors).sum()

    model = Weighted().to(device, dtype)
    exact = copy.deepcopy(model).double()
    x = torch.randint(-8, 9, (512, 24), device=device).to(dtype).repeat(2, 1)
    tokens = torch.randint(5, (512,), device=device).repeat(2)
    large = torch.randint(-14, 15, (512, 112), device=device)
    factors = torch.cat((large, torch.randint(2, large.shape, device=device) - large.flip(0)))
    factors[512:] = factors[512:].flip(0)
    pipe = hr.Pipeline(model, loss_fn, ranks=2, microbatches=64, reduction="sum")
    pipe.step(x, tokens, target=factors.to(dtype))
    loss_fn(exact(x.double(), tokens), factors).backward()
    for name, truth in gradients(exact).items():
        actual = model.get_parameter(name).grad
        if name == "norm.weight":  # whose terms are not exact
            assert_close(actual.double(), truth, name, torch.finfo(dtype).eps)
        else:
            assert torch.equal(actual, truth.to(dtype)), name


@pytest.mark.parametrize("architecture", ["gpt", "llama"])
def test_64_micro_batches_are_no_further_from_float64_than_the_whole_batch(device, architecture):
    def loss_of(model, tokens):
        if architecture == "gpt":
            return token_loss(model(tokens).float(), tokens.flip(1))
        return model(input_ids=tokens, labels=tokens).loss

    class Whole(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, tokens):
            return loss_of(self.inner, tokens)

    inner = Gpt(width=32) if architecture == "gpt" else llama_twins(vocabulary=31)[0]
    model = Whole(inner).to(device, torch.bfloat16)
    plain, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    tokens = torch.randint(31, (128, 17), device=device)
    hr.Pipeline(model, ranks=2, microbatches=64).step(tokens)
    plain(tokens).backward()
    exact(tokens).backward()
    assert errors(model, exact).norm() <= errors(plain, exact).norm()


@pytest.mark.parametrize("cache_enabled", [True, False])
@pytest.mark.parametrize("checkpoint", ["never", "always"])
def test_under_autocast_each_step_casts_each_weight_once(
    device, cache_enabled, checkpoint, monkeypatch, capfd
):
    monkeypatch.setenv("HEADRACE_DUMP", "graph")
    model, plain = (each.to(device) for each in llama_twins())
    pipe = hr.Pipeline(model, ranks=2, microbatches=4, checkpoint=checkpoint)
    optimizers = [torch.optim.SGD(each.parameters(), 1.0) for each in (model, plain)]
    for rows in (8, 7):  # the second has micro-batches of two shapes, and other weights
        tokens = torch.randint(64, (rows, 9), device=device)
        with torch.autocast(device, torch.bfloat16, cache_enabled=cache_enabled):
            pipe.step(input_ids=tokens, labels=tokens)
            loss = plain(input_ids=tokens, labels=tokens).loss
        loss.backward()
        assert_same_gradients(model, plain, 2e-2)
        optimizers[1].step()
        model.load_state_dict(plain.state_dict())
        for optimizer in optimizers:
            optimizer.zero_grad()
    stages = "".join(re.findall(r"== stage \d+ ==\n(?:[^=].*\n)*", capfd.readouterr().err))
    casts = re.findall(r"_to_copy\(%\S*(?:proj|embed_tokens)\.weight.*", stages)
    terms = re.findall(r"grad %\S*proj\.weight .*", stages)
    assert len(casts) >= 15
    assert all(each.endswith(" once") for each in casts)
    assert len(terms) >= 14
    assert all(re.search(r"inside %\d+: f32\S* .*aten::mm\(.*bf16", each) for each in terms)


def test_the_casts_are_shared_by_the_micro_batches(device):
    addresses = []

    @torch.library.custom_op(f"headrace_tests::noted_on_{device}", mutates_args=())
    def noted(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        addresses.append(weight)  # held, so that no other has its address
        return x @ weight

    hr.register_rule(f"headrace_tests::noted_on_{device}", "mk,kn->mn")

    class Layer(nn.Linear):
        def forward(self, x):
            return noted(x, self.weight.detach().bfloat16()).float() + self.bias

    x = torch.randn(8, 6, device=device)
    pipe = hr.Pipeline(Layer(6, 6, device=device), F.mse_loss, ranks=1, microbatches=4)
    pipe.prepare(x.bfloat16(), target=x)
    addresses.clear()
    for _ in range(2):
        pipe.step(x.bfloat16(), target=x)
    assert (len(addresses), len({each.data_ptr() for each in addresses})) == (8, 2)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (37, 67, 9), (1100, 800, 203)])
@pytest.mark.parametrize("layout", ["linear", "transposed", "strided"])
def test_a_weights_gradient_at_any_size_and_layout(device, layout, rows, inputs, outputs, threads):
    class Layer(nn.Linear):
        def forward(self, x):
            if layout == "transposed":
                return (self.weight @ x.T.contiguous()).T
            return F.linear(x.repeat(1, 2)[:, ::2] if layout == "strided" else x, self.weight)

    model = Layer(inputs, outputs, bias=False, device=device)
    exact = copy.deepcopy(model).double()
    x, factors = (torch.randn(2 * rows, n, device=device).bfloat16() for n in (inputs, outputs))
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    pipe = hr.Pipeline(model, lambda y, f: (y * f).sum(), ranks=1, microbatches=2, reduction="sum")
    with torch.autocast(device, torch.bfloat16):
        pipe.step(x, target=factors)
    torch.set_num_threads(before)
    (exact(x.double()) * factors).sum().backward()
    tolerance = 1e-6 if device == "cpu" else 1e-5  # tensor cores truncate as they add
    assert_close(model.weight.grad, exact.weight.grad.float(), tolerance=tolerance)
