"""Models cut by hand for `headrace.compat.pipelining`, beside the same model unsplit."""

import copy

import launch
import torch
import torch.nn.functional as F
from support import assert_close
from torch import nn

from headrace._group import world
from headrace.compat import pipelining as ours

SINGLE = ["ScheduleGPipe", "Schedule1F1B"]
LOOPED = ["ScheduleInterleaved1F1B", "ScheduleLoopedBFS", "ScheduleInterleavedZeroBubble"]
VEES = ["ScheduleZBVZeroBubble", "ScheduleDualPipeV"]
SCHEDULES = SINGLE + LOOPED + VEES
WIDTH = 6


def stage_count(name, ranks=2):
    return ranks if name in SINGLE else 2 * ranks


def own_indices(name, rank, ranks, count):
    return [rank, count - 1 - rank] if name in VEES else list(range(rank, count, ranks))


def seeded(seed, make):
    """Ranks may be threads, which share the default generator."""
    generator = torch.Generator().manual_seed(seed)
    made = make()
    with torch.no_grad():
        for parameter in made.parameters():
            parameter.copy_(0.5 * torch.randn(parameter.shape, generator=generator))
    return made


def batch(rows=8, *more, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(rows, *more, WIDTH, generator=generator) for _ in range(2)]


def blocks(count, seed=0):
    def block():
        return nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, WIDTH))

    return seeded(seed, lambda: nn.ModuleList(block() for _ in range(count)))


def schedule_of(name, stages, microbatches=4, loss_fn=F.mse_loss, package=ours, **options):
    given = stages[0] if name in SINGLE else stages
    return getattr(package, name)(given, microbatches, loss_fn, **options)


def assert_same_gradients_of(module, reference):
    expected = dict(reference.named_parameters(remove_duplicate=False))
    for name, parameter in module.named_parameters():
        assert_close(parameter.grad, expected[name].grad, name)


class Chain:
    """This rank's stages of `modules` under a schedule, and a copy of them all."""

    def __init__(self, name, modules=None, package=ours, group=None, stage_options=None, **options):
        rank, ranks = (group.rank(), group.size()) if group else (world().rank, world().size)
        self.modules = blocks(stage_count(name, ranks)) if modules is None else modules
        self.reference, count = copy.deepcopy(self.modules), len(self.modules)
        self.indices = own_indices(name, rank, ranks, count)
        self.is_first, self.is_last = 0 in self.indices, count - 1 in self.indices
        self.stages = [
            package.PipelineStage(
                self.modules[i],
                i,
                count,
                torch.device("cpu"),
                group=group,
                **(stage_options(self.modules[i]) if stage_options else {}),
            )
            for i in self.indices
        ]
        self.schedule = schedule_of(name, self.stages, package=package, **options)

    def call(self, *args, target=None, method="step", **kwargs):
        """Each rank passes only what it needs."""
        args, target = args if self.is_first else (), target if self.is_last else None
        return getattr(self.schedule, method)(*args, target=target, **kwargs)

    def unsplit(self, *args, **kwargs):
        for module in self.reference:
            output = module(*args, **kwargs)
            args = output if type(output) in (tuple, list) else (output,)
        return output

    def step_both(self, *args, target, loss_fn=F.mse_loss, **kwargs):
        output, expected = self.call(*args, target=target, **kwargs), self.unsplit(*args, **kwargs)
        loss_fn(expected, target).backward()
        assert_close(output, expected if self.is_last else None)
        self.check()

    def check(self):
        for i in self.indices:
            assert_same_gradients_of(self.modules[i], self.reference[i])


def on_two(function, *args):
    return launch.run("gloo", 2, function, *args)
