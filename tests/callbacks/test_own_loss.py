"""Adversarial training on steps whose loss is none that the library knows, against autograd on that loss."""

import copy

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

from lightning_robust.attacks import APGD, FGSM, PGD, Triage
from lightning_robust.callbacks import AdversarialTraining, FastAdversarialTraining, RobustnessMonitor
from lightning_robust.core.discovery.batch_inputs import lists_samples
from lightning_robust.metrics import CleanAccuracy
from lightning_robust.tasks import Classification
from tests.core.test_following_steps import batches, module_with, trained_on
from tests.support import assert_same, make_trainer, weights

EPS = 0.05
_generator = torch.Generator().manual_seed(0)
X = 0.1 + 0.8 * torch.rand(8, 6, generator=_generator)
Y, VALUES = torch.arange(8) % 3, 3 * torch.randn(8, 3, generator=_generator)


def parts():
    return {"net": nn.Sequential(nn.Linear(6, 8), nn.Tanh()), "first": nn.Linear(8, 3), "second": nn.Linear(8, 3)}


def two_heads(m, x, y, values):
    features = m.net(x)
    return F.cross_entropy(m.first(features), y) + 0.5 * F.mse_loss(m.second(features), values)


def on_scores(loss):
    return lambda m, x, y, values: loss(m.first(m.net(x)), y, values)


def contrastive(m, x, y, values):
    first, second = (F.normalize(m.net(x + 0.1 * torch.randn_like(x))) for _ in range(2))
    return F.cross_entropy(first @ second.T, torch.arange(len(x)))


def two_kinds_of_classes(m, x, y, values):
    return F.cross_entropy(m.first(m.net(x)), y) + F.cross_entropy(m.second(m.net(x)), values.argmax(dim=1))


def mixed_up(m, x, y, values):
    logits, labels = m.first(m.net(0.1 * x + 0.9 * x.roll(1, 0))), (values > 0).float()
    own, others = (F.binary_cross_entropy_with_logits(logits, each) for each in (labels, labels.roll(1, 0)))
    return 0.1 * own + 0.9 * others


def columns_of_one_tensor(m, x, y, values):
    features, labels = m.net(x), (values > 0).float()
    attributes = F.binary_cross_entropy_with_logits(m.second(features)[:, 1:], labels[:, 1:])
    return F.cross_entropy(m.first(features), labels[:, 0].long()) + attributes


def labels_that_agree_by_chance(m, x, y, values):
    others = y.new_tensor([0, 1, 2, 0, 1, 2, 0, 1]) + 0 * values[:, 0].long()
    return F.cross_entropy(m.first(m.net(x)), y) + F.cross_entropy(m.second(m.net(x)), others)


STEPS = {
    "MixUp on several labels": mixed_up,
    "columns of one tensor": columns_of_one_tensor,
    "labels that agree by chance": labels_that_agree_by_chance,
    "two heads": two_heads,
    "two errors": on_scores(lambda z, y, values: 0.1 * F.mse_loss(z, values) + F.l1_loss(z, values)),
    "two losses on one head": on_scores(lambda z, y, values: F.cross_entropy(z, y) + F.mse_loss(z, values)),
    "two kinds of classes": two_kinds_of_classes,
    "weighted entries": on_scores(lambda z, y, v: (F.mse_loss(z, v, reduction="none") * (v > 0)).mean()),
    "quantiles": on_scores(lambda z, y, values: torch.maximum(0.9 * (values - z), 0.1 * (z - values)).mean()),
    "contrastive": contrastive,
    "in a dict": lambda *arguments: {"loss": two_heads(*arguments), "other": 1},
}


def one_step(loss_of, x):
    x = x.clone().requires_grad_()
    loss = loss_of(x)
    (gradient,) = torch.autograd.grad(loss["loss"] if isinstance(loss, dict) else loss, x)
    return (x + EPS * gradient.sign()).detach()


class AtStepStart(pl.Callback):
    def on_train_batch_start(self, *_):
        self.random_state = torch.get_rng_state()


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("fast", [False, True], ids=["FGSM", "fast"])
def test_the_attack_climbs_the_loss_that_the_step_returns(name, fast):
    module, start = module_with(STEPS[name], **parts()), AtStepStart()
    callback = FastAdversarialTraining(EPS, noise=0) if fast else AdversarialTraining(FGSM(EPS))
    make_trainer(callback, start, limit_val_batches=0).fit(module, batches(X, Y, VALUES))
    torch.set_rng_state(start.random_state)
    ((seen, *_),) = module.seen
    torch.testing.assert_close(seen, one_step(lambda x: STEPS[name](module, x, Y, VALUES), X))


