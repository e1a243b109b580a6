"""The Python face of headrace::compile."""

import functools
import inspect
import numbers
from collections.abc import Callable
from types import MethodType
from typing import Any, overload

import torch
from torch import Tensor, nn

from headrace import _C
from headrace._function_call import FunctionCall
from headrace._signature import Signature
from headrace._tree import with_tensors


def _is_watched() -> bool:
    """Whether something must see each operator: a capture, a tracer or a transform."""
    return bool(
        torch.compiler.is_dynamo_compiling()
        or _C.is_capturing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.compiler.is_exporting()
        or torch.is_anomaly_enabled()
    )


class CompiledFunction:
    """What `compile` returns for a function. Call it as the original."""

    __wrapped__: Callable[..., Any]

    def __init__(
        self,
        function: Callable[..., Any],
        partition: str,
        memory_budget: float | None,
        static: bool = False,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._options = partition, memory_budget, static
        self._core = _make_core(*self._options)
        self._roots = [("", function)]
        self._names = _positional_names(function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_watched():
            return self.__wrapped__(*args, **kwargs)
        with self._call(args, kwargs) as call:
            tensors, structure = self._core.call(call)
        return tensors[0] if isinstance(structure, Tensor) else with_tensors(structure, tensors)

    def explain(self, /, *args: Any, **kwargs: Any) -> _C.CompileReport:
        """The graphs, kernels and saved bytes of such a call, which it does not make."""
        with self._call(args, kwargs).undone() as call:
            return self._core.explain(call)

    def recapture(self) -> None:
        """Under `static=True`, call it after changing Python state that the function reads."""
        self._core.recapture()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_method = instance is not None and inspect.isfunction(self.__wrapped__)
        return MethodType(self, instance) if is_method else self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__wrapped__, *self._options)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> FunctionCall:
        static = self._options[-1]
        return FunctionCall(self.__wrapped__, self._roots, self._names, args, kwargs, static)


class CompiledModule(nn.Module):
    """What `compile` returns for a module. The two share all their attributes, so its parameters,
    buffers, hooks and `state_dict` are the original's, under the same names."""

    __slots__ = ("_compiled",)
    _compiled: CompiledFunction

    def __init__(self, module: nn.Module, *options: Any) -> None:
        object.__setattr__(self, "__dict__", vars(module))
        object.__setattr__(self, "_compiled", CompiledFunction(module, *options))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)  # the original runs the hooks

    forward = __call__

    def explain(self, /, *args: Any, **kwargs: Any) -> _C.CompileReport:
        """The graphs, kernels and saved bytes of such a call, which it does not make."""
        report: _C.CompileReport = self._compiled.explain(*args, **kwargs)
        return report

    def recapture(self) -> None:
        """Under `static=True`, call it after changing Python state that the module reads."""
        self._compiled.recapture()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._compiled.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._compiled.__reduce__()[1]


def _delegate(name: str) -> Callable[..., Any]:
    def method(self: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
        original = self._compiled.__wrapped__
        result = getattr(original, name)(*args, **kwargs)
        return self if result is original else result

    return method


# The methods that depend on a module's class.
for _name in ("train", "apply", "_apply", "state_dict", "_load_from_state_dict", "extra_repr"):
    setattr(CompiledModule, _name, _delegate(_name))


@overload
def compile(  # type: ignore[overload-overlap]
    function: nn.Module,
    partition: str = ...,
    memory_budget: float | None = ...,
    *,
    static: bool = ...,
) -> CompiledModule: ...
@overload
def compile(
    function: Callable[..., Any],
    partition: str = ...,
    memory_budget: float | None = ...,
    *,
    static: bool = ...,
) -> CompiledFunction: ...
def compile(
    function: Callable[..., Any],
    partition: str = "min-cut",
    memory_budget: float | None = None,
    *,
    static: bool = False,
) -> CompiledFunction | CompiledModule:
    """Compiles a function or a module, forward and backward, at its first call of each kind.

    `partition` says what is saved for the backward pass: "min-cut" for the fewest bytes from which
    fused kernels can compute the rest again, or "save-all". `memory_budget`, from 0 to 1, is the
    share of min-cut's bytes to save. The code runs in every call, unless `static` promises that
    it does the same for the same shapes. docs/reference-compiler.md has the details.
    """
    if isinstance(function, nn.Module):
        return CompiledModule(function, partition, memory_budget, static)
    if not callable(function):
        raise TypeError(f"compile: function is {function!r}. Pass a function or an nn.Module.")
    return CompiledFunction(function, partition, memory_budget, static)


def _make_core(partition: Any, memory_budget: Any, static: Any) -> _C.Function:
    if not isinstance(partition, str):
        raise TypeError(f'compile: partition is {partition!r}. Choose "min-cut" or "save-all".')
    if isinstance(memory_budget, bool) or not isinstance(memory_budget, (numbers.Real, type(None))):
        raise TypeError(f"compile: memory_budget is {memory_budget!r}. Pass a number from 0 to 1.")
    if not isinstance(static, bool):
        raise TypeError(f"compile: static is {static!r}. Pass True or False.")
    return _C.Function(partition, None if memory_budget is None else float(memory_budget), static)


def _positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        return Signature(getattr(function, "forward", function)).positional
    except (TypeError, ValueError):  # a built-in has no signature
        return []
