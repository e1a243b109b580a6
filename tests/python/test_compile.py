"""hr.compile under autograd, against the function that it compiles."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import (
    Apply,
    Gpt,
    Twins,
    assert_close,
    assert_same_gradients,
    mlp,
    rows,
    token_loss,
    tokens,
)
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import headrace as hr


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def assert_same(function, *inputs, **options):
    """Values and gradients, on a capturing call and on a later one."""
    fast = hr.compile(function, **options)
    wanted = [each for each in inputs if each.requires_grad]
    for _ in range(2):
        actual, expected = fast(*inputs), function(*inputs)
        assert_close(actual, expected)
        cotangent = torch.randn_like(expected)
        pairs = [torch.autograd.grad(each, wanted, cotangent) for each in (actual, expected)]
        for ours, theirs in zip(*pairs, strict=True):
            assert_close(ours, theirs)


def wave(a, b):
    return (a * b).sin() + b.cos()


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


def test_it_captures_once_per_shape_and_branch():
    captures = []

    def function(x):
        captures.append(x.shape)
        return x.sin() if x.sum() > 0 else x.cos()

    fast = hr.compile(function)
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


def test_retain_graph_and_a_second_backward_pass():
    a, b = leaf(64), leaf(64)
    loss = hr.compile(lambda a, b: (a @ b * a).exp().sin())(a / 8, b).sum()
    first = torch.autograd.grad(loss, a, retain_graph=True)[0]
    assert torch.equal(first, torch.autograd.grad(loss, a)[0])
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_an_unused_output_gives_no_gradient_and_no_nan():
    def function(a, b):
        return a.sin(), (a * 0).sqrt() + b, a > 0

    a, b = leaf(5), leaf(5)
    used, _, mask = hr.compile(function)(a, b)
    used.sum().backward()
    assert_close(a.grad, a.cos())
    assert b.grad is None
    assert not mask.requires_grad


def test_gradients_share_no_memory():
    a, b, c, d = leaf(6), leaf(6), leaf(2, 3), leaf(3, 2)
    fast = hr.compile(lambda a, b, c, d: (a + b + c.view(6) + d.view(6)) * 2)
    for _ in range(2):
        fast(a, b, c, d).sum().backward()
    assert all(each.grad.eq(4).all() for each in (a, b, c, d))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    model, x = nn.Sequential(mlp(2), nn.BatchNorm1d(6)), rows()
    reference, fast = copy.deepcopy(model), hr.compile(model)
    for _ in range(2):
        with mode():
            output = fast(x * 1)
            assert not output.requires_grad
            assert_close(output, reference(x))
        assert fast(x).requires_grad
        reference(x)
    assert_close(model[1].running_var, reference[1].running_var)


def test_autocast():
    model, x = mlp(2), rows()
    reference, fast = copy.deepcopy(model), hr.compile(model)
    assert fast(x).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = fast(x), reference(x)
    assert_close(actual, expected, tolerance=1e-2)
    (actual.sum() + expected.sum()).backward()
    assert_same_gradients(model, reference, tolerance=1e-2)


def test_only_saved_tensors_must_stay_unchanged():
    fast = hr.compile(lambda a, b, w: (a.sin() + b, (a @ w).exp() @ w))
    a, b, w = leaf(4, 4) * 1, leaf(4, 4) * 1, leaf(4, 4)
    total, _ = fast(a, b, w)
    b.add_(1)
    total.mul_(2).sum().backward(retain_graph=True)
    a.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.sum().backward()
    saved_output = hr.compile(torch.exp, "save-all")(w)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved_output.add_(1).sum().backward()


def test_what_is_saved_is_freed_by_the_backward_pass_or_with_the_graph():
    fast, w = hr.compile(lambda x, w: (x @ w).sin().sum()), leaf(8, 8)
    storages = []

    def pack(tensor):
        if tensor is not w:
            storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        first, second = fast(torch.randn(4, 8), w), fast(torch.randn(4, 8), w)
    assert [each() is not None for each in storages] == [True] * 4
    first.backward()
    assert [each() is not None for each in storages] == [False, False, True, True]
    del second
    gc.collect()
    assert not any(each() is not None for each in storages)


def test_several_calls_before_one_backward_pass():
    model = mlp(2)
    reference, x = copy.deepcopy(model), rows()
    for each in (hr.compile(model), reference):
        (each(each(each(x))).sum() + each(x[:3]).square().sum()).backward()
    assert_same_gradients(model, reference)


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


def shift(self, x):
    old = self.current
    self.previous, self.current = old, x * 2
    return old


def shift_data(self, x):
    old = self.current.data
    self.previous.data, self.current.data = old, x * 2
    return old[1:]


@pytest.mark.parametrize("function", [shift, shift_data])
def test_a_replaced_buffer_lives_on_where_it_is_used(function):
    model = Apply(function, current=nn.Buffer(torch.randn(4)), previous=nn.Buffer(torch.randn(4)))
    reference, fast = copy.deepcopy(model), hr.compile(model)
    for x in torch.randn(3, 4):
        assert_close(fast(x), reference(x))
        assert_close(model.previous, reference.previous)
        assert_close(model.current, reference.current)


def test_two_modules_that_go_by_one_name_are_both_watched():
    def total(first, second, x):
        return first(x) + second(x)

    pair = [
        Apply(shift, current=nn.Buffer(torch.randn(4)), previous=nn.Buffer(torch.randn(4)))
        for _ in range(2)
    ]
    references = copy.deepcopy(pair)
    fast = hr.compile(partial(total, *pair))
    for x in torch.randn(3, 4):
        assert_close(fast(x), total(*references, x))
        for ours, theirs in zip(pair, references, strict=True):
            assert_close(ours.previous, theirs.previous)


def test_buffers_are_updated_by_calls_and_not_by_explain():
    model = nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)), nn.BatchNorm1d(6)
    )
    reference, fast, x = copy.deepcopy(model), hr.compile(model), rows()
    fast.explain(x)
    for each in (fast, reference):
        (each(x).sin().sum() + each(x * 2).cos().sum()).backward()
    assert_same_gradients(model, reference)
    for ours, theirs in zip(model.buffers(), reference.buffers(), strict=True):
        assert_close(ours, theirs)


def scale_half(x, w):
    x[:2] *= w[:2]
    return x.sin()


WRITES = {
    "overlapping its read": lambda x, w: x.add_(x.flip(0)) * w,
    "returned": lambda x, w: x.mul_(w),
    "returned as a view": lambda x, w: x.add_(w).view(2, 2)[1],
    "through a view": scale_half,
    "after it is saved": lambda x, w: (x * 2 * w).sin() + x.relu_(),
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_writes_to_arguments(name, requires_grad):
    origin, w, results = torch.randn(8, requires_grad=requires_grad), leaf(4), []
    for function in (hr.compile(WRITES[name]), WRITES[name]):
        whole = origin * 1
        output = function(whole[::2], w)
        shares = output.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()
        loss = output.square().sum() + whole.cos().sum()
        gradients = torch.autograd.grad(loss, [w, origin][: 1 + requires_grad])
        results.append([torch.tensor(float(shares)), whole, output, *gradients])
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs)


def test_writes_that_cannot_be_made():
    fast, x = hr.compile(lambda x, y: x.add_(y) + y), torch.ones(4)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        fast(leaf(4), x)
    with pytest.raises(ValueError, match='writes to "x", which shares memory with "y"'):
        fast(x, x[:])
    with pytest.raises(ValueError, match='writes to "y", which shares memory with "constant"'):
        hr.compile(lambda y: y.add_(1) * x)(x)
    assert x.eq(1).all()


ALIASES = {
    "an argument": lambda x: (x, x.view(2, 3)),
    "views of an argument": lambda x: (x[1:4], x[2:]),
    "twice": lambda x: [x * 2] * 2,
    "a result and its view": lambda x: (y := x * 2, y.view(3, 2).t()),
    "views of a result": lambda x: ((y := x * 2)[:4], y[2:]),
    "detached": lambda x: (y := x * 2, y.detach()),
}


@pytest.mark.parametrize("name", ALIASES)
def test_outputs_alias_as_in_eager(name):
    origin, results = leaf(7), []
    for function in (hr.compile(ALIASES[name]), ALIASES[name]):
        x = (origin * 1)[1:]
        first, second = function(x)
        first.mul_(3)
        (gradient,) = torch.autograd.grad(sum(t.sin().sum() for t in (x, first, second)), origin)
        results.append([x, first, second, gradient, torch.tensor([first is x, first is second])])
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs)


def test_a_view_with_a_gradient_of_its_own():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    assert_same(lambda x: Reverse.apply(x)[1:], leaf(4))


def test_a_returned_constant_is_the_callers_own():
    fast = hr.compile(lambda: torch.tensor([1.0, 2.0]))
    fast().add_(1)
    assert fast().tolist() == [1, 2]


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


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(reentrant):
    x = leaf(64)
    output = checkpoint(hr.compile(lambda x: F.dropout(x.exp())), x, use_reentrant=reentrant)
    output.sum().backward()
    assert_close(x.grad, output)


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
    layer, kept = nn.Linear(6, 6), []
    refused = {
        "reads a value that depends on a weight": lambda x: x if layer(x).sum() > 0 else -x,
        "keeps a tensor after it returns": lambda x: kept.append(x * 2),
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


def test_only_first_derivatives_in_reverse_mode():
    fast, x = hr.compile(torch.sin), leaf(3)
    with pytest.raises(RuntimeError, match="cannot be differentiated twice"):
        torch.autograd.grad(fast(x).sum(), x, create_graph=True)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ValueError, match="has a tangent"):
        fast(torch.autograd.forward_ad.make_dual(x, x))
    with torch.autograd.forward_ad.dual_level():
        bias = torch.autograd.forward_ad.make_dual(torch.ones(3), torch.ones(3))
        with pytest.raises(ValueError, match='weight "bias" has a tangent'):
            torch.func.functional_call(hr.compile(nn.Linear(3, 3)), {"bias": bias}, x)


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
        ({"function": 3}, TypeError, "function is 3"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        hr.compile(**{"function": torch.sin, **options})
