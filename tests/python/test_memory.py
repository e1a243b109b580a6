"""A stage's live activation bytes are what its schedule predicts, and a step's peak is small."""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import Apply, Twins, mlp, rows
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import headrace as hr

COPIES = 100
BYTES = COPIES * 2 * 6 * 4  # that a stage saves for a micro-batch of two rows
alive = collections.defaultdict(list)
peaks = collections.Counter()


@torch.library.custom_op("headrace_tests::spread", mutates_args=())
def spread(x: torch.Tensor, stage: int) -> torch.Tensor:
    result = x.repeat(COPIES, 1, 1)
    alive[stage].append((StorageWeakRef(result.untyped_storage()), result.nbytes))
    peaks[stage] = max(peaks[stage], sum(size for ref, size in alive[stage] if not ref.expired()))
    return result


class Hungry(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, stage):
        ctx.save_for_backward(spread(x, stage))
        return x.square()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * (gradient * ctx.saved_tensors[0]).median(0).values, None


def predicted(schedule, rank, recomputed):
    """Micro-batches held at once: from F, or from the recomputation, until the backward pass."""
    held, most = 0, 0
    for action in schedule.actions(rank):
        passing = recomputed(action.microbatch)
        if action.kind != hr.Pass.W:
            most = max(most, held + (action.kind == hr.Pass.F or passing))
        if action.kind != hr.Pass.W and not passing:
            held += 1 if action.kind == hr.Pass.F else -1
    return most


@pytest.mark.parametrize(
    ("schedule", "recompute", "expected"),
    [
        ("gpipe", "never", [6, 6, 6]),
        ("1f1b", "never", [3, 2, 1]),
        ("gpipe", "always", [1, 1, 1]),
        ("1f1b", "always", [1, 1, 1]),
        ("1f1b", "except_last", [2, 2, 1]),
    ],
)
def test_live_activations(schedule, recompute, expected, kind):
    model = nn.Sequential(
        *(
            Apply(lambda m, x: Hungry.apply(m.inner(x), m.stage), inner=nn.Linear(6, 6), stage=i)
            for i in range(3)
        )
    )
    pipe = hr.Pipeline(
        model,
        F.mse_loss,
        ranks=3,
        microbatches=6,
        split=["1", "2"],
        schedule=schedule,
        checkpoint=recompute,
        per_microbatch=True,  # which needs no rule for the operator
        **kind,
    )
    pipe.prepare(rows(12), target=rows(12))
    alive.clear()
    peaks.clear()
    pipe.step(rows(12), target=rows(12))
    recomputed = {"never": (), "always": range(6), "except_last": range(5)}[recompute].__contains__
    assert [predicted(pipe.plan.schedule, rank, recomputed) for rank in range(3)] == expected
    assert [peaks[stage] for stage in range(3)] == [count * BYTES for count in expected]
    assert all(ref.expired() for refs in alive.values() for ref, _ in refs)


def measure(script, *arguments):
    """glibc then returns each large tensor as it is freed, which favours plain PyTorch."""
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    return json.loads(subprocess.check_output(command, env=environment))


@pytest.mark.parametrize(
    ("case", "share"), [("deep", 0.25), ("checkpointed", 1), ("vocabulary", 0.15)]
)
def test_the_peak_beside_plain_pytorchs(case, share):
    ours, plain = (measure("peak_memory.py", case, name) for name in ("headrace", "plain"))
    assert ours <= share * plain


@pytest.mark.parametrize("case", ["llama", "autocast", "recomputed", "gpt2", "convnext"])
def test_the_plan_predicts_the_peak(case):
    memory = measure("planned_memory.py", case)
    assert memory["predicted"] == pytest.approx(memory["measured"], rel=0.05)
    if case in ("llama", "gpt2", "convnext"):  # oneDNN's matmuls have workspaces
        assert memory["new"] < 0.01 * memory["measured"]


def test_the_prediction_follows_the_batch_and_eager_stages_have_none():
    pipe = hr.Pipeline(mlp(4), F.mse_loss, ranks=2)
    peaks = []
    for count in (8, 800, 8):
        pipe.step(rows(count), target=rows(count))
        peaks.append(pipe.plan.peak_bytes)
    assert peaks[0] == peaks[2]
    assert all(large > small > 0 for small, large in zip(*peaks[:2], strict=True))
    eager = hr.Pipeline(mlp(4), F.mse_loss, ranks=2, compile=False)
    eager.step(rows(), target=rows())
    assert eager.plan.peak_bytes == []


class Reader(nn.Module):
    """Scales by a number that it reads, after the given layers. Each adds a much earlier result."""

    def __init__(self, depth, read_after, skip=1):
        super().__init__()
        self.layers, self.read_after, self.skip = mlp(depth), read_after, skip

    def forward(self, x):
        results = [x] * self.skip
        for i, layer in enumerate(self.layers):
            x = layer(results[-1]) + results[-self.skip]
            results.append(x / x.detach().abs().max().item() if i in self.read_after else x)
        return results[-1]


def test_a_trace_that_reads_a_weight_holds_few_activations_and_the_plan_counts_them():
    x, peaks = rows(4096), []
    for read_after in ([], [59]):
        pipe = hr.Pipeline(Reader(60, read_after), F.mse_loss, ranks=1, microbatches=1)
        pipe.prepare(x, target=x)
        peaks.append(pipe.plan.peak_bytes[0])
    assert 2 * x.nbytes < peaks[1] - peaks[0] < 16 * x.nbytes


@pytest.mark.parametrize("static", [False, True])
def test_it_computes_again_what_it_has_let_go_of(static):
    twins = Twins(Reader(30, range(30), skip=12), static=static)
    for _ in range(2):
        twins.step(rows(), target=rows())
