"""Numbers as the pages and the summaries write them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lightning_robust.audit._intervals import Estimate
from lightning_robust.audit._sections.base import Row

IN_UNITS_OF_THE_TARGETS = ("mae", "rmse")
_MOST_VALUES_SHOWN = 12


def score(estimate: Estimate, metric: str, interval: bool = True) -> str:
    return formatted(estimate, interval, lambda value: in_units_of(value, metric))


def in_units_of(value: float, metric: str) -> str:
    return as_number(value) if metric in IN_UNITS_OF_THE_TARGETS else as_percent(value)


def as_number(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:,.0f}" if 1e3 <= value < 1e9 else f"{value:.4g}"


def percent(estimate: Estimate, interval: bool = True) -> str:
    return formatted(estimate, interval, as_percent)


def as_percent(value: float) -> str:
    """Rounding never shows 0% or 100% for a value that is neither."""
    return f"{value if value in (0, 1) else min(max(value, 0.001), 0.999):.1%}"


def as_points(difference: float) -> str:
    """Of a percentage, with a sign. Rounding never hides on which side of 0 it is."""
    if difference == 0:
        return "0.0"
    return f"{100 * difference:+.{max(1, -math.floor(math.log10(abs(100 * difference))))}f}"


def as_p_value(p: float) -> str:
    """Rounding never takes it across 0.05."""
    if p < 1e-4:
        return "p < 0.0001"
    return "p < 0.05" if 0.0495 <= p < 0.05 else f"p = {p:.2g}"


def formatted(estimate: Estimate, interval: bool = True, write: Callable[[float], str] = "{:.3g}".format) -> str:
    value, low, high = estimate["value"], estimate["low"], estimate["high"]
    if value is None:
        return "undefined"
    if not interval or low is None or high is None:
        return write(value)
    return f"{write(value)} ({write(low)} to {write(high)})"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def radius(eps: float | list[Any]) -> str:
    if isinstance(eps, list):
        return f"{radius(np.min(eps))} to {radius(np.max(eps))} by feature"
    levels = round(4 * 255 * eps) / 4  # the curve has quarters of eps
    is_round = math.isclose(round(eps, 3), eps)
    is_in_levels = 0 < levels < 255 and math.isclose(levels, 255 * eps, rel_tol=1e-6) and not is_round
    return f"{levels:g}/255" if is_in_levels else f"{eps:.4g}"


def position(point: Row) -> str:
    """Of a point of the curve."""
    return radius(point["eps"]) if "eps" in point else f"{point['multiple']:g} times eps"


def briefly(values: Any) -> str:
    if np.size(array := np.array(values, dtype=float)) <= _MOST_VALUES_SHOWN:
        return str(values)
    return f"of shape {array.shape}, in report.json"
