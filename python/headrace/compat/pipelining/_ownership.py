"""Which of a model's members belong to each stage, and modules that show only those."""

from collections import defaultdict
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

from torch import Tensor, nn

from headrace import _C


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    members = [*module._parameters.items(), *module._buffers.items()]
    return {name: tensor for name, tensor in members if tensor is not None}


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _with_ancestors(path: str) -> list[str]:
    """The nearest first."""
    return [path, *_with_ancestors(path.rpartition(".")[0])] if path else []


def members_by_stage(model: nn.Module, stages: Sequence[_C.StageSignature]) -> list[set[str]]:
    """The paths of the tensors that each stage reads, of the modules it calls, and their ancestors.

    A tied tensor goes by the name under which the stage's modules hold it. A tensor that no stage
    reads goes to the first stage with a part of the nearest module around it.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    tensors = {
        _joined(prefix, name): tensor
        for prefix, module in modules.items()
        for name, tensor in _own_tensors(module).items()
    }
    names = defaultdict(list)
    for path, tensor in tensors.items():
        names[id(tensor)].append(path)
    members: list[set[str]] = []
    for stage in stages:
        called = {id(modules[name]) for name in stage.marks}
        own = {path for path, module in modules.items() if id(module) in called}
        for name in stage.state & tensors.keys():
            aliases = names[id(tensors[name])]
            own.update([path for path in aliases if path.rpartition(".")[0] in own] or aliases)
        members.append({each for path in own for each in _with_ancestors(path)})
    for path, tensor in tensors.items():
        if not any(path in own for own in members):
            relatives = [*names[id(tensor)], *_with_ancestors(path)]
            homes = (own for relative in relatives for own in members if relative in own)
            next(homes, members[0]).update(_with_ancestors(path))
    return members


class _Subset(MutableMapping[str, Any]):
    """Some entries of a module's parameters or buffers. Writes go through to that module."""

    def __init__(self, whole: Any, names: list[str]) -> None:
        self._whole, self._names = whole, dict.fromkeys(names)

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._whole[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._whole[name], self._names[name] = value, None

    def __delitem__(self, name: str) -> None:
        del self._names[name], self._whole[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if name in self._whole)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Part(nn.Module):
    """Those `members` of a model that lie in `whole`, its submodule at `path`.

    A childless module that is wholly among them appears as itself.
    """

    def __init__(self, whole: nn.Module, members: set[str], path: str = "") -> None:
        super().__init__()
        self.training = whole.training
        own = vars(self)  # so that `whole` does not become a child
        own["_whole"] = whole
        own["_non_persistent_buffers_set"] = whole._non_persistent_buffers_set
        for kind in "_parameters", "_buffers":
            entries = getattr(whole, kind)
            names = [name for name, _ in entries.items() if _joined(path, name) in members]
            own[kind] = _Subset(entries, names)
        for name, child in whole._modules.items():
            inner = _joined(path, name)
            if child is None or inner not in members:
                continue
            is_all_here = not list(child.children()) and all(
                _joined(inner, each) in members for each in _own_tensors(child)
            )
            self._modules[name] = child if is_all_here else Part(child, members, inner)

    def train(self, mode: bool = True) -> "Part":
        vars(self)["_whole"].training = mode
        return super().train(mode)
