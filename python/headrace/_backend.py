"""The backend behind `torch.compile(backend="headrace")`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from headrace import _C
from headrace._compile import CompiledFunction

_DEFAULTS: dict[str, Any] = {"partition": "min-cut", "memory_budget": None}


class _Graph(CompiledFunction):
    """Runs as it is where it cannot be compiled, since `torch.compile` refuses no program."""

    def __init__(self, graph: fx.GraphModule, partition: str, memory_budget: float | None) -> None:
        # Dynamo guards on Python's state itself, and usually passes the parameters as inputs.
        super().__init__(graph.forward, partition, memory_budget, static=True)
        self._roots = [("", graph)] if graph.state_dict() else []
        self._is_refused = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_refused:
            try:
                return super().__call__(*args, **kwargs)
            # Higher-order operators, such as `torch.cond`, are not implemented under a capture.
            except (_C.CaptureError, _C.ArgumentError, NotImplementedError) as refusal:
                self._is_refused = True
                message = f'torch.compile(backend="headrace"): a graph will run eagerly.\n{refusal}'
                warnings.warn(message, stacklevel=2)
        return self.__wrapped__(*args, **kwargs)


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compiles at the first call of each shape, so it needs none of the examples."""
    unknown = [*(key for key in options or {} if key not in _DEFAULTS), *([mode] if mode else [])]
    if unknown:
        raise _C.ArgumentError(
            f'torch.compile(backend="headrace"): there is no option or mode "{unknown[0]}". '
            f"The options are {' and '.join(_DEFAULTS)}."
        )
    return _Graph(graph, **{**_DEFAULTS, **(options or {})})
