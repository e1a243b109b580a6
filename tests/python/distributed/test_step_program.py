"""What a step asks of the backend, and the program that it prints."""

import os
import subprocess
import sys
from collections import Counter

import launch
import torch
import torch.nn.functional as F
from ranks_support import normal
from support import mlp

import headrace as hr


def backend_calls(_rank):
    pipe = hr.Pipeline(mlp(2), F.mse_loss, mesh=hr.Mesh((2,), names=("dp",)))
    x = normal(0, 8, 6)
    for _ in range(3):
        pipe.step(x, target=x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        pipe.step(x, target=x)
    return Counter(each.name for each in profile.events() if each.name.startswith("gloo:"))


def test_two_replicas_make_few_calls_and_no_send():
    for calls in launch.run("gloo-plain", 2, backend_calls):
        assert 0 < calls.total() <= 6, calls
        assert not {"gloo:send", "gloo:recv"} & set(calls)


def test_the_programs_are_dumped():
    script = """
import torch, headrace as hr
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
pipe = hr.Pipeline(model, torch.nn.functional.mse_loss, ranks=2, microbatches=2, schedule="gpipe")
pipe.step(torch.ones(4, 4), target=torch.ones(4, 4))
"""
    environment = os.environ | {"HEADRACE_DUMP": "program"}
    dump = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    ).stderr
    words = Counter(dump.split())
    assert (words["Run"], words["Send"], words["Recv"]) == (2 * 2 * 3, 4, 4)
