"""Steps whose first loss or metric is not their prediction, and what watching them to their end may not disturb."""

import itertools
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchmetrics.classification import BinaryAccuracy, MulticlassAccuracy
from torchvision.transforms import functional, v2

from lightning_robust.attacks import FGSM, PGD
from lightning_robust.callbacks import AdversarialTraining, RobustnessMonitor
from lightning_robust.metrics import AdversarialAccuracy, CleanAccuracy
from lightning_robust.tasks import Classification
from tests.contracts.matrix import matrix
from tests.core.test_following_steps import (
    MOVED,
    Net,
    X,
    Y,
    audited,
    batches,
    centred,
    linear,
    members,
    module_with,
    monitored,
    trained_on,
)
from tests.support import make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:Trying to infer the `batch_size`")

PRIOR = torch.tensor([0.0, 2.0])
IS_EVEN = torch.arange(40) % 2 == 0


def log_accuracy(module, classes, y, name="accuracy"):
    module.log(name, (classes == y).float().mean())


def after_a_loss(loss_scores, scores):
    def step(self, x, y):
        logits = self.net(centred(x))
        self.log("loss", F.cross_entropy(loss_scores(logits, y), y))
        log_accuracy(self, scores(self, x, logits).argmax(dim=1), y)

    return step


def as_they_are(logits, y):
    return logits


def with_threshold(decide):
    def step(self, x, y):
        logit = self.net(x)[:, 0]
        F.binary_cross_entropy_with_logits(logit, y.float())
        decide(self, logit.sigmoid(), y)

    threshold = torch.tensor(0.5).sigmoid()
    return module_with(step, net=linear(1.0), threshold=threshold, metric=BinaryAccuracy(threshold.item())), X, Y


def subgroup_first(self, x, y, is_even):
    classes = self.net(centred(x)).argmax(dim=1)
    log_accuracy(self, classes[is_even], y[is_even], "even")
    log_accuracy(self, classes, y)


def each_class(self, x, y):
    logits = self.net(centred(x))
    for label in (0, 1):
        log_accuracy(self, logits.argmax(dim=1)[y == label], y[y == label], f"class {label}")
    return F.cross_entropy(logits, y)


def mirrored_first(self, x, y):
    log_accuracy(self, self(1 - x).argmax(dim=1), y, "mirrored")
    log_accuracy(self, self(x).argmax(dim=1), y)


def both_versions(self, x, y):
    logits, mirrored = self.net(centred(x)), self.net(centred(1 - x))
    log_accuracy(self, logits.argmax(dim=1), y)
    log_accuracy(self, mirrored.argmax(dim=1), y, "mirrored")


def with_its_own_attack(self, x, y):
    with torch.inference_mode(False), torch.enable_grad():
        start = (x.clone() - 0.2).requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(self(start), y.clone()), start)
    log_accuracy(self, self(x + 0.3 * gradient.sign()).argmax(dim=1), y, "robust")
    log_accuracy(self, self(x).argmax(dim=1), y)


def with_an_auxiliary_head(self, x, y):
    auxiliary, logits = self(centred(x))
    return 0.4 * F.cross_entropy(auxiliary, y) + F.cross_entropy(logits, y)


def beside_a_teacher(self, x, y):
    teacher, student = self.teacher(centred(x)), self.net(centred(x))
    log_accuracy(self, teacher.argmax(dim=1), y, "teacher")
    log_accuracy(self, student.argmax(dim=1), y)
    return F.cross_entropy(student, y)


def from_a_hook():
    module = module_with(
        lambda m, x, y: (m.net(centred(x)), F.cross_entropy(-m.features["logits"], y))[1],
        net=linear(1.0, -1.0),
        features={},
    )
    features = module.features
    module.net.register_forward_hook(lambda _, inputs, output: features.update(logits=output))
    return module, X, Y


def centres(self, x):
    return self.net(centred(x))


def brier_score(self, x, y):
    return F.mse_loss(self.net(centred(x)).sigmoid()[:, 0], y.float())


