"""Steps as strangers write them, on a problem whose answer is known.

The class is whether the one input is above 0.5, so at eps 0.1 exactly 32 of the 40 samples survive. No step's network
gets that right from the inputs as they are in the batch.
"""

from functools import partial, partialmethod

import lightning.pytorch as pl
import numpy as np
import pytest
import pytorch_lightning
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAccuracy, MulticlassAccuracy

from lightning_robust import InputSpace, RobustnessWarning
from lightning_robust.attacks import FGSM, PGD, Triage
from lightning_robust.audit import audit
from lightning_robust.audit._settings import OPTIONAL_SECTIONS
from lightning_robust.callbacks import AdversarialTraining, RobustnessMonitor
from lightning_robust.metrics import AdversarialAccuracy, CleanAccuracy
from lightning_robust.tasks import Classification
from tests.support import make_trainer

X = (torch.arange(40.0)[torch.randperm(40, generator=torch.Generator().manual_seed(0)), None] + 0.5) / 40
Y = (X[:, 0] > 0.5).long()
SIGNS = torch.where(torch.arange(40) % 3 == 0, -1.0, 1.0)[:, None]
MOVED = X + torch.where(X > 0.5, -0.1, 0.1)


def linear(*weights):
    layer = nn.Linear(1, len(weights), bias=False)
    layer.weight.data = torch.tensor(weights)[:, None]
    return layer


def centred(x):
    return (0.5 - x) / -0.25


class Net(nn.Module):
    def __init__(self, wrap=lambda x, logits: logits):
        super().__init__()
        self.layer, self.wrap = linear(-1.0, 1.0), wrap

    def forward(self, x, sign=None):
        x = x if sign is None else x * sign
        return self.wrap(x, self.layer(x))


def module_with(step, *, forward=None, package=pl, steps=("training_step", "validation_step", "test_step"), **parts):
    """`step(module, *batch)` is each of its `steps`. By default it has a `net` that wants centred inputs."""

    def any_step(self, batch, batch_idx):
        result = step(self, *(batch.values() if isinstance(batch, dict) else batch))
        self.seen.append(batch)
        return result

    methods = dict.fromkeys(steps, any_step) | ({} if forward is None else {"forward": forward})
    methods["configure_optimizers"] = lambda self: torch.optim.SGD(self.parameters(), 0.0)
    module = type("Stranger", (package.LightningModule,), methods)()
    module.seen = []
    for name, part in (parts or {"net": Net()}).items():
        setattr(module, name, part)
    return module


def batches(*columns, size=16):
    return DataLoader(TensorDataset(*(columns or (X, Y))), size)


def monitored(module, loader=None, attack=None, package=pl, **settings):
    metrics = {"clean": CleanAccuracy(), "pgd": AdversarialAccuracy(attack or PGD(0.1))}
    trainer = make_trainer(RobustnessMonitor(metrics, **settings), package=package)
    (logged,) = trainer.validate(module, loader or batches(), verbose=False)
    return pytest.approx((logged["val/clean"], logged["val/pgd"]))


def audited(module, loader=None, **settings):
    report = audit(module, loader or batches(), 0.1, skip=OPTIONAL_SECTIONS, progress=False, **settings)
    return pytest.approx((report.clean_accuracy, report.robust_accuracy))


def trained_on(module, loader=None, attack=None, **settings):
    """The batches that the real step got."""
    make_trainer(AdversarialTraining(attack or PGD(0.1), **settings), limit_val_batches=0).fit(
        module, loader or batches()
    )
    return [torch.cat(column) for column in zip(*module.seen, strict=True)]


def calls_net(self, x, sign=None):
    return self.net(x, sign)


def needs_sign(self, x, sign):
    return self.net(x, sign)


def loss_of(scores):
    return lambda self, x, y: F.cross_entropy(scores(self, centred(x)), y)


def in_place(self, x, y):
    return F.cross_entropy(self.net(x.clone().sub_(0.5).mul_(4)), y)


def under(context):
    def step(self, x, y):
        with context():
            features = self.backbone(centred(x))
        return F.cross_entropy(self.head(features.clone()), y)

    return step


def two_parts():
    return {"backbone": linear(2.0), "head": linear(-1.0, 1.0)}


def members():
    return nn.ModuleList([linear(1.0, -1.0), linear(-3.0, 3.0), linear(1.0, -1.0)])


def mean_of_members(self, x):
    return torch.stack([net(x) for net in self.nets]).mean(dim=0)


def each_member(self, x, y):
    return sum(F.cross_entropy(net(centred(x)), y) for net in self.nets)


