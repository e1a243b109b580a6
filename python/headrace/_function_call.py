"""One call of a compiled function, in the form that a capture takes."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from headrace import _C
from headrace._call import Invocation, describe
from headrace._state import FunctionState
from headrace._tree import Substitute, walk


class RefuseGradients(TorchFunctionMode):
    """Gradients do not exist while the function is traced."""

    _USES = frozenset(
        {Tensor.backward, torch.autograd.backward}
        | {getattr(vars(torch._C.TensorBase)["grad"], name) for name in ("__get__", "__set__")}
    )

    def __init__(self, message: str) -> None:
        super().__init__()
        self._message = message

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in self._USES:
            raise _C.CaptureError(self._message)
        return func(*args, **(kwargs or {}))


class FunctionCall(Invocation):
    """`roots` holds the callables, by name, whose modules the function may use."""

    def __init__(
        self,
        function: Callable[..., Any],
        roots: list[tuple[str, Any]],
        names: list[str],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_static: bool,
    ) -> None:
        self._function = function
        self._arguments = args, kwargs
        self._runs_apart = is_static
        self.inputs: list[tuple[str, Tensor]] = []  # each tensor once
        self._known: dict[int, int] = {}
        self._places: list[int] = []  # in `inputs`, of each tensor in the arguments
        roots = list(roots)
        facts: list[Any] = [len(args), *kwargs]
        positions = itertools.chain(names, (f"args[{i}]" for i in itertools.count()))
        for name, argument in (*zip(positions, args, strict=False), *kwargs.items()):
            if isinstance(argument, Tensor):  # as most are, and `walk` takes longer
                self._add(name, argument)
                facts.append(None)
                continue
            if is_static:
                facts.append(describe("compile", name, argument))
            for path, part, is_leaf in walk(argument, name):
                if isinstance(part, Tensor):
                    self._add(path, part)
                elif is_leaf and callable(part):
                    roots.append((path, part))
        super().__init__("compile", FunctionState(*roots), {})
        self.key = repr((facts, self._places, self._flags())) if is_static else ""

    def _add(self, name: str, tensor: Tensor) -> None:
        kind = type(tensor)
        if kind is not Tensor and kind.__torch_function__ is not nn.Parameter.__torch_function__:
            raise _C.CaptureError(
                f'compile: argument "{name}" is a {kind.__name__}, a subclass that handles '
                "operators itself. Pass as_subclass(torch.Tensor), or call the original function."
            )
        self._places.append(self._known.setdefault(id(tensor), len(self.inputs)))
        if self._places[-1] == len(self.inputs):
            self.inputs.append((name, tensor))

    def _substitute(self, tensors: list[Tensor]) -> Substitute:
        return Substitute(self._arguments, (tensors[i] for i in self._places))

    def _originals(self) -> list[Tensor]:
        return [tensor for _, tensor in self.inputs]

    def _invoke(self, arguments: Any) -> Any:
        with RefuseGradients(
            "compile: the function calls backward() or uses .grad, which a graph cannot follow. "
            "Do that outside it, or use torch.autograd.grad."
        ):
            return self._function(*arguments[0], **arguments[1])
