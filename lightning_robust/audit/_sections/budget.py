"""The user's attacks in an audit: extra ones are held to its budget, and those that replace its own are not."""

from torch import Tensor

from lightning_robust.attacks import Attack
from lightning_robust.attacks.internal import (
    AttackFunction,
    AttackWrapper,
    Outcome,
    evaluation_attack,
    run_attack,
    threat_model_of,
    untargeted_attack,
)
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.core.threat.threat_model import ThreatModel


def in_space(attack: Attack | AttackFunction, space: InputSpace) -> Attack:
    """A ball with the default space takes the audit's, which says what the batches hold."""
    attack = evaluation_attack(attack, "An audit", counts_samples=False)
    own = threat_model_of(attack)
    return attack._replace(space=space) if own is not None and own.space == InputSpace() != space else attack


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
