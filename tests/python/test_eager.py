"""Eager stages run any code as it is, and give the unsplit model's gradients or an error."""

import copy
import itertools
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from support import (
    SCHEDULES,
    Apply,
    Twins,
    around,
    assert_close,
    assert_same_buffers,
    assert_same_gradients,
    layered_gpt,
    mlp,
    rows,
    token_loss,
    tokens,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import headrace as hr

EAGER = {"compile": False}
THREE = {"compile": False, "ranks": 3, "schedule": "zb-h1"}


@pytest.mark.parametrize("recompute", ["never", "except_last"])
@pytest.mark.parametrize("schedule", [*SCHEDULES, "auto"])
def test_tied_weights_and_batches_of_any_size(schedule, recompute):
    twins = Twins(
        layered_gpt(4), token_loss, ranks=3, schedule=schedule, checkpoint=recompute, **EAGER
    )
    for shape in [(10, 5), (3, 5), (1, 5), (8, 7)]:
        twins.step(tokens(*shape), target=tokens(*shape))
    assert all("0.weight" in twins.pipe.plan.stages[i].parameters for i in (0, -1))


class Product(torch.autograd.Function):
    """Counts its backward passes."""

    calls = 0

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        Product.calls += 1
        x, weight = ctx.saved_tensors
        return gradient @ weight.t(), 2 * x.t() @ gradient


def hooked(_m, h):
    h.register_hook(torch.neg)
    return h


def on_another_thread(m, h):
    results = []
    thread = threading.Thread(target=lambda: results.append(m.inner(h).sin()))
    thread.start()
    thread.join()
    return results[0]


LAYERS = {
    "a branch on a weight": lambda m, h: m.inner(h) if m.inner.weight.sum() > 0 else h.sin(),
    "routing": lambda m, h: h.index_put((h[:, 0] > 0,), m.inner(h[h[:, 0] > 0])),
    "numpy": lambda _m, h: h * torch.from_numpy(h.detach().numpy() ** 2),
    "a weight used twice": lambda m, h: m.inner(m.inner(h).tanh()) @ m.inner.weight,
    "in place at the edge": lambda _m, h: h.mul_(2).relu_(),
    "nothing": lambda _m, h: h,
    "no gradient": lambda _m, h: h.detach(),
    "a custom function": lambda m, h: Product.apply(h, m.inner.weight),
    "a hook on its input": hooked,
    "a checkpoint": lambda m, h: checkpoint(m.inner, h.sin(), use_reentrant=False),
    "a reentrant checkpoint": lambda m, h: checkpoint(m.inner, h, use_reentrant=True),
    "another thread": on_another_thread,
    "a sparse gradient": lambda m, h: (
        F.embedding(h.argmax(1), m.inner.weight, sparse=True) + m.inner(h)
    ),
}


@pytest.mark.parametrize("recompute", ["never", "always"])
@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_of_any_code(name, schedule, recompute):
    model = around(LAYERS[name], inner=nn.Linear(6, 6))
    twins = Twins(model, ranks=3, schedule=schedule, checkpoint=recompute, **EAGER)
    twins.step(rows(), target=rows()).step(rows(7), target=rows(7))
    twins.pipe.verify(rows(), target=rows())


def test_a_sparse_embedding_keeps_a_sparse_gradient():
    twins, x, y = (
        Twins(nn.Sequential(nn.Embedding(31, 6, sparse=True), *mlp(2)), **EAGER),
        tokens(8, 1),
        rows()[:, None],
    )
    twins.pipe.step(x, target=y)
    F.mse_loss(twins.reference(x), y).backward()
    assert twins.model[0].weight.grad.is_sparse
    norms = [p.grad.to_dense().norm() for p in twins.reference.parameters()]
    assert_close(twins.pipe.clip_grad_norm(100), torch.stack(norms).norm())
    assert_close(twins.model[0].weight.grad.to_dense(), twins.reference[0].weight.grad.to_dense())


@pytest.mark.parametrize("name", ["a weight used twice", "a checkpoint", "a custom function"])
def test_a_split_backward_pass_repeats_no_work(name):
    twins, x, y = Twins(around(LAYERS[name], inner=nn.Linear(6, 6)), **THREE), rows(), rows()
    with FlopCounterMode(display=False) as plain:
        F.mse_loss(twins.reference(x), y).backward()
    twins.model.zero_grad()
    one_rank = hr.Pipeline(
        twins.model, F.mse_loss, ranks=1, schedule="zb-v", microbatches=4, **EAGER
    )
    Product.calls = 0
    with FlopCounterMode(display=False) as pipelined:
        one_rank.step(x, target=y)
    assert pipelined.get_total_flops() == plain.get_total_flops() > 0
    assert Product.calls == (4 if name == "a custom function" else 0)


class Fan(nn.Linear):
    def forward(self, x, mask=None, *, double=False):
        hidden = super().forward(x) * (2 if double else 1)
        return {
            "hidden": hidden,
            "again": hidden,
            "rest": (mask, x.argmax(1), None, double, "text"),
        }


class Mix(nn.Linear):
    def forward(self, value):
        mask, positions, nothing, double, text = value["rest"]
        assert (value["hidden"] is value["again"], nothing, text) == (True, None, "text")
        hidden = super().forward(value["hidden"]) + positions[:, None] + double
        return hidden if mask is None else hidden.masked_fill(mask, 0), value["again"]


class Add(nn.Module):
    def forward(self, left, right):
        return left + right


@pytest.mark.parametrize("container", [list, nn.ModuleList])
def test_any_values_pass_between_a_list_of_layers(container, kind):
    layers = [Fan(6, 6), Mix(6, 6), Add()]
    reference = copy.deepcopy(layers)
    pipe = hr.Pipeline(container(layers), F.mse_loss, ranks=3, split=["1", "2"], **kind)
    for args, kwargs in [((rows(),), {}), ((rows(), rows() > 0), {"double": True})]:
        y = rows()
        expected = F.mse_loss(reference[2](*reference[1](reference[0](*args, **kwargs))), y)
        expected.backward()
        assert_close(pipe.step(*args, target=y, **kwargs), expected)
    assert_same_gradients(nn.ModuleList(layers), nn.ModuleList(reference))


def test_a_sequential_hands_several_arguments_on():
    class Masked(nn.Linear):
        def forward(self, x, mask=None):
            return super().forward(x) * mask, mask

    model, x, mask = nn.Sequential(Masked(6, 6), Masked(6, 6)), rows(), rows() > 0
    output, _ = hr.Pipeline(model, **EAGER)(x, mask=mask)
    assert_close(output, model[1](*model[0](x, mask))[0])


@pytest.mark.parametrize("count", [1, 4, 8, 10])
@pytest.mark.parametrize("recompute", ["never", "always"])
def test_structured_outputs_are_joined_and_differentiable(count, recompute):
    def finish(m, y):
        return {
            "rows": (y, y),
            "stack": torch.stack([y] * 3),
            "mean": y.mean(),
            "total": y.sum(),
            "bias": m.inner.bias,
            "unused": m.inner(y),
            "count": (y > 0).sum(),
            "nothing": None,
        }

    twins, x = (
        Twins(mlp(3).append(Apply(finish, inner=nn.Linear(6, 6))), checkpoint=recompute, **THREE),
        rows(count),
    )
    outputs = twins.pipe(x), twins.reference(x)
    torch.testing.assert_close(*outputs)
    for each in outputs:
        loss = (
            each["rows"][0].exp().sum() + each["rows"][1].norm() + each["mean"] + each["bias"].sum()
        )
        loss.backward(retain_graph=True)
        loss.backward()
    assert_same_gradients(twins.model, twins.reference)


@pytest.mark.parametrize("recompute", ["never", "always"])
def test_a_weight_computed_before_the_call(recompute):
    source, x, y = torch.randn(6, requires_grad=True), rows(), rows()
    model = around(lambda m, h: h * m.gate)
    pipe = hr.Pipeline(model, F.mse_loss, checkpoint=recompute, **THREE)
    model[1].gate = source.sigmoid()
    (expected,) = torch.autograd.grad(F.mse_loss(model(x), y), source, retain_graph=True)
    assert_close(
        torch.autograd.grad(F.mse_loss(pipe(x), y), source, retain_graph=True)[0], expected
    )
    pipe.step(x, target=y)
    assert_close(source.grad, expected)


def test_an_argument_written_in_place():
    twins, x, y = Twins(nn.Sequential(nn.ReLU(inplace=True), *mlp(2)), **THREE), rows(), rows()
    expected = x.clone()
    F.mse_loss(twins.reference(expected), y).backward()
    twins.pipe.step(x, target=y)
    assert_same_gradients(twins.model, twins.reference)
    assert torch.equal(x, expected)


def test_a_layers_exception_arrives_as_itself_and_changes_nothing():
    class ExpectedError(Exception):
        pass

    def explode(m, h):
        def in_backward(_gradient):
            raise ExpectedError("backward")

        calls.append(None)
        if len(calls) == 3 and m.where == "forward":
            raise ExpectedError("forward")
        if len(calls) == 3 and m.where == "backward":
            h.register_hook(in_backward)
        return h

    calls = []
    twins = Twins(around(explode, where=None), **THREE).step(rows(), target=rows())
    for where in ("forward", "backward"):
        calls.clear()
        twins.model[1].where = where
        with pytest.raises(ExpectedError, match=where):
            twins.pipe.step(rows(), target=rows())
        assert_same_gradients(twins.model, twins.reference)
    twins.step(rows(), target=rows())


def test_a_tensor_left_for_another_stage_is_refused():
    def remember(m, h):
        m.penalty = h.square().mean()
        return h

    model = around(remember)
    pipe = hr.Pipeline(model, lambda out, y: F.mse_loss(out, y) + model[1].penalty, **THREE)
    with pytest.raises(hr.Error, match="left behind by another stage"):
        pipe.step(rows(), target=rows())


def test_unsafe_writes_are_refused():
    views = [Apply(lambda _m, h: (h, h[:, :3])), Apply(lambda _m, h, part: h.mul_(2) + part.sum())]
    with pytest.raises(hr.Error, match="shares memory with another of its inputs"):
        hr.Pipeline([nn.Linear(6, 6), *views], F.mse_loss, **THREE).step(rows(), target=rows())
    layers = [Apply(lambda _m, x, table: x + table.add_(1)), *mlp(2)]
    with pytest.raises(hr.Error, match="all micro-batches share"):
        hr.Pipeline(layers, chunk_spec={1: None}, per_microbatch=True, **THREE)(
            rows(), torch.zeros(6)
        )
    model = nn.Sequential(mlp(1), nn.ReLU(inplace=True), nn.Linear(6, 6))  # tanh saves its result
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        hr.Pipeline(model, F.mse_loss, **THREE).step(rows(), target=rows())


def test_a_recomputation_that_differs_is_refused():
    draw = random.Random(0)
    pipe = hr.Pipeline(
        around(lambda _m, h: h * draw.random()), F.mse_loss, checkpoint="always", **THREE
    )
    with pytest.raises(hr.Error, match="stage 1 gave another result when it was recomputed"):
        pipe.step(rows(), target=rows())


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def with_hook(model):
    model.register_forward_hook(lambda _m, _x, out: 2 * out)
    return model


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Residual(*mlp()), {}, "Residual has a forward of its own"),
        (with_hook(mlp()), {}, "itself has hooks"),
        (mlp(2), {"ranks": 3}, "at most 2 stages, one per layer"),
        (
            nn.Sequential(Residual(*mlp(2)), mlp(2)),
            {"split": ["0.1"]},
            "begins at one of the model's layers: 0, 1",
        ),
    ],
)
def test_what_is_no_row_of_layers_is_refused(model, options, message):
    with pytest.raises(hr.ArgumentError, match=message):
        hr.Pipeline(model, F.mse_loss, **options, **EAGER).step(rows(), target=rows())


