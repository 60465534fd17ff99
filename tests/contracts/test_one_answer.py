"""Contract 4, on one device: a metric's figure depends on the samples alone."""

import pickle

import pytest
import pytorch_lightning
import torch
from torchmetrics import MetricCollection

from lightning_robust.attacks import PGD
from lightning_robust.callbacks import RobustnessMonitor
from lightning_robust.metrics import AdversarialAccuracy
from tests.contracts.rows import METRICS, module_class
from tests.support import EvaluationSteps, Plain, Steps, fitted, loader, make_trainer, samples

every_metric = pytest.mark.parametrize("name", METRICS)


def figure(name, module, batch_size=101, order=None):
    metric, (x, y) = METRICS[name](), samples(101, seed=2)
    for index in (torch.arange(101) if order is None else order).split(batch_size):
        metric.update(module, x[index], y[index])
    return metric.compute().item()


@pytest.fixture
def module():
    return fitted(Plain(), steps=15)


@every_metric
@pytest.mark.parametrize("batch_size", [1, 7, 50])
def test_batch_size_and_order_do_not_matter(module, name, batch_size):
    assert 0 < figure(name, module) < 1
    assert figure(name, module, batch_size, torch.randperm(101)) == figure(name, module)


@every_metric
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_fit_validate_and_test_of_a_default_trainer(module, name, precision):
    class Records(RobustnessMonitor):
        def on_test_epoch_start(self, *args):
            self.was_in_inference_mode = torch.is_inference_mode_enabled()
            super().on_test_epoch_start(*args)

    monitor, data = Records({name: METRICS[name]()}), loader(101, 16, seed=2)
    trainer = make_trainer(monitor, precision=precision)
    trainer.fit(module, loader(), data)
    expected = figure(name, module)
    assert trainer.callback_metrics[f"val/{name}"] == expected
    assert trainer.validate(module, data, verbose=False) == [{f"val/{name}": expected}]
    assert trainer.test(module, data, verbose=False) == [{f"test/{name}": expected}]
    assert monitor.was_in_inference_mode


@every_metric
def test_a_trainer_from_pytorch_lightning(name):
    module = fitted(module_class(EvaluationSteps, Steps, pytorch_lightning.LightningModule)())
    trainer = pytorch_lightning.Trainer(callbacks=RobustnessMonitor({name: METRICS[name]()}), logger=False)
    assert trainer.test(module, loader(101, 16, seed=2), verbose=False) == [{f"test/{name}": figure(name, module)}]


@every_metric
@pytest.mark.parametrize("compiled", [False, True])
def test_inside_the_users_own_test_step(name, compiled):
    class OwnsMetric(Plain):
        def test_step(self, batch, batch_idx):
            self.metric.update(self, *batch)

        def on_test_epoch_end(self):
            self.log("figure", self.metric)

    module = fitted(OwnsMetric())
    module.metric = METRICS[name]()
    runnable = torch.compile(module, backend="aot_eager") if compiled else module
    for _ in range(2):  # the second run starts from states that were reset in inference mode
        assert make_trainer().test(runnable, loader(101, 64, seed=2), verbose=False) == [
            {"figure": figure(name, module)}
        ]
    assert module.state_dict().keys() == Plain().state_dict().keys()


@every_metric
def test_in_a_collection_beside_a_metric_that_ties_at_first(module, name):
    collection = MetricCollection({name: METRICS[name](), "broken": AdversarialAccuracy(PGD(eps=1.0))})
    x, y = samples(101, seed=2)
    with torch.no_grad():
        wrong = module.eval()(x[:3]).argmin(dim=1)
    collection.update(module, x[:3], wrong)  # both count 0 of 3
    collection.update(module, x, y)
    result = collection.compute()
    assert result["broken"] == 0
    assert result[name].item() == pytest.approx(figure(name, module) * 101 / 104)


@every_metric
def test_calling_a_metric_gives_the_batch_figure_and_keeps_the_total(module, name):
    metric, (x, y) = METRICS[name](), samples(101, seed=2)
    metric(module, x[:60], y[:60])
    assert metric(module, x[60:], y[60:]).item() == figure(name, module, order=torch.arange(60, 101))
    assert metric.compute().item() == figure(name, module)


@every_metric
def test_counts_survive_pickling_saving_and_low_precision_without_the_model(module, name):
    metric = METRICS[name]().to(torch.bfloat16)
    for _ in range(3):  # past 256, where bfloat16 stops counting
        metric.update(module, *samples(101, seed=2))
    assert b"BatchNorm" not in pickle.dumps(metric)
    assert pickle.loads(pickle.dumps(metric)).compute().item() == figure(name, module)
    other = METRICS[name]()
    metric.persistent(True)
    other.persistent(True)
    other.load_state_dict(metric.state_dict())
    assert other.total == 303
