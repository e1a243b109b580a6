"""The table of operator cases on a GPU, with generated kernels turned on."""

import pytest
import torch
from kernel_support import assert_alike, steps_of, together, values_and_gradients
from operator_cases import CASES

import headrace as hr

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_values_and_gradients_on_a_side_stream(dtype, monkeypatch):
    def operand(shape):
        return (torch.rand(shape, device="cuda", dtype=dtype) * 3 + 0.5).requires_grad_()

    monkeypatch.setenv("HEADRACE_CUDA_KERNELS", "1")
    with torch.cuda.stream(torch.cuda.Stream()):
        inputs = [[operand((4, 6, 19)), operand(case.shape or (19,))] for case in CASES.values()]
        function = together([case.function for case in CASES.values()], inputs)
        compiled = hr.compile(function)
        report = compiled.explain(*(each for own in inputs for each in own))
        assert "kernel" in steps_of(report.forward)
        runs = [values_and_gradients(f, inputs) for f in (compiled, function)]
        for name, ours, eager in zip(CASES, *runs, strict=True):
            assert_alike(ours[0], eager[0], f"values of {name}")
            assert_alike(ours[1], eager[1], f"gradients of {name}")
