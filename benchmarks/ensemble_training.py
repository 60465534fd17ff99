"""The ensemble defences that are compared, and the one way in which all of them are trained."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from lightning import Callback, LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset

from benchmarks.common import CACHE, quiet_trainer
from benchmarks.jobs import folder_for
from lightning_robust import callbacks as lr
from lightning_robust import data, nets
from lightning_robust.attacks import PGD
from lightning_robust.modules import EnsembleClassifier

DATA = {
    "fashion": data.FashionMNISTDataModule,
    "mnist": data.MNISTDataModule,
    "cifar10": data.CIFAR10DataModule,
    "cifar100": data.CIFAR100DataModule,
    "digits": data.DigitsDataModule,
}


@dataclasses.dataclass(frozen=True)
class Training:
    """The same for every method."""

    data: str = "fashion"
    architecture: str = "small"
    members: int = 3
    eps: float = 0.05
    attack_steps: int = 5
    images: int = 20_000
    epochs: int = 3
    batch_size: int = 128
    optimizer: str = "adam"
    lr: float = 2e-3
    weight_decay: float = 0.0
    augment: bool = False

    @property
    def attack(self) -> PGD:
        return PGD(self.eps, self.attack_steps)


def small(num_classes: int, in_channels: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(in_channels, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU(), nn.Flatten()),
        *(nn.LazyLinear(64), nn.ReLU(), nn.Linear(64, num_classes)),
    )


ARCHITECTURES = {"small": small, "resnet18": nets.resnet18, "resnet20": nets.resnet20}


def lotos(setup: Training) -> Callback:
    """Tuned for the small net. Otherwise the paper's."""
    if setup.architecture == "small":
        return lr.LOTOS(0.5, 0.3, max_norm=1.0, clip_layers="Conv2d")
    return lr.LOTOS(0.05, 0.8, max_norm=1.0)


def clipped(setup: Training) -> Callback:
    return lr.SpectralClip(1.0, layers="Conv2d" if setup.architecture == "small" else None)


def adversarial(setup: Training) -> Callback:
    return lr.AdversarialTraining(setup.attack)


def adversarial_adp(setup: Training) -> Callback:
    return lr.ADP(setup.attack)


def trs(setup: Training) -> Callback:
    return lr.TRS(10, 1.2e-3, setup.eps)


def dverge(setup: Training) -> Callback:
    return lr.DVERGE(task_weight=0, start_epoch=setup.epochs // 3)


class Method(NamedTuple):
    callbacks: tuple[Callable[[Training], Callback], ...]
    combine: str = "probabilities"
    """As in its paper. Adversarial training is AdvEOAP's baseline, and follows that."""


METHODS = {
    "plain": Method(()),
    "clipped": Method((clipped,)),
    "LOTOS": Method((lotos,)),
    "ADP": Method((lambda setup: lr.ADP(),)),
    "GAL": Method((lambda setup: lr.GAL(task_weight=1 / setup.members),)),
    "PDD": Method((lambda setup: lr.PDD(0.01, task_weight=0),)),
    "TRS": Method((trs,)),
    "LOTOS+TRS": Method((lotos, trs)),
    "DVERGE": Method((dverge,)),
    "LOTOS+DVERGE": Method((lotos, dverge)),
    "AdvADP": Method((adversarial_adp,)),
    "AdvADP+IGAT": Method((adversarial_adp, lambda setup: lr.IGAT(setup.attack, start_epoch=setup.epochs // 2))),
    "adversarial": Method((adversarial,), "logits"),
    "LOTOS+adversarial": Method((lotos, adversarial), "logits"),
    "adversarial-each": Method((lambda setup: lr.AdvEOAP(setup.attack, 0, 0, task_weight=0),), "logits"),
    "AdvEOAP": Method((lambda setup: lr.AdvEOAP(setup.attack, task_weight=0),), "logits"),
}


@functools.cache
def data_of(setup: Training) -> data.FashionMNISTDataModule:
    return DATA[setup.data](augment=setup.augment)


def untrained(setup: Training, method: str, seed: int) -> EnsembleClassifier:
    """A seed gives every method the same first weights."""
    torch.manual_seed(seed)
    source = data_of(setup)
    members = [ARCHITECTURES[setup.architecture](source.num_classes, source.in_channels) for _ in range(setup.members)]
    for member in members:  # sizes the lazy layer
        member.eval()(source.val_dataloader().dataset[0][0][None])
    training = {"optimizer": setup.optimizer, "lr": setup.lr, "weight_decay": setup.weight_decay, "scheduler": "cosine"}
    return EnsembleClassifier(members, METHODS[method].combine, mean=source.mean, std=source.std, **training).train()


def training_batches(setup: Training, seed: int) -> DataLoader:
    """The order follows from the seed and the epoch, so that a resumed run sees the same."""
    whole = data_of(setup).train_dataloader().dataset
    images = Subset(whole, range(min(setup.images, len(whole))))
    return DataLoader(images, setup.batch_size, sampler=DistributedSampler(images, num_replicas=1, rank=0, seed=seed))


def trainer_for(setup: Training, method: str, device: str, *others: Callback, **settings: object) -> Trainer:
    callbacks = [build(setup) for build in METHODS[method].callbacks]
    where = {"accelerator": device, "devices": 1}
    return quiet_trainer(*callbacks, *others, max_epochs=setup.epochs, limit_val_batches=0, **where, **settings)


def folder_of(setup: Training) -> Path:
    return folder_for(setup, CACHE / "ensembles")


class SaveEachEpoch(Callback):
    def __init__(self, path: Path) -> None:
        self.path = path

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.save_checkpoint(unfinished := self.path.with_suffix(".part"))
        unfinished.replace(self.path)


def trained(setup: Training, method: str, seed: int, device: str) -> EnsembleClassifier:
    """It goes on from the last finished epoch."""
    module, path = untrained(setup, method, seed), folder_of(setup) / f"{method}-{seed}.ckpt"
    saved = torch.load(path, map_location="cpu", weights_only=True) if path.exists() else None
    if saved is not None and saved["epoch"] + 1 == setup.epochs:
        module.load_state_dict(saved["state_dict"])
    else:
        trainer = trainer_for(setup, method, device, SaveEachEpoch(path))
        trainer.fit(module, training_batches(setup, seed), ckpt_path=path if saved else None)
    return module.to(device).eval()
