"""What an installed Headrace must do, beside plain PyTorch. The argument is a scratch folder.

Alone it runs on threads, and with --launched as one of a launcher's processes.
"""

import copy
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.testing import assert_close

import headrace as hr


def make_model():
    blocks = ((nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU()) for _ in range(4))
    return nn.Sequential(*(layer for block in blocks for layer in block))


def assert_same_gradients(named_parameters, plain):
    for name, parameter in named_parameters:
        assert_close(parameter.grad, plain.get_parameter(name).grad)


def main(folder, launched):
    torch.manual_seed(0)
    plain = make_model()
    piped, compiled, through_dynamo = (copy.deepcopy(plain) for _ in range(3))
    x, y = torch.randn(2, 16, 16)
    loss = mse_loss(plain(x), y)
    loss.backward()

    pipe = hr.Pipeline(piped, mse_loss, microbatches=4)
    assert_close(pipe.step(x, target=y), loss)
    held = list(pipe.named_parameters())
    assert held
    assert (len(held) < len(list(plain.parameters()))) == launched
    assert_same_gradients(held, plain)

    pipe.save(folder / "checkpoint")
    restored = make_model()
    assert hr.load(folder / "checkpoint", restored) == 1
    assert_close(restored.state_dict(), plain.state_dict(), rtol=0, atol=0)
    if launched:
        return

    fast = hr.compile(compiled)
    assert fast.explain(x).forward.kernels
    mse_loss(fast(x), y).backward()
    assert_same_gradients(compiled.named_parameters(), plain)

    mse_loss(torch.compile(through_dynamo, backend="headrace")(x), y).backward()
    assert_same_gradients(through_dynamo.named_parameters(), plain)


if __name__ == "__main__":
    main(Path(sys.argv[1]), "--launched" in sys.argv)
    print("the same gradients")
