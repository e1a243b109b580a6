"""Whatever a model's code does is reproduced, or refused by name."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import Around, Twins, assert_close, gradients, mlp, needs_torchscript, rows
from torch import nn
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


CAPTURED = {
    "writes through views": write_through_views,
    "a mutated literal": mutate_a_literal,
    "out=": write_to_out,
    "changes of shape in place": reshape_in_place,
    "assignment by mask": assign_by_mask,
    "nonzero": lambda _m, h, x: h.index_put(tuple((x > 0).nonzero().t()), torch.tensor(1.0)),
    "tolist": lambda _m, h, x: h * torch.tensor((x > 0).tolist()),
    "numpy": lambda _m, h, x: h * torch.from_numpy(x.numpy() * 2),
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


def follow_the_batch(model, h, _x):
    model.level.add_(h.detach().mean())
    return h * model.level


def reseed(_model, h, _x):
    torch.manual_seed(5)
    return F.dropout(h)


def swallow_the_error(_model, h, _x):
    try:
        return h * h.sum().item()
    except RuntimeError:
        return h


LOG = []
REFUSED = {
    "_local_scalar_dense.*depends on a weight": lambda _m, h, _x: h if h.sum() > 0 else -h,
    "aten::index reads a value": lambda _m, h, _x: h * h[h > 0].sum(),
    "tolist": lambda _m, h, _x: torch.tensor(h.tolist()),
    "item": swallow_the_error,
    "without calling an operator": lambda _m, h, x: h * bool(x.data_ptr()),
    "keeps a tensor after it returns": lambda _m, h, _x: LOG.append(h) or h,
    "kept from an earlier call": carry_state,
    'updates "level" from the batch': follow_the_batch,
    "sparse": lambda m, h, _x: h @ torch.sparse.mm(m.sparse, m.first.weight),
    "passes through": lambda m, h, x: h + F.embedding(x.argmax(1), m.first.weight, sparse=True),
    "in its backward pass.*Use amax": lambda m, h, _x: h / m.first.weight.max(),
    "own generator": lambda _m, h, _x: h * torch.rand(6, generator=torch.Generator()),
    "seeds the random generator": reseed,
}


@pytest.mark.parametrize(("message", "function"), REFUSED.items(), ids=REFUSED)
def test_what_is_refused_leaves_the_model_usable(message, function):
    model = Around(function, state=None, level=torch.ones(()), sparse=torch.eye(6).to_sparse())
    with pytest.raises(hr.CaptureError, match=message):
        hr.Pipeline(model, F.mse_loss).step(rows(), target=rows())
    assert all(p.grad is None for p in model.parameters())
    assert (model.state, model.level) == (None, 1)
    assert model(rows()).isfinite().all()


def test_python_runs_only_to_capture():
    calls = []
    twins = Twins(Around(lambda _m, h, _x: calls.append(len(h)) or h))
    for count in (8, 8, 10, 10, 8):
        twins.pipe.step(rows(count), target=rows(count))
    assert calls == [2, 3]


def test_a_branch_that_differs_between_micro_batches_and_steps():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp(4)

        def forward(self, x):
            first = self.layers[0](x)
            if x[0, 0] > 0:
                return self.layers[3](self.layers[2](self.layers[1](first)))
            return self.layers[3](first) + first

    model = Branches()
    pipe = hr.Pipeline(model, F.mse_loss, ranks=4, microbatches=4, schedule="zb-h1")
    for signs in ([1, 1, 1, 1], [1, -1, -1, 1], [-1, -1, -1, -1]):
        x, y = rows(), rows()
        x[::2, 0] = torch.tensor(signs)
        model.zero_grad()
        F.mse_loss(torch.cat([model(part) for part in x.chunk(4)]), y).backward()
        expected = gradients(model)
        model.zero_grad()
        pipe.step(x, target=y)
        for name, gradient in gradients(model).items():
            assert_close(gradient, expected[name], name)


def test_flags_hooks_and_tensors_changed_between_steps():
    model = Around(lambda m, h, _x: h * m.table if m.flag else h, flag=True, table=torch.randn(6))
    twins, table = Twins(model), torch.randn(6)
    for change in [
        lambda each: setattr(each, "table", table),
        lambda each: setattr(each, "flag", False),
        lambda each: each.first.register_forward_hook(lambda _m, _x, out: out * 3),
        lambda each: setattr(each.last, "weight", each.first.weight),
        lambda each: setattr(each, "function", lambda _m, h, _x: h.sin()),
    ]:
        twins.step(rows(), target=rows())
        twins.both(change)
    twins.step(rows(), target=rows())


def test_a_number_that_the_loss_closes_over():
    weight = 1.0
    twins = Twins(mlp(), lambda out, _: sum(weight * each.mean() for each in out.chunk(2, 1)))
    twins.step(rows(), target=rows())
    weight = 3.0
    twins.step(rows(), target=rows())


def test_a_new_attribute_at_an_old_ones_address():
    twins = Twins(Around(None))
    for scale in range(1, 5):
        twins.both(lambda each: setattr(each, "function", None))
        twins.model.function = twins.reference.function = lambda _m, h, _x, scale=scale: h * scale
        twins.step(rows(), target=rows())


def test_a_distributions_check_still_runs():
    # Any use of torch.compile turns the checks off by default.
    model = Around(lambda _m, h, x: torch.distributions.Normal(h, x + 0 * h, True).mean)
    with pytest.raises(RuntimeError, match="A check of the model's failed"):
        hr.Pipeline(model, F.mse_loss).step(rows(), target=rows())


def test_recapture_picks_up_what_is_not_watched():
    config = {"scale": 1}
    twins = Twins(Around(lambda _m, h, _x: h * config["scale"])).step(rows(), target=rows())
    config["scale"] = 2
    twins.pipe.recapture()
    twins.step(rows(), target=rows())


def test_a_counter_moves_once_per_step_and_warns_once():
    def count(model, h, _x):
        model.calls += 1
        return h * model.calls

    twins = Twins(Around(count, calls=0))
    twins.pipe.prepare(rows(10), target=rows(10))
    with pytest.warns(UserWarning, match="because its forward pass changes an attribute") as seen:
        [twins.step(rows(10), target=rows(10)) for _ in range(12)]
    assert (twins.model.calls, len(seen)) == (12, 1)


def test_pythons_random_numbers_are_drawn_for_each_step():
    twins = Twins(Around(lambda _m, h, _x: h * random.random()))
    twins.reference.register_forward_pre_hook(lambda *_: states.append(random.getstate()))
    twins.reference.register_forward_hook(lambda *_: random.setstate(states.pop()))
    states = []
    twins.step(rows(10), target=rows(10)).step(rows(10), target=rows(10))


def test_shapes_that_never_repeat_warn_with_the_cause():
    pipe = hr.Pipeline(mlp(2), F.mse_loss, microbatches=1)
    with pytest.warns(UserWarning, match="because the arguments' shapes change"):
        [pipe.step(rows(count), target=rows(count)) for count in range(1, 9)]


def test_a_custom_operator():
    @torch.library.custom_op("headrace_test::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy(force=True) ** 3)

    cube.register_autograd(
        lambda ctx, gradient: 3 * gradient * ctx.saved_tensors[0] ** 2,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    Twins(Around(lambda _m, h, _x: cube(h))).step(rows(), target=rows())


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
