"""Seeded programs: a model, a loss, and batches, with Python state that changes between steps.

Each runs as a pipeline and as plain PyTorch on the whole batch, and the two must agree in the loss,
each gradient, each buffer and the Python state. To run a range of seeds:

    python tests/python/programs.py 0 20000
"""

import copy
import random
import re
import sys
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from support import FAMILIES, assert_close
from torch import nn
from torch.utils.checkpoint import checkpoint

import headrace as hr

WIDTH, EXPERTS = 4, 3
TOLERANCE = 1e-8


def pick_experts_in_a_loop(m, h, _mask, _table):
    flat = h.reshape(-1, WIDTH)
    choice, out = m.linear(flat)[:, :EXPERTS].argmax(1), torch.zeros_like(flat)
    for expert in choice.unique().tolist():
        (picked,) = torch.where(choice == expert)
        out.index_add_(0, picked, flat[picked] * m.linear.weight[expert])
    return out.view(h.shape)


def sort_by_expert(m, h, _mask, _table):
    flat = h.reshape(-1, WIDTH)
    experts, order = m.linear(flat)[:, :EXPERTS].argmax(1).sort()
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order))
    return (flat[order] * m.linear.weight[experts])[inverse].view(h.shape)


def assign_by_mask(m, h, mask, _table):
    h = h.clone()
    h[mask] = m.linear(h[mask])
    return h


def attend(m, h, mask, _table):
    allowed = mask[:, None] | torch.eye(h.size(1), dtype=torch.bool)
    return F.scaled_dot_product_attention(m.linear(h), h, h, allowed)


def write_a_slice(m, h, _mask, _table):
    out = m.linear(h)
    out[..., 1:3].add_(h[..., :2])
    return out


def follow_by_rebinding(m, h, _mask, _table):
    m.level = 0.9 * m.level + h.detach().mean((0, 1))
    return h * (1 + m.level)


def follow_in_place(m, h, _mask, _table):
    m.level.mul_(0.5).add_(h.detach().square().sum((0, 1)) / 50)
    return h


def count_calls(m, h, _mask, _table):
    m.calls += 1
    return h * (1 + 1 / m.calls)


def keep_a_tensor(m, h, _mask, _table):
    m.kept.append(h.detach().mean(1))
    return h


def write_each_row(m, h, _mask, _table):
    out = torch.zeros_like(h)
    for i, row in enumerate(h):
        out[i, : 1 + i] = m.linear(row[: 1 + i]).sin()
    return out


def exponentiate(m, h, _mask, _table):
    return h @ torch.matrix_exp(m.linear(h).tanh().mT @ h.tanh() / 8)


