"""The model's code runs once in each step, so nothing that it reads is frozen."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Apply, Around, Twins, around, assert_close, leaf, mlp, rows
from torch import nn

import headrace as hr

SETTINGS = {"beta": 1.0}


class Settings:
    beta = 1.0


def spellings():
    """Pairs of a way to read a number and a way to set it."""
    namespace, array, items, tensor = SimpleNamespace(), np.ones(1), [0] * 999, torch.ones(())
    return [
        (lambda: namespace.beta, lambda v: setattr(namespace, "beta", v)),
        (lambda: SETTINGS["beta"], lambda v: SETTINGS.update(beta=v)),
        (lambda: Settings.beta, lambda v: setattr(Settings, "beta", v)),
        (lambda: float(array[0]), array.fill),
        (lambda: torch.tensor(array).float(), array.fill),
        (lambda: items[500], lambda v: items.insert(500, v)),
        (lambda: tensor, tensor.fill_),
        (tensor.item, tensor.fill_),
    ]


@pytest.mark.parametrize(("read", "write"), spellings())
def test_a_coefficient_that_is_annealed(read, write, kind):
    model = around(lambda _m, h: (h * read()).tanh())
    twins = Twins(model, lambda out, y: F.mse_loss(out, y) + read() * out.abs().sum(), **kind)
    for value in (1.0, 0.5, 0.25, 0.0, 0.5):
        write(value)
        twins.step(rows(), target=rows())


@pytest.mark.parametrize(
    "use",
    [
        lambda h, v: h * v + v,
        lambda h, v: v - h / v,
        lambda h, v: torch.add(h, h.sin(), alpha=v),
        lambda h, v: h.clamp(-v, v),
        lambda h, v: F.leaky_relu(h, v),
        lambda h, v: h.abs() ** v,
        lambda h, v: h * torch.tensor(v),
        lambda h, v: h + torch.full_like(h, v),
        lambda h, v: torch.where(h > v, h, v),
    ],
)
def test_a_changed_number_builds_no_kernel(use, monkeypatch, capfd):
    monkeypatch.setenv("HEADRACE_DUMP", "kernels")
    settings = SimpleNamespace()
    twins = Twins(Around(lambda _m, h, _x: use(h, settings.value).tanh()))
    for step, settings.value in enumerate((0.3, 0.4, 0.6, 0.7, 0.8)):
        twins.step(rows(), target=rows())
        assert step < 2 or not capfd.readouterr().err
        capfd.readouterr()


def test_flags_hooks_classes_and_tensors_changed_between_steps():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = Around(lambda m, h, _x: h * m.table if m.flag else h, flag=True, table=torch.randn(6))
    twins, table = Twins(model), torch.randn(6)
    for change in [
        lambda each: setattr(each, "table", table),
        lambda each: setattr(each, "flag", False),
        lambda each: each.first.register_forward_hook(lambda _m, _x, out: out * 3),
        lambda each: setattr(each.last, "__class__", Doubled),
        lambda each: setattr(each.last, "weight", each.first.weight),
        lambda each: setattr(each, "function", lambda _m, h, _x: h.sin()),
    ]:
        twins.step(rows(), target=rows())
        twins.both(change)
    twins.step(rows(), target=rows())


def test_a_teacher_that_is_replaced(kind):
    holder = SimpleNamespace()
    twins = Twins(mlp(2), lambda out, y: F.mse_loss(out, holder.teacher(y).detach()), **kind)
    for _ in range(2):
        holder.teacher = nn.Sequential(nn.Linear(6, 6), nn.Dropout(1.0))
        twins.step(rows(), target=rows())
        holder.teacher.eval()
        twins.step(rows(), target=rows())


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng])
def test_a_private_generator_draws_for_each_row_and_step(make):
    def function(model, h, _x):
        return h * torch.tensor([[model.generator.random()] for _ in range(len(h))]).float()

    twins = Twins(Around(function, generator=make(0)))
    twins.step(rows(10), target=rows(10)).step(rows(10), target=rows(10))
    assert twins.pipe.plan.barriers == []


def test_side_effects_happen_once_and_see_the_whole_batch():
    def function(model, h, _x):
        model.calls += 1
        model.log.append({"hidden": h.detach(), "best": h.argmax(1), "rows": len(h)})
        return h * model.calls

    twins = Twins(Around(function, calls=0, log=[]))
    twins.pipe.prepare(rows(10), target=rows(10))
    for count in (8, 8, 10, 10, 8):
        twins.step(rows(count), target=rows(count))
    assert twins.model.calls == 5
    torch.testing.assert_close(twins.model.log, twins.reference.log)


def test_a_list_with_an_entry_for_each_row():
    def function(model, x, lengths, tags):
        mask = torch.arange(6) < torch.tensor(lengths)[:, None]
        scales = torch.tensor([[each["scale"]] for each in tags])
        return model.body(x * mask) * scales

    twins = Twins(Apply(function, body=mlp(4)))
    for _ in range(2):
        lengths, tags = torch.randint(1, 7, (8,)).tolist(), [{"scale": i / 8} for i in range(8)]
        twins.step(rows(), lengths, tags, target=rows())
    assert twins.pipe.plan.barriers == []


def test_arguments_whose_length_equals_the_rows_by_chance():
    def function(model, x, mask, prototypes):
        h = model.body(x)
        return F.scaled_dot_product_attention(h, h, h, mask) @ prototypes.t()

    twins, mask = Twins(Apply(function, body=mlp(4))), torch.ones(8, 8).tril().bool()
    twins.step(torch.randn(8, 8, 6), mask, rows(), target=torch.randn(8, 8, 8))
    assert twins.pipe.plan.barriers == []


def test_static_code_runs_once_for_each_shape_until_recapture():
    calls, settings = [], {"scale": 1}
    model = Around(lambda _m, h, _x: calls.append(len(h)) or h * settings["scale"])
    twins = Twins(model, static=True)
    for count in (8, 8, 10, 10, 8):
        twins.pipe.step(rows(count), target=rows(count))
    assert calls == [8, 10]
    settings["scale"] = 2
    with pytest.raises(hr.Error, match=r"call recapture\(\)"):
        twins.pipe.verify(rows(), target=rows())
    twins.pipe.recapture()
    model.zero_grad()
    twins.step(rows(), target=rows())


def test_static_code_follows_its_arguments_and_modes():
    model = Apply(lambda m, x, scale: m.body(x) * scale * (2 + m.training), body=mlp(2))
    twins = Twins(model, static=True)
    twins.step(rows(), 1, target=rows()).step(rows(), 2, target=rows())
    twins.both(nn.Module.eval)
    twins.step(rows(), 2, target=rows())
    with pytest.raises(TypeError, match='"1" is a ndarray, which static=True cannot compare'):
        twins.pipe.step(rows(), np.ones(1), target=rows())


def test_a_compiled_function_runs_its_code_in_each_call():
    settings, log = SimpleNamespace(), []

    def function(x):
        log.append(x.sin())
        return log[-1] * settings.beta

    compiled, static = hr.compile(function), hr.compile(function, static=True)
    for settings.beta in (1.0, 2.0, 3.0):
        x = leaf(4)
        assert_close(compiled(x), x.sin() * settings.beta)
        assert_close(log[-1], x.sin())
    for _ in range(3):
        assert_close(static(x), x.sin() * 3)
    assert len(log) == 4


def test_a_hook_on_an_argument_of_a_compiled_function():
    def function(h):
        h.retain_grad()
        h.register_hook(lambda gradient: gradient * 3)
        return h.sin().sum()

    results = []
    for each in (function, hr.compile(function)):
        x = torch.arange(4.0).requires_grad_()
        h = x * 2
        (each(h) + h.sum()).backward()
        results.append((x.grad, h.grad))
    torch.testing.assert_close(*results)
