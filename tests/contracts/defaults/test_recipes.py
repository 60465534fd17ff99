"""At their defaults, AdversarialTraining and TRADES raise accuracy under attack, and AWP lowers sharpness."""

import torch
from torch.nn.functional import cross_entropy

from lightning_robust.attacks import PGD
from lightning_robust.callbacks import AWP, TRADES, AdversarialTraining
from lightning_robust.metrics import AdversarialAccuracy, CleanAccuracy
from tests.contracts.defaults.ordinary import OneNet, digits, measured, plainly_trained, shows_default, trained

EPS = 0.15


def assert_more_robust(callback):
    plain, defended = plainly_trained(OneNet, epochs=2), trained(OneNet, callback, epochs=2)
    before, after = (measured(AdversarialAccuracy(PGD(EPS)), module) for module in (plain, defended))
    assert after > before + 0.12
    assert measured(CleanAccuracy(), defended) > measured(CleanAccuracy(), plain) - 0.15


@shows_default(AdversarialTraining)
def test_adversarial_training_raises_accuracy_under_attack():
    assert_more_robust(AdversarialTraining(PGD(EPS)))


@shows_default(TRADES)
def test_trades_raises_accuracy_under_attack():
    assert_more_robust(TRADES(EPS))


def sharpness(module):
    """The rise of a batch's loss when each weight goes 2% of its norm uphill."""
    weights, rises = {name: weight for name, weight in module.named_parameters() if weight.ndim > 1}, []
    for x, y in zip(*(part.split(128) for part in digits()[0]), strict=True):
        loss = cross_entropy(module(x), y)
        gradients = dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))
        moved = {name: weights[name] + 0.02 * weights[name].norm() * g / g.norm() for name, g in gradients.items()}
        rises.append(cross_entropy(torch.func.functional_call(module, moved, x), y) - loss)
    return torch.stack(rises).mean().item()


@shows_default(AWP)
def test_awp_lowers_sharpness():
    plain, flattened = plainly_trained(OneNet), trained(OneNet, AWP())
    assert sharpness(flattened) < 0.93 * sharpness(plain)
    assert measured(CleanAccuracy(), flattened) > measured(CleanAccuracy(), plain) - 0.02
