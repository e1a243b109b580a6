"""Runs a function on every rank of a transport, under a hard deadline.

    def total(rank, count): ...                      # at module level; `world()` is its group
    results = launch.run("gloo", 2, total, 5)        # raises if a rank did
    outcomes = launch.outcomes("gloo", 2, total, 5)  # each rank's result, exception or `Died`

Processes are kept for the next call, unless a rank raised. A function that breaks its world and
hides the error, or that changes its process, needs `fresh=True`.
"""

import atexit
import contextlib
import faulthandler
import importlib
import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from headrace import _C, _group

THREADS = ["threads", "ordered"]
PROCESSES = ["gloo", "mpi"]
TRANSPORTS = THREADS + PROCESSES
# Gloo without shared memory, as between machines, and Gloo driven as NCCL is.
OTHER_GLOOS = ["gloo-plain", "gloo-ordered"]
DEADLINE = 120
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
# For Python, on two ranks of this machine's loopback.
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@dataclass
class Died:
    """The outcome of a rank whose process ended, or was left stopped."""

    rank: int


def run(transport, ranks, function, *args, **options):
    """Each rank's result. Raises a rank's own exception in preference to a `RankError`."""
    results = outcomes(transport, ranks, function, *args, **options)
    errors = [each for each in results if isinstance(each, BaseException)]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, _C.RankError))
    assert not any(isinstance(each, Died) for each in results), results
    return results


def outcomes(transport, ranks, function, *args, fresh=False, deadline=DEADLINE):
    if transport in THREADS:
        return _on_threads(ranks, function, args, transport == "ordered", deadline)
    key = (transport, ranks)
    workers = (None if fresh else _pool.pop(key, None)) or Workers(transport, ranks)
    try:
        results = workers.call(function, *args, deadline=deadline)
    except BaseException:
        workers.kill()
        raise
    if fresh or any(isinstance(each, BaseException | Died) for each in results):
        workers.kill()
    else:
        _pool[key] = workers
    return results


def require(transport):
    if transport == "mpi" and not (shutil.which("mpirun") and _C.has_mpi()):
        pytest.skip("Headrace was built without MPI, or mpirun is missing")


class Workers:
    """Processes that run one function after another. `prefixes` go before each rank's command."""

    def __init__(self, transport, ranks, prefixes=None, interface="lo"):
        require(transport)
        self.ranks = ranks
        self.folder = Path(tempfile.mkdtemp(prefix="headrace-ranks-"))
        self.requests, self.replies = (self._pipes(name) for name in ("request", "reply"))
        command = [sys.executable, __file__, transport, str(self.folder), str(ranks)]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": "1"}
        environment["NCCL_SOCKET_IFNAME"] = interface
        environment["HEADRACE_SHARED_MEMORY"] = "0" if transport == "gloo-plain" else "1"
        if transport == "mpi":
            commands = [[*MPIRUN, "--mca", "btl", "self,vader", "-n", str(ranks), *command]]
        else:
            prefixes = prefixes or [[]] * ranks
            commands = [[*prefixes[rank], *command, str(rank)] for rank in range(ranks)]
        with (self.folder / "log").open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            # NCCL takes several ranks on one GPU if it believes them to be on different machines.
            self.processes = [
                subprocess.Popen(each, env={**environment, "NCCL_HOSTID": f"host{i}"}, **streams)
                for i, each in enumerate(commands)
            ]
        self.handles = []  # of the ranks' own processes, which under mpirun are not our children
        try:
            self.handles = [os.pidfd_open(pid) for pid in self.collect(range(ranks))]
        except BaseException:
            self.kill()
            raise

    def call(self, function, *args, deadline=DEADLINE, without=()):
        """Each rank's outcome. The ranks in `without` are not waited for."""
        request = (sys.path, function.__module__, function.__qualname__, pickle.dumps(args))
        (self.folder / "request").write_bytes(pickle.dumps(request))
        for pipe in self.requests:
            os.write(pipe, b"!")
        return self.collect([r for r in range(self.ranks) if r not in without], deadline)

    def collect(self, ranks, deadline=DEADLINE):
        """The outcomes of those ranks in the call that is under way."""
        results = [Died(rank) for rank in range(self.ranks)]
        end = time.monotonic() + deadline
        for rank in ranks:
            watched = [self.replies[rank], *self.handles[rank : rank + 1]]
            while not (ready := select.select(watched, [], [], 0.2)[0]):
                if not self.handles and any(p.poll() is not None for p in self.processes):
                    pytest.fail(f"The ranks did not start:\n{self.log()}")
                if time.monotonic() > end:
                    pytest.fail(
                        f"Rank {rank} has not finished after {deadline} s. So far: {results}"
                    )
            if self.replies[rank] in ready:
                os.read(self.replies[rank], 1)
                results[rank] = pickle.loads((self.folder / f"reply{rank}").read_bytes())
        return results

    def dismiss(self, ranks):
        """Lets ranks exit as a program does, and does not wait for them."""
        for rank in ranks:
            os.write(self.requests[rank], b".")

    def finish(self, ranks=None, deadline=30):
        """Dismisses ranks, and returns their exit codes, or that of mpirun."""
        ranks = range(self.ranks) if ranks is None else ranks
        self.dismiss(ranks)
        started = self.processes if len(self.processes) == 1 else [self.processes[r] for r in ranks]
        return [process.wait(deadline) for process in started]

    def kill(self):
        for handle in self.handles:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(handle, signal.SIGKILL)
        for process in self.processes:
            process.terminate()  # mpirun then clears its shared memory
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        for descriptor in self.requests + self.replies + self.handles:
            os.close(descriptor)
        print(self.log(), end="", file=sys.stderr)
        shutil.rmtree(self.folder)

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def _pipes(self, name):
        paths = [self.folder / f"{name}{rank}.pipe" for rank in range(self.ranks)]
        for path in paths:
            os.mkfifo(path)
        return [os.open(path, os.O_RDWR) for path in paths]