def drops_ignored_if_any(self, x, y):
    if (y < 0).any():
        x, y = x[y >= 0], y[y >= 0]
    return F.cross_entropy(self(x), y)


def ignores_in_the_metric(self, x, y):
    logits = self.net(centred(x))
    F.cross_entropy(logits, y)
    self.metric(logits, y)


def with_more_samples(label):
    return torch.cat([X, X[:10]]), torch.cat([Y, torch.full([10], label)])


TRAINED = {
    "an accuracy for each class": lambda: (module_with(each_class), X, Y),
    "an auxiliary head": lambda: (
        module_with(
            with_an_auxiliary_head, forward=lambda m, x: (m.head(x), m.net(x)), net=Net(), head=linear(1.0, -1.0)
        ),
        *(X, Y),
    ),
    "a teacher's accuracy": lambda: (module_with(beside_a_teacher, net=Net(), teacher=linear(1.0, -1.0)), X, Y),
    "features from a hook": from_a_hook,
    "the Brier score": lambda: (module_with(brier_score, net=linear(1.0)), X, Y),
}
MEASURED = TRAINED | {
    "a prior in the loss": lambda: (module_with(after_a_loss(lambda z, y: z + PRIOR, lambda m, x, z: z)), X, Y),
    "a margin in the loss": lambda: (
        module_with(after_a_loss(lambda z, y: z - F.one_hot(y, 2), lambda m, x, z: z)),
        *(X, Y),
    ),
    "a prior after the loss": lambda: (
        module_with(after_a_loss(as_they_are, lambda m, x, z: z - PRIOR), net=Net(lambda x, z: z + PRIOR)),
        *(X, Y),
    ),
    "a second view after the loss": lambda: (
        module_with(after_a_loss(as_they_are, lambda m, x, z: z + 2 * m.net(-centred(x))), net=linear(1.0, -1.0)),
        *(X, Y),
    ),
    "an averaged copy": lambda: (
        module_with(
            after_a_loss(as_they_are, lambda m, x, z: m.average(centred(x))),
            net=linear(1.0, -1.0),
            average=Net().requires_grad_(False),
        ),
        *(X, Y),
    ),
    "a threshold": lambda: with_threshold(lambda m, p, y: log_accuracy(m, p > m.threshold.item(), y)),
    "a threshold in a tensor": lambda: with_threshold(lambda m, p, y: log_accuracy(m, p > m.threshold, y)),
    "a threshold in a metric": lambda: with_threshold(lambda m, p, y: m.metric(p, y)),
    "a subgroup first": lambda: (module_with(subgroup_first), X, Y, IS_EVEN),
    "another version first": lambda: (module_with(mirrored_first, forward=centres), X, Y),
    "two versions": lambda: (module_with(both_versions), X, Y),
    "an attack of its own": lambda: (module_with(with_its_own_attack, forward=centres), X, Y),
    "labels mapped in Python": lambda: (
        module_with(
            lambda m, x, y: m.metric(m.net(centred(x)), torch.tensor([1 - label for label in y.tolist()])),
            net=Net(),
            metric=MulticlassAccuracy(2),
        ),
        *(X, 1 - Y),
    ),
    "work on scores that are only kept": lambda: (
        module_with(
            lambda m, x, y: m.kept.append(m.net(centred(x)) @ torch.eye(2).flip(0)), net=linear(1.0, -1.0), kept=[]
        ),
        *(X, Y),
    ),
    "ignored labels in a late batch": lambda: (
        module_with(drops_ignored_if_any, forward=centres),
        *with_more_samples(-1),
    ),
    "labels that only the metric ignores": lambda: (
        module_with(ignores_in_the_metric, net=linear(-1.0, 1.0, 0.0), metric=MulticlassAccuracy(3, ignore_index=2)),
        *with_more_samples(2),
    ),
}