def each_member_and_accuracy(self, x, y):
    outputs = torch.stack([net(centred(x)) for net in self.nets])
    loss = sum(F.cross_entropy(output, y) for output in outputs)
    self.log("accuracy", (outputs.detach().mean(dim=0).argmax(dim=1) == y).float().mean())
    return loss


def auxiliary_first(self, x, y):
    main, auxiliary = self(centred(x))
    return 0.4 * F.cross_entropy(auxiliary, y) + F.cross_entropy(main, y)


def focal(self, x, y):
    chance = self.net(centred(x)).softmax(dim=1).gather(1, y[:, None] - 1)
    return -((1 - chance) ** 2 * chance.log()).mean()


def masked_classes(self, x, y):
    logits = self.net(centred(x))
    logits[:, 2] = -torch.inf
    return F.cross_entropy(logits, y)


def reconstructs_first(self, x, y):
    features = self.backbone(centred(x))
    return F.mse_loss(self.decoder(features), x.detach()) + F.cross_entropy(self.head(features), y)


def two_tasks(self, x, y, other):
    other_logits, logits = self.net(centred(x))
    return F.cross_entropy(other_logits, other) + F.cross_entropy(logits, y)


def sorted_by_a_key(self, x, y, key):
    order = key.argsort()
    return F.cross_entropy(self.net(centred(x[order])), y[order])


def with_features(x, logits):
    return x.expand(-1, 2) * torch.tensor([1.0, -1.0]), logits