@pytest.mark.parametrize("attack", [PGD(EPS, 10), APGD(EPS, 10), PGD(0.12, 10, norm="l2")], ids=repr)
def test_more_steps_raise_it_as_far(attack):
    module = module_with(two_heads, **parts())
    clean, single = (
        two_heads(module, x, Y, VALUES) for x in (X, one_step(lambda x: two_heads(module, x, Y, VALUES), X))
    )
    assert two_heads(module, *trained_on(module, batches(X, Y, VALUES), attack)) - clean > 0.95 * (single - clean)


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, z, y: F.cross_entropy(z, y) + 1e-2 * sum(p.square().sum() for p in m.parameters()),
        lambda m, z, y: F.cross_entropy(z, y) - 5 * z.log_softmax(dim=1).mean(),
    ],
    ids=["weight decay", "a term on the scores"],
)
def test_a_classifier_with_a_penalty_stays_a_classifier(loss):
    module = module_with(lambda m, x, y: loss(m, m.first(m.net(x)), y), **parts())
    expected = one_step(lambda x: F.cross_entropy(module.first(module.net(x)), Y), X)
    torch.testing.assert_close(trained_on(module, batches(X, Y), FGSM(EPS))[0], expected)


def test_a_task_asks_for_the_prediction_alone():
    module = module_with(two_heads, **parts())
    expected = one_step(lambda x: F.cross_entropy(module.first(module.net(x)), Y), X)
    torch.testing.assert_close(trained_on(module, batches(X, Y, VALUES), FGSM(EPS, task=Classification()))[0], expected)


def test_a_clean_share_stays_clean():
    module = module_with(two_heads, **parts())
    expected = torch.cat([X[:2], one_step(lambda x: two_heads(module, x, Y, VALUES), X)[2:]])
    torch.testing.assert_close(trained_on(module, batches(X, Y, VALUES), FGSM(EPS), clean_share=0.25)[0], expected)


def test_a_detached_network_is_passed_and_a_stop_gradient_is_kept():
    def step(m, x, cut):
        features, first = m.net(x), m.first(m.net(x))
        return (m.second(features) * cut(first)).sin().mean()

    hidden = module_with(lambda m, x, y: step(m, x, torch.detach), **parts())
    expected = one_step(lambda x: step(hidden, x, torch.clone), X)
    torch.testing.assert_close(trained_on(hidden, batches(X, Y), FGSM(EPS))[0], expected)

    def siamese(m, x, y):
        features = m.net(x)
        return (m.second(features) * features.detach()[:, :3]).sin().mean()

    stopped = module_with(siamese, **parts())
    expected = one_step(lambda x: siamese(stopped, x, Y), X)
    torch.testing.assert_close(trained_on(stopped, batches(X, Y), FGSM(EPS))[0], expected)


def test_later_steps_cost_one_pass_more_than_by_hand_and_still_notice_a_rounding():
    passes = []

    def step(m, x, y, values):
        return two_heads(m, (x * 1e5).round() / 1e5 if y[0] == 1 else x, y, values)

    class Count(pl.Callback):
        def on_train_batch_start(self, *_):
            passes.append(0)

    def count(*_):
        passes[-1] += 1

    module = module_with(step, **parts())
    hook = module.net.register_forward_hook(count)
    trainer = make_trainer(AdversarialTraining(FGSM(EPS)), Count(), limit_val_batches=0)
    trainer.fit(module, batches(X, Y, VALUES, size=2))
    hook.remove()
    assert passes[1] == 3
    expected = one_step(lambda x: two_heads(module, x, Y[4:6], VALUES[4:6]), X[4:6])
    torch.testing.assert_close(module.seen[2][0], expected)


class Autoencoder(pl.LightningModule):
    """Its batches are bare tensors, and it optimises by hand, keeps an average, logs and counts."""

    def __init__(self, by_hand):
        super().__init__()
        torch.manual_seed(1)
        self.net = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 6))
        self.average, self.mean_loss = copy.deepcopy(self.net).requires_grad_(False), MeanMetric()
        self.by_hand, self.automatic_optimization, self.losses = by_hand, False, []

    def training_step(self, x):
        if self.by_hand:
            x = one_step(lambda x: F.mse_loss(self.net.eval()(x), x), x)
            self.net.train()
        loss = F.mse_loss(self.net(x), x)
        self.manual_backward(loss)
        self.optimizers().step()
        self.optimizers().zero_grad()
        for average, weight in zip(self.average.parameters(), self.net.parameters(), strict=True):
            average.data.lerp_(weight.data, 0.5)
        self.losses.append((loss.item(), self.mean_loss(loss.detach()).item(), self.mean_loss.update_count))
        self.log("loss", loss)

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), 0.1)