_pool = {}


@atexit.register
def _empty_pool():
    while _pool:
        _pool.popitem()[1].kill()


def _on_threads(ranks, function, args, ordered, deadline):
    results = [None] * ranks

    def main(rank):
        try:
            results[rank] = function(rank, *args)
        except BaseException as error:
            results[rank] = error
            raise

    def expire(*_):
        faulthandler.dump_traceback(sys.__stderr__)
        raise TimeoutError(f"The ranks have not finished after {deadline} s.")

    previous = signal.signal(signal.SIGALRM, expire)
    signal.alarm(deadline)
    faulthandler.dump_traceback_later(2 * deadline, exit=True, file=sys.__stderr__)
    try:
        _C.spawn(ranks, main, ordered=ordered)
    except BaseException as error:
        if not isinstance(error, _C.RankError) and not any(error is each for each in results):
            raise
    finally:
        faulthandler.cancel_dump_traceback_later()
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)
    return results


def _join(transport, folder, ranks, rank):
    backend = "gloo"
    if transport == "nccl":
        backend = "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(0)
    if transport != "mpi":
        torch.distributed.init_process_group(
            backend, init_method=f"file://{folder}/store", rank=rank, world_size=ranks
        )
    if transport == "gloo-ordered":
        _group.as_group(torch.distributed.group.WORLD, ordered=True)
    assert _group.world().size == ranks


def _answer(request, rank):
    try:
        sys.path[:], module, name, args = pickle.loads(request)
        torch.manual_seed(0)
        function = getattr(importlib.import_module(module), name)
        return pickle.dumps(function(rank, *pickle.loads(args)))
    except BaseException as error:
        error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
        with contextlib.suppress(_C.Error):  # as its exit would, so that no rank waits for it
            _group.world()._communicator.abandon(f"{type(error).__name__}: {error}")
        try:
            return pickle.dumps(pickle.loads(pickle.dumps(error)))
        except Exception:
            return pickle.dumps(RuntimeError(traceback.format_exc()))


def _serve(transport, folder, ranks, rank=None):
    folder, rank = Path(folder), int(rank or os.environ["OMPI_COMM_WORLD_RANK"])
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _join(transport, folder, int(ranks), rank)
    requests = os.open(folder / f"request{rank}.pipe", os.O_RDONLY)
    replies = os.open(folder / f"reply{rank}.pipe", os.O_WRONLY)
    reply = pickle.dumps(os.getpid())
    while True:
        (folder / f"reply{rank}").write_bytes(reply)
        os.write(replies, b"!")
        if os.read(requests, 1) != b"!":
            return
        reply = _answer((folder / "request").read_bytes(), rank)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
