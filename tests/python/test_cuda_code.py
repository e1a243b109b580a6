"""What can be known of the CUDA kernels' speed with no GPU: their machine code and traffic."""

import pytest
import torch
from emulator import emulated, launches_of, machine_code
from kernel_support import FUSIONS
from support import llama_twins

import headrace as hr

# The tensors as large as the first input that a forward and a backward pass must read or write.
LEAST_TENSORS = {
    "sin_cos": 3 + 5,
    "bias_gelu": 2 + 3,
    "swiglu": 3 + 5,
    "rms_norm": 2 + 3,
    "add_layer_norm": 4 + 3,
    "scaled_softmax": 2 + 3,
    "rope": 2 + 3,
    "cross_entropy": 1 + 2,
}


def check_machine_code(launch):
    """Local memory is where registers spill to, and a division is a call, or starts with I2F.RP."""
    code = machine_code(launch.source)
    names = {each.partition(".")[0] for each in code}
    assert not names & {"LDL", "STL", "CALL", "ATOM", "ATOMG", "ATOMS", "RED", "REDG"}, launch
    assert not any(each.startswith("I2F") and ".RP" in each for each in code), launch
    assert "typedef unsigned Index" in launch.definition
    if launch.least > 2**20:
        assert any(each.startswith("LDG.E.128") for each in code), launch
        assert launch.narrow <= 0.001 * launch.moved, launch


@pytest.mark.parametrize("name", FUSIONS)
def test_a_fusion_workload(name):
    rows, width = {"cross_entropy": (256, 32768), "rope": (65536, 128)}.get(name, (4096, 4096))
    inputs = [
        torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)
        for shape in FUSIONS[name].shapes(rows, width)
    ]
    with emulated():
        fast = hr.compile(FUSIONS[name].function)
        cotangent = torch.randn_like(fast(*inputs))
        launches = launches_of(lambda: torch.autograd.grad(fast(*inputs), inputs, cotangent))
    assert sum(each.least > 2**20 for each in launches) == 2
    assert sum(each.moved for each in launches) <= 1.05 * LEAST_TENSORS[name] * inputs[0].nbytes
    for launch in launches:
        check_machine_code(launch)


def llama_step(autocast, length, **sizes):
    model, _ = llama_twins(**sizes)
    pipe = hr.Pipeline(model if autocast else model.bfloat16(), ranks=1, microbatches=1)
    tokens = torch.randint(model.config.vocab_size, (1, length))

    def step():
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            pipe.step(input_ids=tokens, labels=tokens)

    return step


@pytest.mark.parametrize(
    ("autocast", "length", "sizes"),
    [
        (False, 512, {"width": 2048, "hidden": 1024, "heads": 32, "layers": 2}),
        (True, 512, {"width": 1024, "hidden": 2048, "heads": 16, "layers": 2}),
        (False, 272, {"vocabulary": 128_256, "layers": 1}),
        (True, 272, {"vocabulary": 50_257, "layers": 1}),
    ],
    ids=["layers", "layers under autocast", "large head", "odd head"],
)
def test_each_kernel_of_a_llama_step(autocast, length, sizes):
    with emulated():
        launches = launches_of(llama_step(autocast, length, **sizes))
    assert any(each.least > 2**20 for each in launches)
    for launch in launches:
        assert launch.moved <= 1.05 * launch.least + 2**12, launch
        check_machine_code(launch)


@pytest.mark.parametrize("autocast", [False, True])
def test_the_launches_of_a_llama_layer(autocast):
    """Each way: two norms with their residuals, the gate, and rotations of queries and keys."""
    with emulated():
        one, two = (len(launches_of(llama_step(autocast, 16, layers=n))) for n in (2, 3))
    assert two - one == 10