def test_the_passes_leave_no_trace_on_a_step_that_does_much_after_its_loss():
    results = []
    for by_hand in (True, False):
        module = Autoencoder(by_hand)
        make_trainer(*([] if by_hand else [AdversarialTraining(FGSM(EPS))]), max_epochs=2).fit(module, DataLoader(X, 4))
        results.append((weights(module), module.losses))
    assert_same(*results, atol=1e-6)


class Detector(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        backbone = nn.Sequential(nn.Conv2d(3, 4, 4, stride=4), nn.Tanh())
        backbone.out_channels = 4
        self.model = FasterRCNN(
            backbone,
            num_classes=3,
            min_size=32,
            max_size=48,
            rpn_anchor_generator=AnchorGenerator(((8, 16),), ((1.0,),)),
            box_roi_pool=MultiScaleRoIAlign(["0"], 2, 1),
            rpn_post_nms_top_n_train=20,
            rpn_batch_size_per_image=16,
            box_batch_size_per_image=8,
        )
        self.seen = []

    def loss(self, images, targets):
        return sum(self.model(images, targets).values())

    def training_step(self, batch, batch_idx):
        self.seen.append(batch[0])
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        self.model(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def scenes(count):
    target = {"boxes": torch.tensor([[2.0, 3.0, 14.0, 15.0]]), "labels": torch.tensor([1])}
    samples = [(0.1 + 0.8 * torch.rand(3, 20 + 4 * n, 30 - 3 * n), target) for n in range(count)]
    return DataLoader(samples, count, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))


@pytest.mark.parametrize(
    ("count", "callback"),
    [
        (1, AdversarialTraining(FGSM(EPS))),
        (3, AdversarialTraining(FGSM(EPS))),
        (2, FastAdversarialTraining(EPS, noise=0)),
    ],
    ids=["one image", "as many images as channels", "fast"],
)
def test_a_detector_on_images_of_different_sizes(count, callback):
    module, loader, start = Detector(), scenes(count), AtStepStart()
    images, targets = next(iter(loader))
    make_trainer(callback, start, limit_val_batches=0).fit(module, loader)
    torch.set_rng_state(start.random_state)
    leaves = [image.clone().requires_grad_() for image in images]
    gradients = torch.autograd.grad(module.loss(leaves, targets), leaves)
    expected = tuple(image + EPS * gradient.sign() for image, gradient in zip(images, gradients, strict=True))
    (seen,) = module.seen
    assert [image.shape for image in seen] == [image.shape for image in images]
    for attacked, by_hand, image in zip(seen, expected, images, strict=True):
        assert (attacked - image).abs().max() == pytest.approx(EPS, abs=1e-6)
        torch.testing.assert_close(attacked, by_hand)


class Dimmed(AdversarialTraining):
    def change_batch(self, step):
        return step.with_inputs(step.x / 2)


def test_a_subclass_can_replace_a_list_of_images():
    module, loader = Detector(), scenes(2)
    make_trainer(Dimmed(FGSM(EPS)), limit_val_batches=0).fit(module, loader)
    torch.testing.assert_close(module.seen, [tuple(image / 2 for image in next(iter(loader))[0])])


def test_a_subclass_can_replace_a_batch_that_is_one_tensor():
    changed, by_hand = Autoencoder(by_hand=False), Autoencoder(by_hand=False)
    for module, callbacks, x in ((changed, [Dimmed(FGSM(EPS))], X), (by_hand, [], X / 2)):
        torch.manual_seed(0)
        make_trainer(*callbacks).fit(module, DataLoader(x, 4))
    assert_same(weights(changed), weights(by_hand))


@pytest.mark.parametrize("callback", [AdversarialTraining(Triage(EPS)), RobustnessMonitor({"clean": CleanAccuracy()})])
def test_what_needs_a_prediction_refuses_a_list_of_images(callback):
    with pytest.raises(ValueError, match=r"a list with a tensor for each sample.*AdversarialTraining"):
        make_trainer(callback).fit(Detector(), scenes(2), scenes(2))


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_lists_of_samples_are_told_from_lists_of_fields(size):
    images, x, y = [torch.rand(3, 4 + n, 5) for n in range(size)], torch.rand(size, 3, 4, 4), torch.zeros(size)
    assert lists_samples((images, [{}] * size), (0, 0))
    assert lists_samples((images, y), (0, 0))
    assert lists_samples((images, [image[0] for image in images]), (0, 0))
    for fields in ([x, x], [x, x[:, 0]], [x, x, x], [x, x[..., :2, :2], x[..., :2, :2]]):
        assert not lists_samples((fields, y), (0, 0))
        assert not lists_samples((fields, y, ["name"] * size), (0, 0))
        assert not lists_samples((fields,), (0, 0))
