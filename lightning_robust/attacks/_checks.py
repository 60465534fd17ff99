"""Checks of the attack that a metric or a callback is given, above all for settings that would flatter a model."""

import math

from torch import Tensor

from lightning_robust.attacks._base import Attack, AttackFunction, check_inputs, nested_attacks, threat_models_of
from lightning_robust.attacks._function import as_attack
from lightning_robust.core.speculation import Speculation, rarely
from lightning_robust.core.threat.free_entries import free_entries
from lightning_robust.core.threat.per_feature import PerFeature, largest
from lightning_robust.core.threat.space import are_whole
from lightning_robust.core.threat.threat_model import ThreatModel
from lightning_robust.tasks import Classification, Task
from lightning_robust.tasks.internal import gives_verdicts

_WHITES = (255, 256, 1023, 4095, 65535)


def untargeted_attack(attack: Attack | AttackFunction, user: str) -> Attack:
    """Check the `attack` argument of a callback or metric, which will call it with the true labels."""
    checked = as_attack(attack, user)
    if getattr(attack, "targeted", False):
        raise ValueError(
            f"{user} passes the true labels to its attack, and a targeted attack would move inputs towards them. "
            "Use targeted=False."
        )
    for part in nested_attacks(checked):
        if part._seeks_nearest_error:
            raise ValueError(
                f"{user} needs an attack with a radius, and {type(part).__name__} goes as far as it must to find an "
                "error. Use Triage(eps) to evaluate and PGD(eps) to train, or AdversarialDistance to measure distances."
            )
    return checked


def evaluation_attack(attack: Attack | AttackFunction, user: str, counts_samples: bool = True) -> Attack:
    """Check the `attack` argument of a metric."""
    checked = untargeted_attack(attack, user)
    if counts_samples:
        require_verdicts(checked, user)
    for part in nested_attacks(checked):
        part._check_reach(math.inf)
    return checked


def require_verdicts(attack: Attack, user: str) -> None:
    if not gives_verdicts(task := attack.task):
        raise ValueError(
            f"{user} counts the samples that are not broken, and {type(task).__name__} never calls one broken. Use "
            "UnderAttack(metric, attack), with a metric of torchmetrics such as JaccardIndex or MeanAbsoluteError."
        )


def require_misclassification(attack: Attack, user: str) -> Attack:
    """For a user that counts wrong classes, whatever the attack would stop at."""
    if not has_same_verdict(attack.task, Classification()):
        raise ValueError(
            f"{user} counts misclassified samples, and the attack's task {attack.task!r} calls others broken. "
            "Leave out task=, or use AdversarialAccuracy or UnderAttack."
        )
    return attack


def has_same_verdict(task: Task, other: Task) -> bool:
    are_twins = type(task) is type(other) and repr(task) == repr(other)  # a config builds one for each attack
    return are_twins or type(task).is_broken is type(other).is_broken is Classification.is_broken


def check_for_evaluation(attack: Attack, x: Tensor) -> None:
    def check() -> None:
        check_inputs(attack, x)
        for part in nested_attacks(attack):
            part._check_reach(free_entries(part.eps, part.space, x).size)
        for threat in threat_models_of(attack):
            if threat is not None:
                threat.refuse_if_lost_in_rounding(x)
                refuse_radius_within_one_level(threat, x)

    Speculation().run(check)


def refuse_radius_within_one_level(threat: ThreatModel, x: Tensor, name: str = "eps") -> None:
    """As for `eps=8 / 255` on pixels from 0 to 255. Other whole numbers may well be moved by less than 1."""
    if not 0 < largest(threat.eps) < (0.5 if threat.norm == "linf" else 1):
        return
    if threat.space._has_bounds_per_feature or (x.ndim < 3 and isinstance(threat.eps, PerFeature)):  # a table
        return
    bounds = threat.space.bounds and threat.space._limits
    if x.ndim < 3 if bounds is None else bounds[0] != 0 or bounds[1] not in _WHITES:
        return
    white, (darkest, brightest) = 255 if bounds is None else bounds[1], threat.space._span(x)
    # Without bounds, only the values say that these are bytes.
    is_in_range = (darkest > -0.5) & (brightest > (127 if bounds is None else 1)) & (brightest < white + 0.5)
    if rarely(is_in_range) and all(map(are_whole, threat.space._pixels_by_slab(x))):
        raise ValueError(
            f"{name}={threat.eps:.4g} is less than one grey level, and the inputs are whole numbers up to {white:g}. "
            f"{name} is in the units of the pixels: did you mean {name}={threat.eps * white:.4g}?"
        )
