"""Models that are a row of layers, and how a value passes from one layer to the next."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from torch import nn

from headrace._skip import Skippable
from headrace._state import HOOKS


class LayerList(nn.Module):
    """A list of modules as a model. The first takes the call's arguments."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        for i, layer in enumerate(layers):
            self.add_module(str(i), layer)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        first, *rest = (layer for _, layer in _children(self, ""))
        value = first(*args, **kwargs)
        for layer in rest:
            value = pass_on(layer, value, spread=True)
        return value


def _children(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """With repeats, unlike `named_children`."""
    return ((prefix + name, child) for name, child in module._modules.items() if child is not None)


def obstacle(module: nn.Module) -> str:
    """Why running its children in turn would not be the same as calling it, if it would not."""
    if getattr(module.forward, "__func__", None) not in (nn.Sequential.forward, LayerList.forward):
        return f"{type(module).__name__} has a forward of its own"
    if any(getattr(module, name) for name in HOOKS):
        return f"the {type(module).__name__} itself has hooks, which belong on its layers"
    return ""


def layers_of(model: nn.Module, cuts: Collection[str], prefix: str = "") -> dict[str, nn.Module]:
    """Its children, and theirs where a nested Sequential has a cut inside or is the only child."""
    layers: dict[str, nn.Module] = {}
    for name, child in _children(model, prefix):
        is_opened = len(model._modules) == 1 or any(cut.startswith(f"{name}.") for cut in cuts)
        if is_opened and child._modules and not obstacle(child):
            inner = layers_of(child, cuts, f"{name}.")
            first = next(iter(inner))
            layers |= {name if key == first and name in cuts else key: inner[key] for key in inner}
        else:
            layers[name] = child
    return layers


@functools.lru_cache(maxsize=1024)
def _arity(forward: Callable[..., Any]) -> tuple[int, float]:
    """The least and the most positional arguments that a method takes."""
    formals = list(inspect.signature(forward).parameters.values())[1:]
    named = [each for each in formals if each.kind <= each.POSITIONAL_OR_KEYWORD]
    takes_any = any(each.kind == each.VAR_POSITIONAL for each in formals)
    least = sum(each.default is each.empty for each in named)
    return least, float("inf") if takes_any else len(named)


def pass_on(layer: nn.Module, value: Any, spread: bool) -> Any:
    """A tuple becomes several arguments if the layer needs that or, with `spread`, allows it."""
    if type(value) is tuple:
        inner = layer.module if isinstance(layer, Skippable) else layer
        forward = getattr(inner.forward, "__func__", None)
        least, most = _arity(forward) if inspect.isfunction(forward) else (1, 1)
        if least > 1 or (spread and (most > 1 or len(value) == 1)):
            return layer(*value)
    return layer(value)
