"""The names that a call's arguments go by, in errors and in chunk specs."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from headrace._layers import obstacle


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        formals = inspect.signature(function).parameters.values()
        self.names = [each.name for each in formals]
        self.positional = [each.name for each in formals if each.kind <= each.POSITIONAL_OR_KEYWORD]
        # Whether it takes arguments that it does not name.
        self.takes_more = any(
            each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in formals
        )

    def name(self, argument: str | int) -> str:
        """A positional argument goes by its parameter's name, if it has one."""
        if isinstance(argument, int) and 0 <= argument < len(self.positional):
            return self.positional[argument]
        return str(argument)

    def by_name(self, args: Sequence[Any]) -> dict[str, Any]:
        return {self.name(i): argument for i, argument in enumerate(args)}


def signature_of(model: nn.Module) -> Signature:
    """A row of layers takes what its first takes, which may be more than `Sequential` does."""
    entry = model if obstacle(model) else next(model.children(), model)
    signature = Signature(entry.forward)
    if isinstance(model, nn.Sequential) and len(signature.names) == 1 and not signature.takes_more:
        return Signature(model.forward)
    return signature
