"""The exact McNemar test, and its interval."""

import itertools

import numpy as np
import pytest
import scipy.stats

from lightning_robust.audit._intervals import paired_difference
from lightning_robust.audit._report.formatting import as_p_value, as_points


@pytest.mark.parametrize(
    ("gained", "lost", "total"), [(1, 7, 21), (9, 16, 67), (6, 0, 100), (3, 3, 6), (560, 490, 50000)]
)
def test_it_agrees_with_the_binomial_test_and_with_draws_from_the_melded_distribution(gained, lost, total):
    found, changed, random = paired_difference(gained, lost, total), gained + lost, np.random.default_rng(0)
    assert found["difference"] == (gained - lost) / total
    assert found["p_value"] == pytest.approx(scipy.stats.binomtest(gained, changed).pvalue)

    def draws(a, b):
        return random.beta(a, b, 100_000) if a and b else np.full(100_000, float(not b))

    few, many = draws(changed, total - changed + 1), draws(changed + 1, total - changed)
    low = min(np.quantile(changes * (2 * draws(gained, lost + 1) - 1), 0.025) for changes in (few, many))
    high = max(np.quantile(changes * (2 * draws(gained + 1, lost) - 1), 0.975) for changes in (few, many))
    assert (found["low"], found["high"]) == pytest.approx((low, high), abs=(high - low) / 100)


def test_the_p_values_are_those_of_the_r_package_exact2x2():
    published = {(2, 9): 0.06543, (1, 8): 0.03906, (4, 21): 0.0009105, (15, 7): 0.1338}
    assert {pair: paired_difference(*pair, 85)["p_value"] for pair in published} == pytest.approx(published, rel=1e-3)


def test_without_a_changed_sample_the_interval_is_as_wide_as_clopper_and_pearsons():
    end = 1 - 0.025 ** (1 / 40)
    assert paired_difference(0, 0, 40) == pytest.approx({"difference": 0, "low": -end, "high": end, "p_value": 1})


@pytest.mark.slow
@pytest.mark.parametrize(("total", "most_changed"), [(1, 1), (14, 14), (1000, 22)])
def test_the_interval_covers_and_leaves_out_0_exactly_when_the_test_rejects(total, most_changed):
    """Coverage is summed over all tables, which for many samples means those with few changes."""
    tables = [(g, lost) for g, lost in itertools.product(range(most_changed + 1), repeat=2) if g + lost <= most_changed]
    difference, low, high, p = np.array([list(paired_difference(*table, total).values()) for table in tables]).T
    assert ((low > 0) | (high < 0)).tolist() == (p < 0.05).tolist()
    assert ((low <= difference) & (difference <= high)).all()
    counts, most = [(*table, total - sum(table)) for table in tables], 0.99 if total == most_changed else 0.008
    for changes, gains in itertools.product(np.linspace(most / 30, most, 30), np.linspace(0.001, 0.999, 21)):
        chances = scipy.stats.multinomial.pmf(counts, total, [changes * gains, changes * (1 - gains), 1 - changes])
        true = changes * (2 * gains - 1)
        assert chances[(low <= true) & (true <= high)].sum() >= 0.95


def test_rounding_never_changes_the_verdict():
    assert [as_points(value) for value in (0, 0.123, -0.00003, 1)] == ["0.0", "+12.3", "-0.003", "+100.0"]
    assert [as_p_value(p) for p in (0.04996, 0.05, 0.00052, 1e-30)] == [
        "p < 0.05",
        "p = 0.05",
        "p = 0.00052",
        "p < 0.0001",
    ]
