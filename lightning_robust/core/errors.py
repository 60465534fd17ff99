"""Warnings, and the checks of settings that every package shares."""

import importlib
import math
import numbers
import sys
import warnings
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any

_LIBRARIES = frozenset(
    {"contextlib", "functools", "torch", "torchattacks", "torchmetrics", "torchvision"}
    | {"lightning", "lightning_fabric", "lightning_robust", "lightning_utilities", "pytorch_lightning"}
)

# Each is at least a hundred times what papers use. A count past it is a slip, and would run for ever.
MOST_STEPS = 1_000_000
MOST_RESTARTS = 10_000
MOST_QUERIES = 10_000_000


class RobustnessWarning(UserWarning):
    """The result is right, and there is something that you may want to know about it."""


DEPENDS_ON_BATCH = (
    "A sample's output depends on the rest of its batch in eval mode, so the result depends on the batch size. Give "
    "batch norm layers running statistics (track_running_stats=True), and normalise inputs with fixed numbers."
)


def is_library(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of our code or of a library that we run in, and not of the user's code."""
    return namespace.get("__name__", "").partition(".")[0] in _LIBRARIES


def is_ours(definition: Any) -> bool:
    """Whether a class or function comes from this library, and not from a user's subclass."""
    return str(definition.__module__).startswith("lightning_robust.")


def warn(message: str) -> None:
    """Points at the nearest line of the user's own code."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and is_library(frame.f_globals):
        frame, level = frame.f_back, level + 1
    # Python shows a warning once per text, so messages leave out counts that change from batch to batch.
    warnings.warn(message, RobustnessWarning, stacklevel=level)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This feature needs {module}, which comes with the extra lightning-robust[{extra}]. "
            f'In a clone of the project, run: pip install ".[{extra}]"'
        ) from error


def check_number(name: str, value: float, *, at_most: float = math.inf, positive: bool = False) -> float:
    """Return `value` as a finite float that is not negative."""
    if math.prod(getattr(value, "shape", ())) != 1 or isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a number, got {value!r:.200}. Here it cannot have a value for each feature.")
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    number = float(value)
    if not math.isfinite(number) or not 0 <= number <= at_most or (positive and number == 0):
        lowest = "above 0" if positive else "at least 0"
        highest = "finite" if at_most == math.inf else f"at most {at_most:g}"
        raise ValueError(f"{name} must be {lowest} and {highest}, got {value!r}.")
    return number


def check_count(name: str, value: int, *, at_least: int = 1, at_most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if value < at_least:
        raise ValueError(f"{name} must be at least {at_least}, got {value}.")
    if value > at_most:
        raise ValueError(f"{name} must be at most {at_most:,}, which is far above real use; got {value:,}. Lower it.")
    return int(value)


def check_restarts(restarts: int, length: int, longest: int) -> int:
    """All runs together may be ten times as long as one may."""
    return check_count("restarts", restarts, at_most=min(MOST_RESTARTS, 10 * longest // length))


def check_choice(name: str, value: str, choices: Collection[str]) -> str:
    choice = str(value).strip().lower()
    if choice not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
    return choice
