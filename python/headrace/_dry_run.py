"""Plans a model for a cluster that need not exist."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from headrace import _C
from headrace._options import as_arguments
from headrace._pipeline import Pipeline
from headrace._sharded_methods import teach_tensors
from headrace._training import Training


def dry_run(
    model: nn.Module | Sequence[nn.Module],
    loss_fn: Callable[..., Any] | None = None,
    cluster: str | _C.Cluster = "8x8xh100",
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    target: Any = None,
    **options: Any,
) -> _C.Plan:
    """The fastest layout of such a step that fits the cluster.

    The model and the batch may be on the meta device. `options` are those of `Pipeline`, and fix
    what the planner would otherwise choose.
    """
    if not isinstance(cluster, (str, _C.Cluster)):
        raise TypeError(
            f'dry_run: cluster is {cluster!r}. Pass a text such as "8x8xh100", or a Cluster.'
        )
    defaults = Pipeline.__init__.__kwdefaults__ or {}
    if unknown := options.keys() - defaults.keys():
        raise TypeError(
            f'dry_run: "{unknown.pop()}" is no option of Pipeline. Choose from '
            f"{', '.join(defaults)}."
        )
    machines = _C.Cluster(cluster) if isinstance(cluster, str) else cluster
    training = Training(Pipeline, model, loss_fn, defaults | options)
    call = training.loss_call("dry_run", *as_arguments("dry_run", args, kwargs), target)
    teach_tensors()
    with call.undone(), _autocast_on_cpu():
        return _C.dry_run(call, machines, training.options)


@contextmanager
def _autocast_on_cpu() -> Iterator[None]:
    """A dry run traces on the CPU, whichever device's autocast is on."""
    device = "cuda" if torch.is_autocast_enabled("cuda") else "cpu"
    is_on = torch.is_autocast_enabled(device)
    with torch.autocast("cpu", torch.get_autocast_dtype(device), enabled=is_on):
        yield
