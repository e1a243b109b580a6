"""What must be in place in Python while a model is captured."""

import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from headrace import _C
from headrace._higher_order import PLAIN_FORMS

_HIDDEN_READS = {Tensor.tolist: "tolist()", Tensor.numpy: "numpy()", Tensor.__array__: "numpy()"}
_GET_DATA = vars(torch._C.TensorBase)["data"].__get__


class _Array:
    """What `numpy()` has returned, which in plain PyTorch shares its tensor's memory."""

    def __init__(self, tensor: Tensor, revealed: Tensor, array: Any) -> None:
        self._tensor, self._own, self._given = tensor, revealed.numpy(), weakref.ref(array)
        self._bytes, self._version = self._own.tobytes(), self._written()

    def _written(self) -> int:
        return 0 if self._tensor.is_inference() else self._tensor._version

    def follow(self) -> bool:
        """Repeats a write to either in the other. Returns whether the array is still in use."""
        is_used = self._given() is not None
        if self._own.tobytes() != self._bytes:
            self._tensor.data.detach().copy_(torch.from_numpy(self._own.copy()))
        elif is_used and self._written() != self._version:
            self._own[...] = _C.reveal(self._tensor.detach(), "numpy()").numpy()
        else:
            return is_used
        self._bytes, self._version = self._own.tobytes(), self._written()
        return is_used


class _Undispatched(TorchFunctionMode):
    """Sees to the calls that bypass the dispatcher. `originals` go by their phantoms' ids."""

    def __init__(self, originals: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._originals = originals
        self._arrays: list[_Array] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if self._arrays:
            self.follow_arrays()
        if func is Tensor.__repr__ or (func is Tensor.__format__ and args[0].dim() > 0):
            return f"<tensor of shape {tuple(args[0].shape)} in a Headrace capture>"
        if func not in _SPECIAL:
            result = func(*args, **kwargs) if kwargs else func(*args)
            if self._arrays:
                self.follow_arrays()
            return result
        if func in PLAIN_FORMS:
            with self:
                return PLAIN_FORMS[func](*args, **(kwargs or {}))
        if func == _GET_DATA:
            return func(*args).detach()  # so that the trace knows of the new tensor
        if func not in _HIDDEN_READS:
            return func(self._originals.get(id(args[0]), args[0]), *args[1:], **(kwargs or {}))
        revealed = _C.reveal(args[0], _HIDDEN_READS[func])
        result = func(revealed, *args[1:], **(kwargs or {}))
        if func is not Tensor.tolist and args[0].is_cpu:
            self._arrays.append(_Array(args[0], revealed, result))
        return result

    def follow_arrays(self) -> None:
        self._arrays = [each for each in self._arrays if each.follow()]


_SPECIAL = {
    *_HIDDEN_READS,
    *PLAIN_FORMS,
    _GET_DATA,
    Tensor.register_hook,
    Tensor.retain_grad,
}


class _ProcessWide:
    """Enters a context that is the whole process's. The last thread to leave ends it."""

    def __init__(self, context: Callable[[], AbstractContextManager[Any]]) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._users = 0
        self._entered = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._entered.enter_context(self._context())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._entered.close()


@contextmanager
def _no_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


_FORCED_EAGER = _ProcessWide(lambda: torch.compiler.set_stance("force_eager"))
_NO_COLLECTION = _ProcessWide(_no_collection)


def _mark(name: str, _module: nn.Module, _args: Any) -> None:
    _C.mark(name)


@contextmanager
def capturing(marked: Mapping[str, nn.Module], originals: Mapping[int, Tensor]) -> Iterator[None]:
    """Each of `marked` tells the capture its name when it is called."""
    with ExitStack() as stack:
        for name, module in marked.items():
            stack.enter_context(
                module.register_forward_pre_hook(partial(_mark, name), prepend=True)
            )
        if "torch._dynamo" in sys.modules:  # else nothing is compiled, and it is slow to import
            stack.enter_context(_FORCED_EAGER)
        stack.enter_context(_NO_COLLECTION)
        with (mode := _Undispatched(originals)):
            yield
        mode.follow_arrays()
