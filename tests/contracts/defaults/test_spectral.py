"""SpectralClip() lowers the norms of layers, and LOTOS() the transfer rate."""

import pytest
from torch import nn

from lightning_robust.attacks import PGD
from lightning_robust.callbacks import LOTOS, SpectralClip
from lightning_robust.metrics import CleanAccuracy, TransferRate
from tests.contracts.defaults.ordinary import OneNet, ThreeNets, measured, plainly_trained, shows_default, trained
from tests.support import true_norm


def with_batch_norm():
    block = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8))
    return nn.Sequential(block, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8 * 16, 10))


def perceptron():
    return nn.Sequential(nn.Sequential(nn.Flatten(), nn.Linear(64, 32)), nn.ReLU(), nn.Linear(32, 10))


@shows_default(SpectralClip)
@pytest.mark.parametrize(
    "settings", [{}, {"build": with_batch_norm}, pytest.param({"build": perceptron}, marks=pytest.mark.slow)]
)
def test_spectral_clip_lowers_the_norm_and_still_learns(settings):
    plain, clipped = plainly_trained(OneNet, **settings), trained(OneNet, SpectralClip(), **settings)
    assert true_norm(clipped.net[0], (1, 8, 8)) < 0.6 * true_norm(plain.net[0], (1, 8, 8))
    assert measured(CleanAccuracy(), clipped) > 0.85


@shows_default(LOTOS)
@pytest.mark.parametrize("settings", [{}, pytest.param({"build": perceptron}, marks=pytest.mark.slow)])
def test_lotos_lowers_the_transfer_rate_and_still_learns(settings):
    plain, ours = plainly_trained(ThreeNets, **settings), trained(ThreeNets, LOTOS(), **settings)
    before, after = (measured(TransferRate(PGD(0.05, steps=3)), module) for module in (plain, ours))
    assert after < 0.75 * before
    assert measured(CleanAccuracy(), ours) > 0.85
