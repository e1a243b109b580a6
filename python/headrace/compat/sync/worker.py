"""A thread per device that runs tasks from a queue. `Pipe` itself uses the runtime's threads."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from queue import Queue
from typing import Any

import torch

from headrace.compat.sync.microbatch import Batch
from headrace.compat.sync.stream import AbstractStream, use_device, use_stream

__all__ = ["Task", "spawn_workers"]


class Task:
    """Both functions run on `stream`, in the grad mode in which the task was made."""

    def __init__(
        self,
        stream: AbstractStream,
        *,
        compute: Callable[[], Batch],
        finalize: Callable[[Batch], None] | None = None,
    ) -> None:
        self.stream = stream
        self._compute, self._finalize = compute, finalize
        self._grad_mode = torch.is_grad_enabled()

    def _run(self, function: Callable[..., Any], *args: Any) -> Any:
        with use_stream(self.stream), torch.set_grad_enabled(self._grad_mode):
            return function(*args)

    def compute(self) -> Batch:
        batch: Batch = self._run(self._compute)
        return batch

    def finalize(self, batch: Batch) -> None:
        """For whoever takes the answer to call."""
        if self._finalize is not None:
            self._run(self._finalize, batch)


class _Worker(threading.Thread):
    def __init__(self, device: torch.device) -> None:
        super().__init__(daemon=True)
        self.device = device
        self.tasks: Queue[Task | None] = Queue()
        self.answers: Queue[tuple[bool, Any]] = Queue()

    def run(self) -> None:
        for task in iter(self.tasks.get, None):
            try:
                with use_device(self.device):
                    self.answers.put((True, (task, task.compute())))
            except BaseException:  # or the caller would wait for ever
                self.answers.put((False, sys.exc_info()))


def _canonical(device: torch.device) -> torch.device:
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.type == "cpu" else device


@contextmanager
def spawn_workers(
    devices: Iterable[torch.device],
) -> Iterator[tuple[list[Queue[Task | None]], list[Queue[tuple[bool, Any]]]]]:
    """Gives an input and an output queue per device. Equal devices share a thread and its queues.

    A task is answered by `(True, (task, batch))` or `(False, exc_info)`. Leaving the context waits
    for the tasks that are queued.
    """
    places = [_canonical(device) for device in devices]
    workers: dict[torch.device, _Worker] = {}
    try:
        for place in dict.fromkeys(places):
            worker = _Worker(place)
            worker.start()
            workers[place] = worker
        yield [workers[each].tasks for each in places], [workers[each].answers for each in places]
    finally:
        for worker in workers.values():
            worker.tasks.put(None)
        for worker in workers.values():
            worker.join()
