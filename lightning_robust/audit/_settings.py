"""What an audit was asked for, and the budgets of its presets."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lightning_robust.attacks import PGD, Attack
from lightning_robust.attacks.internal import threat_model_of
from lightning_robust.core.threat.per_feature import Radius
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.core.threat.threat_model import ThreatModel
from lightning_robust.geometric import Affine, BoxSearch, Search, Transform
from lightning_robust.symmetry import Group
from lightning_robust.tasks import Classification, Task

LabelSource = Literal["given", "named", "predicted"]
"""The data's own numbers; those of the model's classes that have its names; or the model's own answers."""
OPTIONAL_SECTIONS = ("curve", "masking", "equivariance", "geometric", "transfer", "diversity")
EXTRA = "Extra: "
_L1_STEPS = 100  # each moves few pixels


class Preset(NamedTuple):
    pgd_steps: int
    steps: int
    """Of each run of AutoAttack and of MORA, and of APGD beyond classification."""
    targets: int
    """Of MORA."""
    runs_autoattack: bool
    masking_queries: int
    radii: tuple[float, ...]
    """As multiples of eps."""
    transform: Transform
    search: Search
    sea_steps: int = 20
    restarts: int = 1
    """Of APGD, for regression and for several labels."""


PRESETS = {
    "quick": Preset(20, 20, 2, False, 100, (0, 0.5, 1, 2), Affine(degrees=10), BoxSearch(1000)),
    "thorough": Preset(
        pgd_steps=50,
        steps=100,
        targets=9,
        runs_autoattack=True,
        masking_queries=1000,
        radii=(0, 0.25, 0.5, 0.75, 1, 1.5, 2, 4),
        transform=Affine(20, scale=0.1, translate=0.05),
        search=BoxSearch(),
        sea_steps=300,
        restarts=5,
    ),
}


@dataclass(frozen=True)
class Settings:
    """All that decides a sample's outcomes, besides the model."""

    eps: Radius
    norm: str
    preset: str
    space: InputSpace
    seed: int
    attacks: dict[str, Attack] | None
    """The user's, in place of the preset's."""
    extra_attacks: dict[str, Attack]
    group: Group | None
    transform: Transform | None
    search: Search | None
    members: str | None
    skip: list[str]
    examples: int
    keep_adversarial: bool
    labels: LabelSource
    task: Task = field(default_factory=Classification)
    """Once it is known."""
    budget: Preset = field(init=False)
    """A field, so that progress is not resumed once the preset's name stands for something else."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "budget", PRESETS[self.preset])

    @property
    def threat(self) -> ThreatModel:
        return ThreatModel(self.eps, self.norm, self.space)

    @property
    def named_extras(self) -> dict[str, Attack]:
        """By their names in a report."""
        return {f"{EXTRA}{name}": attack for name, attack in self.extra_attacks.items()}

    @property
    def has_own_threat(self) -> bool:
        """Whether any of the user's attacks searches something else than the audit's ball, or does not say what."""
        threats = map(threat_model_of, (self.attacks or {}).values())
        return not all(own is not None and own.contains(self.threat) and self.threat.contains(own) for own in threats)

    def steps_in_its_norm(self, steps: int) -> int:
        return max(steps, _L1_STEPS) if self.norm == "l1" else steps

    def pgd(self) -> PGD:
        steps = self.steps_in_its_norm(self.budget.pgd_steps)
        return PGD(self.eps, steps, None, self.norm, space=self.space, seed=self.seed)
