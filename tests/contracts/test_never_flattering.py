"""Contract 6: whatever could make a figure too good counts against the model, or is named in a warning."""

import math

import pytest
import torch
from torch import nn

from lightning_robust import Ensemble, RobustnessWarning
from lightning_robust.attacks import PGD
from lightning_robust.metrics import AdversarialAccuracy
from tests.contracts.rows import ACCURACIES, ATTACKS, ENSEMBLE_METRICS, GRADIENT_ATTACKS, METRICS
from tests.support import Function, fitted, flat, samples, small_cnn

every_metric = pytest.mark.parametrize("name", METRICS)
every_attack = pytest.mark.parametrize("name", ATTACKS)
every_gradient_attack = pytest.mark.parametrize("name", GRADIENT_ATTACKS)


@pytest.mark.parametrize("name", [*ACCURACIES, "curve", "corrupted"])
@pytest.mark.filterwarnings("ignore:The input gradients")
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


@pytest.mark.parametrize("name", [*ACCURACIES, "curve", "masking", "corrupted"])
@pytest.mark.filterwarnings("ignore:The input gradients")
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda net, x: net(x).softmax(dim=1), "probabilities"),
        (lambda net, x: net(x)[:, :1].sigmoid().squeeze(1), "probabilities"),
        (lambda net, x: net(x + 0.1 * torch.randn_like(x)), "random"),
        (lambda net, x: net(x - x.mean(dim=0)), "rest of its batch"),
    ],
)
def test_unreliable_outputs_are_named(name, function, message):
    x, y = samples(8)
    with pytest.warns(RobustnessWarning, match=message):
        METRICS[name]().update(Function(small_cnn(), function), x, y % 2)


@pytest.mark.parametrize("name", ENSEMBLE_METRICS)
@pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda net, x: net(x) * torch.nan, "NaN"),
        (lambda net, x: net(x - x.mean(dim=0)), "rest of its batch"),
        (lambda net, x: net((8 * x).round() / 8), "all zero"),
        (lambda net, x: net(x) + net(x).detach(), "no_grad or is detached"),
        (lambda net, x: net(x + 0.1 * torch.randn_like(x)), "random"),
    ],
)
def test_unreliable_members_are_named(name, function, message):
    with pytest.warns(RobustnessWarning, match=message):
        METRICS[name]().update(Ensemble([small_cnn(), Function(small_cnn(), function)]), *samples(8))


@pytest.mark.parametrize("seed", range(8))
def test_a_random_choice_between_two_members_is_noticed(seed):
    torch.manual_seed(seed)
    model = Function(nn.ModuleList([small_cnn(), small_cnn()]), lambda nets, x: nets[torch.randint(2, ())](x))
    with pytest.warns(RobustnessWarning, match="random"):
        PGD(0.1, steps=1)(model, *samples(4))


@every_gradient_attack
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda net, x: net((8 * x).round() / 8), "all zero"),
        (lambda net, x: net(x.detach()), "all zero"),
        (lambda net, x: net(x + (x - x).sqrt()), "gradients contain NaN"),
    ],
)
@pytest.mark.filterwarnings("ignore:The input gradients are all zero")
def test_useless_gradients_are_named(name, function, message):
    with pytest.warns(RobustnessWarning, match=message):
        result = ATTACKS[name]()(Function(fitted(small_cnn()), function), *samples(8))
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
    with pytest.warns(RobustnessWarning, match="probabilities"):
        assert metric(Function(net, lambda net, x: net(x).softmax(dim=1)), x, y) == metric(net, x, y)


def test_an_attack_that_repairs_a_wrong_answer_earns_nothing():
    x, y = torch.tensor([[0.4, 0.6], [0.6, 0.4]]), torch.tensor([0, 0])
    assert AdversarialAccuracy(lambda model, x, y: x + torch.tensor([0.3, 0.0]))(lambda x: 3 * x, x, y) == 0.5


def test_a_targeted_attack_is_refused_where_it_would_aim_at_the_truth():
    with pytest.raises(ValueError, match="targeted=False"):
        AdversarialAccuracy(PGD(0.1, targeted=True))


@pytest.mark.parametrize("outputs", [slice(None), 0])
def test_sigmoid_outputs_get_the_figure_of_their_logits(outputs):
    net, (x, y) = fitted(small_cnn()), samples(200, seed=3)
    logits = Function(net, lambda net, x: net(x)[:, outputs])
    squashed = Ensemble([Function(logits, lambda net, x: net(x).sigmoid())] * 2)
    y = (y == 0).long() if outputs == 0 else y
    metric = AdversarialAccuracy(PGD(0.1))
    with pytest.warns(RobustnessWarning, match="probabilities"):
        assert 0.1 < metric(squashed, x, y) == metric(logits, x, y) < 0.9


def test_logits_between_zero_and_one_are_not_taken_for_probabilities():
    x, y = samples(8)
    assert METRICS["clean"]()(Function(small_cnn(), lambda net, x: 0.3 + 0.01 * net(x)[:, 0]), x, y * 0 + 1) == 1


@every_gradient_attack
@pytest.mark.parametrize("hide", [torch.no_grad(), lambda net: lambda x: net(x).detach()])
def test_a_member_that_hides_its_gradient_is_named(name, hide):
    nets = nn.ModuleList([small_cnn(), small_cnn()])
    model = Function(nets, lambda nets, x: torch.stack([nets[0](x), hide(nets[1].forward)(x)]).mean(dim=0))
    with pytest.warns(RobustnessWarning, match="no_grad or is detached"):
        ATTACKS[name]()(model, *samples(8))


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


@every_attack
@pytest.mark.filterwarnings("ignore:AutoAttack departs")
def test_inputs_too_coarse_for_the_budget_are_named(name):
    model, x, y = nn.Linear(10_000, 2).bfloat16(), torch.rand(2, 10_000).bfloat16(), torch.tensor([0, 1])
    ATTACKS[name](8 / 255)(model, x, y)
    with pytest.warns(RobustnessWarning, match="rounding step of torch.bfloat16"):
        ATTACKS[name](0.5, norm="l2")(model, x, y)
