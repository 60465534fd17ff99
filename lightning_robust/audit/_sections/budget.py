"""The user's attacks in an audit: extra ones are held to its budget, and those that replace its own are not."""

import copy
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from lightning_robust.attacks import Attack, WorstCase
from lightning_robust.attacks.internal import (
    AttackFunction,
    AttackWrapper,
    Outcome,
    evaluation_attack,
    nested_attacks,
    run_attack,
    threat_model_of,
    untargeted_attack,
)
from lightning_robust.core.discovery.batch_view import spaces_in
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.core.threat.threat_model import ThreatModel
from lightning_robust.geometric import GeometricAttack


def replacing_attacks(named: Mapping[str, Attack | AttackFunction], space: InputSpace) -> dict[str, Attack]:
    if not named:
        raise ValueError("attacks is empty, and without an attack every sample would pass for robust. Leave it out.")
    checked = {name: evaluation_attack(attack, "An audit", counts_samples=False) for name, attack in named.items()}
    return {name: in_space(attack, space) for name, attack in checked.items()}


def in_space(attack: Attack, space: InputSpace) -> Attack:
    """An attack with the default space takes the audit's, which says what the batches hold."""
    if isinstance(attack, WorstCase):
        series = copy.copy(attack)
        series.attacks = {name: in_space(part, space) for name, part in attack.attacks.items()}
        return series
    if isinstance(attack, AttackWrapper) and any(isinstance(part, WorstCase) for part in nested_attacks(attack)):
        wrapper = copy.copy(attack)
        wrapper.attack = in_space(attack.attack, space)
        return wrapper
    if space == InputSpace() or set(spaces_in(attack)) != {InputSpace()}:
        return attack
    return attack._replace(space=replace(space, mask=None) if isinstance(attack, GeometricAttack) else space)


class WithinBudget(AttackWrapper):
    """Refuses an attack whose settings, or whose results, are outside the ball."""

    def __init__(self, attack: Attack | AttackFunction, name: str, budget: ThreatModel) -> None:
        super().__init__(untargeted_attack(attack, "An audit"), None, None)
        self._name, self._budget = name, budget
        own = threat_model_of(self.attack)
        if own is not None and not budget.contains(own):
            raise ValueError(
                f"The extra attack {name!r} leaves the audit's ball. Give it the same eps, norm and space."
            )

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        outcome = run_attack(self._seeded(), probed, x, y)
        if (fault := self._budget.overstep(x, outcome.inputs)) is not None:
            raise ValueError(
                f"The extra attack {self._name!r} {fault}. Keep its results within the audit's budget, in pixel units: "
                f"{self._budget}."
            )
        return outcome

    def __repr__(self) -> str:
        return repr(self.attack)
