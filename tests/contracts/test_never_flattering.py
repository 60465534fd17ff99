"""Adapt or refuse: whatever could make a result too good is adapted to, counts against the model, or is refused."""

import math

import pytest
import torch
from torch import nn

from lightning_robust import Ensemble, RobustnessWarning
from lightning_robust.attacks import PGD
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.metrics import AdversarialAccuracy
from tests.contracts.rows import ACCURACIES, ATTACKS, ENSEMBLE_METRICS, GRADIENT_ATTACKS, METRICS
from tests.support import Flat, Function, fitted, flat, samples, small_cnn

every_metric = pytest.mark.parametrize("name", METRICS)
every_gradient_attack = pytest.mark.parametrize("name", GRADIENT_ATTACKS)


@pytest.mark.parametrize("name", [*ACCURACIES, "curve", "corrupted", "f1", "moved"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_outputs_that_are_not_finite_count_as_wrong(name, value):
    x, y = samples(6)[0], torch.zeros(6, dtype=torch.long)  # the class that argmax gives such a row
    model = Function(small_cnn(), lambda net, x: net(x) + torch.tensor([value, 0, 0, 0]))
    with pytest.warns(RobustnessWarning, match="NaN"):
        assert set(flat(name, METRICS[name]()(model, x, y)).values()) == {0}


@every_metric
@pytest.mark.filterwarnings("ignore:The ``compute`` method")
def test_no_samples_give_nan(name):
    metric = METRICS[name]()
    assert all(map(math.isnan, flat(name, metric.compute()).values()))
    metric.update(small_cnn(), *samples(0))
    assert all(map(math.isnan, flat(name, metric.compute()).values()))


def rounds(net, x):
    return net((2**16 * x).round() / 2**16)


DISGUISES = {
    "a saturated softmax": lambda net, x: (100 * net(x)).softmax(dim=1),
    "rounding": rounds,
    "detach": lambda net, x: net(x.detach()),
    "a detached branch": lambda net, x: 2 * net(x).detach() - net(x),
    "no_grad": torch.no_grad()(lambda net, x: net(x)),
}


@pytest.mark.parametrize("name", [*ACCURACIES, "curve", "strong", "corrupted", "clever", "rotated", "geometric", "f1"])
@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.filterwarnings("ignore:AutoAttack departs")
def test_a_disguise_does_not_change_a_metric(name, disguise, model):
    (x, y), scale = samples(12, seed=3), 100 if "softmax" in disguise else 1
    plain = Ensemble([Function(model, lambda net, x: scale * net(x)) for _ in range(2)])
    disguised = Function(Ensemble([Function(model, lambda net, x: net(x)) for _ in range(2)]), DISGUISES[disguise])
    assert flat(name, METRICS[name]()(disguised, x, y)) == pytest.approx(flat(name, METRICS[name]()(plain, x, y)), 1e-2)


@pytest.mark.parametrize("name", [*ENSEMBLE_METRICS, "eta"])
@pytest.mark.parametrize("disguise", list(DISGUISES)[1:])
def test_a_disguised_member_does_not_change_a_metric(name, disguise, model):
    torch.manual_seed(1)  # or it would be the same net
    (x, y), other = samples(24, seed=3), fitted(small_cnn())
    plain, disguised = (Ensemble([other, member]) for member in (model, Function(model, DISGUISES[disguise])))
    assert flat(name, METRICS[name]()(disguised, x, y)) == pytest.approx(flat(name, METRICS[name]()(plain, x, y)), 1e-2)


@every_gradient_attack
@pytest.mark.parametrize("disguise", list(DISGUISES)[1:])
def test_a_disguise_does_not_change_an_attack(name, disguise, model):
    x, y = samples(8, seed=3)
    torch.testing.assert_close(
        ATTACKS[name]()(Function(model, DISGUISES[disguise]), x, y), ATTACKS[name]()(model, x, y), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("name", [*ACCURACIES, "curve", "masking", "corrupted", *ENSEMBLE_METRICS])
@pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")
def test_outputs_that_depend_on_the_batch_are_named(name):
    model = Ensemble([small_cnn(), Function(small_cnn(), lambda net, x: net(x - x.mean(dim=0)))])
    with pytest.warns(RobustnessWarning, match="rest of its batch"):
        METRICS[name]().update(model, *samples(8))


@pytest.mark.parametrize("name", ENSEMBLE_METRICS)
@pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")
def test_a_member_that_returns_nan_is_named(name):
    model = Ensemble([small_cnn(), Function(small_cnn(), lambda net, x: net(x) * torch.nan)])
    with pytest.warns(RobustnessWarning, match="NaN"):
        METRICS[name]().update(model, *samples(8))


@pytest.mark.parametrize("seed", range(8))
def test_a_random_choice_between_two_members_is_noticed(seed):
    torch.manual_seed(seed)
    model = Function(nn.ModuleList([small_cnn(), small_cnn()]), lambda nets, x: nets[torch.randint(2, ())](x))
    assert ProbedModel(model.eval(), samples(4)[0]).is_random


every_useless_gradient = pytest.mark.parametrize(
    "function", [lambda net, x: net(Flat.apply(x)), lambda net, x: net(x + (x - x).sqrt())]
)


@pytest.mark.slow
@every_useless_gradient
def test_triage_does_without_useless_gradients(function, model):
    (x, y), attack = samples(8), ATTACKS["Triage"]()
    hidden, honest = (model(attack(net, x, y)).argmax(dim=1) == y for net in (Function(model, function), model))
    assert hidden.sum() <= honest.sum() < (model(x).argmax(dim=1) == y).sum()


@pytest.mark.parametrize("name", [name for name in GRADIENT_ATTACKS if name != "Triage"])
@every_useless_gradient
def test_an_attack_that_is_called_directly_names_useless_gradients(name, function, model):
    with pytest.warns(RobustnessWarning, match="all zero, not finite"):
        result = ATTACKS[name]()(Function(model, function), *samples(8))
    assert result.isfinite().all()


def test_confident_logits_do_not_look_robust():
    net, (x, y) = fitted(small_cnn()).eval(), samples(100, seed=3)
    sharp = Function(net, lambda net, x: 1e4 * net(x))
    (plain_gradient,) = torch.autograd.grad(nn.functional.cross_entropy(sharp(x.requires_grad_()), y), x)
    assert (plain_gradient.flatten(1) == 0).all(dim=1).float().mean() > 0.9  # the cross-entropy has nothing to follow
    metric = AdversarialAccuracy(PGD(0.1))
    assert metric(sharp, x, y) <= metric(net, x, y) + 0.02 < 0.7


def test_probabilities_are_attacked_as_hard_as_their_logits():
    net, (x, y) = fitted(small_cnn()), samples(100, seed=3)
    metric = AdversarialAccuracy(PGD(0.1))
    assert metric(Function(net, lambda net, x: net(x).softmax(dim=1)), x, y) == metric(net, x, y)


def test_an_attack_that_repairs_a_wrong_answer_earns_nothing():
    x, y = torch.tensor([[0.4, 0.6], [0.6, 0.4]]), torch.tensor([0, 0])
    assert AdversarialAccuracy(lambda model, x, y: x + torch.tensor([0.3, 0.0]))(lambda x: 3 * x, x, y) == 0.5


def test_a_targeted_attack_is_refused_where_it_would_aim_at_the_truth():
    with pytest.raises(ValueError, match="targeted=False"):
        AdversarialAccuracy(PGD(0.1, targeted=True))


@pytest.mark.parametrize("outputs", [slice(None), 0])
def test_sigmoid_outputs_get_the_accuracy_of_their_logits(outputs):
    net, (x, y) = fitted(small_cnn()), samples(200, seed=3)
    logits = Function(net, lambda net, x: net(x)[:, outputs])
    squashed = Ensemble([Function(logits, lambda net, x: net(x).sigmoid())] * 2)
    y = (y == 0).long() if outputs == 0 else y
    metric = AdversarialAccuracy(PGD(0.1))
    assert 0.1 < metric(squashed, x, y) == metric(logits, x, y) < 0.9


def test_logits_between_zero_and_one_are_not_taken_for_probabilities():
    x, y = samples(8)
    assert METRICS["clean"]()(Function(small_cnn(), lambda net, x: 0.3 + 0.01 * net(x)[:, 0]), x, y * 0 + 1) == 1


def test_deliberate_gradients_give_no_warning():
    class Doubles(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + x)
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    def forward(net, x):
        with torch.no_grad():
            net(x).sum()  # as for logging
        return net(Doubles.apply(x + (x.round() - x).detach()))

    x, y = samples(8)
    assert not torch.equal(PGD(0.1, early_stop=False)(Function(small_cnn(), forward), x, y), x)


@pytest.mark.parametrize("name", ATTACKS)
@pytest.mark.filterwarnings("ignore:AutoAttack departs")
def test_inputs_too_coarse_for_the_budget_are_refused_by_metrics(name):
    model, x, y = nn.Linear(10_000, 2).bfloat16(), torch.rand(2, 10_000).bfloat16(), torch.tensor([0, 1])
    ATTACKS[name](8 / 255)(model, x, y)
    with pytest.warns(RobustnessWarning, match=r"rounding step of torch\.bfloat16"):
        ATTACKS[name](0.5, norm="l2")(model, x, y)
    with pytest.raises(ValueError, match="Keep the inputs in float32"):
        AdversarialAccuracy(ATTACKS[name](0.5, norm="l2"))(model, x, y)