@matrix(
    name=(MEASURED, ["an auxiliary head", "a threshold in a metric", "ignored labels in a late batch"]),
    run=([monitored, audited], [monitored]),
)
def test_evaluation_follows_the_accuracy(name, run):
    module, *columns = MEASURED[name]()
    assert run(module, batches(*columns, size=15)) == (1.0, 0.8)


@pytest.mark.parametrize("name", TRAINED)
def test_training_follows_the_main_loss(name):
    module, *columns = TRAINED[name]()
    torch.testing.assert_close(trained_on(module, batches(*columns, size=20))[0], MOVED)


def test_a_small_prior_counts_although_the_first_batch_does_not_show_it():
    order = (X[:, 0] - 0.5).abs().argsort(descending=True)
    module = module_with(after_a_loss(as_they_are, lambda m, x, z: z + 0.4 * PRIOR))
    assert monitored(module, batches(X[order], Y[order])) == (0.9, 0.8)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("convert", [torch.exp, lambda z: z / 3], ids=["probabilities", "a temperature"])
def test_an_accuracy_that_counts_like_the_loss_leaves_a_plain_step_plain(convert, classes):
    def step(self, x, y):
        scores = self(x)
        F.nll_loss(scores, y)
        log_accuracy(self, convert(scores).argmax(dim=1), y)

    models, net = [], nn.Sequential(linear(*(-4.0, 4.0, 0.0)[:classes]), nn.LogSoftmax(dim=1))
    module = module_with(step, forward=centres, net=net)
    monitored(module, attack=lambda model, x, y: models.append(model) or x)
    assert set(models) == {module}


def test_two_monitors_share_the_look_at_the_step():
    module, *_ = MEASURED["a prior in the loss"]()
    monitors = [RobustnessMonitor({name: CleanAccuracy()}) for name in "ab"]
    (logged,) = make_trainer(*monitors).validate(module, batches(), verbose=False)
    assert logged["val/a"] == logged["val/b"] == logged["accuracy"] == 1
    assert "validation_step" not in vars(module)


def test_a_step_that_fails_by_itself_keeps_its_error():
    module = module_with(lambda m, x, y: m.net(x.T))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        monitored(module)
    assert not {"validation_step", "log", "forward"} & vars(module).keys()


@pytest.mark.parametrize("run", [monitored, audited])
def test_a_vote_by_hand_is_refused(run):
    def step(self, x, y):
        log_accuracy(self, torch.stack([net(centred(x)).argmax(dim=1) for net in self.nets]).mode(dim=0).values, y)

    with pytest.raises(ValueError, match=r"Cannot follow.*as a vote does"):
        run(module_with(step, nets=nn.ModuleList([*members(), linear(1.0, -1.0), Net()])))


def test_an_error_before_the_head_does_not_make_the_backbone_the_model():
    module = module_with(lambda m, x, y: m.head(m.net(x) / m.trainer.max_epochs), net=Net(), head=nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"Cannot follow.*max_epochs"):
        audited(module)


class Meter:
    def __init__(self):
        self.count = 0


class Records(pl.LightningModule):
    """Its hook prepares its step, which counts and saves."""

    def __init__(self):
        super().__init__()
        self.net, self.unused, self.meter, self.table = Net(), Net(), Meter(), torch.zeros(1, 1, 1)

    def on_test_epoch_start(self):
        self.outputs, self.mean = [], 0.5
        Path("classes.txt").write_text("")

    def test_step(self, batch, batch_idx):
        self.meter.count += 1
        self.table[0] += 1
        logits = self.net(batch[0] - self.mean)
        F.cross_entropy(logits, batch[1])
        self.outputs.append(logits)
        torch.save(logits, f"{batch_idx}.pt")
        with Path("classes.txt").open("a") as file:
            file.write("x" * len(logits))