ROW_WISE = [
    lambda m, h, *_: m.linear(h).tanh(),
    lambda m, h, *_: h + m.linear(h).relu_(),
    lambda m, h, *_: F.layer_norm(h + m.linear.bias, (WIDTH,), m.linear.weight[0]),
    lambda m, h, *_: m.linear(h.flatten(0, 1)).view(h.shape),
    lambda m, h, *_: m.linear(h.transpose(0, 1).contiguous()).transpose(0, 1),
    lambda m, h, *_: h.cumsum(1) / 2 + h.mean(1, keepdim=True),
    lambda m, h, *_: torch.cat([h[:, 1:], m.linear(h[:, :1])], 1),
    lambda m, h, *_: h + torch.arange(h.size(1)).double()[:, None].cos() * m.linear.bias,
    lambda m, h, *_: h + m.linear.bias.expand(len(h), 1, -1),
    lambda m, h, *_: F.conv1d(h.mT, m.linear.weight[..., None], m.linear.bias).mT,
    lambda m, h, *_: h.softmax(-1) + h.sort(-1).values,
    lambda m, h, *_: checkpoint(lambda t: m.linear(t).sin(), h, use_reentrant=False),
    lambda m, h, *_: checkpoint(lambda t: m.linear(t).sin(), h, use_reentrant=True),
    lambda m, h, *_: h / m.linear.weight.norm(),
    lambda _m, h, mask, _: h.masked_fill(~mask[..., None], 0.5),
    lambda m, h, mask, _: h + F.embedding(mask.cumsum(1) % WIDTH, m.linear.weight),
    lambda _m, h, _, table: h + (h @ table.t()).softmax(-1) @ table,
    assign_by_mask,
    attend,
    write_a_slice,
    sort_by_expert,
    write_each_row,
    exponentiate,
    lambda m, h, *_: torch.stack([m.linear(row).cumsum(0) for row in h]),
    lambda m, h, *_: torch.cat([m.linear(part).tanh() for part in h.split(3)]),
    lambda m, h, *_: h + torch.linalg.solve(h @ h.mT + torch.eye(h.size(1)), m.linear(h)),
]
MIXING = [
    lambda _m, h, *_: h - h.mean(0),
    lambda _m, h, *_: h + h.roll(1, 0),
    lambda _m, h, *_: h * h.flip(0).sigmoid(),
    lambda _m, h, *_: h.cumsum(0) / 3,
    lambda _m, h, *_: h + h.softmax(0),
    lambda _m, h, *_: h / (1 + h.abs().amax()),
    lambda _m, h, *_: h + h[:1],
    lambda m, h, *_: h * m.linear(h[-1]).sigmoid(),
    lambda m, h, *_: h @ torch.matrix_exp(m.linear(h).tanh().mean((0, 1)) * m.linear.weight),
    lambda _m, h, *_: h + torch.arange(len(h)).double()[:, None, None] / 7,
    lambda _m, h, *_: h if h.sum() > 0 else h.sin(),
    lambda _m, h, mask, _: h * mask.double().mean(),
    lambda m, h, *_: m.norm(h.mT).mT,
    pick_experts_in_a_loop,
    follow_by_rebinding,
    follow_in_place,
]
PYTHON = [
    lambda m, h, *_: h * m.knobs.scale,
    lambda m, h, *_: h.sin() if m.knobs.flag else m.linear(h),
    lambda m, h, *_: h.clamp(max=m.knobs.scale) + m.knobs.scale * m.linear.bias,
    lambda m, h, *_: h * (0.5 + m.random.random()),
    count_calls,
]
# Eager stages run a layer for each micro-batch, so that it sees only that one's rows.
WHOLE_BATCH_PYTHON = [
    lambda m, h, *_: h * torch.tensor([m.random.random() for _ in h])[:, None, None],
    lambda _m, h, *_: h * (1 + 1 / len(h)),
    keep_a_tensor,
]


def classes(y):
    return y.argmax(-1).masked_fill(y[..., 0] > 0.6, -100).flatten()


def contrastive(out, y, _mask):
    return F.cross_entropy(out.mean(1) @ y.mean(1).t(), torch.arange(len(y)))


