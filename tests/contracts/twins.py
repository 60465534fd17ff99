"""A module that works in its step, and its twin that does the same work in `forward`."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_robust.callbacks import RobustnessMonitor
from tests.contracts.rows import CALLBACKS, METRICS
from tests.support import Plain, fitted, make_trainer, samples, small_cnn

LARGEST_MOVE_IN_TRAINING = 0.1001


def prepared(x):
    return F.avg_pool2d((x - 0.1) / 0.8, 2)


class FeaturesFirst(nn.Sequential):
    def forward(self, x):
        return x.flatten(1), super().forward(x)


class Twin(pl.LightningModule):
    def __init__(self, member=nn.Sequential):
        super().__init__()
        self.nets = nn.ModuleList(member(*small_cnn()) for _ in range(2))
        self.load_state_dict(fitted(Plain(), steps=10).state_dict())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    validation_step = test_step = training_step


class WorksInForward(Twin):
    def forward(self, x):
        x = prepared(x)
        return torch.stack([net(x) for net in self.nets]).mean(dim=0)

    def loss(self, batch):
        return F.cross_entropy(self(batch["image"]), batch["label"])

    @staticmethod
    def row(x, y):
        return {"image": x, "label": y}


class WorksInStep(Twin):
    """It has no forward, resizes and normalises, reads a second input, takes a second item, and shifts its labels."""

    def __init__(self):
        super().__init__(FeaturesFirst)

    def loss(self, batch):
        moved = (batch["image"] - batch["original"]).abs().max()
        assert not self.trainer.training or moved < LARGEST_MOVE_IN_TRAINING, "an input came with another's row"
        x = prepared(batch["image"] + 0 * batch["original"])
        logits = torch.stack([net(x)[1] for net in self.nets]).mean(dim=0)
        return F.cross_entropy(logits, batch["label"] - 1, ignore_index=-1)

    @staticmethod
    def row(x, y):
        return {"image": x, "original": x.clone(), "label": (y + 1).clamp(min=0)}


def twin_loader(module, count, seed=0):
    """Images of 8 by 8, of which every seventh has no label."""
    x, y = samples(count, seed)
    x, y[3::7] = F.interpolate(x, scale_factor=2), -100
    return DataLoader([module.row(*sample) for sample in zip(x, y, strict=True)], 8)


def trained(module, name, **settings):
    """What the row's callbacks logged last."""
    trainer = make_trainer(*CALLBACKS[name].build(), **({"max_epochs": 2} | settings))
    trainer.fit(module, twin_loader(module, 32), twin_loader(module, 11, seed=1))
    return {key: value.item() for key, value in trainer.callback_metrics.items()}


def measured(module, names=METRICS, **settings):
    monitor = RobustnessMonitor({name: METRICS[name]() for name in names})
    return make_trainer(monitor, **settings).test(module, twin_loader(module, 21, seed=2), verbose=False)[0]
