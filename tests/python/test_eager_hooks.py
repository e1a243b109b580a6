"""Hooks, custom functions and state outside the modules, in eager stages: exact or refused."""

import copy
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from support import Apply, Twins, around, assert_close, assert_same_gradients
from torch import nn
from torch.utils.checkpoint import checkpoint

import headrace as hr

OPTIONS = {"compile": False, "ranks": 2, "microbatches": 2, "split": ["2"]}
REFUSAL = "computes otherwise for each micro-batch"


def sequences(count=16, length=5):
    return torch.randn(count, length, 6)


def hooked(h, hook):
    h = h.clone()
    h.register_hook(hook)
    return h


def selected(h, function):
    mask, result = h[:, 0, 0] > 0, h.clone()
    result[mask] = function(h[mask])
    return result


def centred_by_numpy(h):
    result, array = torch.empty(h.shape), h.detach().numpy()
    result.numpy()[:] = array - array.mean()
    return result


# Each shows `function` the rows in another place.
LAYOUTS = {
    "rows first": lambda h, function: function(h),
    "flat": lambda h, function: function(h.flatten(0, 1)).view_as(h),
    "sequence first": lambda h, function: function(h.transpose(0, 1)).transpose(0, 1),
    "selected": selected,
}
MIXING = {
    "a norm": lambda g: g / g.norm(),
    "a norm of a view": lambda g: g / g.reshape(-1).norm(),
    "the number of elements": lambda g: g / g.numel(),
    "a root of that": lambda g: g * g.numel() ** -0.5,
    "that in a method": lambda g: g.div(g.numel()),
    "that in a tensor": lambda g: g.div(g.new_tensor(g.numel())),
    "a sum that is spread out": lambda g: g.sum().expand_as(g),
    "an array": lambda g: torch.from_numpy(g.numpy() - g.numpy().mean()),
    "a tensor that NumPy fills": centred_by_numpy,
}
APART = {
    "a reversal": lambda g: g * -0.5,
    "a literal": lambda g: g * torch.tensor([1.0, 2, 3, 4, 5, 6]),
    "the width": lambda g: g * g.shape[-1] ** -0.5,
    "a mean over the width": lambda g: g - g.mean(-1, keepdim=True),
}


def with_hook(layout, hook):
    return around(lambda _m, h: LAYOUTS[layout](h, lambda part: hooked(part, hook)))


@pytest.mark.parametrize("count", [16, 15])
@pytest.mark.parametrize("hook", [*MIXING, *APART])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_hook_costs_the_overlap_only_if_it_mixes_rows(layout, hook, count):
    twins = Twins(with_hook(layout, (MIXING | APART)[hook]), **OPTIONS)
    for _ in range(2):
        twins.step(sequences(count), target=sequences(count))
    assert bool(twins.pipe.plan.barriers) == (hook in MIXING)


@pytest.mark.parametrize("threshold", [8, 15, 16])
def test_a_hook_that_branches_on_the_number_of_rows_gets_the_whole_batch(threshold):
    model = with_hook("rows first", lambda g: -g if len(g) > threshold else g)
    twins = Twins(model, **OPTIONS | {"microbatches": 4}).step(sequences(), target=sequences())
    assert bool(twins.pipe.plan.barriers) == (threshold < 16)


@pytest.mark.parametrize("threshold", range(1, 12))
def test_a_counter_that_passes_a_threshold_is_refused_wherever_that_falls(threshold):
    state = {"calls": 0}

    def layer(_m, h):
        state["calls"] += 1
        return h.tanh() if state["calls"] > threshold else h

    twins = Twins(around(layer), **OPTIONS)
    twins.reference[1].function = lambda _m, h: h

    def train():
        for _ in range(threshold):  # for as long as the plain model stays below it
            twins.step(sequences(), target=sequences())

    with pytest.raises(hr.Error, match="counter"):
        train()


def test_a_counter_for_a_log_goes_with_new_lengths_and_a_cache():
    state, table = {"calls": 0}, functools.cache(lambda length: torch.ones(length, 1) / length)

    def layer(_m, h):
        state["calls"] += 1
        return h * table(h.size(1))

    twins = Twins(around(layer), **OPTIONS)
    for length in (5, 5, 7, 7, 5, 3, 7):
        twins.pipe.step(sequences(length=length), target=sequences(length=length))
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            twins.pipe(sequences())
    assert not twins.pipe.plan.barriers


