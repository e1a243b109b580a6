"""Long runs in which half the steps fail, in any pass, stage and micro-batch.

tests/pipeline/soak_test.cpp is the same for C++. This one adds processes, and Python's objects.
"""

import copy
import ctypes
import gc
import random
import re
import sys

import launch
import pytest
import torch
import torch.nn.functional as F
from ranks_support import error_of, randomized
from support import assert_close, gradients
from torch import nn

import headrace as hr

STAGES, MICROBATCHES, ROWS_EACH, WIDTH = 2, 2, 4, 6
ROWS = MICROBATCHES * ROWS_EACH
FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, LOSS = range(4)
OUT_OF_RANGE = 100


def looked_up(tensor, offset):
    """The tensor's own rows if `offset` is zero, and else an index out of range."""
    return tensor.index_select(0, torch.arange(len(tensor)) + offset)


class LookUpGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, offset):
        ctx.save_for_backward(offset)
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return looked_up(gradient, *ctx.saved_tensors), None


class Stage(nn.Module):
    """Passes on activations, and offsets by row, stage and place."""

    def __init__(self, index):
        super().__init__()
        self.index, self.linear, self.norm = index, nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)

    def forward(self, flow):
        x, offsets = flow
        own = offsets[:, self.index].sum(0)
        weight = LookUpGradient.apply(self.linear.weight, own[WEIGHT_GRADIENT])
        y = F.linear(LookUpGradient.apply(x, own[INPUT_GRADIENT]), weight, self.linear.bias)
        return x + self.norm(looked_up(y, own[FORWARD]).tanh()), offsets


class Entrance(nn.Linear):
    def forward(self, flow):
        x, offsets = flow
        return super().forward(x), offsets


def class_loss(flow, target):
    return F.cross_entropy(flow[0], target)


class Soak:
    """One rank's pipeline beside a plain model. All ranks draw the same batches and faults."""

    def __init__(self, **options):
        layers = Entrance(WIDTH, WIDTH), *map(Stage, range(STAGES))
        self.model = randomized(nn.Sequential(*layers).double())
        self.plain = copy.deepcopy(self.model)
        options |= {"microbatches": MICROBATCHES, "split": ["2"], "schedule": "zb-h1"}
        self.pipe = hr.Pipeline(self.model, class_loss, per_microbatch=True, **options)
        self.dice, self.generator = random.Random(0), torch.Generator().manual_seed(0)

    def run(self, steps):
        """Ends with a good step and no gradients, so that the same is allocated after each call."""
        for left in reversed(range(steps)):
            if left and self.dice.randrange(2):
                self.fail_step()
                continue
            self.take_step()
            if not left or not self.dice.randrange(3):
                self.descend()

    def draw_batch(self):
        x = torch.randn(ROWS, WIDTH, generator=self.generator, dtype=torch.float64)
        target = torch.randint(WIDTH, (ROWS,), generator=self.generator)
        return x, torch.zeros(ROWS, STAGES, LOSS, dtype=torch.int64), target

    def state(self):
        buffers = {name: each.clone() for name, each in self.model.named_buffers()}
        return gradients(self.model) | buffers

    def fail_step(self):
        """With one fault, or with several that race each other."""
        x, offsets, target = self.draw_batch()
        patterns = []
        for _ in range(self.dice.choice([1, 1, 1, 3])):
            place, stage, row = map(self.dice.randrange, (LOSS + 1, STAGES, ROWS))
            if place == LOSS:
                stage, target[row] = STAGES - 1, OUT_OF_RANGE
            else:
                offsets[row, stage, place] = OUT_OF_RANGE
            way = "forward" if place in (FORWARD, LOSS) else "backward"
            patterns.append(f"{way} pass of stage {stage}.*, micro-batch {row // ROWS_EACH}")
        before = self.state()
        error = error_of(self.pipe.step, (x, offsets), target=target)
        assert "out of " in str(error)
        if isinstance(error, hr.RankError):  # on threads, an eager layer's comes as it is
            assert re.search("|".join(patterns), str(error))
        for name, each in self.state().items():
            assert each is before[name] is None or torch.equal(each, before[name]), name

    def take_step(self):
        x, offsets, target = self.draw_batch()
        logits = [self.plain((each, offsets))[0] for each in x.chunk(MICROBATCHES)]  # for BatchNorm
        expected = F.cross_entropy(torch.cat(logits), target)
        expected.backward()
        assert_close(self.pipe.step((x, offsets), target=target), expected, "loss", 1e-9)
        for name, parameter in self.pipe.named_parameters():
            assert_close(parameter.grad, self.plain.get_parameter(name).grad, name, 1e-9)
        for name, buffer in self.model.named_buffers():
            assert_close(buffer, self.plain.get_buffer(name), name, 1e-9)

    def descend(self):
        """Both follow the plain gradients, so that rounding cannot drive them apart."""
        for name, parameter in (*self.pipe.named_parameters(), *self.plain.named_parameters()):
            parameter.detach().sub_(self.plain.get_parameter(name).grad, alpha=0.01)
        self.model.zero_grad()
        self.plain.zero_grad()


class Heap(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("used", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def memory():
    """Bytes from malloc, and Python's blocks."""
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Heap
    heap = mallinfo2()
    return heap.mapped + heap.used, sys.getallocatedblocks()


def soak_and_stay_flat(_rank, options):
    soak = Soak(**options)
    soak.run(200)
    before = memory()
    soak.run(800)
    heap, blocks = (now - then for now, then in zip(memory(), before, strict=True))
    # The caches of malloc and of Python fill a little. One tensor or object a step would be more.
    assert heap < 800 * 256
    assert blocks < 800


def test_threads(kind):
    soak_and_stay_flat(0, {"ranks": 2, **kind})


@pytest.mark.parametrize(("transport", "compiled"), [("gloo", True), ("mpi", False)])
def test_processes(transport, compiled):
    launch.run(transport, 2, soak_and_stay_flat, {"compile": compiled})
