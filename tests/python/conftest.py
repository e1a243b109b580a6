import pytest
import torch

pytest.register_assert_rewrite("support", "checkpoint_support", "compile_support")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, and this machine has none")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[True, False], ids=["compiled", "eager"])
def kind(request):
    """Options for each kind of stage."""
    return {"compile": request.param}