def pairwise(out, _y, _mask):
    chosen, rejected = out.sum((1, 2))[: len(out) // 2 * 2].chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def balance(out, _y, _mask):
    shares = out.flatten(0, 1).softmax(-1)
    return (F.one_hot(shares.argmax(-1), WIDTH).double().mean(0) * shares.mean(0)).sum()


TERMS = [
    lambda out, y, _: F.mse_loss(out, y),
    lambda out, y, _: 0.5 * (out - y).square().sum(),
    lambda out, y, _: F.smooth_l1_loss(out, y, reduction="sum") / len(y),
    lambda out, y, _: (out * y).sum(1).mean(),
    lambda out, y, _: (out - y).abs().mean(0).sum(),
    lambda out, y, mask: ((out - y).square().sum(-1) * mask).sum() / mask.sum(),
    lambda out, y, mask: F.mse_loss(out[mask], y[mask]),
    lambda out, y, mask: (out.sum(-1) * mask).sum() / mask.sum().item(),
    lambda out, y, _: F.cross_entropy(out.flatten(0, 1), classes(y).clamp(min=0)),
    lambda out, y, _: F.cross_entropy(out.flatten(0, 1), classes(y), label_smoothing=0.1),
    lambda out, y, _: F.cross_entropy(out.mT, classes(y).view(len(y), -1), y.new_ones(WIDTH) + 1),
    lambda out, y, _: F.kl_div(out.log_softmax(-1), y.softmax(-1), reduction="batchmean"),
    lambda out, *_: out.logsumexp(-1).square().mean(),
    lambda out, y, _: F.mse_loss(out, y).sqrt(),
    lambda out, y, _: (out - y).norm(),
    lambda out, *_: out.var(0).mean(),
    lambda out, y, _: (out * y).amax(),
    lambda out, y, _: (out - y).square().sum((1, 2)).topk(2).values.mean(),
    lambda out, y, _: out.relu().sum() / (1 + (out > y).sum()),
    lambda out, y, _: F.mse_loss(out[:3], y[:3]) + out[-1].exp().sum().log(),
    lambda out, y, _: (out[::2] * y[::2]).square().mean() + out[1::3, :1].sin().sum(),
    lambda out, y, _: sum(F.mse_loss(a, b).sqrt() for a, b in zip(out, y, strict=True)) / len(y),
    lambda out, *_: torch.stack([out[i, 0, : 1 + i].norm() for i in range(len(out))]).mean(),
    contrastive,
    pairwise,
    balance,
]
COMBINATIONS = [
    lambda a, b, _scale: a + b,
    lambda a, b, scale: a + scale * b,
    lambda a, b, scale: (a - b) / scale + 1,
    lambda a, b, _scale: a * b,
    lambda a, b, _scale: a / (1 + b.detach().abs()),
    lambda a, b, _scale: torch.stack([a, b]).logsumexp(0),
]


class Layer(nn.Module):
    """Takes and returns the hidden state, a mask of its rows, and a table that has no rows."""

    def __init__(self, function, knobs, seed):
        super().__init__()
        self.function, self.knobs, self.random = function, knobs, random.Random(seed)
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.calls, self.kept = 0, []
        self.register_buffer("level", torch.zeros(WIDTH))

    def forward(self, values):
        return self.function(self, *values), *values[1:]


class Loss:
    def __init__(self, draw, knobs):
        self.knobs, self.is_time_first = knobs, False
        self.terms = draw.choices(TERMS, k=draw.randint(1, 3))
        self.combinations = draw.choices(COMBINATIONS, k=len(self.terms) - 1)

    def __call__(self, values, y):
        y = y.transpose(0, 1) if self.is_time_first else y
        total, *rest = (term(values[0], y, values[1]) for term in self.terms)
        for combine, term in zip(self.combinations, rest, strict=True):
            total = combine(total, term, self.knobs.scale)
        return total


class Program:
    """It draws from no shared generator, so that threads can each build the same one."""

    def __init__(self, seed):
        draw = self.draw = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.mode = draw.choice(["step", "step", "step", "forward", "eager", "ranks", "replicas"])
        self.is_eager = self.mode == "eager" or draw.random() < 0.1
        knobs = SimpleNamespace(scale=1.0, flag=False)
        loss = Loss(draw, knobs)
        loss.is_time_first = self.mode != "replicas" and draw.random() < 0.2
        groups = [ROW_WISE] * 8 + [MIXING, PYTHON] + [WHOLE_BATCH_PYTHON] * (not self.is_eager)
        functions = [draw.choice(draw.choice(groups)) for _ in range(draw.randint(1, 5))]
        first = ROW_WISE[0]
        if loss.is_time_first:
            first = lambda m, h, *_: m.linear(h).transpose(0, 1)  # noqa: E731
        functions = [first, *functions, *[ROW_WISE[0]] * 3]  # enough for four stages
        model = nn.Sequential(*(Layer(f, knobs, draw.random()) for f in functions)).double()
        for parameter in model.parameters():
            parameter.detach().normal_(0, 0.5, generator=self.generator)
        for layer in model[1:]:
            layer.requires_grad_(draw.random() > 0.15)
        self.model, self.loss = model, loss
        self.reference, self.reference_loss = copy.deepcopy((model, loss))
        self.options = {
            "compile": not self.is_eager,
            "microbatches": draw.randint(1, 5),
            "schedule": draw.choice([*FAMILIES, "auto"]),
            "checkpoint": draw.choice(["never", "never", "except_last", "always"]),
        }

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def batch(self, rows, length):
        x, y = self.normal(rows, length, WIDTH), self.normal(rows, length, WIDTH)
        mask = self.normal(rows, length) > -0.3
        mask[0, 0], y[0, 0, 0] = True, 0
        if self.loss.is_time_first:
            x, y = x.transpose(0, 1).contiguous(), y.transpose(0, 1).contiguous()
        fits = self.mode != "replicas" and self.draw.random() < 0.3
        return (x, mask, self.normal(rows if fits else 3, WIDTH)), y

    def run(self, replica=0, **placement):
        draw, options = self.draw, self.options
        pipe = hr.Pipeline(self.model, self.loss, **options, **placement)
        rows, length = draw.randint(2, 9), draw.randint(1, 4)
        for _ in range(3):
            if draw.random() < 0.3:
                rows, length = draw.randint(2, 9), draw.randint(1, 4)
            values, y = self.batch(rows, length)
            expected = self.reference_loss(self.reference(values), y)
            expected.backward()
            if self.mode == "replicas":
                middle = draw.randint(1, rows - 1)
                own = slice(middle, None) if replica else slice(middle)
                values, y = (values[0][own], values[1][own], values[2]), y[own]
            if self.mode == "forward":
                loss = self.loss(pipe(values), y)
                loss.backward()
            else:
                loss = pipe.step(values, target=y)
            self.compare(pipe, loss, expected)
            scale, flag = draw.choice([1.0, 0.5 + draw.random()]), draw.random() < 0.3
            for knobs in (self.loss.knobs, self.reference_loss.knobs):
                knobs.scale, knobs.flag = scale, flag

    def compare(self, pipe, loss, expected):
        assert_close(loss, expected, "loss", TOLERANCE, scale=1)
        gradients = {name: each.grad for name, each in self.reference.named_parameters()}
        largest = max(1, *(each.norm() for each in gradients.values() if each is not None))
        for name, each in pipe.named_parameters():
            assert_close(each.grad, gradients[name], name, TOLERANCE, scale=largest)
        for name, each in self.model.named_buffers():
            assert_close(each, self.reference.get_buffer(name), name, TOLERANCE, scale=1)
        for ours, theirs in zip(self.model, self.reference, strict=True):
            torch.testing.assert_close(ours.kept, theirs.kept)
            assert self.is_eager or ours.calls == theirs.calls


def check(seed):
    """Returns False if it is refused, as one that mixes rows may be by eager stages or replicas."""
    program = Program(seed)

    def on_rank(_rank):
        if program.mode == "ranks":
            Program(seed).run()
        else:
            mesh = hr.Mesh((2, 1 + seed % 2), names=("dp", "pp"))
            Program(seed).run(mesh["dp"].rank, mesh=mesh)

    try:
        if program.mode in ("ranks", "replicas"):
            hr.spawn(4 if program.mode == "replicas" and seed % 2 else 2, on_rank)
        else:
            program.run(ranks=1 + seed % 2)
    except RuntimeError as error:
        causes = "per_microbatch=True|was recomputed" if program.is_eager else "rows may lie along"
        if not re.search(causes, str(error)):
            raise
        return False
    return True


if __name__ == "__main__":
    seeds, failed, refused = range(*map(int, sys.argv[1:])), 0, 0
    for each in seeds:
        try:
            refused += not check(each)
        except Exception as error:
            failed += 1
            print(each, type(error).__name__, str(error).partition("\n")[0], flush=True)
    print(f"{len(seeds)} programs: {failed} failed, and {refused} were refused")
    sys.exit(failed > 0)
