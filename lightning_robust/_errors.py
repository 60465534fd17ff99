"""Warnings, and the checks of settings that every package shares."""

import importlib
import math
import numbers
import warnings
from collections.abc import Collection
from types import ModuleType


class RobustnessWarning(UserWarning):
    """A figure may be too good, or a method may not be doing its job."""


DEPENDS_ON_BATCH = (
    "A sample's output depends on the rest of its batch in eval mode, so the figure depends on the batch size. Give "
    "batch norm layers running statistics (track_running_stats=True), and normalise inputs with fixed numbers."
)


def warn(message: str) -> None:
    # Python shows a warning once per text, so messages leave out counts that change from batch to batch.
    warnings.warn(message, RobustnessWarning, stacklevel=2)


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
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    number = float(value)
    if not math.isfinite(number) or not 0 <= number <= at_most or (positive and number == 0):
        lowest = "above 0" if positive else "at least 0"
        highest = "finite" if at_most == math.inf else f"at most {at_most:g}"
        raise ValueError(f"{name} must be {lowest} and {highest}, got {value!r}.")
    return number


def check_count(name: str, value: int, *, at_least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if value < at_least:
        raise ValueError(f"{name} must be at least {at_least}, got {value}.")
    return int(value)


def check_choice(name: str, value: str, choices: Collection[str]) -> str:
    choice = str(value).strip().lower()
    if choice not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
    return choice
