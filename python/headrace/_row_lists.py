"""Joins the replicas' lists that have an entry for each row, as the engine joins their tensors."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from headrace import _C
from headrace._tree import (
    read_structure,
    take_apart,
    tensors_in,
    walk,
    with_parts,
    with_tensors,
    write_structure,
)

_Packed = tuple[bytes, list[Tensor]]


class RowLists:
    """Those among one replica's arguments, which go by their names, as in `chunk_spec`."""

    def __init__(
        self, caller: str, arguments: Mapping[str, Any], spec: Mapping[str, int | None]
    ) -> None:
        self._caller, self._spec = caller, spec
        parts = [
            (name, path, part)
            for name, argument in arguments.items()
            if spec.get(name, 0) is not None
            for path, part, _ in walk(argument, name)
        ]
        batched = (
            (part, size)
            for name, _, part in parts
            if isinstance(part, Tensor)
            for size in part.shape[spec.get(name) or 0 :]
        )
        first, rows = next(batched, (None, 0))
        self.has_lists = any(type(part) in (list, tuple) for _, _, part in parts)
        self._lists: dict[str, tuple[str, Any]] = {}
        for name, path, part in parts:
            is_inner = any(path.startswith(f"{outer}[") for outer in self._lists)
            if type(part) not in (list, tuple) or not 0 < len(part) == rows or is_inner:
                continue
            # One of tensors that all have the rows themselves is that long only by chance.
            tensors = tensors_in(part)
            if part[0] is not first and not (
                tensors and all(t.shape[:1] == (rows,) for t in tensors)
            ):
                self._lists[path] = name, part

    def message(self) -> bytes:
        packed: dict[str, _Packed] = {}
        for path, (_, entries) in self._lists.items():
            tensors, structure = take_apart(entries)
            if any(each.requires_grad for each in tensors):
                raise _C.ArgumentError(
                    f'{self._caller}: "{path}" has an entry for each of this replica\'s rows, and '
                    "one requires grad. Stack them into one tensor."
                )
            packed[path] = write_structure(structure), [each.cpu() for each in tensors]
        return pickle.dumps(packed)

    def joined(self, value: Any, messages: Sequence[bytes]) -> tuple[Any, list[Tensor]]:
        """`value` with all replicas' entries in those lists, and the tensors among them."""
        replicas: list[dict[str, _Packed]] = [pickle.loads(each) for each in messages]
        parts = {}
        for path, (name, own) in self._lists.items():
            if not all(path in each for each in replicas):
                continue
            lists = [each[path] for each in replicas]
            if name not in self._spec and all(_are_alike(each, lists[0]) for each in lists):
                raise _C.ArgumentError(
                    f'{self._caller}: "{path}" has as many entries as each replica has rows, and '
                    "is the same on all. If those are the rows', pass "
                    f'chunk_spec={{"{name}": 0}}, and otherwise chunk_spec={{"{name}": None}}.'
                )
            device = next((each.device for each in tensors_in(own)), None)
            parts[id(own)] = type(own)(
                entry
                for structure, tensors in lists
                for entry in with_tensors(
                    read_structure(structure), (t.to(device) for t in tensors)
                )
            )
        return with_parts(value, parts), tensors_in(list(parts.values()))


def _are_alike(left: _Packed, right: _Packed) -> bool:
    return left[0] == right[0] and all(map(torch.equal, left[1], right[1]))
