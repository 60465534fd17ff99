"""ADE and FDE, against their definitions."""

import math

import pytest
import torch

from tests.contracts.rows import PLAIN_METRICS

every_metric = pytest.mark.parametrize("name", PLAIN_METRICS)


@every_metric
def test_it_is_the_mean_distance_in_any_batches(name):
    preds, target = torch.randn(2, 9, 5, 3)
    steps = range(5) if name == "ADE" else [4]
    each = [
        sum(math.dist(a[t], b[t]) for t in steps) / len(steps)
        for a, b in zip(preds.tolist(), target.tolist(), strict=True)
    ]
    metric = PLAIN_METRICS[name]()
    metric.update(preds[:2], target[:2])
    assert metric(preds[2:], target[2:]).item() == pytest.approx(sum(each[2:]) / 7)
    assert metric.compute().item() == pytest.approx(sum(each) / 9)
    metric.reset()
    metric.update(preds[:0], target[:0])
    assert metric.compute().isnan()


@every_metric
@pytest.mark.parametrize("shapes", [((4, 6), (4, 6)), ((4, 3, 2), (4, 1, 2)), ((4, 0, 2), (4, 0, 2))])
def test_other_shapes_are_refused(name, shapes):
    with pytest.raises(ValueError, match=r"\(samples, steps, coordinates\)"):
        PLAIN_METRICS[name]().update(*map(torch.zeros, shapes))
