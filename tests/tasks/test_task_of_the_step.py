"""Steps as strangers write them, whose task the attack takes without being told."""

import math

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torchvision.models.segmentation import FCN

from lightning_robust.attacks import PGD, SEA, Triage, WorstCase
from lightning_robust.attacks._wrappers import follow_up
from lightning_robust.callbacks import RobustnessMonitor
from lightning_robust.metrics import AdversarialAccuracy, CleanAccuracy, RobustnessMetric
from lightning_robust.tasks import MultiLabel, Regression, Segmentation
from tests.core.test_following_steps import batches, module_with, trained_on
from tests.support import Function, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:Predictions have collapsed")

_generator = torch.Generator().manual_seed(0)
X = torch.rand(12, 2, 4, 6, generator=_generator)
MASKS = torch.randint(3, (12, 4, 6), generator=_generator)
WITH_VOID = MASKS.masked_fill(torch.rand(12, 4, 6, generator=_generator) < 0.2, 255)
BINARY = (MASKS == 0).float()
LABELS = torch.randint(2, (12, 3), generator=_generator)
VALUES = torch.randn(12, 3, generator=_generator)


@pytest.fixture(autouse=True)
def short_black_box_search(monkeypatch):
    """A few steps gain nothing on some of these tiny images, and Square then follows on both sides of a comparison."""
    search = follow_up.black_box_search
    monkeypatch.setattr(follow_up, "black_box_search", lambda *arguments: search(*arguments)._replace(queries=5))


def maps(classes=3, **settings):
    return nn.Conv2d(2, classes, 3, padding=1, **settings)


def vectors(outputs=3):
    return nn.Sequential(nn.Flatten(), nn.Linear(48, outputs))


def upsampled(net, x):
    return F.interpolate(net((x - 0.5) / 0.25), size=(4, 6), mode="bilinear")


def by_pixel(logits):
    return logits.permute(0, 2, 3, 1).reshape(-1, 3)


def called(net, x):
    return net(x)


def case(net, targets, loss, task, scores=called, seen=lambda y: y):
    """The step computes `loss(scores(net, x), targets)`, and so has this task on the targets `seen(targets)`."""
    return net, targets, loss, task, scores, seen


def void_ignored(z, y):
    return F.cross_entropy(z, y, ignore_index=255)


WITH_A_LOSS = {
    "masks": case(maps, MASKS, F.cross_entropy, Segmentation()),
    "upsampled": case(lambda: maps(stride=2), WITH_VOID, void_ignored, Segmentation(255), upsampled),
    "bytes with a channel": case(
        maps, WITH_VOID[:, None].byte(), lambda z, y: void_ignored(z, y.squeeze(1).long()), Segmentation(255)
    ),
    "shifted": case(maps, MASKS + 1, lambda z, y: F.cross_entropy(z, y - 1), Segmentation(), seen=lambda y: y - 1),
    "flattened": case(maps, WITH_VOID, lambda z, y: void_ignored(by_pixel(z), y.view(-1)), Segmentation(255)),
    "log-softmax": case(maps, MASKS, lambda z, y: F.nll_loss(z.log_softmax(dim=1), y), Segmentation()),
    "one map": case(lambda: maps(1), BINARY[:, None], F.binary_cross_entropy_with_logits, Segmentation()),
    "a sigmoid map": case(
        lambda: maps(1), BINARY, lambda z, y: F.binary_cross_entropy(z.sigmoid().squeeze(1), y), Segmentation()
    ),
    "labels": case(vectors, LABELS, lambda z, y: F.binary_cross_entropy_with_logits(z, y.float()), MultiLabel()),
    "sigmoid labels": case(vectors, LABELS.float(), lambda z, y: F.binary_cross_entropy(z.sigmoid(), y), MultiLabel()),
    "squared": case(vectors, VALUES, nn.MSELoss(), Regression()),
    "absolute": case(vectors, VALUES, F.l1_loss, Regression("absolute")),
    "one output": case(lambda: vectors(1), VALUES[:, 0], lambda z, y: F.mse_loss(z.squeeze(1), y), Regression()),
    "whole numbers": case(lambda: vectors(1), -100.0 * LABELS[:, :1], F.mse_loss, Regression()),
    "scaled targets": case(vectors, VALUES, lambda z, y: F.mse_loss(z, y / 4), Regression(), seen=lambda y: y / 4),
    "flattened values": case(vectors, VALUES, lambda z, y: F.mse_loss(z.view(-1), y.view(-1)), Regression()),
    "one-hot sequences": case(
        lambda: nn.Sequential(maps(), nn.Flatten(2)),
        F.one_hot(MASKS.flatten(1)).mT.float(),
        F.cross_entropy,
        Segmentation(),
        seen=lambda y: y.argmax(dim=1),
    ),
    "depth": case(lambda: maps(1), MASKS[:, None] / 3, F.l1_loss, Regression("absolute")),
}
JACCARD = torchmetrics.functional.classification.multiclass_jaccard_index
WITHOUT_ONE = {
    "an IoU": case(
        lambda: maps(stride=2),
        WITH_VOID,
        lambda z, y: JACCARD(z.argmax(dim=1), y, 3, ignore_index=255),
        Segmentation(255),
        upsampled,
    ),
    "pixel accuracy": case(
        maps, MASKS + 1, lambda z, y: (z.argmax(dim=1) == y - 1).float().mean(), Segmentation(), seen=lambda y: y - 1
    ),
    "right labels": case(vectors, LABELS, lambda z, y: ((z.sigmoid() > 0.5) == y).float().mean(), MultiLabel()),
    "an error by hand": case(
        vectors, VALUES, lambda z, y: (z - y / 4).square().mean(), Regression(), seen=lambda y: y / 4
    ),
    "only masks": case(maps, MASKS, lambda z, y: None, Segmentation()),
    "only labels": case(vectors, LABELS, lambda z, y: None, MultiLabel()),
    "only values": case(vectors, VALUES, lambda z, y: None, Regression()),
}


