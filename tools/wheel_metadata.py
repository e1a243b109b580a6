"""The package metadata that pyproject.toml cannot state. The build backend calls these hooks."""

import re
from importlib.metadata import version
from pathlib import Path


def dynamic_metadata(_settings: object, _project: object) -> dict[str, object]:
    """Takes the version from CMake, and requires the one PyTorch release that the build links."""
    (ours,) = re.findall(r"project\(Headrace VERSION (\S+)", Path("CMakeLists.txt").read_text())
    torch_release = version("torch").partition("+")[0]
    return {"version": ours, "dependencies": [f"torch=={torch_release}"]}


def dynamic_wheel(_settings: object) -> dict[str, bool]:
    """A wheel may be built for another PyTorch than its source archive was."""
    return {"dependencies": True}
