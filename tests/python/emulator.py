"""Runs the CPU's tensors through CUDA kernels on an emulated GPU, and reads their machine code."""

import contextlib
import ctypes
import functools
import json
import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch

CUDA = Path(torch.__file__).parents[1] / "nvidia/cu13"  # where requirements/dev.txt puts it


@functools.cache
def plugin():
    library = ctypes.CDLL(Path(__file__).parents[2] / "build/dev/tests/libemulator_plugin.so")
    library.take_launches.restype = ctypes.c_char_p
    return library


@contextlib.contextmanager
def emulated(*, faulty=False):
    """A faulty GPU leaves out the last block of each launch."""
    plugin().emulate(True, faulty)
    try:
        yield
    finally:
        plugin().emulate(False, False)
        plugin().take_launches()


@dataclass(frozen=True)
class Launch:
    """The bytes are those of `Traffic` in tests/emulator/emulator.h."""

    source: str = field(repr=False)
    definition: str
    least: int
    moved: int
    narrow: int


def launches_of(function):
    """In a second call, since the first also has the kernels' checks."""
    function()
    plugin().take_launches()
    function()
    return [Launch(**each) for each in json.loads(plugin().take_launches())]


@functools.cache
def machine_code(source):
    """The instructions for sm_90."""
    ctypes.CDLL(CUDA / "lib/libnvrtc.so.13")
    with tempfile.NamedTemporaryFile() as cubin:
        plugin().build_for_sm90(source.encode(), cubin.name.encode())
        text = subprocess.check_output([CUDA / "bin/nvdisasm", "-c", cubin.name], text=True)
    return re.findall(r"/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+ )?(\S+)", text)
