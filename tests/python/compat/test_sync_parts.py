"""The clock, phonies, streams, batches and workers under their old names."""

import threading

import pytest
import torch
from support import needs_gpu
from sync_support import CPU

from headrace.compat.sync import stream
from headrace.compat.sync.microbatch import Batch, gather, scatter
from headrace.compat.sync.phony import get_phony
from headrace.compat.sync.pipeline import _clock_cycles
from headrace.compat.sync.stream import CPUStream
from headrace.compat.sync.worker import Task, spawn_workers

GPU = torch.device("cuda")


def test_clock_cycles():
    assert list(_clock_cycles(1, 2)) == [[(0, 0)], [(0, 1)]]
    assert list(_clock_cycles(3, 2)) == [[(0, 0)], [(1, 0), (0, 1)], [(2, 0), (1, 1)], [(2, 1)]]


@pytest.mark.parametrize("requires_grad", [False, True])
def test_phony(requires_grad):
    with torch.inference_mode():
        phony = get_phony(CPU, requires_grad=requires_grad)
    assert (phony.shape, phony.requires_grad, phony.is_inference()) == ((0,), requires_grad, False)
    assert get_phony(CPU, requires_grad=requires_grad) is phony
    assert get_phony(CPU, requires_grad=not requires_grad) is not phony


def test_the_cpu_stream():
    for get in (stream.new_stream, stream.current_stream, stream.default_stream):
        assert get(CPU) is CPUStream
    with stream.use_device(CPU), stream.use_stream(CPUStream):
        stream.wait_stream(CPUStream, CPUStream)
        stream.record_stream(torch.ones(1), CPUStream)
    assert stream.get_device(CPUStream) == CPU
    assert not stream.is_cuda(CPUStream)


@needs_gpu
@pytest.mark.parametrize("waiter", [CPU, GPU])
def test_waiting_for_a_cuda_stream(waiter):
    source, target = stream.new_stream(waiter), stream.new_stream(GPU)
    assert isinstance(target, torch.cuda.Stream)
    assert target != stream.default_stream(GPU)
    with stream.use_stream(target):
        assert stream.current_stream(GPU) == target
        torch.cuda._sleep(10**8)
        x = torch.ones(100, device=stream.get_device(target))
    stream.wait_stream(source, target)
    with stream.use_stream(source):
        assert x.sum().item() == 100


@needs_gpu
def test_a_recorded_view_keeps_its_storage():
    maker, reader = stream.new_stream(GPU), stream.new_stream(GPU)
    with stream.use_stream(maker):
        view = torch.ones(2, device=GPU)[1:]
    stream.wait_stream(reader, maker)
    with stream.use_stream(reader):
        torch.cuda._sleep(10**8)
        read = view.clone()
    stream.record_stream(view, reader)
    del view
    with stream.use_stream(maker):
        torch.zeros(2, device=GPU)
    torch.cuda.synchronize()
    assert read.item() == 1


def test_a_batch_of_one_tensor():
    x, y = torch.tensor(1), torch.tensor(2)
    batch = Batch(x)
    assert batch.atomic
    assert batch.tensor is batch[0] is batch.values is x
    assert (len(batch), list(batch)) == (1, [x])
    assert not batch.call(lambda x: (x,)).atomic
    batch[0] = y
    assert batch.tensor is y
    batch[:] = (x,)
    assert batch.tensor is x
    with pytest.raises(IndexError):
        batch[1]
    with pytest.raises(IndexError, match="holds one tensor, not 2"):
        batch[:] = (x, y)


def test_a_batch_of_several_values():
    x = torch.tensor(1)
    batch = Batch((2, x))
    assert not batch.atomic
    assert not hasattr(batch, "tensor")
    assert (batch.find_tensor_idx(), batch.get_device()) == (1, CPU)
    assert batch.call(lambda n, x: n * x).tensor == 2
    batch[0] = 3
    assert batch.values == (3, x)
    batch[:] = (x,)
    assert (batch.atomic, batch.values) == (False, (x,))


def test_gather_undoes_scatter():
    x, y = torch.randn(3, 2), torch.randn(4)
    assert [batch.tensor.shape for batch in scatter(x, chunks=2)] == [(2, 2), (1, 2)]
    assert torch.equal(gather(scatter(x, chunks=2)), x)
    joined = gather(scatter(x, y, "text", chunks=2))
    assert type(joined) is tuple
    assert all(map(torch.equal, joined, (x, y)))
    assert joined[2] == ["text"] * 2


class OtherDevice:
    type, index = "other", None


def test_equal_devices_share_a_worker():
    threads = []

    def note():
        threads.append(threading.current_thread())
        return Batch(torch.ones(1))

    devices = [CPU, torch.device("cpu", 0), OtherDevice(), OtherDevice()]
    with spawn_workers(devices) as (tasks, answers):
        for queues in (tasks, answers):
            assert [queues.index(queue) for queue in queues] == [0, 0, 2, 3]
        for queue in tasks:
            queue.put(Task(CPUStream, compute=note, finalize=None))
    assert (len(threads), len(set(threads))) == (4, 3)
    assert not any(thread.is_alive() for thread in threads)


@pytest.mark.parametrize("grad_mode", [False, True])
def test_a_workers_answers(grad_mode):
    finalized, weight = [], torch.ones(1, requires_grad=True)
    with torch.set_grad_enabled(grad_mode):
        task = Task(CPUStream, compute=lambda: Batch(2 * weight), finalize=finalized.append)
    with spawn_workers([CPU]) as ([tasks], [answers]):
        tasks.put(Task(CPUStream, compute=lambda: 1 / 0, finalize=None))
        tasks.put(task)
        ok, (kind, error, _) = answers.get()
        assert (ok, kind, type(error)) == (False, ZeroDivisionError, ZeroDivisionError)
        ok, (done, batch) = answers.get()
    assert (ok, done, batch[0].requires_grad, finalized) == (True, task, grad_mode, [])
    task.finalize(batch)
    assert finalized == [batch]