@pytest.mark.parametrize("dim", [0, 1])
def test_a_gradient_whose_shape_does_not_show_its_rows_is_exact(dim):
    model = with_hook("sequence first", lambda g: g - g.mean(dim, keepdim=True))
    Twins(model, **OPTIONS).step(sequences(length=8), target=sequences(length=8))


class Spread(torch.autograd.Function):
    """Its backward pass computes with a size that only its forward pass has read."""

    @staticmethod
    def forward(ctx, h):
        ctx.count = h.size(0)
        return h.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.count**0.5


def test_a_custom_function_that_counts_rows_is_exact_across_processes():
    model, x, y = around(lambda _m, h: Spread.apply(h)), sequences(), sequences()
    reference = copy.deepcopy(model)
    F.mse_loss(reference(x), y).backward()

    def main(_rank):
        pipe = hr.Pipeline(copy.deepcopy(model), F.mse_loss, **OPTIONS)
        pipe.step(x, target=y)
        for name, parameter in pipe.named_parameters():
            assert_close(parameter.grad, reference.get_parameter(name).grad, name)

    hr.spawn(2, main)


@pytest.mark.parametrize("hook", [*MIXING, *APART])
def test_the_backward_pass_of_an_output_is_exact_or_refused(hook):
    model = nn.Sequential(*around(lambda _m, h: h), Apply(lambda _m, h: hooked(h, hooks[hook])))
    hooks, twins, x = MIXING | APART, Twins(model, **OPTIONS), sequences()
    loss = twins.pipe(x).sum()
    if hook in MIXING:
        with pytest.raises(RuntimeError, match="cannot split the batch"):
            loss.backward()
        return
    loss.backward()
    twins.reference(x).sum().backward()
    assert_same_gradients(twins.model, twins.reference)


USES = {
    "forward": lambda h, number: h * number,
    "backward": lambda h, number: hooked(h, lambda g: g * number),
}


@pytest.mark.parametrize("count", [16, 15])
@pytest.mark.parametrize("mixes", [False, True])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_counter_outside_the_modules_is_refused(layout, use, mixes, count):
    calls = itertools.count(2)

    def layer(_m, h):
        result = LAYOUTS[layout](h, lambda part: USES[use](part, next(calls)))
        return result - h.mean(0) if mixes else result

    model = around(layer)
    with pytest.raises(hr.Error, match=REFUSAL):
        hr.Pipeline(model, F.mse_loss, **OPTIONS).step(sequences(count), target=sequences(count))
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_counter_that_feeds_a_hook_advances_once_for_each_accumulated_batch():
    def make():
        calls = itertools.count(2)
        torch.manual_seed(0)
        return around(lambda _m, h: USES["backward"](h, next(calls)))

    model, reference = make(), make()
    batches = [{"input": sequences(8), "target": sequences(8)} for _ in range(3)]
    hr.Pipeline(model, F.mse_loss, checkpoint="always", **OPTIONS).accumulate(batches)
    for batch in batches:
        F.mse_loss(reference(batch["input"]), batch["target"]).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("matters", [False, True])
def test_a_result_that_is_carried_outside_the_modules_is_refused_if_it_matters(matters):
    def make():
        state = {"mean": torch.zeros(6)}

        def layer(_m, h):
            state["mean"] = 0.9 * state["mean"] + 0.1 * h.detach().mean((0, 1))
            return h - state["mean"] if matters else h

        return layer

    twins = Twins(around(make()), **OPTIONS)
    twins.reference[1].function = make()
    if not matters:
        twins.step(sequences(), target=sequences())
        return
    with pytest.raises(hr.Error, match=REFUSAL):
        twins.pipe.step(sequences(), target=sequences())


def test_tensors_and_generators_outside_the_modules_change_once():
    def make():
        decay, generator = torch.ones(2, 6), torch.Generator().manual_seed(1)
        mean, variance = torch.zeros(5), torch.ones(5)

        def layer(_m, h):
            h = F.batch_norm(
                h + torch.rand(h.shape, generator=generator), mean, variance, None, None, True
            )
            return h * decay[0].mul_(0.5).clone() + decay[1].add_(1) + mean.sum()

        return layer

    twins = Twins(around(make()), **OPTIONS)
    twins.reference[1].function = make()
    twins.step(sequences(), target=sequences()).step(sequences(), target=sequences())


