"""Where metrics keep their states, and the functions behind them that compute in float64."""

import copy

import pytest
import torch
from torch import nn

from lightning_robust import InputSpace
from lightning_robust.attacks import clever_estimates
from lightning_robust.callbacks import RobustnessMonitor
from lightning_robust.core.precision import float64_device, without_tf32
from lightning_robust.corruptions import corrupt
from lightning_robust.ensembles import diversity_decomposition
from lightning_robust.metrics import AdversarialDistance, CleanAccuracy, CorruptionAccuracy, RobustnessMetric
from tests.corruptions import test_corruptions
from tests.devices import conditions
from tests.support import Function, Plain, assert_same, loader, make_trainer, samples

condition, published = conditions.condition, test_corruptions.published


class WeightedConfidence(RobustnessMetric):
    """A user's metric, with a buffer that has to follow the model and a `compute` that combines states."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weights", torch.arange(4.0))

    def measure(self, model, x, y):
        return model(x).softmax(dim=1) @ self.weights

    def compute(self):
        return self.value / self.total


@pytest.fixture(autouse=True)
def _float32_as_on_a_cpu():
    with without_tf32():
        yield


def test_sums_stay_in_float64_wherever_a_metric_goes(condition, model):
    (x, y), metric = samples(4), WeightedConfidence()
    expected, moved = metric(model, x, y), copy.deepcopy(model).to(condition.device)
    with condition.holding():
        built_here, counts = WeightedConfidence(), CleanAccuracy().to(condition.device)
        for each in (metric, built_here):
            nn.ModuleList([each]).to(condition.device)
            each(moved, x.to(condition.device), y)
            assert (each.value.dtype, each.value.device) == (torch.float64, float64_device(condition.device))
            assert_same(each.compute().cpu(), expected, atol=1e-6)
    assert (metric.total, counts.total.device) == (8, condition.device)


@pytest.mark.slow
def test_monitored_distances_are_gathered_on_the_trainers_device(device, on_device):
    """NCCL takes nothing from the CPU, where the user's own instance of the metric begins."""
    sent, results = [], []

    def gather(tensor, group=None):
        sent.append(tensor.device)
        return [tensor]

    for settings in ({}, on_device()):
        metric = AdversarialDistance(steps=10, dist_sync_fn=gather, distributed_available_fn=lambda: True)
        make_trainer(RobustnessMonitor({"distance": metric}), **settings).test(Plain(), loader(4, 4), verbose=False)
        sent.clear()
        results.append(metric.distances().cpu())
    assert set(sent) == {device}
    assert_same(*results, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("is_flat", [False, True], ids=["smooth", "without a gradient"])
def test_clever(condition, model, is_flat, monkeypatch):
    def estimates(device):
        net = copy.deepcopy(model).to(device)
        net = Function(net, lambda net, x: net(x.detach())) if is_flat else net
        return clever_estimates(net, x.to(device), y, radius=0.5, norm="linf", batches=3, points=2).cpu()

    x, y = samples(3)
    expected = estimates("cpu")
    with condition.holding():
        assert_same(estimates(condition.device), expected, atol=1e-3)
    assert 0 < expected.max() < 0.5


@pytest.mark.parametrize(("loss", "outputs"), [("cross_entropy", 4), ("cross_entropy", 1), ("squared", 1)])
@pytest.mark.slow
def test_the_decomposition(condition, loss, outputs):
    def parts(device):
        given = {"eps": 0.1, "norm": "l2", "loss": loss, "space": InputSpace(mean=[0.0] * 3, std=[1.0, 2.0, 3.0])}
        return torch.stack(diversity_decomposition(list(members.to(device)), x.to(device), y, **given)).cpu()

    members, x, y = (
        nn.ModuleList(nn.Linear(3, outputs) for _ in range(2)),
        torch.rand(3, 3) / 3,
        torch.tensor([0, 1, 1]),
    )
    expected = parts("cpu")
    with condition.holding():
        assert_same(parts(condition.device), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["noise", "blur", "pixelation"])
def test_generated_corruptions(condition, kind):
    x = torch.rand(2, 3, 8, 8)
    with condition.holding():
        found = corrupt(x.to(condition.device), kind, 5)
    assert_same(found.cpu(), corrupt(x, kind, 5), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("published", [10], indirect=True)
def test_published_corruptions(condition, published):
    def results(device):
        metrics = [CorruptionAccuracy(root, corruptions=["fog"], severities=[2]).to(device) for _ in range(2)]
        metrics[0].update(model.to(device), x.to(device), y)
        metrics[1].update_from_files(model, 5)
        return [metric.compute()["fog"].item() for metric in metrics]

    root, model, clean, _ = published
    x, y = clean[:]
    expected = results("cpu")
    with condition.holding():
        assert results(condition.device) == pytest.approx(expected)
