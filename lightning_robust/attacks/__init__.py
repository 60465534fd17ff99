"""Attacks hold settings only. `attack(model, x, y)` returns adversarial inputs shaped like `x`."""

from lightning_robust.attacks._apgd import APGD
from lightning_robust.attacks._autoattack import AutoAttack
from lightning_robust.attacks._base import Attack
from lightning_robust.attacks._diagnostics.clever import clever_estimates
from lightning_robust.attacks._ensemble.member_attacks import DropOne, RandomMember, SummedLogits
from lightning_robust.attacks._ensemble.mora import MORA
from lightning_robust.attacks._fab import FAB
from lightning_robust.attacks._fgsm import FGSM
from lightning_robust.attacks._minimum_norm.minimum_norm import MinimumNorm
from lightning_robust.attacks._pgd import PGD
from lightning_robust.attacks._sea import SEA
from lightning_robust.attacks._square import Square
from lightning_robust.attacks._triage.triage import Triage
from lightning_robust.attacks._wrappers.bpda import BPDA
from lightning_robust.attacks._wrappers.eot import EOT
from lightning_robust.attacks._wrappers.torchattack import TorchAttack
from lightning_robust.attacks._wrappers.transfer import Transfer
from lightning_robust.attacks._wrappers.worst_case import WorstCase, WorstCaseResult

__all__ = [
    "APGD",
    "BPDA",
    "EOT",
    "FAB",
    "FGSM",
    "MORA",
    "PGD",
    "SEA",
    "Attack",
    "AutoAttack",
    "DropOne",
    "MinimumNorm",
    "RandomMember",
    "Square",
    "SummedLogits",
    "TorchAttack",
    "Transfer",
    "Triage",
    "WorstCase",
    "WorstCaseResult",
    "clever_estimates",
]
