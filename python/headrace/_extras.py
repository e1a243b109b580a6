"""What a checkpoint holds besides tensors of the model and the state of each parameter."""

import io
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headrace import _C
from headrace._tree import tensors_in


class Extra(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    check: Callable[[Any], Any] = lambda _: None
    default: Any = None  # for a checkpoint that lacks it. With None, such a one is refused.


def extra_states(module: nn.Module, prefix: str) -> dict[str, Extra]:
    """By their keys in its `state_dict`."""
    return {
        f"{prefix}{name}{'.' * bool(name)}_extra_state": Extra(
            each.get_extra_state, each.set_extra_state
        )
        for name, each in module.named_modules(remove_duplicate=False)
        if type(each).get_extra_state is not nn.Module.get_extra_state
    }


def _decoded(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


class Extras:
    """As `checkpoint::Extras`. Each is kept as `torch.save` writes it."""

    def __init__(self, caller: str, extras: Mapping[str, Extra]) -> None:
        self._caller = caller
        self._extras = extras
        self.names = list(extras)

    def get(self) -> dict[str, bytes]:
        return {name: self._encoded(name, extra.get()) for name, extra in self._extras.items()}

    def _encoded(self, name: str, state: Any) -> bytes:
        data = io.BytesIO()
        try:
            tensors: list[Tensor] = list(tensors_in(state))
            if any(each.is_meta or _C.is_sharded(each) for each in tensors):
                raise ValueError("it has a tensor that is sharded or has no values")
            torch.save(state, data)
            _decoded(data.getvalue())
        except Exception as error:  # pickling raises many kinds
            raise _C.ArgumentError(
                f'{self._caller}: the state of "{name}" cannot be saved whole: {error}\nKeep only '
                "plain tensors, numbers, strings and containers of them there, or leave it out."
            ) from error
        return data.getvalue()

    def check(self, saved: Mapping[str, bytes]) -> None:
        for name, extra in self._extras.items():
            if name in saved:
                extra.check(_decoded(saved[name]))
            elif extra.default is None:
                raise _C.ArgumentError(
                    f'{self._caller}: the checkpoint has no state of "{name}". Load only what '
                    "was saved."
                )

    def set(self, saved: Mapping[str, bytes]) -> None:
        for name, extra in self._extras.items():
            extra.set(_decoded(saved[name]) if name in saved else extra.default)
