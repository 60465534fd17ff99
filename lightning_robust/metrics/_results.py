"""Running other people's metrics: on a fresh copy, and with a flat name for each number of the result."""

import copy
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from lightning_robust.core.frameworks import is_array


def update_takes(metric: Metric, *arguments: str) -> bool:
    """Whether its `update` can be called with this many arguments."""
    try:
        inspect.signature(metric.update).bind(*arguments)
    except TypeError:
        return False
    return True


def fresh_copy(metric: Metric) -> Metric:
    fresh = copy.deepcopy(metric)
    fresh.reset()
    return fresh


def computed(metric: Metric) -> Any:
    with warnings.catch_warnings():
        # A rank may have had nothing but padding.
        warnings.filterwarnings("ignore", "The ``compute`` method of metric")
        return metric.compute()


def flattened(key: str, result: Any) -> Iterator[tuple[str, Any]]:
    """A dict gives `KEY/NAME`, and a vector `KEY/0` and so on."""
    result = result.tolist() if is_array(result) else result
    if isinstance(result, Mapping):
        for name, value in result.items():
            yield from flattened(f"{key}/{name}", value)
    elif isinstance(result, list | tuple) or (isinstance(result, Tensor) and result.numel() != 1):
        yield from flattened(key, dict(enumerate(result)))
    else:
        yield key, result
