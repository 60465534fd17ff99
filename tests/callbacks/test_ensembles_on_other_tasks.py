"""Ensembles of segmenters, regressors and multi-label nets, against the same written by hand."""

import lightning.pytorch as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from lightning_robust import Ensemble
from lightning_robust.attacks import FGSM, PGD, Triage
from lightning_robust.callbacks import ADP, DVERGE, GAL, IGAT, PDD, TRADES, TRS, AdvEOAP, EnsemblePenalty
from lightning_robust.tasks import Regression, Task
from tests.callbacks.other_tasks import CASES, MAIN_CASES, VALUES, Pair, Single, X, mlp, segmenter
from tests.callbacks.test_own_loss import Detector, scenes
from tests.support import Function, assert_same, make_trainer, weights

slow = pytest.mark.slow


def main_cases_first(names):
    return [name if name in MAIN_CASES else pytest.param(name, marks=slow) for name in names]


class OwnLosses(Pair):
    """It has no forward(), and a loss for each member."""

    forward = pl.LightningModule.forward

    def training_step(self, batch, batch_idx):
        return sum(self.case.loss(net(batch[0]), batch[1]) for net in self.net)


class InAnEnsemble(Single):
    def build(self, case):
        return Ensemble([case.net(), case.net()])


def by_hand(kind, case):
    class ByHand(kind):
        def training_step(self, batch, batch_idx):
            (x, y), nets = batch, getattr(self.net, "members", self.net)
            attacks = (PGD(0.1, 2, task=case.task).for_training(0, batch_idx, member=i) for i in range(2))
            adversarial = [attack(net, x, y) for attack, net in zip(attacks, nets, strict=True)]
            own = super().training_step(batch, batch_idx)
            return 0.5 * own + sum(case.loss(net(inputs), y) for net, inputs in zip(nets, adversarial, strict=True))

    return ByHand(case)


def check_against_hand(kind, name, **settings):
    module, expected = kind(case := CASES[name]), by_hand(kind, case)
    make_trainer(AdvEOAP(PGD(0.1, 2), task_weight=0.5, **settings)).fit(module, case.loader())
    make_trainer().fit(expected, case.loader())
    assert_same(weights(module), weights(expected), atol=1e-5)


@pytest.mark.parametrize("name", main_cases_first(CASES))
def test_adveoap_trains_each_member_on_its_own_examples_with_the_usual_loss(name):
    check_against_hand(Pair, name)


@slow
@pytest.mark.parametrize("name", MAIN_CASES)
@pytest.mark.parametrize("kind", [OwnLosses, InAnEnsemble])
def test_however_the_members_are_held_and_with_weights_of_zero(kind, name):
    check_against_hand(kind, name, logdet_weight=0, entropy_weight=0)


