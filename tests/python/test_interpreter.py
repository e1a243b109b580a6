"""States of the interpreter in which nothing may hang. Each script runs in a process of its own."""

import subprocess
import sys

import pytest

PRELUDE = """
import ctypes, os, signal, sys, threading, time
import torch
import headrace as hr

model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Linear(6, 6))
pipe = hr.Pipeline(model, torch.nn.functional.mse_loss, ranks=2, compile=False)

def step():
    pipe.step(torch.ones(8, 6), target=torch.ones(8, 6))
"""

SCRIPTS = {
    "an asynchronous exception was withdrawn": """
ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(threading.get_ident()), None)
step()
""",
    "Ctrl-C has ended a rank outside Python's code": """
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    hr.spawn(2, time.sleep)
except KeyboardInterrupt:
    sys.setprofile(lambda *_: None)
    (lambda: None)()
    sys.setprofile(None)
step()
""",
    "a rank's thread holds a Python object as it ends": """
def keep(*_):
    torch._C._stash_obj_in_tls("kept", object())

model[0].register_forward_hook(keep)
step()
del pipe
""",
}


@pytest.mark.parametrize("state", SCRIPTS)
def test_a_script_ends(state):
    script = f"{PRELUDE}{SCRIPTS[state]}print(model[0].weight.grad.shape)"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert printed == "torch.Size([6, 6])\n"