def built(name):
    make, targets, loss, task, scores, seen = (WITH_A_LOSS | WITHOUT_ONE)[name]
    net = make()
    module = module_with(lambda m, x, y: loss(scores(m.net, x), y), net=net)
    return module, batches(X, targets, size=5), lambda x: scores(net, x), seen(targets), task


class Attacked(RobustnessMetric):
    """The mean of the attacked inputs, with weights that tell any two attacks apart."""

    def __init__(self, attack):
        super().__init__()
        self.attack = attack

    def measure(self, model, x, y):
        return self.attack(model, x, y).flatten(1) @ torch.arange(48.0).sin()


def monitored(module, loader, metric):
    return make_trainer(RobustnessMonitor({"it": metric})).validate(module, loader, verbose=False)[0]["val/it"]


@pytest.mark.parametrize("name", WITH_A_LOSS)
def test_training_takes_the_task_of_the_step(name):
    module, loader, model, targets, task = built(name)
    parts = enumerate(zip(X.split(5), targets.split(5), strict=True))
    expected = [PGD(0.1, 3, task=task).for_training(0, number)(model, *part) for number, part in parts]
    torch.testing.assert_close(trained_on(module, loader, PGD(0.1, 3))[0], torch.cat(expected))


@pytest.mark.parametrize("name", WITH_A_LOSS | WITHOUT_ONE)
def test_so_does_the_monitor(name):
    module, loader, model, targets, task = built(name)
    expected = Attacked(PGD(0.1, 3, task=task))(model, X, targets).item()
    assert monitored(module, loader, Attacked(PGD(0.1, 3))) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("size", [1, 11], ids=["every batch", "the last batch"])
@pytest.mark.parametrize(
    ("loss", "task"), [(F.binary_cross_entropy_with_logits, Segmentation()), (F.mse_loss, Regression())]
)
def test_a_map_that_is_squeezed_keeps_its_task_on_a_single_sample(loss, task, size):
    net, count = maps(1), 2 if size == 1 else 12
    module = module_with(lambda m, x, y: loss(m.net(x).squeeze(), y.squeeze()), net=net)
    x, y = X[:count], BINARY[:count]
    expected = Attacked(PGD(0.1, 2, task=task))(net, x, y).item()
    assert monitored(module, batches(x, y, size=size), Attacked(PGD(0.1, 2))) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("order", [("out", "aux"), ("aux", "out")])
