"""Compares `plan.peak_bytes`, summed over two threads, with the memory that steps take.

python bench/peaks.py [NAME...]
"""

import ctypes
import multiprocessing
import os
import re
import sys
from pathlib import Path

import torch

import headrace as hr
from architectures import ARCHITECTURES, OTHERS


def status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(name: str, is_large: bool) -> str:
    """The rise in resident memory over three steps, plus the weights."""
    torch.set_num_threads(2)
    model, batch = (ARCHITECTURES | OTHERS)[name](is_large)
    pipe = hr.Pipeline(model, ranks=2, microbatches=4)
    pipe.prepare(**batch)
    predicted = sum(pipe.plan.peak_bytes)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmRSS")
    for _ in range(3):
        model.zero_grad()
        pipe.step(**batch)
    measured = status_bytes("VmHWM") - before + sum(each.nbytes for each in model.parameters())
    return f"{measured >> 20:6} MB, predicted {predicted / measured - 1:+5.1%}"


if __name__ == "__main__":
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that glibc keeps no freed tensor
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for each in sys.argv[1:] or ARCHITECTURES | OTHERS:
            small, large = (pool.apply(measure, (each, is_large)) for is_large in (False, True))
            print(f"{each:<12}small {small}    large {large}", flush=True)
