"""A pipe's stage modules, called one by one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import Gpt, assert_close, assert_same_gradients, mlp, rows, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint

from headrace.compat.pipelining import SplitPoint, pipe_split, pipeline
from headrace.compat.pipelining._backward import stage_backward_input, stage_backward_weight


class Model(nn.Module):
    def __init__(self, function, split=pipe_split):
        super().__init__()
        self.function, self.split = function, split
        self.a, self.b, self.norm = nn.Linear(6, 6), nn.Linear(6, 6), nn.BatchNorm1d(3)

    def forward(self, x, y):
        return self.function(self, x, y)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient


def two_stages(first, second):
    def function(m, x, y):
        hidden = first(m, x)
        m.split()
        return second(m, hidden) * y

    return function


def skips(m, x, y):
    early = m.a(x)
    hidden = (early + y).tanh()
    m.split()
    hidden = m.b(hidden) * early
    m.split()
    hidden = hidden.flatten(1)
    m.split()
    return m.a(hidden.view_as(x)) + early * x


def writes_to_a_skip(m, x, y):
    early = m.a(x)
    part = early[:, 0]
    m.split()
    early.mul_(y)
    m.split()
    return m.b(part)


CASES = {
    "skips": skips,
    "writes to a skip": writes_to_a_skip,
    "in place on a view": two_stages(lambda m, x: m.a(x), lambda m, h: m.b(h.relu_())),
    "in place on a slice of it": two_stages(
        lambda m, x: m.a(x), lambda m, h: (h[:, 0].mul_(2), m.b(h))[1]
    ),
    "transposed": two_stages(lambda m, x: m.a(x).transpose(0, 1), lambda m, h: h.transpose(0, 1)),
    "chunks": two_stages(
        lambda m, x: m.a(x).chunk(3, -1), lambda m, h: (h[2] * h[0]).repeat(1, 1, 3)
    ),
    "expanded": two_stages(lambda m, x: m.a(x[:, :1]).expand(-1, 3, -1), lambda m, h: m.b(h)),
    "detached": two_stages(lambda m, x: (h := m.a(x), h.detach()), lambda m, h: h[0] * h[1]),
    "mask and indices": two_stages(
        lambda m, x: (x > 0, *m.a(x).sort(-1)), lambda m, h: h[1].gather(-1, h[2]) * h[0]
    ),
    "a weight's view": two_stages(lambda m, x: (m.a(x), m.b.weight.t()), lambda m, h: h[0] @ h[1]),
    "custom functions": two_stages(
        lambda m, x: Reverse.apply(m.a(Reverse.apply(x))), lambda m, h: m.b(Reverse.apply(h))
    ),
    "checkpoints": two_stages(
        lambda m, x: checkpoint(m.a, x, use_reentrant=False),
        lambda m, h: checkpoint(lambda h: m.b(h.sin()), h, use_reentrant=False),
    ),
    "batch norm first": two_stages(lambda m, x: m.norm(m.a(x)), lambda m, h: m.b(h)),
    "batch norm last": two_stages(lambda m, x: m.a(x), lambda m, h: m.norm(h)),
    "no parameters": two_stages(lambda m, x: x.sin(), lambda m, h: m.b(h)),
}


def stages_of(pipe):
    return [pipe.get_stage_module(i) for i in range(pipe.num_stages)]


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def run_chain(pipe, *args):
    outputs = {None: args}
    for i, (stage, inputs) in enumerate(zip(stages_of(pipe), pipe.info().graph, strict=True)):
        own = args if i == 0 else [outputs[each.stage][each.position] for each in inputs]
        outputs[i] = as_tuple(stage(*own))
    return outputs[pipe.num_stages - 1][-1]


@pytest.mark.parametrize("case", CASES)
def test_a_chain_of_stages_is_the_model(case):
    model = Model(CASES[case])
    reference = copy.deepcopy(model)
    pipe = pipeline(model, tuple(torch.randn(2, 4, 3, 6)))
    for count in 4, 7, 4:
        ours = [torch.randn(count, 3, 6, requires_grad=True) for _ in range(2)]
        theirs = copy.deepcopy(ours)
        output, expected = run_chain(pipe, *ours), reference(*theirs)
        assert_close(output, expected)
        output.sin().sum().backward()
        expected.sin().sum().backward()
        assert_same_gradients(model, reference)
        for own, other in zip(ours, theirs, strict=True):
            assert_close(own.grad, other.grad)
        torch.testing.assert_close(model.state_dict(), reference.state_dict())
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert_close(run_chain(pipe.eval(), *ours), reference.eval()(*ours))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("case", ["skips", "transposed", "mask and indices"])
def test_stages_take_and_return_what_the_originals_do(case):
    original = pytest.importorskip("torch.distributed.pipelining")
    model, example = Model(CASES[case]), tuple(torch.randn(2, 4, 3, 6))
    twin = copy.deepcopy(model)
    twin.split = original.pipe_split
    ours, theirs = pipeline(model, example), original.pipeline(twin, example)
    assert ours.num_stages == theirs.num_stages
    outputs = {None: example}
    for i, inputs in enumerate(ours.info().graph):
        own = [outputs[each.stage][each.position] for each in inputs]
        stage, other = ours.get_stage_module(i), theirs.get_stage_module(i)
        result = stage(*own)
        torch.testing.assert_close(result, other(*own), rtol=0, atol=0)
        outputs[i] = as_tuple(result)
        # The original also names a module's later calls, as "a@1".
        assert {name for name in other.state_dict() if "@" not in name} <= set(stage.state_dict())


def test_detached_stages_with_split_backward_passes():
    model, x = Gpt(), tokens(4)
    reference = copy.deepcopy(model)
    spec = {"blocks.0": SplitPoint.END, "head": SplitPoint.BEGINNING}
    stages = stages_of(pipeline(model, (x,), split_spec=spec))
    inputs, outputs = [x], []
    for stage in stages:
        outputs.append(stage(inputs[-1]))
        inputs.append(outputs[-1].detach().requires_grad_())
    assert outputs[0].shape == (4, 5, 16)
    assert torch.equal(outputs[-1], reference(x))
    gradients = first = [torch.randn_like(outputs[-1])]
    for i in reversed(range(3)):
        gradients, rest = stage_backward_input([outputs[i]], gradients, [inputs[i]])
        stage_backward_weight(stages[i].parameters(), rest)
    reference(x).backward(first)
    assert_same_gradients(model, reference)


def test_a_stage_after_frozen_ones_still_gives_its_inputs_gradient():
    model = mlp(2).requires_grad_(False)
    stage = pipeline(model, (rows(),), split_spec={"0": SplitPoint.END}).get_stage_module(1)
    x = rows().requires_grad_()
    assert_close(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (stage, model[1])))
    assert not stage(rows()).requires_grad


def test_the_models_arguments_go_by_name_too():
    def function(m, x, y):
        hidden = m.a(y) - x["left"] * x["scale"]
        m.split()
        return hidden * x["right"]

    model, x, y = Model(function), {"left": rows(), "right": rows(), "scale": 2}, rows()
    first, last = stages_of(pipeline(model, (x,), {"y": y}))
    for hidden in first(x, y), first(y=y, x=x):
        assert torch.equal(last(hidden, x["right"]), model(x, y))
        assert torch.equal(last(hidden, x=x), model(x, y))
    with pytest.raises(ValueError, match=r"""argument "x\['scale'\]" is not as in the example"""):
        first(x | {"scale": 3}, y)


def test_dropout_follows_the_stages_mode_and_keeps_its_mask():
    model = nn.Sequential(nn.Linear(6, 6), nn.Dropout())
    stage = pipeline(model, (rows(),), split_spec={"0": SplitPoint.END}).get_stage_module(1)
    x = torch.ones(8, 6, requires_grad=True)
    output = stage(x)
    output.sum().backward()
    assert torch.equal(x.grad, output)
    assert not torch.equal(stage(x), output)
    assert torch.equal(stage.eval()(x), x)


def test_a_stage_refuses_to_leave_the_examples_path():
    def function(m, x, y):
        sign = 1 if x.tolist()[0][0] > 0 else -1
        hidden = m.a(x)
        m.split()
        return sign * F.relu(hidden)

    model, x = Model(function), rows().abs()
    pipe = pipeline(model, (x, None))
    first, last = stages_of(pipe)
    assert torch.equal(last(first(x)), model(x, None))
    with pytest.raises(ValueError, match="Stage 0: the model reads values"):
        first(-x)
    assert torch.equal(pipe(-x, None)[0], model(-x, None))


def test_a_stage_refuses_what_it_cannot_reproduce():
    model = Model(two_stages(lambda m, x: m.a(x)[:, :3], lambda m, h: h.relu_()))
    x, y = rows(), torch.randn(8, 3)
    pipe = pipeline(model, (x, y))
    first, last = stages_of(pipe)
    with pytest.raises(ValueError, match=r"Stage 1 cannot run on its own: .* clone\(\)"):
        last(first(x), y)
    assert torch.equal(pipe(x, y)[0], model(x, y))


def test_a_checkpoint_across_a_split_is_refused():
    def block(m, x):
        hidden = m.a(x).tanh()
        m.split()
        return m.b(hidden)

    model, x = Model(lambda m, x, y: checkpoint(block, m, x, use_reentrant=False)), rows()
    first, last = stages_of(pipeline(model, (x, None)))
    with pytest.raises(ValueError, match="a checkpoint spans the split"):
        last(first(x))


def test_one_stages_weights_may_change_before_anothers_backward_pass():
    model, x = mlp(2), rows()
    reference = copy.deepcopy(model)
    first, last = stages_of(pipeline(model, (x,), split_spec={"0": SplitPoint.END}))
    hidden = first(x)
    last.load_state_dict(last.state_dict())
    hidden.sum().backward()
    reference[0](x).sum().backward()
    assert_same_gradients(model, reference)


def test_bad_inputs():
    stage = pipeline(mlp(2), (rows(),), split_spec={"0": SplitPoint.END}).get_stage_module(1)
    with pytest.raises(ValueError, match="Stage 1 takes 1 tensor but was given 2"):
        stage(rows(), rows())
    with pytest.raises(ValueError, match=r"input 0 is f32\[8, 5\] where the example gives f32\[8"):
        stage(torch.randn(8, 5))
    with pytest.raises(TypeError, match=r"Spread a tuple with \*"):
        stage((rows(),))