class Shift(torch.autograd.Function):
    """Gives its bias the gradient that `reduce` makes."""

    @staticmethod
    def forward(ctx, h, bias, reduce):
        ctx.reduce = reduce
        return h + bias

    @staticmethod
    def backward(ctx, gradient):
        return gradient, ctx.reduce(gradient, (0, 1)), None


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean, torch.amax])
def test_only_a_sum_over_the_rows_is_a_term_of_a_weights_gradient(reduce):
    model = around(lambda m, h: Shift.apply(h, m.bias, reduce), bias=nn.Parameter(torch.zeros(6)))
    twins = Twins(model, **OPTIONS).step(sequences(), target=sequences())
    assert bool(twins.pipe.plan.barriers) == (reduce is not torch.sum)


def test_a_layer_whose_result_numpy_fills_gets_the_whole_batch():
    twins = Twins(around(lambda _m, h: h * centred_by_numpy(h)), **OPTIONS)
    assert twins.step(sequences(), target=sequences()).pipe.plan.barriers


def adds_up_a_gradient():
    total = torch.zeros(6)

    def hook(gradient):
        total.add_(gradient.sum((0, 1)) / gradient.size(-1))

    return lambda h: hooked(h, hook), lambda: total


def checkpoints_a_closure():
    scale = torch.ones(6, requires_grad=True)
    part = functools.partial(checkpoint, lambda h: h * scale / h.size(-1), use_reentrant=True)
    return part, lambda: scale.grad


def averages_the_norm():
    average = torch.ones(())

    def hook(gradient):
        return gradient / average.mul_(0.9).add_(gradient.norm())

    return lambda h: hooked(h, hook), lambda: average


def draws_in_a_hook():
    generator = torch.Generator().manual_seed(1)
    part = functools.partial(hooked, hook=lambda g: g * torch.rand(g.shape, generator=generator))
    return part, lambda: generator.get_state().float()


def fills_a_cache():
    table = functools.cache(lambda: torch.arange(6.0) * 0.5)
    return lambda h: h + table(), table


@pytest.mark.parametrize("mixes", [False, True])
@pytest.mark.parametrize(
    "make",
    [adds_up_a_gradient, checkpoints_a_closure, averages_the_norm, draws_in_a_hook, fills_a_cache],
)
def test_the_runs_that_check_the_layers_leave_nothing_behind(make, mixes):
    (own, own_state), (plain, plain_state) = make(), make()
    twins = Twins(around(lambda _m, h: own(h) - h.mean(0) if mixes else own(h)), **OPTIONS)
    twins.reference[1].function = lambda _m, h: plain(h) - h.mean(0) if mixes else plain(h)
    twins.step(sequences(), target=sequences()).step(sequences(), target=sequences())
    assert_close(own_state(), plain_state(), "the state outside the modules")
    assert bool(twins.pipe.plan.barriers) == (mixes or make in (averages_the_norm, draws_in_a_hook))


@pytest.mark.parametrize("use", ["forward", "backward"])
def test_a_tensor_outside_the_modules_that_each_run_replaces_is_refused(use):
    state = {"scale": torch.ones(())}

    def scaled(h):
        result = h * state["scale"]
        state["scale"] = state["scale"] + (h.norm() if use == "backward" else 1)
        return result

    def layer(_m, h):
        return (scaled(h) if use == "forward" else hooked(h, scaled)) - h.mean(0)

    with pytest.raises(hr.Error, match=REFUSAL):
        hr.Pipeline(around(layer), F.mse_loss, **OPTIONS).step(sequences(), target=sequences())


def test_a_hook_may_read_the_gradient_of_an_output_that_is_one_micro_batch():
    model = around(lambda _m, h: hooked(h - h.mean(0), lambda g: g / g.norm().item()))
    twins, x = Twins(model, **OPTIONS), sequences()
    for forward in (twins.pipe, twins.reference):
        forward(x).square().sum().backward()
    assert_same_gradients(twins.model, twins.reference)


def test_a_tensor_that_is_filled_once_under_an_outside_flag_is_refused():
    table, source, filled = torch.zeros(6), torch.randn(6), []

    def layer(_m, h):
        if not filled:
            filled.append(table.copy_(source))
        return h + table

    with pytest.raises(hr.Error, match=REFUSAL):
        hr.Pipeline(around(layer), F.mse_loss, **OPTIONS).step(sequences(), target=sequences())


def test_a_layer_that_asks_for_its_first_parameter_may_be_annealed():
    def layer(m, h):
        return h.to(next(m.parameters()).dtype) * m.temperature

    twins = Twins(around(layer, inner=nn.Linear(6, 6), temperature=1.0), **OPTIONS)
    for temperature in (1.0, 0.9, 0.8):
        twins.model[1].temperature = twins.reference[1].temperature = temperature
        twins.step(sequences(), target=sequences())
