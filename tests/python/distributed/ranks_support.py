"""One rank's pipeline beside a plain copy of the model, for tests in which all ranks do the same.

Ranks may be threads, which share the default generator, so every value comes from another.
"""

import copy

import torch
import torch.nn.functional as F
from support import assert_close

import headrace as hr
from headrace._C import Message
from headrace._group import world


def randomized(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.detach().normal_(0, 0.4, generator=generator)
    return model


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def words(seed, *shape):
    return torch.randint(31, shape, generator=torch.Generator().manual_seed(seed))


def whole(tensor):
    return hr.full_tensor(tensor) if hr.is_sharded(tensor) else tensor.to_dense()


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except BaseException as error:
        return error
    raise AssertionError("It did not raise.")


class RankTwins:
    """`rows` picks this replica's part of each batch."""

    def __init__(self, model, loss_fn=F.mse_loss, seed=0, **options):
        self.reference = randomized(copy.deepcopy(model))
        self.model, self.loss_fn = randomized(model, seed), loss_fn
        self.pipe = hr.Pipeline(model, loss_fn, **{"microbatches": 4, **options})

    def both(self, change):
        change(self.model)
        change(self.reference)

    def step(self, *args, target, rows=slice(None)):
        expected = self.loss_fn(self.reference(*args), target)
        if isinstance(expected, tuple):
            expected = expected[0] / expected[1]
        expected.backward()
        loss = self.pipe.step(*(each[rows] for each in args), target=target[rows])
        assert_close(loss, expected, "loss")
        self.check_gradients()
        return self

    def check_gradients(self):
        held = dict(self.pipe.named_parameters())
        expected = {name: each.grad for name, each in self.reference.named_parameters()}
        largest = max(each.to_dense().norm() for each in expected.values() if each is not None)
        for name, parameter in self.model.named_parameters():
            pair = parameter.grad, expected[name] if name in held else None
            assert_close(*(g if g is None else whole(g) for g in pair), name, scale=largest)

    def descend(self):
        """Only what this rank holds, so that its other parameters go stale."""
        for parameters in (self.pipe.parameters(), self.reference.parameters()):
            optimizer = torch.optim.SGD(parameters, 0.1)
            optimizer.step()
            optimizer.zero_grad()
        return self

    def held(self):
        return {name: each.detach().clone() for name, each in self.pipe.named_parameters()}


def assert_alike_where_shared(held_by_rank):
    for name in {name for held in held_by_rank for name in held}:
        copies = [held[name] for held in held_by_rank if name in held]
        assert all(torch.equal(each, copies[0]) for each in copies), name


def everyone(timeout=600):
    return world()._communicator.with_timeout(timeout)


def barrier(ranks=None):
    (ranks or everyone()).exchange([Message()])


def send(tensor, peer, timeout=600):
    everyone(timeout).wait(everyone().send(tensor, peer))


def receive(peer, count=1, timeout=600):
    tensor = torch.empty(count)
    everyone(timeout).wait(everyone().receive(tensor, peer))
    return tensor