# Each gives the module, and the columns of its batches.
WITH_A_LOSS = {
    "self(x)": lambda: (module_with(loss_of(lambda m, x: m(x)), forward=calls_net), X, Y),
    "self(x=x)": lambda: (module_with(loss_of(lambda m, x: m(x=x)), forward=calls_net), X, Y),
    "self.forward(x)": lambda: (module_with(loss_of(lambda m, x: m.forward(x)), forward=calls_net), X, Y),
    "self.net(x)": lambda: (module_with(loss_of(lambda m, x: m.net(x)), forward=calls_net), X, Y),
    "no forward": lambda: (module_with(loss_of(lambda m, x: m.net(x))), X, Y),
    "a forward for something else": lambda: (module_with(loss_of(lambda m, x: m.net(x)), forward=lambda m, x: x), X, Y),
    "backbone and head": lambda: (module_with(loss_of(lambda m, x: m.head(m.backbone(x))), **two_parts()), X, Y),
    "a backbone under no_grad": lambda: (module_with(under(torch.no_grad), **two_parts()), X, Y),
    "a backbone in inference mode": lambda: (module_with(under(torch.inference_mode), **two_parts()), X, Y),
    "a detached backbone": lambda: (
        module_with(loss_of(lambda m, x: m.head(m.backbone(x).detach())), **two_parts()),
        X,
        Y,
    ),
    "in place": lambda: (module_with(in_place), X, Y),
    "resizes and converts": lambda: (
        module_with(loss_of(lambda m, x: m.net(F.interpolate(x[:, None].double(), 3).mean(dim=2).float()))),
        X,
        Y,
    ),
    "a required input": lambda: (
        module_with(lambda m, x, s, y: F.cross_entropy(m(centred(x), s), y), forward=needs_sign),
        *(X, SIGNS, torch.where(SIGNS[:, 0] > 0, Y, 1 - Y)),
    ),
    "an optional input by keyword": lambda: (
        module_with(lambda m, x, y, s: F.cross_entropy(m(centred(x), sign=s), y), forward=calls_net),
        *(X, torch.where(SIGNS[:, 0] > 0, Y, 1 - Y), SIGNS),
    ),
    "an input read into Python": lambda: (
        module_with(lambda m, x, y, s: F.cross_entropy(m.net(centred(x), torch.tensor(s.tolist())), y)),
        *(X, torch.where(SIGNS[:, 0] > 0, Y, 1 - Y), SIGNS),
    ),
    "the second item": lambda: (module_with(loss_of(lambda m, x: m.net(x)[1]), net=Net(with_features)), X, Y),
    "an item of a dict": lambda: (
        module_with(loss_of(lambda m, x: m.net(x)["b"]), net=Net(lambda x, z: {"logits": -z, "b": z})),
        *(X, Y),
    ),
    "a loss module": lambda: (
        module_with(
            lambda m, x, y: m.loss(m.net(centred(x)), y), net=Net(), loss=nn.CrossEntropyLoss(label_smoothing=0.1)
        ),
        *(X, Y),
    ),
    "log_softmax": lambda: (module_with(lambda m, x, y: F.nll_loss(m.net(centred(x)).log_softmax(1), y)), X, Y),
    "one logit": lambda: (
        module_with(
            lambda m, x, y: F.binary_cross_entropy_with_logits(m.net(centred(x)).squeeze(), y), net=linear(1.0)
        ),
        *(X, Y.float()),
    ),
    "one saturated sigmoid": lambda: (
        module_with(
            lambda m, x, y: F.binary_cross_entropy(m.net(centred(x)), y[:, None].float()),
            net=nn.Sequential(linear(1e4), nn.Sigmoid()),
        ),
        *(X, Y),
    ),
    "squared error on one-hot labels": lambda: (
        module_with(lambda m, x, y: F.mse_loss(m.net(centred(x)).softmax(1), F.one_hot(y, 2).float())),
        *(X, Y),
    ),
    "shifted labels": lambda: (module_with(lambda m, x, y: F.cross_entropy(m.net(centred(x)), y - 1)), X, Y + 1),
    "labels through Python": lambda: (
        module_with(
            lambda m, x, y: F.cross_entropy(m.net(centred(x)), torch.tensor([{7: 0, 3: 1}[i] for i in y.tolist()]))
        ),
        *(X, 7 - 4 * Y),
    ),
    "a focal loss by hand": lambda: (module_with(focal), X, Y + 1),
    "smoothed labels by hand": lambda: (
        module_with(lambda m, x, y: (-(0.05 + 0.9 * F.one_hot(y - 1, 2)) * m.net(centred(x)).log_softmax(1)).sum()),
        *(X, Y + 1),
    ),
    "a class ruled out in place": lambda: (module_with(masked_classes, net=linear(-1.0, 1.0, 5.0)), X, Y),
    "two views": lambda: (module_with(loss_of(lambda m, x: 3 * m.net(x) + m.net(-x))), X, Y),
    "a mean of members": lambda: (module_with(loss_of(mean_of_members), nets=members()), X, Y),
    "a loss for each member": lambda: (module_with(each_member, forward=mean_of_members, nets=members()), X, Y),
    "that, and forward centres too": lambda: (
        module_with(each_member, forward=lambda m, x: mean_of_members(m, centred(x)), nets=members()),
        *(X, Y),
    ),
    "that, and no forward": lambda: (module_with(each_member_and_accuracy, nets=members()), X, Y),
    "an auxiliary head": lambda: (module_with(auxiliary_first, forward=calls_net, net=Net(lambda x, z: (z, -z))), X, Y),
    "a reconstruction": lambda: (module_with(reconstructs_first, decoder=linear(1.0), **two_parts()), X, Y),
    "a second task": lambda: (module_with(two_tasks, net=Net(lambda x, z: (x.expand(-1, 3), z))), X, Y, 2 * Y),
    "sorted samples": lambda: (module_with(sorted_by_a_key), X, Y, torch.arange(40) * 7 % 40),
    "a fixed batch size": lambda: (module_with(loss_of(lambda m, x: m.net(x.view(20, 1)))), X, Y),
    "TorchScript": lambda: (module_with(loss_of(lambda m, x: m.net(x)), net=torch.jit.script(linear(-1.0, 1.0))), X, Y),
}


def with_metric(metric, outputs=lambda z: z, net=None):
    step = lambda m, x, y: m.metric.update(outputs(m.net(centred(x))), y - 1)  # noqa: E731
    return module_with(step, net=net or Net(), metric=metric), X, Y + 1


def counts_by_hand(self, x, y):
    _, predicted = torch.max(self.net(centred(x)).data, 1)
    self.right += (predicted == y - 1).sum().item()


def top_k(self, x, y):
    _, ranked = self.net(centred(x)).topk(2, 1, True, True)
    self.log("top1", ranked.t().eq((y - 1).view(1, -1).expand_as(ranked.t()))[:1].float().mean())


