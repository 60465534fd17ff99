"""The same function: what is attacked and measured is what the step computes. test_distributed.py has two ranks."""

import lightning.pytorch as pl
import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust.attacks import TorchAttack
from lightning_robust.audit import audit
from lightning_robust.callbacks import RobustnessMonitor
from lightning_robust.metrics import AdversarialAccuracy
from tests.contracts.matrix import matrix
from tests.contracts.rows import CALLBACKS, EVERY_ATTACK, METRICS
from tests.contracts.twins import WorksInForward, WorksInStep, measured, trained, twin_loader
from tests.support import (
    Function,
    Plain,
    assert_same,
    fitted,
    flat,
    largest_gap,
    make_trainer,
    outcomes_of,
    samples,
    weights,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:Masking check", "ignore:Predictions have collapsed", "ignore:Some pairs have no transfer rate"
)


@matrix(name=(CALLBACKS, ["AdversarialTraining", "DVERGE", "LOTOS"]))
def test_a_module_that_works_in_its_step_ends_like_its_twin(name):
    module, twin = WorksInStep(), WorksInForward()
    assert trained(module, name) == pytest.approx(trained(twin, name), rel=1e-4, abs=1e-6, nan_ok=True)
    assert_same(weights(module), weights(twin), atol=1e-5)
    assert largest_gap(weights(module), weights(WorksInStep())) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"precision": "bf16-mixed"}, {"precision": "64-true"}, "compiled"], ids=str)
def test_also_in_other_precisions_and_compiled(settings):
    modules = WorksInStep(), WorksInForward()
    for module in modules:
        if settings == "compiled":
            torch.compiler.reset()
            trained(torch.compile(module, backend="eager"), "stacked", max_epochs=1)
        else:
            trained(module, "stacked", max_epochs=1, **settings)
    assert_same(*map(weights, modules), atol=1e-5)


@matrix(name=(METRICS, [name for name in METRICS if name not in ("strong", "masking", "distance")]))
def test_it_gets_the_metrics_of_its_twin(name):
    module, twin, metric = WorksInStep(), WorksInForward(), METRICS[name]()
    for batch in twin_loader(twin, 21, seed=2):
        labelled = batch["label"] >= 0
        metric.update(twin, batch["image"][labelled], batch["label"][labelled])
    expected = pytest.approx(flat(f"test/{name}", metric.compute()), rel=1e-4, abs=1e-6, nan_ok=True)
    assert measured(module, [name]) == expected
    assert measured(twin, [name]) == expected


@pytest.mark.slow
def test_its_audit_is_that_of_its_twin():
    reports = [
        audit(module, twin_loader(module, 11), 0.1, name="twins", progress=False).to_dict()
        for module in (WorksInStep(), WorksInForward())
    ]
    assert outcomes_of(reports[0] | {"model": None}) == outcomes_of(reports[1] | {"model": None})
    assert [sample["index"] for sample in reports[0]["samples"]] == [0, 1, 2, 4, 5, 6, 7, 8, 9]
    assert not reports[0]["skipped"]


class ReadsASecondInput(pl.LightningModule):
    """Each sample says whether to mirror the classes, so a row of the wrong sample spoils the result."""

    def __init__(self):
        super().__init__()
        self.nets = torch.nn.ModuleList(Function(net, None) for net in fitted(Plain()).nets)
        for net in self.nets:
            net.forward = lambda x, mirror, inner=net.inner: torch.where(mirror, inner(x).flip(1), inner(x))

    def test_step(self, batch, batch_idx):
        x, mirror, y = batch
        return F.cross_entropy(sum(net(x, mirror=mirror) for net in self.nets) / 2, y)


def assert_result_of_each_half(build):
    """Each half of the samples has a model without a second input, and the metric adds the halves up."""
    (x, y), expected = samples(30, seed=3), build()
    mirror = torch.rand(30) < 0.5
    y, plain, mirrored = torch.where(mirror, 3 - y, y), fitted(Plain()), fitted(Plain())
    for net in mirrored.nets:
        net[-1].weight.data, net[-1].bias.data = net[-1].weight.flip(0), net[-1].bias.flip(0)
    expected.update(plain, x[~mirror], y[~mirror])
    expected.update(mirrored, x[mirror], y[mirror])
    trainer = make_trainer(RobustnessMonitor({"metric": build()}))
    (logged,) = trainer.test(ReadsASecondInput(), DataLoader(TensorDataset(x, mirror[:, None], y), 19), verbose=False)
    assert logged == pytest.approx(flat("test/metric", expected.compute()), rel=1e-4, abs=1e-6)


@matrix(name=(METRICS, ["pgd", "transfer"]))
def test_every_metric_gives_each_sample_its_own_second_input(name):
    assert_result_of_each_half(METRICS[name])


@pytest.mark.filterwarnings("ignore:BPDA met no step", "ignore:The surrogate")
@matrix(name=(EVERY_ATTACK, ["PGD", "APGD", "GeometricAttack"]))
def test_every_attack_gives_each_sample_its_own_second_input(name, monkeypatch):
    monkeypatch.setattr("lightning_robust.core.probe.chunking._CHUNK_BYTES", 1)  # so that chunks and padding come in
    assert_result_of_each_half(lambda: AdversarialAccuracy(EVERY_ATTACK[name](0.12)))


@pytest.mark.parametrize("name", ["APGD", "FAB"])
def test_so_does_an_attack_of_torchattacks_that_drops_samples(name, torchattacks):
    (x, y), module = samples(12, seed=3), ReadsASecondInput()
    mirror = torch.arange(12) % 2 == 0
    metrics = {"clean": METRICS["clean"](), "attacked": AdversarialAccuracy(TorchAttack(name, eps=0.4, steps=10))}
    data = DataLoader(TensorDataset(x, mirror[:, None], torch.where(mirror, 3 - y, y)), 12)
    (logged,) = make_trainer(RobustnessMonitor(metrics)).test(module, data, verbose=False)
    assert logged["test/clean"] > 0.9
    assert logged["test/attacked"] == 0
