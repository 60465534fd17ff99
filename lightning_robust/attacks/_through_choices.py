"""The attack on a model that makes a hard choice, as a canonicaliser does between the poses of an image.

An error may need another option to win, and the model to be wrong on that option. The softmax's gradient says little
about the second. So each option gets a search of its own, for each of these goals alone and then for both at once.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_robust.attacks._apgd import APGD
from lightning_robust.attacks._base import Attack, Outcome
from lightning_robust.attacks._losses import likeliest_rivals, margin, pick, unmasked
from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._pgd import PGD
from lightning_robust.core.labels import main_classes
from lightning_robust.core.logits import other_logits
from lightning_robust.core.probe.choices import Option
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.rows import on_rows
from lightning_robust.core.threat.per_feature import Radius
from lightning_robust.core.threat.threat_model import ThreatModel
from lightning_robust.tasks import Task

_STEPS_ALONE, _STEPS_TOGETHER = 10, 40
_STEPS_FACTOR_IN_L1 = 3
_RIVALS = 3
# Of the gap to a goal, by a short search for that goal alone. It is low since a lead over several options has kinks.
_LEAST_SHARE_CLOSED = 1 / 3
_SOFTNESS = 0.05
_MARGIN, _LEAD = 0, 1


class ThroughChoice(Attack):
    """Looks for errors by way of one `option`. The model itself has to judge what it returns."""

    eps: Radius

    def __init__(self, threat: ThreatModel, option: Option, seed: int, targeted: bool) -> None:
        super().__init__(threat.eps, threat.norm, targeted=targeted, space=threat.space, seed=seed)
        self.option = option

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        classes = main_classes(Objective.reading(y, probed, self.task).y)
        forced, count = probed.with_fixed_choices(self.option), probed.num_classes
        goals = _Goals(count, self.targeted)
        clean, inputs = forced.logits(x), x.clone()
        outputs, reach = clean.clone(), clean.new_ones(len(x), 2)
        is_open = torch.ones(len(x), dtype=torch.bool, device=x.device)

        def run(attack: Attack, targets: Tensor) -> None:
            if len(rows := probed.rows_to_run(is_open)):
                with on_rows(rows):
                    found = attack._search(forced, x[rows], targets[rows]).inputs
                    is_wanted, result = is_open[rows], forced.logits(found)
                inputs[rows[is_wanted]], outputs[rows[is_wanted]] = found[is_wanted], result[is_wanted]

        for goal in (_LEAD, _MARGIN):
            run(PGD(**self._settings(_STEPS_ALONE, _OneGoal(goals, goal)), early_stop=False), classes)
            before, after = goals(clean, classes), goals(outputs, classes)
            reach[:, goal] = (after - before)[:, goal].abs().clamp(min=1e-12)
            is_near = after[:, goal] >= (1 - _LEAST_SHARE_CLOSED) * before[:, goal].clamp(max=0)
            is_open &= is_near & (after <= 0).any(dim=1)
        for rivals in likeliest_rivals(outputs[:, :count], classes, 1 if self.targeted else _RIVALS):
            targets = torch.cat([torch.stack([classes, rivals], dim=1).to(reach), reach], dim=1)
            run(APGD(**self._settings(_STEPS_TOGETHER, _BothGoals(goals))), targets)
            is_open &= (goals(outputs, classes) <= 0).any(dim=1)
        return Outcome(inputs)

    def _settings(self, steps: int, task: Task) -> dict[str, Any]:
        steps *= _STEPS_FACTOR_IN_L1 if self.norm == "l1" else 1
        return {
            "eps": self.eps,
            "steps": steps,
            "norm": self.norm,
            "space": self.space,
            "seed": self.seed,
            "task": task,
        }


@dataclass
class _Goals:
    """The margin of a wrong class, or of the wanted one, and the option's least lead. Both have to be positive."""

    num_classes: int
    targeted: bool

    def __call__(self, outputs: Tensor, classes: Tensor) -> Tensor:
        logits, leads = outputs[:, : self.num_classes], outputs[:, self.num_classes :]
        against = margin(Objective(classes), logits)
        return torch.stack([-against if self.targeted else against, leads.amin(dim=1)], dim=1)


@dataclass
class _OneGoal(Task):
    goals: _Goals
    goal: int

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self.goals(outputs, y)[:, self.goal]


@dataclass
class _BothGoals(Task):
    """A target is a class, a rival, and how far the budget moves each goal, which makes their scales comparable."""

    goals: _Goals

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        logits, leads = unmasked(outputs[:, : self.goals.num_classes]), outputs[:, self.goals.num_classes :]
        classes, rivals = y[:, 0].long(), y[:, 1].long()
        own = pick(logits, classes).unsqueeze(1)
        margins = own - other_logits(logits, classes) if self.goals.targeted else pick(logits, rivals)[:, None] - own
        shares = torch.cat([margins / y[:, 2:3], leads / y[:, 3:]], dim=1)
        return -(-shares / _SOFTNESS).logsumexp(dim=1)  # a soft minimum, since steps stall at the kinks of a hard one

    def is_broken(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (self.goals(outputs, y[:, 0].long()) > 0).all(dim=1)