WITHOUT_A_LOSS = {
    "a metric": lambda: with_metric(MulticlassAccuracy(2)),
    "a metric of classes": lambda: with_metric(MulticlassAccuracy(2), lambda z: z.argmax(dim=-1)),
    "a metric of probabilities": lambda: with_metric(MulticlassAccuracy(2), lambda z: z.softmax(dim=-1)),
    "a collection": lambda: with_metric(torchmetrics.MetricCollection([MulticlassAccuracy(2)])),
    "a binary metric": lambda: with_metric(BinaryAccuracy(), lambda z: z[:, 0].sigmoid(), linear(1.0)),
    "a threshold": lambda: with_metric(BinaryAccuracy(0.75), lambda z: (z[:, 0] + np.log(3)).sigmoid(), linear(1.0)),
    "a threshold by hand": lambda: with_metric(BinaryAccuracy(), lambda z: (z[:, 0] + 3 < 3).long(), linear(-1.0)),
    "the nearest prototype": lambda: with_metric(MulticlassAccuracy(2), lambda z: z.argmin(1), linear(1.0, -1.0)),
    "a function of torchmetrics": lambda: (
        module_with(
            lambda m, x, y: torchmetrics.functional.f1_score(m.net(centred(x)), y - 1, "multiclass", num_classes=2)
        ),
        *(X, Y + 1),
    ),
    "counting by hand": lambda: (module_with(counts_by_hand, net=Net(), right=0), X, Y + 1),
    "the top k by hand": lambda: (module_with(top_k), X, Y + 1),
    "shifted predictions": lambda: (
        module_with(lambda m, x, y: (m.net(centred(x)).argmax(1) + 1 == y).sum()),
        X,
        Y + 1,
    ),
    "only the outputs": lambda: (module_with(lambda m, x, y: m.head(m.backbone(centred(x))), **two_parts()), X, Y),
    "only the members' mean": lambda: (
        module_with(lambda m, x, y: mean_of_members(m, centred(x)), nets=members()),
        X,
        Y,
    ),
    "only the classes": lambda: (
        module_with(lambda m, x, y: m.net(centred(x))[1].argmax(dim=1).tolist(), net=Net(with_features)),
        *(X, Y),
    ),
}
STEPS = WITH_A_LOSS | WITHOUT_A_LOSS

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:Trying to infer the `batch_size`")


@pytest.mark.parametrize("name", STEPS)
def test_the_monitor_measures_the_function_of_the_step(name):
    module, *columns = STEPS[name]()
    assert monitored(module, batches(*columns, size=20)) == (1.0, 0.8)
    assert len(module.seen) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_so_does_the_audit(name):
    module, *columns = STEPS[name]()
    assert audited(module, batches(*columns, size=20)) == (1.0, 0.8)
    assert module.seen == []


@pytest.mark.parametrize("name", WITH_A_LOSS)
def test_training_attacks_it(name):
    module, *columns = WITH_A_LOSS[name]()
    task = Classification() if name in ("a reconstruction", "a second task") else None  # or it climbs their sums
    inputs, *others = trained_on(module, batches(*columns, size=20), PGD(0.1, task=task))
    torch.testing.assert_close([inputs, *others], [MOVED, *columns[1:]])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["self(x)", "a required input", "one logit", "a loss for each member", "a metric"])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_tiny_batches(name, size):
    module, *columns = STEPS[name]()
    if name == "one logit":
        module = module_with(
            lambda m, x, y: F.binary_cross_entropy_with_logits(m.net(centred(x)).squeeze(), y.squeeze()),
            net=linear(1.0),
        )
    assert monitored(module, batches(*columns, size=size)) == (1.0, 0.8)


def test_a_step_made_with_partialmethod():
    class Stranger(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        forward = calls_net
        validation_step = partialmethod(lambda self, batch, batch_idx, mean: self(batch[0] - mean), mean=0.5)

    assert monitored(Stranger()) == (1.0, 0.8)


def test_the_other_lightning_package():
    module = module_with(loss_of(lambda m, x: m.net(x)), package=pytorch_lightning)
    assert monitored(module, package=pytorch_lightning) == (1.0, 0.8)


@pytest.mark.parametrize("nested", [False, True])
def test_names_and_nested_inputs_go_with_their_samples(nested):
    def step(self, inputs, y, names):
        x, sign = inputs if nested else (inputs, 1)
        flip = torch.tensor([[-1.0 if name == "odd" else 1.0] for name in names])
        return F.cross_entropy(self.net(centred(x), flip * sign * sign), y)

    rows = [
        ((x, sign) if nested else x, y if sign > 0 else 1 - y, "even" if sign > 0 else "odd")
        for x, y, sign in zip(X, Y, SIGNS, strict=True)
    ]
    assert monitored(module_with(step), DataLoader(rows, 16)) == (1.0, 0.8)
    module = module_with(step)
    make_trainer(AdversarialTraining(PGD(0.1))).fit(module, DataLoader(rows, 40))
    torch.testing.assert_close(module.seen[0][0][0] if nested else module.seen[0][0], MOVED)


def test_a_hugging_face_model_that_computes_its_own_loss():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_labels=3, initializer_range=0.5, **sizes)
    net, x = transformers.ViTForImageClassification(config).eval(), torch.rand(24, 3, 8, 8)
    y = net(centred(x)).logits.argmax(dim=1)
    expected = AdversarialAccuracy(PGD(0.01))(lambda x: net(centred(x)), x, y).item()
    module = module_with(lambda m, x, y: m.net(pixel_values=centred(x), labels=y).loss, net=net)
    rows = [{"pixel_values": image, "labels": label} for image, label in zip(x, y, strict=True)]
    assert monitored(module, DataLoader(rows, 16), PGD(0.01)) == (1.0, expected)
    assert 0 < expected < 1