@slow
def test_a_task_of_the_users_own_gives_the_loss():
    class Quartic(Task):
        def loss(self, outputs, y):
            return (outputs - y).pow(4).mean(dim=1)

    module = Pair(case := CASES["a vector"], lr=0)
    (trainer := make_trainer(AdvEOAP(FGSM(0.0, task=Quartic())))).fit(module, case.loader(16))
    expected = sum((net(X) - VALUES).pow(4).mean() for net in module.net).item()
    assert trainer.callback_metrics["train/adveoap/loss"].item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (AdvEOAP(PGD(0.1), logdet_weight=0.5), "diversity terms need classes.*Leave out logdet_weight"),
        (AdvEOAP(PGD(0.1), entropy_weight=1), "diversity terms need classes.*Leave out logdet_weight"),
        (AdvEOAP(Triage(0.1)), r"Triage needs classes.*AdversarialTraining\(PGD"),
    ],
)
def test_adveoap_refuses_what_needs_classes(callback, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(callback).fit(Pair(case := CASES["one output"]), case.loader())


@pytest.mark.parametrize(
    ("name", "net", "after", "message"),
    [
        ("a vector", lambda: mlp(4), lambda z: 10 * z + 3, "does not lie between theirs"),
        (
            "masks",
            lambda: segmenter().append(nn.AvgPool2d(2)),
            lambda z: F.interpolate(z, scale_factor=2),
            r"they return \(3, 2, 2\) for a sample, and the module \(3, 4, 4\)",
        ),
    ],
)
def test_members_whose_outputs_are_not_yet_predictions_are_refused(name, net, after, message):
    class Finishes(Pair):
        def forward(self, x):
            return after(super().forward(x))

    with pytest.raises(ValueError, match=f"{message}.*into each member"):
        make_trainer(AdvEOAP(PGD(0.1))).fit(Finishes(CASES[name]._replace(net=net)), CASES[name].loader())


@pytest.mark.parametrize("name", ["one output", "labels"])
def test_a_vote_on_values_or_labels_is_refused(name):
    module = InAnEnsemble(CASES[name])
    module.net.combine = "vote"
    with pytest.raises(ValueError, match=r'softmax over classes.*combine="logits"'):
        make_trainer(AdvEOAP(PGD(0.1))).fit(module, CASES[name].loader())


NEED_CLASSES = [lambda: TRADES(0.1), ADP, GAL, TRS, DVERGE, PDD, IGAT]


@pytest.mark.parametrize("name", ["one output", *(pytest.param(n, marks=slow) for n in CASES if n != "one output")])
@pytest.mark.parametrize("build", NEED_CLASSES)
def test_the_others_say_that_they_need_classes(build, name):
    with pytest.raises(ValueError, match=rf"^{type(build()).__name__} needs classes.*AdversarialTraining\(PGD"):
        make_trainer(build()).fit(Pair(CASES[name]), CASES[name].loader())


@slow
@pytest.mark.parametrize("build", [*NEED_CLASSES, lambda: AdvEOAP(PGD(0.1, task=Regression()))])
def test_and_refuse_a_detector_by_name(build):
    with pytest.raises(ValueError, match=rf"^{type(build()).__name__} needs scores.*AdversarialTraining"):
        make_trainer(build(), limit_val_batches=0).fit(Detector(), scenes(2))


@slow
@pytest.mark.parametrize("name", ["masks", "shares"])
def test_a_penalty_gets_the_members_as_the_step_reads_them(name):
    def spread(members, x, y):
        return (members[0](x) - members[1](x)).square().mean()

    module = Pair(case := CASES[name], lr=0)
    (trainer := make_trainer(EnsemblePenalty(spread))).fit(module, case.loader(16))
    assert trainer.callback_metrics["train/spread/penalty"].item() == pytest.approx(spread(module.net, X, None).item())


@given(
    classes=st.sampled_from([1, 2, 5]),
    shape=st.sampled_from([(3, 2), (1, 4), (2, 3, 2)]),
    squashes=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_maps_are_combined_pixel_by_pixel(classes, shape, squashes, seed):
    torch.manual_seed(seed)
    nets, x = (
        [(nn.Conv2d if len(shape) == 2 else nn.Conv3d)(2, classes, 1) for _ in range(3)],
        torch.randn(2, 2, *shape),
    )
    squash = torch.sigmoid if classes == 1 else lambda z: z.softmax(dim=1)
    members = [Function(net, lambda net, x: squash(net(x))) for net in nets] if squashes else nets
    shares = torch.stack([squash(net(x)) for net in nets])
    assert_same(squash(Ensemble(members, "probabilities")(x)), shares.mean(dim=0), atol=1e-5)
    voted = Ensemble(members, "vote")(x)
    if classes == 1:
        assert torch.equal(voted > 0, (shares > 0.5).sum(dim=0) >= 2)
    else:
        votes = (shares == shares.amax(dim=2, keepdim=True)).sum(dim=0)
        assert torch.equal(voted.argmax(dim=1), (votes + shares.mean(dim=0) / 2).argmax(dim=1))


def test_a_vote_on_outputs_without_a_clear_class_axis_is_refused():
    with pytest.raises(ValueError, match=r'which axis.*combine="logits"'):
        Ensemble([nn.Linear(4, 3), nn.Linear(4, 3)], "vote")(torch.rand(2, 5, 4))
