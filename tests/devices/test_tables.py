"""Settings for each feature give the CPU's results on a device, and add no wait to training."""

import copy

import pytest
import torch
from torch import nn

from lightning_robust import InputSpace
from lightning_robust.attacks import APGD, PGD, MinimumNorm, Square, Triage
from tests.contracts.users_classes import OneStep
from tests.devices.simulator import counting_waits, like_mps

MASK = torch.ones(4, 4).tril().bool()
RADII = torch.linspace(0, 0.3, 16).view(4, 4)
SPACE = InputSpace((-RADII - 1, 2), mean=0.1, std=0.9, mask=MASK)


def case():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(32, 3)), torch.rand(6, 2, 4, 4)
    return model, x, model(x).argmax(dim=1)


@pytest.mark.parametrize(
    "attack",
    [
        APGD(RADII, 4, space=SPACE),
        Square(RADII, 6, space=SPACE),
        OneStep(RADII, space=SPACE),
        *(
            pytest.param(attack, marks=pytest.mark.slow)
            for attack in (PGD(0.3, 4, norm="l2", space=SPACE), Triage(RADII, space=SPACE), MinimumNorm(space=SPACE))
        ),
    ],
    ids=lambda attack: type(attack).__name__,
)
def test_same_as_on_the_cpu(gpu, attack):
    model, x, y = case()
    found = attack(copy.deepcopy(model).to(gpu), x.to(gpu), y.to(gpu)).cpu()
    assert torch.equal(found[..., ~MASK], x[..., ~MASK])
    torch.testing.assert_close(found, attack(model, x, y), atol=1e-3, rtol=0)


def test_training_waits_no_more_than_with_one_radius(gpu):
    model, x, y = (part.to(gpu) for part in case())

    def waits_of(attack, strength):
        with counting_waits() as waits:
            attack.for_training(0, 0, strength=strength)(model, x, y)
        return waits.total()

    attacks = PGD(0.3, 2, space=InputSpace((-1, 2), mean=0.1, std=0.9)), PGD(RADII, 2, space=SPACE)
    for attack in attacks:
        waits_of(attack, 1)  # constants reach the device once, also for a warm-up
    assert waits_of(attacks[1], 0.37) == waits_of(attacks[0], 0.37)


def test_without_float64(sim):
    model, x, y = (part.to(sim) for part in case())
    with like_mps():
        found = Square(RADII / 2, 3, early_stop=False, space=SPACE)(model, x, y)
    assert 0 < (found - x).abs().max().cpu() <= 0.15 / 0.9 + 1e-6
