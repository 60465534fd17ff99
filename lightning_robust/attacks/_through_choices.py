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
from lightning_robust.attacks._losses import likeliest_rivals, margin
from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._pgd import PGD
from lightning_robust.core.labels import main_classes
from lightning_robust.core.probe.choices import Option
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.rows import on_rows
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

    eps: float

    def __init__(self, threat: ThreatModel, option: Option, seed: int) -> None:
        super().__init__(threat.eps, threat.norm, space=threat.space, seed=seed)
        self.option = option

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        classes = main_classes(Objective.reading(y, probed, self.task).y)
        forced, count = probed.with_fixed_choices(self.option), probed.num_classes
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
            run(PGD(**self._settings(_STEPS_ALONE, _OneGoal(goal, count)), early_stop=False), classes)
            before, after = _goals(clean, classes, count), _goals(outputs, classes, count)
            reach[:, goal] = (after - before)[:, goal].abs().clamp(min=1e-12)
            is_near = after[:, goal] >= (1 - _LEAST_SHARE_CLOSED) * before[:, goal].clamp(max=0)
            is_open &= is_near & (after <= 0).any(dim=1)
        for rivals in likeliest_rivals(outputs[:, :count], classes, _RIVALS):
            targets = torch.cat([torch.stack([classes, rivals], dim=1).to(reach), reach], dim=1)
            run(APGD(**self._settings(_STEPS_TOGETHER, _BothGoals(count))), targets)
            is_open &= (_goals(outputs, classes, count) <= 0).any(dim=1)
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


def _goals(outputs: Tensor, classes: Tensor, num_classes: int) -> Tensor:
    """The margin of a wrong class, and the option's least lead. The model is wrong where both are positive."""
    logits, leads = outputs[:, :num_classes], outputs[:, num_classes:]
    return torch.stack([margin(Objective(classes), logits), leads.amin(dim=1)], dim=1)


@dataclass
class _OneGoal(Task):
    goal: int
    num_classes: int

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return _goals(outputs, y, self.num_classes)[:, self.goal]


@dataclass
class _BothGoals(Task):
    """A target is a class, a rival, and how far the budget moves each goal, which makes their scales comparable."""

    num_classes: int

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        logits, leads = outputs[:, : self.num_classes], outputs[:, self.num_classes :]
        margins = margin(Objective(y[:, 0].long(), rivals=y[:, 1].long()), logits).unsqueeze(1)
        shares = torch.cat([margins / y[:, 2:3], leads / y[:, 3:]], dim=1)
        return -(-shares / _SOFTNESS).logsumexp(dim=1)  # a soft minimum, since steps stall at the kinks of a hard one

    def is_broken(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (_goals(outputs, y[:, 0].long(), self.num_classes) > 0).all(dim=1)