def filters(self, x, y):
    keep = y != 9
    return F.cross_entropy(self.net(centred(x))[keep], y[keep])


def filters_first(self, x, y):
    x, y = x[y != 9], y[y != 9]
    return F.cross_entropy(self.net(centred(x)), y)


IGNORING = {
    "by default": lambda: (module_with(loss_of(lambda m, x: m.net(x))), -100),
    "in a plain step": lambda: (
        module_with(lambda m, x, y: F.cross_entropy(m(x), y, ignore_index=9), forward=lambda m, x: m.net(centred(x))),
        9,
    ),
    "a class": lambda: (
        module_with(lambda m, x, y: F.cross_entropy(m.net(centred(x)), y, ignore_index=2), net=linear(-1.0, 1.0, 0.0)),
        2,
    ),
    "by dropping outputs": lambda: (module_with(filters), 9),
    "by dropping inputs": lambda: (module_with(filters_first), 9),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", IGNORING)
@pytest.mark.parametrize("first_batch_too", [False, True])
def test_ignored_labels_are_left_out(name, first_batch_too):
    ignored = (X[:, 0] < 0.2) | (torch.arange(40) < 8 * first_batch_too)
    labelled = X[~ignored, 0]
    expected = 1.0, ((labelled - 0.5).abs() > 0.1).float().mean().item()
    for measure in (monitored, audited):
        module, index = IGNORING[name]()
        data = batches(X, Y.masked_fill(ignored, index), size=8)
        assert measure(module, data) == expected
    inputs, _ = trained_on(IGNORING[name]()[0], data)
    torch.testing.assert_close(inputs, torch.where(ignored[:, None], X, MOVED))


def test_a_metric_may_ignore_labels_too():
    module, *_ = with_metric(MulticlassAccuracy(2, ignore_index=-1))
    assert monitored(module, batches(X, (Y + 1).masked_fill(X[:, 0] < 0.2, 0))) == (1.0, 24 / 32)


BYTES = (X * 240).round().to(torch.uint8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "to_float",
    [lambda x: x.float() / 255, lambda x: x / 255 if x.dtype == torch.uint8 else x],
    ids=["always", "if bytes"],
)
def test_a_step_that_converts_bytes(to_float):
    def build():
        return module_with(lambda m, x, y: F.cross_entropy(m.net(to_float(x) - 120 / 255), y))

    data, eps = batches(BYTES, Y), 24 / 255
    assert monitored(build(), data, PGD(eps)) == (1.0, 0.8)
    assert monitored(build(), data, PGD(24, space=InputSpace(bounds=(0, 255)))) == (1.0, 0.8)
    assert audit(build(), data, eps, progress=False).robust_accuracy == pytest.approx(0.8)
    inputs, _ = trained_on(build(), data, PGD(eps), clean_share=0.5)
    moved = 255 * to_float(inputs) - BYTES
    expected = torch.cat([torch.arange(size) >= size // 2 for size in (16, 16, 8)])[:, None] * 240 * (MOVED - X)
    torch.testing.assert_close(moved, expected, atol=1e-3, rtol=0)


class Flips(nn.Module):
    def forward(self, x):
        return x * torch.randn(len(x), 1).sign() if self.training else x


class HoldsAGenerator:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, x):
        return x * torch.from_numpy(self.generator.choice([-1.0, 1.0], (len(x), 1))).float()


def augments(change, **parts):
    def step(self, x, y):
        changed = change(self, centred(x))
        loss = F.cross_entropy(self.net(changed), y)
        self.factors.append(changed.detach() / centred(x))
        return loss

    return module_with(step, net=Net(), factors=[], **parts)


AUGMENTATIONS = {
    "for each sample": lambda: augments(lambda m, x: x * torch.randn(len(x), 1).sign()),
    "for some batches": lambda: augments(lambda m, x: -x if np.random.rand() < 0.5 else x),
    "only in training": lambda: augments(lambda m, x: x * torch.randn(len(x), 1).sign() if m.training else x),
    "by a layer": lambda: augments(lambda m, x: m.flips(x), flips=Flips()),
    "by its own generator": lambda: augments(lambda m, x: m.flips(x), flips=HoldsAGenerator()),
}


@pytest.mark.slow
@pytest.mark.parametrize("clean_share", [0, 0.5])
@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_the_attack_sees_the_augmentation_that_the_step_then_draws(name, clean_share):
    pl.seed_everything(1)
    inputs, _ = trained_on(module := AUGMENTATIONS[name](), batches(size=4), FGSM(0.01), clean_share=clean_share)
    factors, attacked = torch.cat(module.factors).round(), (torch.arange(40) % 4 >= 4 * clean_share)[:, None]
    torch.testing.assert_close(inputs - X, attacked * factors * (MOVED - X) / 10)
    pl.seed_everything(1)
    make_trainer(limit_val_batches=0).fit(alone := AUGMENTATIONS[name](), batches(size=4))
    assert torch.equal(factors, torch.cat(alone.factors).round())
    assert factors.unique().tolist() == [-1, 1]


def two_losses(logits, y, other, share):
    return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, other)


def two_losses_after_an_accuracy(logits, y, other, share):
    (logits.argmax(dim=1) == y).float().mean()
    return two_losses(logits, y, other, share)


def soft_labels(logits, y, other, share):
    return F.cross_entropy(logits, share * F.one_hot(y, 3) + (1 - share) * F.one_hot(other, 3))


def soft_labels_by_hand(logits, y, other, share):
    return -((share * F.one_hot(y, 3) + (1 - share) * F.one_hot(other, 3)) * logits.log_softmax(-1)).sum(1).mean()


@pytest.mark.parametrize("loss", [two_losses, two_losses_after_an_accuracy, soft_labels, soft_labels_by_hand])
@pytest.mark.parametrize("cuts", [False, True], ids=["MixUp", "CutMix"])
def test_the_attack_climbs_the_loss_of_mixed_samples(loss, cuts):
    def mixed_loss(net, x, y, order, share):
        if cuts:
            x = x.clone()
            x[:, :2] = x[order, :2]
        return loss(net(centred(x if cuts else share * x + (1 - share) * x[order])), y, y[order], share)

    def step(self, x, y):
        draw = (torch.randperm(len(x)), np.random.beta(1, 1)) if torch.rand(()) < 0.7 else (torch.arange(len(x)), 1.0)
        result = mixed_loss(self.net, x, y, *draw)
        self.draws.append(draw)
        return result

    pl.seed_everything(0)
    module, data = (
        module_with(step, net=nn.Linear(5, 3), draws=[]),
        batches(0.1 + 0.8 * torch.rand(40, 5), torch.arange(40) % 3, size=8),
    )
    trained_on(module, data, FGSM(0.05))
    for (seen, _), (x, y), draw in zip(module.seen, data, module.draws, strict=True):
        (gradient,) = torch.autograd.grad(mixed_loss(module.net, x.requires_grad_(), y, *draw), x)
        torch.testing.assert_close(seen, x + 0.05 * gradient.sign())


OUTSIDE = []


def test_logs_metrics_and_code_after_the_loss_see_each_batch_once():
    def step(self, x, y):
        self.calls += 1
        self.total += len(x)
        self.by_stage["all"].append(len(x))
        logits = self.net(centred(x))
        self.log("samples", float(len(x)), on_step=False, on_epoch=True, reduce_fx="sum")
        self.inputs(x.detach())
        self.unregistered["inputs"].update(x.detach().new_ones(len(x)))
        loss = F.cross_entropy(logits, y)
        OUTSIDE.append(len(x))
        self.accuracy(logits, y)
        return loss

    metrics = {"inputs": torchmetrics.CatMetric(), "accuracy": MulticlassAccuracy(2, average="micro")}
    counters = {"calls": 0, "total": torch.tensor(0), "by_stage": {"all": []}}
    module = module_with(step, net=Net(), unregistered={"inputs": torchmetrics.SumMetric()}, **metrics, **counters)
    monitor = RobustnessMonitor({"pgd": AdversarialAccuracy(PGD(0.1))})
    trainer = make_trainer(AdversarialTraining(PGD(0.1)), monitor, num_sanity_val_steps=0)
    OUTSIDE.clear()
    trainer.fit(module, batches(), batches())
    assert OUTSIDE == module.by_stage["all"] == [16, 16, 8] * 2
    assert (module.calls, module.total, module.unregistered["inputs"].compute()) == (6, 80, 80)
    assert (module.inputs.compute().numel(), module.accuracy.update_count) == (80, 6)
    assert trainer.callback_metrics["samples"] == 40


@pytest.mark.parametrize("before_the_loss", [False, True])
def test_a_manual_step_moves_its_optimiser_and_its_averaged_copy_once(before_the_loss):
    def step(self, x, y):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(F.cross_entropy(self.net(centred(x)), y))

        if before_the_loss:
            self.average.layer.weight.data.mul_(0.5)
        self.optimizers().step(closure=closure)
        if not before_the_loss:
            self.average.layer.weight.data.mul_(0.5)

    module = module_with(step, net=Net(), average=Net(), automatic_optimization=False)
    torch.testing.assert_close(trained_on(module)[0], MOVED)
    assert module.global_step == 3
    assert module.average.layer.weight.flatten().tolist() == [-1 / 8, 1 / 8]


@pytest.mark.filterwarnings("ignore:You passed in a `val_dataloader` but have no `validation_step`")
def test_without_a_step_that_runs_the_model_another_one_is_followed():
    module = module_with(loss_of(lambda m, x: m.net(x)), steps=["training_step"])
    trainer = make_trainer(RobustnessMonitor({"pgd": AdversarialAccuracy(PGD(0.1))}))
    trainer.fit(module, batches(), batches())
    assert trainer.callback_metrics["val/pgd"] == pytest.approx(0.8)
    with pytest.warns(RobustnessWarning, match="in the training data"):
        assert audited(module) == (1.0, 0.8)
    module.validation_step = lambda batch, batch_idx: None
    assert monitored(module) == (1.0, 0.8)


def test_each_loader_and_each_batch_may_take_its_own_path():
    class Branches(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def validation_step(self, batch, batch_idx, dataloader_idx):
            x, y = batch
            if dataloader_idx == batch_idx:
                return F.cross_entropy(self.net(-centred(x)), 1 - y)
            return F.cross_entropy(2 * self.net(centred(x)), y)

    trainer = make_trainer(RobustnessMonitor({"pgd": AdversarialAccuracy(PGD(0.1))}))
    trainer.validate(Branches(), [batches(), batches()], verbose=False)
    assert list(trainer.callback_metrics.values()) == pytest.approx([0.8, 0.8])


def test_a_followed_step_keeps_early_stopping_and_the_fast_path(caplog):
    sizes, x = [], torch.rand(32, 3, 16, 16)
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(784, 3)).eval()
    y = net(centred(x)).argmax(dim=1)
    net.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    module = module_with(lambda m, x, y, scale: F.cross_entropy(m.net(centred(x) * scale), y - 1), net=net)
    with caplog.at_level("DEBUG", "lightning_robust.attacks"):
        assert monitored(module, batches(x, y + 1, torch.ones(32, 1, 1, 1), size=32), PGD(0.1, steps=50)) == (1, 0)
    assert [record.message for record in caplog.records if "path" in record.message] == [
        "The attack takes the fast path."
    ]
    assert sum(sizes) < 15 * 32


def through_numpy(self, x, y):
    return F.cross_entropy(self.net(torch.from_numpy(centred(x.detach().numpy()))), y)


def unseen_generator():
    generator = iter(np.random.default_rng(0).random(1000).tolist())
    return lambda self, x, y: F.cross_entropy(self.net(x - next(generator)), y)


CANNOT_BE_FOLLOWED = {
    "through numpy": through_numpy,
    "after a lookup": lambda m, x, y: F.cross_entropy(m.net(torch.linspace(-0.5, 0.5, 256)[(255 * x).long()]), y),
    "other scores each time": unseen_generator(),
    "32 rows for 16 samples": lambda m, x, y: F.cross_entropy(m.net(torch.cat([x, x]) - 0.5), torch.cat([y, y])),
    "changes its labels": lambda m, x, y: m.net(x - 0.5).gather(1, 1 - y[:, None]).sum(),
    "takes gradients itself": lambda m, x, y: torch.autograd.grad(m.net(x.requires_grad_()).sum(), x),
}


@pytest.mark.parametrize("reason", CANNOT_BE_FOLLOWED)
def test_a_step_that_cannot_be_followed_is_refused_before_the_first_update(reason):
    for run in (trained_on, monitored, audited):
        if (reason, run) == ("32 rows for 16 samples", trained_on) or (reason, run) == (
            "takes gradients itself",
            monitored,
        ):
            continue  # training takes the first view; and this step could not run in a validation loop
        module = module_with(CANNOT_BE_FOLLOWED[reason])
        has_a_loss_to_climb = run is trained_on and reason in ("other scores each time", "changes its labels")
        with pytest.raises(ValueError, match=f"Cannot follow Stranger.*{reason}.*model=.*InputSpace"):
            run(module, **({"attack": PGD(0.1, task=Classification())} if has_a_loss_to_climb else {}))
        assert len(module.seen) == (run is monitored)


def test_the_keyword_names_the_classifier():
    def distils(self, x, y):
        student, teacher = self.student(centred(x)), self.teacher(centred(x))
        return F.cross_entropy(student, y - 1) + F.mse_loss(student, teacher)

    def build():
        return module_with(
            distils, student=linear(1.0, -1.0), teacher=linear(-1.0, 1.0), unused=nn.Sequential(Centres(), Net())
        )

    assert monitored(build(), batches(X, Y + 1)) == (0, 0)
    for path in ("teacher", "unused"):
        assert monitored(build(), batches(X, Y + 1), model=path) == (1.0, 0.8)
        torch.testing.assert_close(trained_on(build(), batches(X, Y + 1), model=path)[0], MOVED)


class Centres(nn.Module):
    def forward(self, x):
        return centred(x)


def test_the_keyword_is_the_fix_for_a_step_that_cannot_be_followed():
    module = module_with(through_numpy, forward=lambda m, x: m.net(centred(x)))
    assert monitored(module, model="") == (1.0, 0.8)


def test_members_with_no_joint_prediction_are_refused_where_one_is_needed():
    with pytest.raises(ValueError, match=r"several sets of scores.*Add a forward\(\)"):
        monitored(module_with(each_member, nets=members()))


def test_an_error_between_two_members_does_not_make_the_first_the_model():
    def step(self, x, y):
        for net in self.nets:
            F.cross_entropy(net(centred(x)), y)
            self.trainer.strategy.barrier()  # audit() has no Trainer

    with pytest.raises(ValueError, match=r"Cannot follow.*between two members"):
        audited(module_with(step, nets=members()))


def test_evaluation_does_not_take_the_augmentation_of_a_training_step():
    module = module_with(loss_of(lambda m, x: m.net(x + torch.randn_like(x))), steps=["training_step"])
    with pytest.raises(ValueError, match="draws random numbers, and the module has no validation_step"):
        audited(module)


@pytest.mark.parametrize("targets", [X, Y[:, None].float()], ids=["fractions", "whole numbers"])
@pytest.mark.parametrize("run", [partial(trained_on, attack=Triage(0.1)), monitored], ids=["training", "monitor"])
def test_what_needs_classes_refuses_regression(run, targets):
    module = module_with(lambda m, x, y: F.mse_loss(m(x), y), forward=lambda m, x: m.net(x), net=linear(1.0))
    with pytest.raises(ValueError, match="is no classifier with one label for each sample"):
        run(module, batches(X, targets))


@pytest.mark.parametrize("run", [partial(trained_on, attack=Triage(0.1)), monitored], ids=["training", "monitor"])
def test_and_regression_with_a_loss_by_hand(run):
    module = module_with(lambda m, x, y: (m.net(x) - y).square().mean(), net=linear(1.0))
    with pytest.raises(ValueError, match="is no classifier with one label for each sample"):
        run(module, batches(X, X))


def test_soft_labels_of_two_classes_are_no_regression_in_training():
    module = module_with(lambda m, x, y: F.binary_cross_entropy_with_logits(m.net(x - 0.5), y), net=linear(1e-3))
    torch.testing.assert_close(trained_on(module, batches(X, 0.1 + 0.8 * Y[:, None]))[0], MOVED)


class Bytes(pl.LightningDataModule):
    def setup(self, stage):
        self.data = TensorDataset(BYTES, Y)

    def test_dataloader(self):
        return DataLoader(self.data, 16)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch[0].float(), batch[1]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return torch.rand_like(batch[0]) if self.trainer.training else batch[0] / 240, batch[1]


def test_the_audit_applies_the_hooks_of_the_data_module_and_of_the_module():
    module, data = module_with(lambda m, x, y: F.cross_entropy(m.net(centred(x)), 1 - y)), Bytes()
    module.transfer_batch_to_device = lambda batch, device, dataloader_idx: (batch[0], 1 - batch[1])
    assert audited(module, data) == (1.0, 0.8)
    assert (module._trainer, data.trainer) == (None, None)
    make_trainer().test(module, data, verbose=False)
    assert audited(module, data.test_dataloader()) == (1.0, 0.8)