def test_meters_and_files_see_each_batch_once_under_a_trainer_and_none_in_an_audit():
    module, monitor = Records(), RobustnessMonitor({"pgd": AdversarialAccuracy(PGD(0.1))})
    assert make_trainer(monitor).test(module, batches(), verbose=False)[0]["test/pgd"] == pytest.approx(0.8)
    assert (module.meter.count, module.table.item(), len(module.outputs)) == (3, 3, 3)
    files = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    assert files[Path("classes.txt")] == b"x" * 40
    assert audited(module := Records(), batches(size=5)) == (1.0, 0.8)
    assert (module.meter.count, module.table.item(), hasattr(module, "outputs")) == (0, 0, False)
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == files


def test_an_audit_leaves_enclosed_variables_alone():
    sizes, many, count = [], [0] * 10_000, 0

    def step(self, x, y):
        nonlocal count
        F.cross_entropy(self.net(centred(x)), y)
        sizes.append(len(x))
        many.append(len(x))
        count += 1

    assert audited(module_with(step)) == (1.0, 0.8)
    assert (sizes, len(many), count) == ([], 10_000, 0)


def test_the_audits_hooks_find_the_module_in_eval_mode():
    module = module_with(lambda m, x, y: F.cross_entropy(m.net(centred(x)), y))
    module.on_after_batch_transfer = lambda batch, index: (1 - batch[0] if module.training else batch[0], batch[1])
    assert audited(module) == (1.0, 0.8)
    assert module.training


class Plain(pl.LightningModule):
    forward = centres

    def __init__(self):
        super().__init__()
        self.net, self.runs, self.seen = Net(), itertools.count(), []

    def prepare(self, x, batch_idx):
        return x

    def training_step(self, batch, batch_idx):
        next(self.runs)
        loss = F.cross_entropy(self(self.prepare(batch[0], batch_idx)), batch[1])
        if batch_idx >= 0:
            self.seen.append(batch)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def test_a_plain_step_keeps_the_users_own_model_and_is_watched_once():
    module, models = Plain(), []
    trained_on(module, attack=lambda model, x, y: models.append(model) or x)
    assert (next(module.runs), models) == (3 + 1, [module] * 3)


def test_a_step_that_is_plain_only_at_first():
    class MirrorsLater(Plain):
        def prepare(self, x, batch_idx):
            return 1 - x if batch_idx else x

    inputs, _ = trained_on(MirrorsLater(), attack=FGSM(0.01))
    torch.testing.assert_close(inputs - X, torch.where(torch.arange(40) < 16, 1, -1)[:, None] * (MOVED - X) / 10)


def test_training_on_two_views_attacks_the_first():
    module = module_with(lambda m, x, y: F.cross_entropy(m.net(centred(torch.cat([x, 1 - x]))), y.repeat(2)))
    torch.testing.assert_close(trained_on(module)[0], MOVED)


def test_with_a_task_distillation_attacks_the_student():
    def step(self, x, y):
        return F.kl_div(self(x).log_softmax(dim=1), self.teacher(x).softmax(dim=1), reduction="batchmean")

    module = module_with(step, forward=centres, net=Net(), teacher=linear(1.0, -1.0))
    torch.testing.assert_close(trained_on(module, attack=PGD(0.1, task=Classification()))[0], MOVED)


@pytest.mark.skipif(
    "NotImplemented" in torch.ones(1, requires_grad=True).aminmax().min.grad_fn.name(),
    reason="adjust_hue calls aminmax, which has no derivative in this torch",
)
def test_augmentation_that_works_in_place():
    x, y, net = 0.1 + 0.8 * torch.rand(8, 3, 4, 4), torch.arange(8) % 2, nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    module = module_with(lambda m, x, y: F.cross_entropy(m.net(v2.functional.adjust_hue(x, 0.1)), y), net=net)
    make_trainer(AdversarialTraining(FGSM(0.01)), limit_val_batches=0).fit(module, batches(x, y))
    loss = F.cross_entropy(net(functional.adjust_hue(x.requires_grad_(), 0.1)), y)  # the older one makes copies
    (gradient,) = torch.autograd.grad(loss, x)
    torch.testing.assert_close(module.seen[0][0], x + 0.01 * gradient.sign())
