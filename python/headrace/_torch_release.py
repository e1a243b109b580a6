"""Refuses any PyTorch but the one that the extension was built for. Imported before it is."""

import re
from importlib.util import find_spec
from pathlib import Path

import torch  # also loads the libraries that the extension links to

_HOW_TO_BUILD = (
    "in Headrace's source folder, run `pip install scikit-build-core` and then "
    "`pip install --no-build-isolation --no-deps --force-reinstall .`"
)


def _interface(version: str) -> str:
    """A release's CPU and GPU builds share a binary interface. Unreleased commits share none."""
    release = version.partition("+")[0]
    return release if re.fullmatch(r"[\d.]+(post\d+)?", release) else version


def _built_for() -> str:
    """The build leaves it beside the extension, which may not even load under another PyTorch."""
    extension = find_spec("headrace._C")
    if extension is None or extension.origin is None:
        raise ImportError(
            f"Headrace in {Path(__file__).parent} is not built. Run `make build`, or "
            f"{_HOW_TO_BUILD} and take that folder off the path."
        )
    return Path(extension.origin).resolve().with_name("torch_version.txt").read_text().strip()


def _check(built_for: str, installed: str) -> None:
    if _interface(built_for) != _interface(installed):
        raise ImportError(
            f"Headrace was built for PyTorch {_interface(built_for)}, but {installed} is "
            f"installed. Install torch=={_interface(built_for)}, or rebuild: {_HOW_TO_BUILD}."
        )


_check(_built_for(), str(torch.__version__))