def test_a_cut_inside_a_nested_sequential():
    twins = Twins(nn.Sequential(mlp(2), mlp(2)), ranks=3, split=["1", "1.1"], **EAGER)
    plan = twins.step(rows(), target=rows()).pipe.plan
    assert [len(stage.parameters) for stage in plan.stages] == [4, 2, 2]


def test_a_sequential_that_cannot_be_captured_runs_eagerly_with_one_warning():
    twins = Twins(nn.Sequential(around(LAYERS["a sparse gradient"], inner=nn.Linear(6, 6))))
    with pytest.warns(UserWarning, match=r"(?s)will run eagerly.*sparse") as warned:
        twins.step(rows(), target=rows()).step(rows(5), target=rows(5))
    assert len(warned) == 1
    with pytest.raises(hr.CaptureError, match=r"(?s)sparse.*compile=False"):
        hr.Pipeline(Residual(*twins.model), F.mse_loss).step(rows(), target=rows())


def carry(m, h):
    result, m.last = h + m.last, h.detach()[:1, :1]
    return result


def with_gradient_hook(weight, hook):
    derived = weight * 1
    derived.register_hook(hook)
    return derived


MIXING = {
    "a mean over the rows": lambda _m, h: h - h.mean(0),
    "a neighbour": lambda _m, h: h + h.roll(1, 0),
    "the first row": lambda _m, h: h + h[:1],
    "a row's position": lambda _m, h: h + torch.arange(len(h))[:, None],
    "the number of rows": lambda _m, h: h * (1 + 1 / len(h)),
    "a branch on their number": lambda _m, h: h.tanh() if len(h) > 6 else h.sin(),
    "a weight by their number": lambda m, h: h * (m.norm.bias if len(h) < 8 else m.norm.weight),
    "a column by their number": lambda _m, h: h * h[:, min(len(h), 5), None],
    "columns by their number": lambda _m, h: h * h[:, : len(h)].sum(1, keepdim=True),
    "a table's entry by their number": lambda m, h: h * m.table[len(h) - 1],
    "as many of the largest": lambda _m, h: h * h.repeat(1, 2).topk(len(h))[0][:, -1:],
    "a shift by their number": lambda _m, h: h.roll(len(h), 1),
    "a number that grows in steps": lambda _m, h: h * (1 + len(h) // 8),
    "a detach by their number": lambda _m, h: h + (h.detach() if len(h) > 4 else h),
    "a result by their number": lambda _m, h: [h.sin(), h.cos()][len(h) > 4],
    "a buffer by their number": lambda m, h: (
        h + [m.norm.running_mean, m.norm.running_var][len(h) > 4]
    ),
    "a weight's function": lambda m, h: h * (torch.sin if len(h) > 4 else torch.cos)(m.norm.weight),
    "a branch after a selection": lambda _m, h: (
        h.index_put((h < 99,), h[h < 99]).sin() if len(h) > 4 else h.index_put((h < 99,), h[h < 99])
    ),
    "the first four": lambda _m, h: torch.cat([h[:4].sin(), h[4:]]),
    "the fourth": lambda _m, h: h - h[3],
    "given parts": lambda _m, h: torch.cat(h.split([3, 5])[::-1]),
    "a branch on the rows": lambda _m, h: h if h[0, 0] > 0 else -h,
    "a table with a row for each": lambda m, h: h * m.table,
    "batch norm": lambda m, h: m.norm(h),
    "a tensor from the last call": carry,
    "an index for the whole batch": lambda _m, h: h * h.flatten()[torch.arange(8) * 6, None],
    "a diagonal": lambda _m, h: h * h[torch.arange(len(h)), torch.arange(len(h)) % 6, None],
    "values to scatter": lambda _m, h: h.masked_scatter(h > 0, torch.arange(48.0)),
    "more values than it scatters": lambda _m, h: h.masked_scatter(h > 0, h),
    "a hook that takes a row": lambda _m, h: (h.register_hook(lambda g: g[:1].expand_as(g)), h)[1],
    "two halves": lambda _m, h: h.reshape(2, -1).softmax(1).view(-1, 6),
    "the rows as a factor": lambda _m, h: F.layer_norm(h, (6,), eps=1 / len(h)),
    "the rows as a sum": lambda _m, h: h / torch.ones(len(h)).sum(),
    "a sum in an attribute": lambda m, h: h + m.table[0].add_(h.detach().sum(0)),
    "a queue": lambda m, h: h * m.table.copy_(h.detach().expand(8, 6)).mean(),
    "a seeded generator": lambda _m, h: h * torch.rand(h.shape, generator=torch.Generator()),
    "a hook that counts rows": lambda _m, h: (h.register_hook(lambda g: g * len(g)), h)[1],
    "a hook on a weight's copy": lambda m, h: h * with_gradient_hook(m.norm.weight, torch.sign),
    "a hook that mixes rows": lambda _m, h: (h.register_hook(lambda g: g / g.norm()), h)[1],
}


@pytest.mark.parametrize("name", MIXING)
def test_a_layer_that_mixes_rows_gets_the_whole_batch(name):
    twins = Twins(around(MIXING[name], norm=nn.BatchNorm1d(6), last=0, table=rows()), **THREE)
    twins.step(rows(), target=rows()).step(rows(), target=rows())
    assert_same_buffers(twins.model, twins.reference)
    assert "the batch runs as one micro-batch" in twins.pipe.plan.barriers[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda _m, h: h.tanh() if len(h) > 1 else h,
        lambda _m, h: h.view(-1, 2, 3).squeeze().softmax(1).view(-1, 6),
    ],
)
def test_a_layer_that_treats_a_single_row_otherwise_gets_the_whole_batch(function):
    twins = Twins(around(function), microbatches=8, **THREE).step(rows(), target=rows())
    assert "the number of rows" in twins.pipe.plan.barriers[0]


