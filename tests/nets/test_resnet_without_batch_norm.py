"""The ResNets of the LOTOS paper."""

import pytest
import torch
from torch import nn

from lightning_robust import nets
from lightning_robust.metrics import CleanAccuracy
from lightning_robust.modules import LOTOSEnsemble, ResNet
from tests.contracts.defaults.ordinary import digits, measured
from tests.support import make_trainer

slow = pytest.mark.slow


@pytest.mark.parametrize("depth", [20, *(pytest.param(depth, marks=slow) for depth in (18, 34, 50))])
def test_the_signal_neither_vanishes_nor_explodes(depth):
    net = getattr(nets, f"resnet{depth}")(batch_norm=False)
    assert not any(isinstance(part, nn.BatchNorm2d) for part in net.modules())
    assert 0.01 < net[:-1](torch.randn(4, 3, 8, 8)).std(dim=0).mean() < 2


@slow
@pytest.mark.parametrize(
    "build",
    [
        lambda **settings: ResNet(depth=20, **settings),
        lambda **settings: LOTOSEnsemble(architecture="resnet20", num_members=2, **settings),
    ],
)
def test_they_learn_and_load(build):
    module, trainer = build(in_channels=1, batch_norm=False, mean=0.3, std=0.4, lr=0.003), make_trainer(max_epochs=3)
    trainer.fit(module, torch.utils.data.DataLoader(list(zip(*digits()[0], strict=True)), 32))
    trainer.save_checkpoint("run.ckpt")
    assert measured(CleanAccuracy(), type(module).load_from_checkpoint("run.ckpt").cpu().eval()) > 0.6


def test_bad_settings():
    with pytest.raises(ValueError, match="Only the ResNets"):
        LOTOSEnsemble(architecture="cnn4", batch_norm=False)
    with pytest.raises(TypeError, match="True or False"):
        LOTOSEnsemble(batch_norm="paired")
