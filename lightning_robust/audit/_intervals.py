"""Estimates with 95% confidence intervals, which cover the choice of samples and nothing else."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import scipy.stats

CONFIDENCE = 0.95
_RESAMPLES, _RESAMPLES_AT_ONCE = 2000, 200
Estimate = dict[str, float | None]


def share(flags: Iterable[object]) -> Estimate:
    """With the exact interval of Clopper and Pearson."""
    outcomes = [bool(flag) for flag in flags]
    count, total = sum(outcomes), len(outcomes)
    if not total:
        return {**_estimate(math.nan), "count": 0, "total": 0}
    low, high = scipy.stats.binomtest(count, total).proportion_ci(CONFIDENCE)
    return {**_estimate(count / total, low, high), "count": count, "total": total}


def mean(values: Iterable[float | None], lowest: float = -math.inf, highest: float = math.inf) -> Estimate:
    """With Student's interval. One missing value leaves no mean."""
    array = np.array(list(values), dtype=float)
    centre, margin = array.mean(), math.nan
    if len(array) > 1:
        quantile = scipy.stats.t.ppf((1 + CONFIDENCE) / 2, len(array) - 1)
        margin = quantile * array.std(ddof=1) / math.sqrt(len(array))
    return _estimate(centre, *np.clip([centre - margin, centre + margin], lowest, highest))


def mean_of_rates(hits: np.ndarray, chances: np.ndarray) -> Estimate:
    """Of `(samples, rates)` masks. The rates share their samples, so the interval comes from the delta method."""
    defined = chances.any(axis=0)
    if not defined.any():
        return _estimate(math.nan)
    hits, chances = hits[:, defined], chances[:, defined]
    rates = hits.sum(axis=0) / chances.sum(axis=0)
    influence = ((hits - rates * chances) / chances.mean(axis=0)).mean(axis=1)
    if np.allclose(influence, 0):  # samples that all agree say nothing about the spread
        return _estimate(rates.mean())
    return mean(rates.mean() + influence, 0, 1)


def bootstrap(table: Any, of_totals: Callable[[np.ndarray], np.ndarray]) -> list[Estimate]:
    """Percentile intervals, from drawing the samples again. The draws depend only on the number of samples.

    Args:
        table: A dense or sparse array, with a row of statistics for each sample.
        of_totals: From their sums, with a row for each draw, to the results, which are NaN where undefined.
    """
    count, random = table.shape[0], np.random.default_rng(0)
    chances, rounds = np.full(count, 1 / count), range(_RESAMPLES // _RESAMPLES_AT_ONCE)
    with np.errstate(invalid="ignore", divide="ignore"):
        (values,) = of_totals(np.ones((1, count)) @ table)
        draws = np.vstack([of_totals(random.multinomial(count, chances, _RESAMPLES_AT_ONCE) @ table) for _ in rounds])
    return [_around(value, drawn[np.isfinite(drawn)]) for value, drawn in zip(values, draws.T, strict=True)]


def _around(value: float, draws: np.ndarray) -> Estimate:
    ends = [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
    low, high = np.quantile(draws, ends) if len(draws) and math.isfinite(value) else (value, value)
    if math.isclose(low, high):  # samples that all agree say nothing about the spread
        return _estimate(value)
    return _estimate(value, min(low, value), max(high, value))


def finite(value: float) -> float | None:
    """JSON has neither NaN nor infinity."""
    return float(value) if math.isfinite(value) else None


def _estimate(value: float, low: float = math.nan, high: float = math.nan) -> Estimate:
    return {"value": finite(value), "low": finite(low), "high": finite(high)}
