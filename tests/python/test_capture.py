"""Whatever a model's code does is reproduced, or refused by name."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import (
    Apply,
    Around,
    Twins,
    around,
    assert_close,
    gradients,
    mlp,
    needs_torchscript,
    on_each_device,
    rows,
)
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import headrace as hr


def write_through_views(_model, h, x):
    out = torch.empty(len(h), 6)
    out[:, :3] = h[:, 3:]
    out.t()[3:].copy_(x[:, :3].t())
    alias = out.view(-1, 2, 3)
    out.add_(out.flip(1))
    alias[:, 0].mul_(2)
    return alias.flatten(1)


def mutate_a_literal(_model, h, _x):
    scale = torch.tensor([1.0, 2, 3, 4, 5, 6])
    scale += 1
    return h * scale


def write_to_out(_model, h, x):
    return h * torch.add(x, 1, out=torch.empty(0)) * torch.cumsum(x, 1, out=x.new_empty(0))


def reshape_in_place(_model, h, _x):
    return (h + 1).t_().unsqueeze_(0)[0].t()


def assign_by_mask(_model, h, x):
    h = h.clone()
    h[x > 0] = h[x > 0] * 2
    return h


def write_through_numpy(_model, h, x):
    scale = x + 1
    array = scale.numpy()
    array[:, :2] = 3
    scale.mul_(2)
    return h * scale * float(array[0, 0])


CAPTURED = {
    "writes through views": write_through_views,
    "a mutated literal": mutate_a_literal,
    "out=": write_to_out,
    "changes of shape in place": reshape_in_place,
    "assignment by mask": assign_by_mask,
    "nonzero": lambda _m, h, x: h.index_put(tuple((x > 0).nonzero().t()), torch.tensor(1.0)),
    "tolist": lambda _m, h, x: h * torch.tensor((x > 0).tolist()),
    "numpy": lambda _m, h, x: h * torch.from_numpy(x.numpy() * 2),
    "a write through numpy": write_through_numpy,
    "a formatted tensor": lambda _m, h, _x: h * bool(f"{h}"),
    "a view as complex": lambda _m, h, _x: torch.view_as_real(
        torch.view_as_complex(h.view(-1, 3, 2)).conj() * 1j
    ).flatten(1),
    "a view as integers": lambda _m, h, x: h * (x.view(torch.int32) & 1),
    "integer division": lambda _m, h, x: h * (7 // (x.abs().long() + 1)),
    "one_hot": lambda _m, h, x: h * F.one_hot(x.argmax(1), 6),
    "a printed tensor": lambda _m, h, _x: h * bool(repr(h)),
    "sort and gather": lambda _m, h, _x: h.sort(1).values + h.topk(6).values.cumsum(1),
    "checkpoint": lambda m, h, _x: checkpoint(lambda t: m.first(t).sin(), h, use_reentrant=False),
    "a gradient in the forward pass": lambda _m, h, _x: torch.autograd.grad(
        h.sin().sum(), h, create_graph=True
    )[0],
    "a linear solve": lambda m, h, _x: torch.linalg.solve(
        m.first.weight + 3 * torch.eye(6), h.t()
    ).t(),
    "a distribution": lambda _m, h, x: torch.distributions.Normal(h, h.exp()).log_prob(x),
    "mish and silu": lambda _m, h, _x: F.mish(F.silu(h)),
    "fft": lambda _m, h, _x: torch.fft.irfft(torch.fft.rfft(h) * 2, 6),
}


@pytest.mark.parametrize("function", CAPTURED.values(), ids=CAPTURED)
def test_what_is_captured(function):
    twins = Twins(Around(function))
    twins.step(rows(), target=rows()).step(rows(), target=rows())


def carry_state(model, h, _x):
    model.state = h.detach() if model.state is None else model.state + h.detach()
    return h + model.state


def reseed(_model, h, _x):
    torch.manual_seed(5)
    return F.dropout(h)


def loop_over_experts(model, h, _x):
    choice, out = h.argmax(1) % 3, torch.zeros_like(h)
    for expert in choice.unique():
        (picked,) = torch.where(choice == expert)
        out.index_add_(0, picked, h[picked] * model.first.weight[expert])
    return out


def penalize_the_gradient(model, h, _x):
    (slope,) = torch.autograd.grad(model.first(h).tanh().sum(), h, create_graph=True)
    return h + (slope.norm(dim=1, keepdim=True) - 1).square()


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, h):
        ctx.function = function
        ctx.save_for_backward(h)
        return function(h)

    @staticmethod
    def backward(ctx, gradient):
        h = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(h).backward(gradient)
        return None, h.grad


READING = {
    "a branch": lambda _m, h, _x: h if h.sum() > 0 else -h,
    "a mask": lambda _m, h, _x: h * h[h > 0].sum(),
    "tolist": lambda _m, h, _x: h + torch.tensor(h.tolist()),
    "experts in a loop": loop_over_experts,
    "torch.cond": lambda _m, h, _x: torch.cond(h.sum() > 0, torch.sin, torch.cos, (h,)),
}
UNUSUAL = {
    "state from the last call": carry_state,
    "the gradient of max": lambda m, h, _x: h / m.first.weight.max(),
    "its own generator": lambda _m, h, _x: h * torch.rand(h.shape, generator=torch.Generator()),
    "a seed": reseed,
    "a reentrant checkpoint": lambda m, h, _x: checkpoint(m.first, h, use_reentrant=True),
    "a home-made checkpoint": lambda m, h, _x: OwnCheckpoint.apply(m.first, h),
    "a gradient penalty": penalize_the_gradient,
    "max_norm": lambda m, h, x: h * F.embedding(x.argmax(1), m.table, max_norm=0.5),
    "scale_grad_by_freq": lambda m, h, x: (
        h * F.embedding(x.argmax(1), m.table, scale_grad_by_freq=True)
    ),
    "a hook on a tensor": lambda _m, h, _x: (h.register_hook(lambda g: g / g.norm()), h)[1],
}


@pytest.mark.parametrize("name", READING | UNUSUAL)
def test_what_people_really_write(name):
    model = Around((READING | UNUSUAL)[name], state=None, table=nn.Parameter(torch.randn(6, 6)))
    twins = Twins(model)
    for _ in range(3):
        twins.step(rows(), target=rows())
    assert_close(model.table, twins.reference.table)
    if name in READING:
        assert "depends on a weight" in twins.pipe.plan.barriers[0]
        assert "test_capture.py" in twins.pipe.plan.barriers[0]


def test_a_home_made_checkpoint_in_a_sequential(kind):
    model = around(lambda m, h: OwnCheckpoint.apply(m.inner, h), inner=nn.Linear(6, 6))
    Twins(model, **kind).step(rows(), target=rows())


def test_torch_cond_in_a_sequential(kind):
    model = around(lambda m, h: torch.cond(m.flag, torch.sin, torch.cos, (h,)))
    model[1].register_buffer("flag", torch.tensor(True))
    twins = Twins(model, **kind).step(rows(), target=rows())
    twins.both(lambda each: each[1].flag.fill_(False))
    twins.step(rows(), target=rows())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@on_each_device
def test_flex_attention(kind, device, monkeypatch):
    # PyTorch refuses a backward pass on a CPU, though only its compiled form lacks one.
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)

    def attend(_model, h):
        heads = h.view(len(h), 1, 6, 16)
        mask = create_block_mask(lambda _b, _h, q, k: q >= k, None, None, 6, 6, device=device)
        out = flex_attention(heads, heads, heads, lambda s, _b, _h, q, k: s + (k - q) / 4, mask)
        return out.flatten(1)

    model = nn.Sequential(nn.Linear(6, 96), Apply(attend), nn.Linear(96, 6), nn.Linear(6, 6))
    Twins(model.to(device), **kind).step(rows().to(device), target=rows().to(device))


def swallow_the_error(model, h, _x):
    try:
        return h @ torch.sparse.mm(model.sparse, model.first.weight)
    except RuntimeError:
        return h


REFUSED = {
    "without calling an operator": lambda _m, h, x: h * bool(x.data_ptr()),
    "sparse": swallow_the_error,
    "passes through": lambda m, h, x: h + F.embedding(x.argmax(1), m.first.weight, sparse=True),
    "reads a gradient": lambda _m, h, _x: (h.register_hook(lambda g: g * g.sum().item()), h)[1],
}


@pytest.mark.parametrize(("message", "function"), REFUSED.items(), ids=REFUSED)
def test_what_is_refused_changes_nothing(message, function):
    def with_effects(model, h, x):
        model.level.add_(1)
        model.log.append(h)
        return function(model, carry_state(model, h, x), x)

    sparse = torch.eye(6).to_sparse()
    model = Around(with_effects, state=None, level=torch.ones(()), sparse=sparse, log=[])
    with pytest.raises(hr.CaptureError, match=message):
        hr.Pipeline(model, F.mse_loss).step(rows(), target=rows())
    assert all(p.grad is None for p in model.parameters())
    assert (model.state, model.level, model.log) == (None, 1, [])
    assert model(rows()).isfinite().all()


@pytest.mark.parametrize("make", [lambda: nn.Parameter(torch.ones(6)), lambda: nn.Linear(6, 6)])
def test_a_parameter_that_the_model_creates_is_refused_until_it_exists(make):
    def create(model, h, _x):
        if model.late is None:
            model.late = make()
        return model.late(h) if callable(model.late) else h * model.late

    model = Around(create, late=None)
    with pytest.raises(hr.ArgumentError, match=r'creates "late".*Call the model once first'):
        hr.Pipeline(model, F.mse_loss).step(rows(), target=rows())
    assert model.late is None
    model(rows())
    Twins(model).step(rows(), target=rows())


def test_a_branch_that_differs_between_steps():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp(4)

        def forward(self, x):
            first = self.layers[0](x)
            if x[0, 0] > 0:
                return self.layers[3](self.layers[2](self.layers[1](first)))
            return self.layers[3](first) + first

    for per_microbatch in (False, True):
        model = Branches()
        options = {"ranks": 4, "microbatches": 4, "per_microbatch": per_microbatch}
        pipe = hr.Pipeline(model, F.mse_loss, schedule="zb-h1", **options)
        for signs in ([1, 1, 1, 1], [1, -1, -1, 1], [-1, -1, 1, -1]):
            x, y = rows(), rows()
            x[::2, 0] = torch.tensor(signs)
            model.zero_grad()
            parts = x.chunk(4 if per_microbatch else 1)
            F.mse_loss(torch.cat([model(part) for part in parts]), y).backward()
            expected = gradients(model)
            model.zero_grad()
            pipe.step(x, target=y)
            for name, gradient in gradients(model).items():
                assert_close(gradient, expected[name], name)


def test_a_distributions_check_still_runs():
    # Any use of torch.compile turns the checks off by default.
    model = Around(lambda _m, h, x: torch.distributions.Normal(h, x + 0 * h, True).mean)
    with pytest.raises(RuntimeError, match="A check of the model's failed"):
        hr.Pipeline(model, F.mse_loss).step(rows(), target=rows())


def test_a_custom_operator():
    @torch.library.custom_op("headrace_test::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy(force=True) ** 3)

    cube.register_autograd(
        lambda ctx, gradient: 3 * gradient * ctx.saved_tensors[0] ** 2,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    twins = Twins(Around(lambda _m, h, _x: cube(h))).step(rows(), target=rows())
    assert re.match("headrace_test::cube at .* has no dimension rule", twins.pipe.plan.barriers[0])
    hr.register_rule("headrace_test::cube", "ij->ij")
    twins = Twins(Around(lambda _m, h, _x: cube(h))).step(rows(), target=rows())
    assert twins.pipe.plan.barriers == []


def scripted(module):
    return torch.jit.script(module)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("wrap", [torch.compile, pytest.param(scripted, marks=needs_torchscript)])
def test_a_compiled_submodule(wrap):
    twins = Twins(mlp(3))
    twins.model[1] = wrap(twins.model[1])
    x, y = rows(), rows()
    twins.pipe.step(x, target=y)
    F.mse_loss(twins.reference(x), y).backward()
    for ours, theirs in zip(twins.model.parameters(), twins.reference.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)
