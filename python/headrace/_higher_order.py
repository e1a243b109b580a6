"""PyTorch's higher-order operators, which Python dispatches, under a trace or an eager stage."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import sdpa_dense

from headrace import _C


def _let_pass() -> None:
    """They skip Headrace's dispatch keys, so that only the operators inside them are seen."""
    for number in _C.dispatch_keys():
        key = torch._C.DispatchKey(number)
        torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
        for operator in torch._ops._higher_order_ops.values():
            operator.fallthrough(key)  # type: ignore[no-untyped-call]


def _cond(
    predicate: Any,
    if_true: Callable[..., Any],
    if_false: Callable[..., Any],
    operands: Sequence[Tensor],
) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(
    holds: Callable[..., Any], body: Callable[..., Any], carried: Sequence[Any], rest: Sequence[Any]
) -> tuple[Any, ...]:
    while holds(*carried, *rest):
        carried = body(*carried, *rest)
    return tuple(carried)


# What a trace runs in their place, for autograd to differentiate like any other code.
PLAIN_FORMS: dict[Any, Callable[..., Any]] = {
    torch.ops.higher_order.cond: _cond,
    torch.ops.higher_order.while_loop: _while_loop,
    torch.ops.higher_order.flex_attention: sdpa_dense,
}

_let_pass()
