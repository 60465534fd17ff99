"""Private copies of a user's metric, and their states from all ranks."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities import dim_zero_cat

from lightning_robust.core.collectives import objects_from_each_rank
from lightning_robust.core.step_task import TORCH_IGNORE_INDEX
from lightning_robust.metrics._any_metric.traits import traits_of, working_parts

AnyMetric = Metric | MetricCollection
_Module = TypeVar("_Module", bound=nn.Module)

_METHODS, _LEFT_OUT = ("forward", "update", "compute", "reset"), object()


def members_of(metric: AnyMetric) -> list[Metric]:
    return list(metric._modules.values()) if isinstance(metric, MetricCollection) else [metric]  # type: ignore[arg-type]


def metrics_in(module: nn.Module) -> list[Metric]:
    return [part for part in module.modules() if isinstance(part, Metric)]


def plain_copy(module: _Module) -> _Module:
    """Without the graph of a last result, or the methods that listen in while a callback watches a step."""
    parts = [vars(part) for part in module.modules()]
    memo: dict[int, Any] = {id(value): value.detach().clone() for value in tree_leaves(parts) if _is_in_graph(value)}
    memo |= {id(part[name]): _LEFT_OUT for part in parts for name in _METHODS if isinstance(part.get(name), partial)}
    twin = copy.deepcopy(module, memo)
    for part, name in product(map(vars, twin.modules()), _METHODS):
        if part.get(name) is _LEFT_OUT:
            del part[name]
    return twin


def private_copy(metric: AnyMetric) -> AnyMetric:
    """Empty, and set to take what a `Reading` gives. It never talks to other ranks."""
    if isinstance(metric, MetricCollection):
        # Its groups would join members whose states tie after one batch.
        members: dict[str, Any] = {name: private_copy(member) for name, member in metric._modules.items()}  # type: ignore[arg-type]
        return MetricCollection(members, prefix=metric.prefix, postfix=metric.postfix, compute_groups=False)
    twin = plain_copy(metric)
    twin.reset()
    for part in metrics_in(twin):
        part.distributed_available_fn = _is_never_distributed
        part.persistent(False)
    traits = traits_of(twin)
    for part in () if traits.takes_outputs else working_parts(twin):
        if traits.family == "overlap":
            vars(part)["input_format"] = "one-hot"
        elif traits.family != "values" and traits.ignore_index is None:
            vars(part)["ignore_index"] = TORCH_IGNORE_INDEX
    return twin


def leave_inference_mode(module: nn.Module) -> None:
    """Metrics add in place, which a state that was made in inference mode allows only there."""
    with torch.inference_mode(False):
        for part in metrics_in(module):
            states = {name: getattr(part, name) for name in part._defaults}
            vars(part).update({name: state.clone() for name, state in states.items() if _is_inference(state)})


def take_states_of_all_ranks(module: nn.Module, has_samples: bool, group: Any) -> bool:
    """Returns whether any has samples. Where one has none, torchmetrics' own way fails on lists without a shape."""
    parts = metrics_in(module)
    own = [{name: getattr(part, name) for name in part._defaults} for part in parts] if has_samples else None
    with torch.inference_mode(False):
        ranks = objects_from_each_rank(tree_map_only(Tensor, lambda state: state.cpu().clone(), own), group)
    for part, *states in zip(parts, *(states for states in ranks if states is not None), strict=True):
        for name, reduce in part._reductions.items() if states else ():
            each = tree_map_only(Tensor, partial(Tensor.to, device=part.device), [rank[name] for rank in states])
            setattr(part, name, each[0] if len(each) == 1 else _reduced(each, reduce))  # type: ignore[arg-type]
    return any(states is not None for states in ranks)


def result_of(module: AnyMetric) -> Any:
    """Also where the states came from other ranks, or from a file."""
    for part in metrics_in(module):
        part._update_count, part._computed = max(part._update_count, 1), None
    return module.compute()


def _reduced(states: list[Any], reduce: Callable[[Any], Any] | None) -> Any:
    if isinstance(states[0], list):
        joined = [entry for state in states for entry in state]
        return joined if reduce in (None, dim_zero_cat) or not joined else reduce(joined)  # type: ignore[misc]
    if reduce is dim_zero_cat:
        return dim_zero_cat(states)
    return torch.stack(states) if reduce is None else reduce(torch.stack(states))


def _is_in_graph(value: object) -> bool:
    """As the last result of a metric in a training step is, which cannot be copied."""
    return isinstance(value, Tensor) and not value.is_leaf


def _is_inference(state: object) -> bool:
    return isinstance(state, Tensor) and state.is_inference()


def _is_never_distributed() -> bool:
    return False