def test_the_main_head_of_a_torchvision_segmenter_needs_no_forward(order):
    class Backbone(nn.Conv2d):
        def forward(self, x):
            return dict.fromkeys(("out", "aux"), super().forward(x).tanh())

    def step(m, x, y):
        outputs = m.net(x)
        losses = {name: void_ignored(outputs[name], y) for name in order}
        return losses["out"] + 0.5 * losses["aux"]

    net = FCN(Backbone(2, 2, 3, stride=2), maps(), maps())
    expected = Attacked(PGD(0.1, 3, task=Segmentation(255)))(lambda x: net(x)["out"], X, WITH_VOID).item()
    found = monitored(module_with(step, net=net), batches(X, WITH_VOID), Attacked(PGD(0.1, 3)))
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_under_deep_supervision_the_finest_head_is_the_prediction(order):
    def step(m, x, y):
        outputs, masks = m.net(x), (y, y[:, ::2, ::2])
        return sum(F.cross_entropy(outputs[head], masks[head]) for head in order)

    net = Function(nn.ModuleList([maps(), maps(stride=2)]), lambda heads, x: [head(x) for head in heads])
    expected = Attacked(PGD(0.1, 3, task=Segmentation()))(net.inner[0], X, MASKS).item()
    found = monitored(module_with(step, net=net), batches(X, MASKS), Attacked(PGD(0.1, 3)))
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("decide", [lambda z: z.sigmoid() > 0.7, lambda z: z > math.log(0.7 / 0.3)])
def test_labels_are_attacked_at_the_threshold_of_the_step(decide):
    net = vectors()
    net[1].weight.data *= 5
    y = decide(net(X)).long()
    module = module_with(lambda m, x, y: (decide(m.net(x)) == y).float().mean(), net=net)
    assert not torch.equal(y.bool(), net(X) > 0)
    assert monitored(module, batches(X, y), AdversarialAccuracy(PGD(0))) == 1


def test_a_series_and_a_function_take_it_too():
    module, loader, model, targets, task = built("upsampled")
    expected = Attacked(WorstCase([PGD(0.1, 2), SEA(0.1, 4)], task=task))(model, X, targets).item()
    series = WorstCase([lambda *arguments: PGD(0.1, 2)(*arguments), SEA(0.1, 4)])
    assert monitored(module, loader, Attacked(series)) == pytest.approx(expected, abs=1e-4)


def test_robust_accuracy_on_several_labels_counts_samples_with_all_of_them_right():
    net = vectors()
    y = (net(X) > 0).float()
    module = module_with(lambda m, x, y: F.binary_cross_entropy_with_logits(m.net(x), y), net=net)
    exact = (net(X).abs() > 0.01 * net[1].weight.abs().sum(dim=1)).all(dim=1).float().mean().item()
    assert monitored(module, batches(X, y), AdversarialAccuracy(PGD(0.01))) == pytest.approx(exact)
    assert 0 < exact < 1


@pytest.mark.parametrize(
    ("metric", "name", "message"),
    [
        (CleanAccuracy(), "masks", "needs classes.*segmentation.*UnderAttack"),
        (AdversarialAccuracy(eps=0.1), "labels", "needs classes.*multi-label.*UnderAttack"),
        (AdversarialAccuracy(PGD(0.1)), "squared", "Regression never calls one broken. Use UnderAttack"),
        (Attacked(Triage(0.1)), "masks", "Triage needs classes.*PGD or APGD, or SEA"),
        (Attacked(SEA(0.1)), "squared", "SEA is for segmentation.*APGD"),
    ],
)
def test_what_does_not_fit_the_step_names_what_does(metric, name, message):
    with pytest.raises(ValueError, match=message):
        monitored(*built(name)[:2], metric)


def test_a_loss_on_chosen_pixels_shows_no_task_and_takes_one_that_is_given():
    net = maps()
    module = module_with(lambda m, x, y: F.cross_entropy(m.net(x).movedim(1, -1)[y < 3], y[y < 3]), net=net)
    with pytest.raises(ValueError, match=r"only a part of each sample's targets.*task="):
        monitored(module, batches(X, WITH_VOID), Attacked(PGD(0.1, 3)))
    metric = Attacked(PGD(0.1, 3, task=Segmentation(255)))
    assert monitored(module, batches(X, WITH_VOID), metric) == pytest.approx(metric(net, X, WITH_VOID).item())


@pytest.mark.parametrize("has_metric", [False, True])
def test_first_batches_with_one_label_for_each_sample_are_not_mixed_up_with_the_rest(has_metric):
    y, parts = LABELS.float(), {"f1": torchmetrics.F1Score("multilabel", num_labels=3)} if has_metric else {}
    y[:5] = torch.eye(3)[0]
    module = module_with(lambda m, x, y: F.binary_cross_entropy_with_logits(m.net(x), y), net=vectors(), **parts)
    if has_metric:
        expected = Attacked(PGD(0.1, 3, task=MultiLabel()))(module.net, X, y).item()
        assert monitored(module, batches(X, y, size=5), Attacked(PGD(0.1, 3))) == pytest.approx(expected)
    else:
        with pytest.raises(ValueError, match=r"task=MultiLabel\(\)"):
            monitored(module, batches(X, y, size=5), Attacked(PGD(0.1, 3)))
