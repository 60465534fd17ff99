"""A segmenter, a regressor and a step with two losses, each with adversarial training written by hand."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import evaluation_guard
from lightning_robust.attacks import FGSM, PGD
from lightning_robust.callbacks import AdversarialTraining
from lightning_robust.tasks import Regression, Segmentation
from tests.contracts import two_ranks
from tests.contracts.rows import module_class
from tests.support import Steps, make_trainer, samples

EPS, VOID = 0.1, 255


class Segmenter(Steps):
    """It normalises and upsamples in its step."""

    task = Segmentation(VOID)

    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(1, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 3, 1)
        self.nets = nn.ModuleList([nn.Sequential(*layers)])

    def forward(self, x):
        return self.nets[0](x)

    def predict(self, x):
        return F.interpolate(self((x - 0.5) / 0.25), scale_factor=2, mode="bilinear")

    def loss(self, batch, batch_idx):
        return F.cross_entropy(self.predict(batch[0]), batch[1], ignore_index=VOID)

    def one_step(self, x, y):
        logits = self.predict(x)
        losses = F.cross_entropy(logits, y, ignore_index=VOID, reduction="none")
        return stepped(x, (losses * (logits.argmax(dim=1) == y)).sum())

    @staticmethod
    def targets(x):
        return torch.bucketize(x[:, 0], torch.tensor([0.4, 0.6])).masked_fill(x[:, 0] < 0.2, VOID)


class Regressor(Steps):
    task = Regression()

    def __init__(self):
        super().__init__()
        for net in self.nets:
            net[-1] = nn.Linear(64, 1)

    def predict(self, x):
        return self(x).squeeze(1)

    def loss(self, batch, batch_idx):
        return 0.1 * F.mse_loss(self.predict(batch[0]), batch[1])

    def one_step(self, x, y):
        up, down = (stepped(x, sign * self.predict(x).sum()) for sign in (1, -1))
        with torch.no_grad():
            is_up_worse = (self.predict(up) - y).abs() >= (self.predict(down) - y).abs()
        return torch.where(is_up_worse.view(-1, 1, 1, 1), up, down)

    @staticmethod
    def targets(x):
        return x[:, 0, 0].sum(dim=1) - 2


class TwoLosses(Steps):
    def loss(self, batch, batch_idx):
        x, y = batch
        return F.cross_entropy(self.nets[0](x), y.argmax(dim=1)) + 0.1 * F.mse_loss(self.nets[1](x), y)

    def one_step(self, x, y):
        return stepped(x, TwoLosses.loss(self, (x, y), 0))

    @staticmethod
    def targets(x):
        return x[:, 0, 0]


def stepped(x, loss):
    return (x + EPS * torch.autograd.grad(loss, x)[0].sign()).clamp(0, 1).detach()


class InPlainTorch:
    attack = FGSM(EPS)

    def loss(self, batch, batch_idx):
        with evaluation_guard(self, *batch) as (x, y):
            x = self.one_step(x.requires_grad_(), y)
        return super().loss((x, batch[1]), batch_idx)


class WithTheAttack:
    attack = PGD(EPS, steps=2)

    def loss(self, batch, batch_idx):
        attack = PGD(EPS, steps=2, task=self.task).for_training(self.current_epoch, batch_idx)
        return super().loss((attack(self.predict, *batch), batch[1]), batch_idx)


CASES = {
    "segmenter": (Segmenter, WithTheAttack),
    "regressor": (Regressor, WithTheAttack),
    "segmenter, plain torch": (Segmenter, InPlainTorch),
    "regressor, plain torch": (Regressor, InPlainTorch),
    "two losses, plain torch": (TwoLosses, InPlainTorch),
}


def fitted_weights(name, way, mixins=(), package=pl, prepare=lambda module: module, others=(), **settings):
    """`way` is "callback", "by hand" or "without"."""
    base, by_hand = CASES[name]
    module = module_class(*mixins, *([by_hand] if way == "by hand" else []), base, package.LightningModule)()
    callbacks = [AdversarialTraining(by_hand.attack)] if way == "callback" else []
    x, _ = samples(32)
    trainer = make_trainer(*others, *callbacks, package=package, max_epochs=2, **settings)
    trainer.fit(prepare(module) if way == "callback" else module, DataLoader(TensorDataset(x, base.targets(x)), 8))
    return two_ranks.whole_weights(module)


def on_two_ranks(name, way, setting):
    settings, mixins = two_ranks.SETTINGS[setting]
    return fitted_weights(name, way, mixins, devices=2, **settings())
