"""The search inside TRADES."""

import logging

import pytest
import torch
from torch import nn
from torch.distributions import Categorical

from lightning_robust import InputSpace
from lightning_robust.attacks.internal import DivergencePGD, kl_divergence
from tests.support import Function, assert_same, fitted, samples, small_cnn

ORDERS = {"linf": torch.inf, "l2": 2, "l1": 1}


def found_by(attack, model, x, y):
    return attack.for_training(0, 0)(model, x, y)


def test_the_divergence_and_its_gradients_are_those_of_torchs_distributions():
    logits = (5 * torch.randn(2, 9, 4, generator=torch.Generator().manual_seed(0)).double()).requires_grad_()
    found = kl_divergence(*logits)
    expected = torch.distributions.kl_divergence(*(Categorical(logits=each) for each in logits))
    assert_same(*((value, torch.autograd.grad(value.sum(), logits)) for value in (found, expected)), atol=1e-12)


@pytest.mark.parametrize("norm", ORDERS)
def test_results_are_within_the_budget_and_beat_random_points(norm):
    model, (x, y), eps = fitted(small_cnn()).eval(), samples(32, seed=1), {"linf": 0.1, "l2": 0.4, "l1": 1.0}[norm]
    x = (2 * x - 0.5).clamp(0, 1)
    found = found_by(DivergencePGD(eps, 10, norm=norm), model, x, y)
    assert (found - x).flatten(1).norm(ORDERS[norm], dim=1).max() <= eps * (1 + 1e-6)
    assert 0 <= found.min() <= found.max() <= 1
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    noisy = (x + eps * nn.functional.normalize(noise, ORDERS[norm], (1, 2, 3))).clamp(0, 1)
    assert kl_divergence(model(x), model(found)).mean() > 5 * kl_divergence(model(x), model(noisy)).mean()


def test_the_labels_do_not_steer_it_and_the_seed_does():
    model, (x, y) = fitted(small_cnn()), samples(16)
    found = found_by(DivergencePGD(0.1, 2), model, x, y)
    assert_same(found_by(DivergencePGD(0.1, 2), model, x, y.roll(1)), found)
    assert not torch.equal(found_by(DivergencePGD(0.1, 2, seed=1), model, x, y), found)


def linear(lead=0.0):
    """With two classes, the worst inputs are the two corners along the weights' signs."""
    layer = nn.Linear(16, 2)
    layer.weight.data = torch.stack([torch.zeros(16), torch.tensor([1.0, -0.5]).repeat(8)])
    layer.bias.data = torch.tensor([lead, -3.0])
    return layer


COARSE = {
    "bfloat16": lambda x: (linear().bfloat16(), x.bfloat16()),
    "bfloat16 inside": lambda x: (Function(linear().bfloat16(), lambda net, x: net(x.bfloat16())), x),
    "rounded inputs": lambda x: (Function(linear(), lambda net, x: net((64 * x).round() / 64)), x),
}


def corners_reached(model, x, eps=0.125, **settings):
    found = found_by(DivergencePGD(eps, 10, **settings), model, x, torch.zeros(len(x), dtype=torch.long))
    along = (found - x).float() @ torch.tensor([1.0, -1.0]).repeat(8)
    return (along.abs() > 0.95 * 16 * eps).float().mean()


def bright_inputs():
    return torch.randint(40, 56, (64, 16), generator=torch.Generator().manual_seed(0)) / 64


@pytest.mark.filterwarnings("ignore:eps is close to the rounding step", "ignore:For some samples the input gradients")
@pytest.mark.parametrize("name", COARSE)
def test_the_start_survives_a_model_that_rounds_a_thousandth_away(name):
    assert corners_reached(*COARSE[name](bright_inputs())) > 0.9


def test_and_pixels_in_large_units():
    model, space = Function(linear(), lambda net, x: net(x / 65536)), InputSpace(bounds=(0, 65536))
    assert corners_reached(model, 65536 * bright_inputs(), 8192, space=space) == 1


def test_a_confident_model_gets_the_gradient_of_its_top_class_too():
    layer = linear()
    layer.weight.data, layer.bias.data = layer.weight.flip(0), torch.tensor([30.0, 0.0])  # only the top logit moves
    assert corners_reached(layer, bright_inputs()) == 1


@pytest.mark.slow
def test_it_takes_the_fast_path_and_finds_as_much_there(caplog):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 256, 5)).eval()
    x, y = torch.rand(32, 3, 16, 16), torch.randint(5, (32,))
    with caplog.at_level(logging.DEBUG, "lightning_robust.attacks"):
        found = [found_by(DivergencePGD(0.03, 10, tuned=tuned), model, x, y) for tuned in (True, False)]
    assert caplog.messages == ["The attack takes the fast path."]
    fast, plain = (kl_divergence(model(x), model(inputs)).mean().item() for inputs in found)
    assert fast == pytest.approx(plain, rel=0.02)
