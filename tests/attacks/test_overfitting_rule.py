"""The rule that tells catastrophic overfitting from the other things that a run's accuracies do."""

import random

import pytest

from lightning_robust.attacks.internal import Accuracies, OverfittingRule

# One-step and multi-step accuracy in per cent, and the verdicts: sound, doubtful or collapsed.
RUNS = {
    "sudden": ("10/10 55/48 56/49 90/0", "sssc"),
    "from a best below 20": ("1/1 22/17 41/1", "ssc"),
    "with no earlier best": ("3/2 70/0", "sc"),
    "weak, with no earlier best": ("3/2 30/1 31/0 33/1 35/0", "sdddc"),
    "slow": ("10/10 80/75 82/72 84/66 86/60 88/54", "sssddc"),
    "a young run that recovers": ("9/9 26/16 28/7 39/14 38/20 39/29", "ssddss"),
    "a bad epoch": ("10/10 60/55 22/15 61/57", "ssds"),
    "from plain training": ("45/0 47/2 50/12 55/40", "ssss"),
    "from plain training into a collapse": ("30/0 85/0", "sc"),
    "a wide gap that holds": ("10/10 70/45 74/48 76/50", "ssss"),
    "from always the common class": ("90/90 70/66 71/67 72/68 72/69 73/69", "sdddss"),
}


@pytest.mark.parametrize("name", RUNS)
def test_verdicts(name):
    checks, expected = RUNS[name]
    shares = [[int(part) / 100 for part in check.split("/")] for check in checks.split()]
    rule = OverfittingRule.starting_from(Accuracies(32, *shares[0]), eps=0.1)
    assert "".join(rule.judge(Accuracies(256, *pair), 0.1)[0] for pair in shares) == expected


def test_while_eps_rises_a_fall_is_expected_and_a_collapse_is_still_found():
    rule = OverfittingRule.starting_from(Accuracies(32, 1, 1), eps=0.01)
    shares = {0.1: (0.95, 0.95), 0.2: (0.8, 0.75), 0.3: (0.7, 0.48), 0.4: (0.9, 0.1)}
    verdicts = [rule.judge(Accuracies(256, *pair), eps) for eps, pair in shares.items()]
    assert verdicts == ["sound", "sound", "sound", "collapsed"]


def test_a_robust_start_is_not_given_up_for_a_collapse_before_the_first_check():
    rule = OverfittingRule.starting_from(Accuracies(32, 0.8, 0.75), eps=0.1)
    assert rule.judge(Accuracies(256, 0.9, 0.1), 0.1) == "collapsed"


@pytest.mark.parametrize("count", [1, 4, 16, 64, 256])
def test_chance_raises_no_alarm(count):
    """Each check draws its samples anew from a run at 55% and 47%, which is more chance than a fixed batch has."""
    generator, rule = random.Random(count), OverfittingRule.starting_from(Accuracies(1, 0, 0), eps=0.1)
    for _ in range(300):
        draws = [generator.random() for _ in range(count)]
        now = Accuracies(count, *(sum(draw < level for draw in draws) / count for level in (0.55, 0.47)))
        assert rule.judge(now, 0.1) != "collapsed"
