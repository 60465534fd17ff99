"""The rows of the contract matrix. A new callback or metric joins every contract test by an entry here."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from lightning_robust.attacks import FGSM, PGD
from lightning_robust.callbacks import AdvEOAP, AdversarialTraining, RobustnessMonitor
from lightning_robust.callbacks._training import TrainingCallback
from lightning_robust.ensembles import adveoap_loss
from lightning_robust.metrics import AdversarialAccuracy, CleanAccuracy

ATTACK = PGD(eps=0.1, steps=2)
BOUND = 0.1


class AdversarialByHand:
    """eps rises over two epochs, and a quarter of each batch stays clean."""

    def loss(self, batch, batch_idx):
        x, y = batch
        strength = min(1.0, (self.current_epoch + (batch_idx + 1) / self.trainer.num_training_batches) / 2)
        attack = ATTACK.for_training(self.current_epoch, batch_idx, strength=strength)
        clean = len(x) // 4
        return super().loss((torch.cat([x[:clean], attack(self, x[clean:], y[clean:])]), y), batch_idx)


class AdvEOAPByHand:
    def loss(self, batch, batch_idx):
        x, y = batch
        attacks = [ATTACK.for_training(self.current_epoch, batch_idx, member=i) for i in range(len(self.nets))]
        adversarial = [attack(net, x, y) for attack, net in zip(attacks, self.nets, strict=True)]
        task_loss = 0.5 * super().loss(batch, batch_idx)
        logits = torch.stack([net(inputs) for net, inputs in zip(self.nets, adversarial, strict=True)])
        return task_loss + adveoap_loss(logits, y, logdet_weight=0.2, entropy_weight=2.0)


def clamp_weights(module):
    for parameter in module.parameters():
        parameter.detach().clamp_(-BOUND, BOUND)


class Clamp(TrainingCallback):
    """Holds the after-step mechanism to the contracts."""

    def _after_optimizer_step(self, pl_module, optimizer):
        clamp_weights(pl_module)


class ClampByHand:
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.register_step_post_hook(lambda *_: clamp_weights(self))
        return optimizer


class CallbackRow(NamedTuple):
    build: Callable[[], list]
    by_hand: tuple[type, ...]
    """Mixins that write the same method into the module."""


def adversarial_training():
    return AdversarialTraining(ATTACK, warmup_epochs=2, clean_share=0.25)


def adveoap():
    return AdvEOAP(ATTACK, logdet_weight=0.2, entropy_weight=2.0, task_weight=0.5)


def monitor():
    return RobustnessMonitor({name: build() for name, build in METRICS.items()})


CALLBACKS = {
    "AdversarialTraining": CallbackRow(lambda: [adversarial_training()], (AdversarialByHand,)),
    "AdvEOAP": CallbackRow(lambda: [adveoap()], (AdvEOAPByHand,)),
    "RobustnessMonitor": CallbackRow(lambda: [monitor()], ()),
    "stacked": CallbackRow(
        lambda: [adversarial_training(), Clamp(), adveoap(), monitor()], (ClampByHand, AdvEOAPByHand, AdversarialByHand)
    ),
}

ATTACKS = {
    "FGSM": lambda eps=0.1, **settings: FGSM(eps, **settings),
    "PGD": lambda eps=0.1, **settings: PGD(eps, steps=3, restarts=2, **settings),
    "PGD, every step": lambda eps=0.1, **settings: PGD(eps, steps=3, early_stop=False, **settings),
}

METRICS = {
    "clean": CleanAccuracy,
    # So short that the result depends on each sample's random start.
    "pgd": lambda: AdversarialAccuracy(PGD(eps=0.25, steps=2, step_size=0.06)),
}


def module_class(*bases):
    return type("Module", bases, {})
