"""Attacks hold settings only. `attack(model, x, y)` returns adversarial inputs shaped like `x`."""

from lightning_robust.attacks._base import Attack
from lightning_robust.attacks._clever import clever_estimates
from lightning_robust.attacks._fgsm import FGSM
from lightning_robust.attacks._pgd import PGD
from lightning_robust.attacks._transfer import Transfer

__all__ = ["FGSM", "PGD", "Attack", "Transfer", "clever_estimates"]
