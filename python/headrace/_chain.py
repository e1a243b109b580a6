"""Layers in the form that eager stages take: headrace/pipeline/chain.h describes it."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from headrace._code import traits_of
from headrace._skip import skips_of
from headrace._snapshot import Snapshot
from headrace._state import FunctionState
from headrace._tree import read_structure, take_apart, tensors_in, with_tensors, write_structure


class Layer:
    def __init__(self, name: str, module: nn.Module, first_names: dict[int, str]) -> None:
        self.name = name
        self.module = module
        # Other modules whose buffers count as its own, by their prefixes.
        self.guests: Mapping[str, nn.Module] = {}
        self.skips = skips_of(module, name)
        self.parameters = [
            (first_names.setdefault(id(parameter), path), parameter)
            for path, parameter in module.named_parameters(name)
        ]

    def buffers(self) -> list[tuple[str, Tensor]]:
        named = list(self.module.named_buffers(self.name))
        for prefix, module in self.guests.items():
            named += module.named_buffers(prefix.removesuffix("."), recurse=False)
        return named

    def rebind_buffer(self, name: str, tensor: Tensor) -> None:
        owner, _, key = name.rpartition(".")
        module = self.guests.get(f"{owner}.")
        if module is None:
            module = self.module.get_submodule(owner.removeprefix(self.name).removeprefix("."))
        module._buffers[key] = tensor


class Chain:
    """`start` calls the first layer on a micro-batch's tensors, and `advance` each later one on
    the last one's output. `finish` makes a loss of the output and the last `targets` tensors.
    If it `is_exact`, the layers' Python state must end as after one call on the whole batch.
    If it `rewinds`, a recomputation finds that state as the first run did, and leaves no trace.
    """

    traits_of = staticmethod(traits_of)
    write_structure = staticmethod(write_structure)
    read_structure = staticmethod(read_structure)

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        start: Callable[[nn.Module, list[Tensor]], Any],
        advance: Callable[[nn.Module, Any], Any],
        finish: Callable[[Any, list[Tensor]], Any] = lambda output, _: output,
        targets: int = 0,
        is_exact: bool = False,
        rewinds: bool = False,
    ) -> None:
        first_names: dict[int, str] = {}
        self.layers = [Layer(name, module, first_names) for name, module in layers.items()]
        self.targets, self.is_exact, self.rewinds = targets, is_exact, rewinds
        self._watched: dict[int, Snapshot] = {}
        self._start, self._advance, self._finish = start, advance, finish

    def run(
        self, begin: int, end: int, tensors: list[Tensor], structure: Any
    ) -> tuple[list[Tensor], Any]:
        value = with_tensors(structure, tensors)
        for i in range(begin, end):
            module = self.layers[i].module
            value = self._advance(module, value) if i else self._start(module, tensors)
        return take_apart(value)

    def attributes(self, begin: int, end: int) -> list[tuple[str, Tensor]]:
        return [
            (f"{prefix}.{name}", value)
            for layer in self.layers[begin:end]
            for prefix, module in layer.module.named_modules(prefix=layer.name)
            for name, value in vars(module).items()
            if isinstance(value, Tensor)
        ]

    def save_attributes(self, begin: int, end: int) -> Snapshot:
        layers = {layer.name: layer.module for layer in self.layers[begin:end]}
        return Snapshot(FunctionState(*layers.items()))

    def watch(self, begin: int, end: int) -> None:
        self._watched[begin] = self.save_attributes(begin, end)

    def changed(self, begin: int) -> str:
        return self._watched.pop(begin).first_change()

    def loss(self, tensors: list[Tensor], structure: Any, targets: list[Tensor]) -> list[Tensor]:
        return tensors_in(self._finish(with_tensors(structure, tensors), targets))