def reads_memory(h):
    assert h.data_ptr()
    return h


WIDE = {
    "operators": lambda _m, h: h.relu_(),
    "a read of memory": lambda _m, h: reads_memory(h),
    "a selection": lambda _m, h: h.index_put((h > 0,), h[h > 0] * 2),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("counts", [False, True])
@pytest.mark.parametrize("name", WIDE)
def test_large_layers_are_checked_for_counting_the_rows(name, counts, autocast):
    def branch(_m, h):
        return h.tanh() if counts and len(h) > 6 else h.sin()

    wide = 1 << 17
    layers = nn.Linear(6, wide), Apply(WIDE[name]), nn.Linear(wide, 6), Apply(branch)
    pipe = hr.Pipeline(nn.Sequential(*layers), F.mse_loss, ranks=2, split=["2"], compile=False)
    with torch.autocast("cpu", enabled=autocast):
        pipe.step(rows(), target=rows())
    assert ["the number of rows" in each for each in pipe.plan.barriers] == [True] * counts


def test_the_check_for_counting_never_computes_a_large_result():
    wide, has_data = 1 << 17, []

    def look(_m, h):
        try:
            has_data.append((len(h), h.data_ptr() != 0))
        except RuntimeError:
            has_data.append((len(h), False))
        return h * 2

    model = nn.Sequential(nn.Linear(6, wide), Apply(look), nn.Linear(wide, 6))
    pipe = hr.Pipeline(model, F.mse_loss, ranks=2, split=["2"], microbatches=2, **EAGER)
    for _ in range(2):
        pipe.step(rows(), target=rows())
    assert has_data == [(4, True), (4, True), (8, False), (4, True), (4, True)]


@pytest.mark.parametrize("layer", range(3))
def test_what_a_hook_keeps_of_the_dry_run_has_its_values(layer):
    wide, kept, x = 1 << 17, [], rows()
    model = nn.Sequential(nn.Linear(6, wide), nn.LayerNorm(wide), nn.Linear(wide, 6))
    expected = model[: layer + 1](x)
    model[layer].register_forward_hook(lambda _m, _x, out: kept.append(out.detach()))
    hr.Pipeline(model, F.mse_loss, ranks=2, split=["2"], **EAGER).step(x, target=rows())
    assert_close(kept[-1], expected)


def test_layers_that_cannot_count_the_rows_run_once_for_each_micro_batch():
    seen = []
    model = around(lambda _m, h: (seen.append(len(h)), h)[1])
    hr.Pipeline(model, F.mse_loss, microbatches=4, checkpoint="never", **THREE).step(
        rows(), target=rows()
    )
    assert seen == [2] * 4


def test_a_linear_hook_on_a_weights_copy_costs_no_overlap():
    def mask_gradient(m, h):
        return h * with_gradient_hook(m.norm.weight, lambda g: g * m.mask * (m.norm.weight < 2))

    twins = Twins(around(mask_gradient, norm=nn.LayerNorm(6), mask=torch.arange(6) % 2), **THREE)
    assert twins.step(rows(), target=rows()).pipe.plan.barriers == []


def test_a_hook_that_a_layer_puts_on_its_parameter_is_refused():
    model = around(lambda m, h: m.inner.bias.register_hook(torch.sign) and h, inner=nn.Linear(6, 6))
    with pytest.raises(hr.Error, match="Register it before the step"):
        hr.Pipeline(model, F.mse_loss, **THREE).step(rows(), target=rows())


KEEPING = {
    "a counter": lambda m, _h: setattr(m, "kept", [m.kept[0] + 1]),
    "a log": lambda m, h: m.kept.append(len(h)),
    "a result": lambda m, h: setattr(m, "kept", h.detach()),
}


@pytest.mark.parametrize("checkpoint", ["never", "always"])
@pytest.mark.parametrize("name", KEEPING)
def test_a_layers_python_state_ends_as_the_plain_models(name, checkpoint):
    model = around(lambda m, h: KEEPING[name](m, h) or h, kept=[0])
    twins = Twins(model, checkpoint=checkpoint, **THREE)
    twins.step(rows(), target=rows()).step(rows(), target=rows())
    torch.testing.assert_close(model[1].kept, twins.reference[1].kept)
    assert '"1.kept"' in twins.pipe.plan.barriers[0]


def test_a_cache_that_is_filled_once_costs_no_overlap():
    def cache(m, h):
        m.scale, m.width = m.scale or 2.0, h.shape[1:]
        return h * m.scale

    twins = Twins(around(cache, scale=None), **THREE).step(rows(), target=rows())
    assert twins.pipe.plan.barriers == []


def test_python_state_that_other_processes_would_miss_is_refused():
    def main(_rank):
        model = around(lambda m, h: KEEPING["a log"](m, h) or h, kept=[])
        with pytest.raises(hr.Error, match=r'changes "1\.kept" in each call.*in a buffer'):
            hr.Pipeline(model, F.mse_loss, **EAGER).step(torch.ones(8, 6), target=torch.ones(8, 6))

    hr.spawn(2, main)


def test_a_layer_that_counts_its_calls_is_refused():
    counter = itertools.count(2)
    pipe = hr.Pipeline(around(lambda _m, h: h * next(counter)), F.mse_loss, microbatches=4, **THREE)
    with pytest.raises(hr.Error, match=r"computes otherwise for each.*per_microbatch=True"):
        pipe.step(rows(), target=rows())


def test_a_layer_may_read_the_plan_and_may_not_call_its_pipeline():
    model, plans = mlp(2), []
    pipe = hr.Pipeline(model, F.mse_loss, microbatches=1, **EAGER)
    model[0].register_forward_hook(lambda *_: plans.append(pipe.plan))
    pipe.step(rows(), target=rows())
    assert [len(plan.stages) for plan in plans] == [2]
    model[1].register_forward_hook(lambda _m, _x, out: pipe(out))
    with pytest.raises(hr.Error, match="calls the pipeline that is running it"):
        pipe.step(rows(), target=rows())


def test_a_frozen_model_is_verified_for_an_input_that_needs_a_gradient(kind):
    x = rows().requires_grad_()
    hr.Pipeline(mlp(2).requires_grad_(False), F.mse_loss, **kind).verify(x, target=rows())
    assert x.grad is None
