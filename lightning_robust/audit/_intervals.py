"""Estimates with 95% confidence intervals, which cover the choice of samples and nothing else."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import scipy.optimize
import scipy.stats

CONFIDENCE = 0.95
_ENDS = (1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2
_RESAMPLES, _RESAMPLES_AT_ONCE = 2000, 200
_ROUNDING = 1e-12
_NODES = 2000
Estimate = dict[str, float | None]


def share(flags: Iterable[object]) -> Estimate:
    """With the exact interval of Clopper and Pearson."""
    outcomes = [bool(flag) for flag in flags]
    count, total = sum(outcomes), len(outcomes)
    if not total:
        return {**_estimate(math.nan), "count": 0, "total": 0}
    low, high = scipy.stats.binomtest(count, total).proportion_ci(CONFIDENCE)
    return {**_estimate(count / total, low, high), "count": count, "total": total}


def paired_difference(gained: int, lost: int, total: int) -> dict[str, float]:
    """Of two shares of the same samples, with the exact two-sided McNemar test.

    The interval is the melded one of Fay and Lumbard (2021), which leaves out 0 exactly when that test rejects.
    """
    p_value = min(1.0, 2 * float(scipy.stats.binom.cdf(min(gained, lost), gained + lost, 0.5)))
    low, high = _melded_lower_end(gained, lost, total), -_melded_lower_end(lost, gained, total)
    return {"difference": (gained - lost) / total, "low": low, "high": high, "p_value": p_value}


def _melded_lower_end(gained: int, lost: int, total: int) -> float:
    """The difference is `changes * (2 * gains - 1)`. Each of these shares has its beta confidence distribution."""
    changed, beta = gained + lost, scipy.stats.beta
    if not gained:
        return -1.0 if changed == total else -float(beta.ppf(_ENDS[1], changed + 1, total - changed))
    is_positive, levels = beta.cdf(0.5, gained, lost + 1) < _ENDS[0], (np.arange(_NODES) + 0.5) / _NODES
    if is_positive:  # then the end is lowest with few changes, and otherwise with many
        changes = beta.ppf(levels, changed, total - changed + 1)
    else:
        changes = np.ones(1) if changed == total else beta.ppf(levels, changed + 1, total - changed)

    def excess(end: float) -> float:
        return beta.cdf((1 + end / changes) / 2, gained, lost + 1).mean() - _ENDS[0]

    return scipy.optimize.brentq(excess, 0, 1 if is_positive else -1)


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


def mean_error(sums: np.ndarray, counts: np.ndarray) -> Estimate:
    """Of each sample's sum of errors and their number, with the studentised bootstrap.

    Errors have long tails, so plain percentiles, or Student's interval, would often end below the true mean.
    """
    value = sums.sum() / counts.sum()
    residuals = sums - value * counts
    table = np.stack([residuals, counts, residuals**2, residuals * counts, counts**2], axis=1)
    total, count, squares, products, squared_counts = _resampled_totals(table).T
    shift = total / count
    spread = squares - 2 * shift * products + shift**2 * squared_counts
    varies = spread > _ROUNDING * (squares + value**2 * squared_counts)
    if not varies.any():  # samples that all agree say nothing about the spread
        return _estimate(value)
    deviations = np.quantile(total[varies] / np.sqrt(spread[varies]), _ENDS)
    high, low = value - deviations * np.linalg.norm(residuals) / counts.sum()
    if math.isclose(low, high):
        return _estimate(value)
    # Where a few samples have all the error, the draws without them have no spread to be scaled by.
    return _estimate(value, np.clip(low, 0, value), max(high, value + np.quantile(shift, _ENDS[1])))


def bootstrap(table: Any, of_totals: Callable[[np.ndarray], np.ndarray]) -> list[Estimate]:
    """Percentile intervals, from drawing the samples again.

    Args:
        table: A dense or sparse array, with a row of statistics for each sample.
        of_totals: From their sums, first over all samples and then with a row for each draw, to the results, which
            are NaN where undefined. If draws leave them open, it stacks the lowest and the highest on a new first axis.
    """
    with np.errstate(invalid="ignore", divide="ignore"):
        results = of_totals(np.vstack([np.ones((1, table.shape[0])) @ table, _resampled_totals(table)]))
    lowest, highest = np.broadcast_to(results, (2, *results.shape[-2:]))
    return [_around(least[0], least[1:], most[1:]) for least, most in zip(lowest.T, highest.T, strict=True)]


def _resampled_totals(table: Any) -> np.ndarray:
    """The draws depend only on the number of samples."""
    count, random = table.shape[0], np.random.default_rng(0)
    chances, rounds = np.full(count, 1 / count), range(_RESAMPLES // _RESAMPLES_AT_ONCE)
    return np.vstack([random.multinomial(count, chances, _RESAMPLES_AT_ONCE) @ table for _ in rounds])


def _around(value: float, lowest: np.ndarray, highest: np.ndarray) -> Estimate:
    if not (math.isfinite(value) and np.isfinite(lowest).any()):
        return _estimate(value)
    low, high = map(np.nanquantile, (lowest, highest), _ENDS)
    if math.isclose(low, high):  # samples that all agree say nothing about the spread
        return _estimate(value)
    return _estimate(value, min(low, value), max(high, value))


def finite(value: float) -> float | None:
    """JSON has neither NaN nor infinity."""
    return float(value) if math.isfinite(value) else None


def _estimate(value: float, low: float = math.nan, high: float = math.nan) -> Estimate:
    return {"value": finite(value), "low": finite(low), "high": finite(high)}
