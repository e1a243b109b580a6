"""Shows Accelerate each replica of a pipeline as one process."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import DistributedType, recursively_apply
from torch import Tensor, nn

import headrace as hr
from headrace._group import world


class Ranks:
    """This process among those that a pipeline with these options will run on."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        mesh = options.get("mesh")
        launched = world()
        if mesh is None and options.get("fully_shard") and launched:
            mesh = hr.Mesh((launched.size,), names=("dp",), group=options.get("group"))
        self.rank, self.size = (launched.rank, launched.size) if launched else (0, 1)
        if self.size > 1 and options.get("ranks") is not None:
            raise hr.ArgumentError(
                'Trainer: pipeline["ranks"] asks for threads, so each of the launcher\'s processes '
                "would train alone. Leave it out."
            )
        self.replicas: hr.Mesh | None = None
        self.leads_replica = self.rank == 0
        if isinstance(mesh, hr.Mesh) and "dp" in mesh.names:
            self.replicas = mesh["dp"]
            others = [
                i for name, i in zip(mesh.names, mesh.coordinate, strict=True) if name != "dp"
            ]
            self.leads_replica = not any(others)
        self.replica = self.replicas.rank if self.replicas else 0
        self.count = self.replicas.size if self.replicas else 1

    def state_for(self, state: Any, local_rank: int) -> Any:
        """What `TrainingArguments` reads of a `PartialState`."""
        is_known = state.distributed_type != DistributedType.NO or not dist.is_initialized()
        return SimpleNamespace(
            device=state.device,
            distributed_type=state.distributed_type if is_known else DistributedType.MULTI_CPU,
            num_processes=self.count,
            process_index=self.rank,
            local_process_index=local_rank,
            is_main_process=self.rank == 0,
            is_local_main_process=local_rank == 0,
        )

    def gather(self, tensor: Tensor) -> Tensor:
        """The replicas' tensors, which have one shape, end to end."""
        if self.replicas is None or self.count == 1:
            return tensor
        own = tensor.detach().reshape(tensor.shape or (1,)).contiguous()
        return hr.full_tensor(hr.from_local(own, self.replicas, [hr.Shard(0)]))

    def pad(self, tensor: Tensor, dim: int, value: int, first: bool) -> Tensor:
        """To the longest among the replicas."""
        if not -tensor.dim() <= dim < tensor.dim():
            return tensor
        shape = list(tensor.shape)
        shape[dim] = int(self.gather(torch.tensor(shape[dim])).max()) - shape[dim]
        parts = [tensor, tensor.new_full(shape, value)]
        return torch.cat(parts[::-1] if first else parts, dim) if shape[dim] else tensor

    def gather_lists(self, items: Any) -> list[Any]:
        own = torch.frombuffer(bytearray(pickle.dumps(items)), dtype=torch.uint8)
        parts = self.gather(self.pad(own, 0, 0, False)).chunk(self.count)
        return [each for part in parts for each in pickle.loads(part.numpy().tobytes())]


class PipelineAccelerator(Accelerator):  # type: ignore[misc]
    """It leaves the model where it is, and hands losses and gathers over to whoever listens."""

    ranks: Ranks
    _on_backward: Callable[[Tensor], None] | None = None
    _on_gather: Callable[[Tensor, bool], Tensor] | None = None

    @contextmanager
    def diverted(
        self, backward: Callable[[Tensor], None], gather: Callable[[Tensor, bool], Tensor] | None
    ) -> Iterator[None]:
        """`gather` is told whether it is for a metric."""
        self._on_backward, self._on_gather = backward, gather
        try:
            yield
        finally:
            self._on_backward = self._on_gather = None

    @property
    def num_processes(self) -> int:
        return self.ranks.count

    @property
    def process_index(self) -> int:
        return self.ranks.replica

    @property
    def is_main_process(self) -> bool:
        return self.ranks.rank == 0

    def prepare_model(self, model: nn.Module, *_: Any, **__: Any) -> Any:
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def backward(self, loss: Tensor, **_: Any) -> None:
        if self._on_backward is None:
            raise hr.Error(
                "Trainer: backward is called outside training_step, which would bypass the "
                "pipeline. Add that loss in training_step or compute_loss."
            )
        self._on_backward(loss)

    def gather(self, tensor: Any) -> Any:
        if on_gather := self._on_gather:
            return recursively_apply(lambda each: on_gather(each, False), tensor)
        return recursively_apply(self.ranks.gather, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if on_gather := self._on_gather:
            return recursively_apply(lambda each: on_gather(each, True), input_data)
        try:
            recursively_apply(lambda each: each, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if not use_gather_object:
            return super().gather_for_metrics(input_data)
        state = self.gradient_state
        count = state.remainder if state.end_of_dataloader and state.remainder > 0 else None
        gathered = self.ranks.gather_lists(input_data) if self.ranks.count > 1 else input_data
        return gathered[:count] if isinstance(gathered, (list, tuple)) else gathered

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduced(each: Tensor) -> Tensor:
            total: Tensor = self.gather(each[None]).sum(0)
            return total / self.ranks.count if reduction == "mean" else total

        return recursively_apply(reduced, tensor, error_on_other_type=True)

    def pad_across_processes(
        self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False
    ) -> Any:
        return recursively_apply(lambda t: self.ranks.pad(t, dim, pad_index, pad_first), tensor)
