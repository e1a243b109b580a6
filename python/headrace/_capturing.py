"""What must be in place in Python while a model is captured."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from headrace import _C

_HIDDEN_READS = {Tensor.tolist: "tolist()", Tensor.numpy: "numpy()", Tensor.__array__: "numpy()"}


class _RevealReads(TorchFunctionMode):
    """Turns the reads that bypass the dispatcher into guards."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in _HIDDEN_READS:
            args = (_C.reveal(args[0], _HIDDEN_READS[func]), *args[1:])
        elif func is Tensor.__repr__:
            return f"<tensor of shape {tuple(args[0].shape)} in a Headrace capture>"
        return func(*args, **(kwargs or {}))


class _ForcedEager:
    """Dynamo's stance is the whole process's, so the last capture to end puts it back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._captures = 0
        self._stance = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._captures == 0:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._captures += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._captures -= 1
            if self._captures == 0:
                self._stance.close()


_FORCED_EAGER = _ForcedEager()


def _mark(name: str, _module: nn.Module, _args: Any) -> None:
    _C.mark(name)


@contextmanager
def capturing(marked: Mapping[str, nn.Module]) -> Iterator[None]:
    """Each of `marked` tells the capture its name when it is called."""
    with ExitStack() as stack:
        for name, module in marked.items():
            stack.enter_context(
                module.register_forward_pre_hook(partial(_mark, name), prepend=True)
            )
        if "torch._dynamo" in sys.modules:  # else nothing is compiled, and it is slow to import
            stack.enter_context(_FORCED_EAGER)
        stack.enter_context(_RevealReads())
        yield
