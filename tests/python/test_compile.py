"""What hr.compile takes, when it captures again, and what it refuses."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from compile_support import assert_same, wave
from support import (
    Gpt,
    Twins,
    assert_close,
    assert_same_gradients,
    leaf,
    mlp,
    rows,
    token_loss,
    tokens,
)
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import headrace as hr


@pytest.mark.parametrize("partition", ["min-cut", "save-all"])
def test_a_module_shares_its_parameters_and_trains_alike(partition):
    model = Gpt()
    reference, fast = copy.deepcopy(model), hr.compile(model, partition)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert all(a is b for a, b in zip(fast.parameters(), model.parameters(), strict=True))
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (fast, reference)]
    for _ in range(3):
        x, y = tokens(), tokens()
        for each, optimizer in zip((fast, reference), optimizers, strict=True):
            optimizer.step()
            token_loss(each(x), y).backward()
        assert_same_gradients(model, reference)


def test_a_compiled_module_is_a_module():
    model = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.5))
    fast, x = hr.compile(model), rows()
    assert not torch.equal(fast(x), fast(x))
    assert fast.eval() is fast
    assert not model.training
    visited = []
    assert fast.apply(visited.append) is fast
    assert visited[-1] is model
    for each in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_close(each(x), model(x))
    assert copy.deepcopy(fast).get_parameter("0.weight") is not model[0].weight
    fast.double().register_forward_hook(lambda _module, _args, output: output + 1)
    assert_close(fast(x.double()), model[0](x.double()) + 1)


def test_it_decorates_a_method():
    class Layer(nn.Linear):
        @hr.compile
        def forward(self, x):
            return F.linear(x, self.weight).relu() * self.training

    layer, x = Layer(6, 6), rows()
    assert_close(layer(x), (x @ layer.weight.T).relu())
    assert not layer.eval()(x).any()


STRIDES = {
    "transposed": lambda x: x.transpose(1, 3),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: x[1:, :, ::2, 1:],
    "broadcast": lambda x: x[:1, :, :1].expand(3, -1, 4, -1),
    "overlapping": lambda x: x.unfold(3, 3, 1),
    "empty": lambda x: x[:0],
    "no dimensions": lambda x: x[1, 1, 1, 1],
}


@pytest.mark.parametrize("layout", STRIDES)
def test_any_strides(layout):
    a, b = (STRIDES[layout](leaf(2, 3, 5, 7)) for _ in range(2))
    assert_same(wave, a, b)
    assert hr.compile(wave)(a, b).stride() == wave(a, b).stride() or a.numel() == 0
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        assert_same(wave, a, b)


def test_nested_and_keyword_arguments():
    @dataclass
    class Pair:
        left: torch.Tensor
        factor: float

    def function(pair, items, *, scale=1, shift=None):
        total = pair.left * pair.factor + items["a"][0] * scale
        return {"total": total if shift is None else total + shift, "rest": (3, None, [-total])}

    fast, x, y = hr.compile(function), leaf(4), leaf(4)
    for factor, keywords in [(2, {}), (3, {}), (3, {"scale": y}), (3, {"shift": y}), (2, {})]:
        actual, expected = (f(Pair(x, factor), {"a": [y]}, **keywords) for f in (fast, function))
        assert actual["rest"][:2] == (3, None)
        assert_close(actual["rest"][2][0], expected["rest"][2][0])
        assert_close(*(torch.autograd.grad(out["total"].sum(), y)[0] for out in (actual, expected)))


def test_static_code_runs_once_per_shape_and_branch():
    captures = []

    def function(x):
        captures.append(x.shape)
        return x.sin() if x.sum() > 0 else x.cos()

    fast = hr.compile(function, static=True)
    for x in [torch.ones(3), -torch.ones(3), torch.ones(4), torch.ones(3) * 2, -torch.ones(3)]:
        assert_close(fast(x), x.sin() if x.sum() > 0 else x.cos())
    assert len(captures) == 3
    fast.recapture()
    fast(torch.ones(3))
    assert len(captures) == 4


def test_it_watches_the_modules_and_numbers_that_a_function_refers_to():
    model, scale, x = nn.Sequential(nn.Linear(6, 6), nn.Dropout(1.0)), 2, rows()

    def helper(x):
        return model(x) * scale

    def apply(module, x):
        return module(x) * scale

    given = hr.compile(apply)
    functions = [
        hr.compile(lambda x: helper(x)),
        hr.compile(partial(apply, model)),
        lambda x: given(model, x),
    ]
    for training, scale in [(True, 2), (False, 2), (False, 3)]:
        model.train(training)
        for function in functions:
            assert_close(function(x), model(x) * scale)


def test_it_watches_what_a_function_takes_from_a_dict_a_list_or_an_object():
    table, items, settings = {"w": leaf(4), "scale": 2}, [leaf(4)], SimpleNamespace(shift=1)

    def function(x):
        return x * table["w"] * table["scale"] + items[0] + settings.shift

    fast, x = hr.compile(function), leaf(4)
    for change in (
        lambda: None,
        lambda: table.update(w=leaf(4)),
        lambda: table.update(scale=3),
        lambda: items.insert(0, leaf(4)),
        lambda: setattr(settings, "shift", 5),
    ):
        change()
        assert_close(fast(x), function(x))


def test_one_tensor_passed_twice_is_one_tensor():
    def function(a, b):
        return a.add_(1) * b if a is b else a - b

    fast = hr.compile(function)
    assert fast(torch.ones(2), torch.ones(2)).tolist() == [0, 0]
    assert fast(*[torch.ones(2)] * 2).tolist() == [4, 4]
    assert_same(wave, *[leaf(4)] * 2)


def test_calls_from_several_threads():
    fast = hr.compile(wave)

    def work(size):
        for _ in range(10):
            a, b = leaf(size), leaf(size)
            assert_close(*(torch.autograd.grad(f(a, b).sum(), b)[0] for f in (fast, wave)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [100, 100, 101, 102] * 2))


def test_another_thread_may_draw_numbers_during_a_capture():
    drawn = []

    def function(x):
        y = F.dropout(x)
        with ThreadPoolExecutor(1) as pool:
            drawn.extend(pool.submit(lambda: torch.rand(5).tolist()).result())
        return F.dropout(y)

    hr.compile(function).explain(leaf(7))
    assert not set(drawn) & set(torch.rand(20).tolist())


def test_random_numbers_follow_the_seed():
    fast, x = hr.compile(lambda x: F.dropout(x, 0.5) + torch.rand_like(x)), torch.ones(64)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(torch.stack([fast(x), fast(x)]))
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])
    assert not torch.equal(*runs[0])
    state = torch.get_rng_state()
    hr.compile(torch.sin)(x)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("compile", [True, False])
def test_inside_a_pipeline_or_another_compiled_function(compile):
    Twins(nn.Sequential(hr.compile(mlp(2)), hr.compile(mlp(2))), compile=compile).step(
        rows(), target=rows()
    )
    inner = hr.compile(wave)
    assert_same(lambda a, b: inner(a, b) * a, leaf(4), leaf(4))


def test_tracers_transforms_and_anomaly_detection_see_the_original():
    fast, x = hr.compile(lambda x: x.sin().sum()), leaf(3)
    fast(x)
    assert_close(make_fx(lambda x: fast(x))(torch.ones(3))(x), x.sin().sum())
    assert_close(torch.func.grad(fast)(x), x.cos())
    assert_close(torch.vmap(fast)(x), x.sin())
    with torch.autograd.set_detect_anomaly(True):
        assert fast(x).grad_fn.name() == "SumBackward0"


def test_what_cannot_be_captured():
    layer = nn.Linear(6, 6)
    refused = {
        r"changes an argument from f32\[8, 6\]": lambda x: x.unsqueeze_(0),
        "gives an argument other memory": lambda x: setattr(x, "data", x * 2),
        "leaves grad mode": lambda x: torch._C._set_grad_enabled(False),
        r"calls backward\(\)": lambda x: layer(x).sum().backward(),
        r"uses \.grad": lambda x: layer.bias.grad is None,
    }
    for cause, function in refused.items():
        with pytest.raises(hr.CaptureError, match=f"^compile: .*{cause}"):
            hr.compile(function)(rows())
    assert torch.is_grad_enabled()
    with pytest.raises(hr.CaptureError, match='"x" is a Marked, a subclass'):
        hr.compile(lambda x: x + 1)(rows().as_subclass(type("Marked", (torch.Tensor,), {})))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"partition": "best"}, ValueError, 'partition is "best". Choose "min-cut" or "save-all"'),
        ({"partition": None}, TypeError, "partition is None"),
        ({"memory_budget": 1.5}, ValueError, "memory_budget is 1.5.*from 0 to 1"),
        ({"memory_budget": -0.1}, ValueError, "memory_budget is -0.1"),
        ({"memory_budget": float("nan")}, ValueError, "memory_budget is nan"),
        ({"memory_budget": "half"}, TypeError, "memory_budget is 'half'"),
        ({"partition": "save-all", "memory_budget": 0.5}, ValueError, "cannot meet"),
        ({"static": 1}, TypeError, "static is 1"),
        ({"function": 3}, TypeError, "function is 3"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        hr.compile(**{"function": torch.sin, **options})


def test_the_precision_of_attention_is_part_of_a_capture():
    def attend(x):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(x, x, x)

    compiled, x = hr.compile(attend), torch.randn(1, 2, 16, 8).bfloat16()
    wide = compiled(x)
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        assert torch.equal(compiled(x), hr.compile(attend)(x))
        assert not torch.equal(compiled(x), wide)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)
