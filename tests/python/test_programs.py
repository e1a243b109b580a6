"""Generated programs against plain PyTorch on the whole batch. A test's id is its seed."""

import programs
import pytest


@pytest.mark.parametrize("seed", range(300))
def test_a_program(seed):
    programs.check(seed)
