"""Ordinary small nets on scikit-learn's digits, and the mark of a test of a callback's defaults."""

import functools

import lightning.pytorch as pl
import torch
from sklearn.datasets import load_digits
from torch import nn

from tests.support import make_trainer

SHOWN = set()


def shows_default(*kinds):
    def mark(test):
        SHOWN.update(kinds)
        return test

    return mark


@functools.cache
def digits():
    """1,280 images and labels to train on, and 517 held out."""
    x, y = load_digits(return_X_y=True)
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    x, y = torch.tensor(x, dtype=torch.float32).view(-1, 1, 8, 8)[order] / 16, torch.tensor(y)[order]
    return (x[:1280], y[:1280]), (x[1280:], y[1280:])


def strided_cnn():
    return nn.Sequential(nn.Conv2d(1, 8, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 16, 10))


class OneNet(pl.LightningModule):
    def __init__(self, build=strided_cnn):
        super().__init__()
        self.net = build()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


class ThreeNets(OneNet):
    def __init__(self, build=strided_cnn):
        super().__init__(lambda: nn.ModuleList(build() for _ in range(3)))

    def forward(self, x):
        return torch.stack([net(x) for net in self.net]).mean(dim=0)

    def training_step(self, batch, batch_idx):
        return sum(nn.functional.cross_entropy(net(batch[0]), batch[1]) for net in self.net)


def trained(module_class, *callbacks, build=strided_cnn, epochs=4, seed=0):
    """In eval mode, after 10 steps for each epoch."""
    torch.manual_seed(seed)
    module, (x, y) = module_class(build), digits()[0]
    batches = torch.utils.data.DataLoader(list(zip(x.split(128), y.split(128), strict=True)), batch_size=None)
    make_trainer(*callbacks, max_epochs=epochs).fit(module, batches)
    return module.eval()


@functools.cache
def plainly_trained(module_class, **settings):
    return trained(module_class, **settings)


def measured(metric, model):
    metric.update(model, *digits()[1])
    return metric.compute().item()
