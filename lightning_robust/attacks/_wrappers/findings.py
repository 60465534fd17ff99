"""The results of an attack and of those that follow it up, for each sample."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_robust.attacks._base import (
    Attack,
    Outcome,
    has_own_code,
)
from lightning_robust.attacks._checks import has_same_verdict
from lightning_robust.attacks._function import run_attack
from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._search_state import BestSoFar, outputs_to_choose_by
from lightning_robust.attacks._through_choices import ThroughChoice
from lightning_robust.attacks._wrappers.gradient_checks import has_more_to_lose, is_misled, least_loss
from lightning_robust.core.labels import main_classes
from lightning_robust.core.logits import is_invalid
from lightning_robust.core.probe.probed_model import LABELS_FOR_SCORES, ProbedModel
from lightning_robust.core.rows import on_rows
from lightning_robust.core.threat.feasible_set import FeasibleSet
from lightning_robust.core.threat.norms import NORMS
from lightning_robust.core.threat.threat_model import ThreatModel
from lightning_robust.tasks import Classification, Task

_LEAST_SHARE_OF_BUDGET = 0.9


class Findings:
    """What the first attack and those after it have found.

    Args:
        clean: The outputs on `x`, if they are known. They are not kept, since a segmenter's are large.
        offers_clean: `x` itself may be the most harmful input.

    Attributes:
        took_gradients: Whether the first attack did.
        stuck: The samples on which its gradient was dead or lowered the loss.
        unharmed: Those on which none of its iterates beat the clean input, if it compares them.
        undecided: Those that the first attack could not decide.
        by_black_box: Those that only Square broke.
    """

    def __init__(
        self,
        probed: ProbedModel,
        x: Tensor,
        y: Tensor,
        task: Task,
        first: Outcome,
        clean: Tensor | None,
        targeted: bool = False,
        ends_at_an_error: bool = True,
        offers_clean: bool = False,
    ) -> None:
        self._probed, self._x, self._y, self._ends_at_an_error = probed, x, y, ends_at_an_error
        objective = Objective.reading(y, probed, task, targeted)
        if has_same_verdict(task, Classification()):  # the attacks that follow then take the loss that is known to work
            objective = replace(objective, task=Classification())
        self._objective = replace(objective, y=main_classes(objective.y)) if objective.has_soft_labels else objective
        self.best, outputs = BestSoFar(x, self._objective), self._outputs_of(first)
        self.best.offer(self.best.everyone, first.inputs, outputs)
        if clean is None:
            clean = probed.logits(x) if offers_clean else self._clean_outputs(outputs)
        is_own = not (isinstance(task, Classification) or objective.has_built_in_search)
        if is_own and (objective.loss(clean).isnan() & ~is_invalid(clean)).any():
            raise ValueError(f"{type(task).__name__}.loss is NaN for some samples. Leave out those without a target.")
        if offers_clean and not probed.is_random:  # whose chance errors are not the attack's work
            self.best.offer(self.best.everyone, x, clean)
        self._was_broken, self._clean_merit = self._objective.is_reached(clean), self._objective.merit(clean)
        self._least_loss = None if objective.has_built_in_search else least_loss(self._objective, clean, probed.dtype)
        self.took_gradients = first.stuck is not None
        nobody = torch.zeros_like(self.best.is_reached)
        self.undecided = nobody if first.undecided is None else first.undecided
        self.by_black_box = nobody if first.by_black_box is None else first.by_black_box
        self.had_no_gradient = nobody if first.stuck is None else first.stuck
        self.stuck = self._is_stuck(first, outputs, self.best.everyone)
        kept_best = self.took_gradients and self._objective.has_built_in_search and probed.repeatable
        self.unharmed = self.is_flat & has_more_to_lose(self._objective, outputs) if kept_best else nobody

    @property
    def is_open(self) -> Tensor:
        """The samples that more attacks could still break."""
        if self._probed.is_random or not self._ends_at_an_error:  # any may be right on a random verdict's draw
            return torch.ones_like(self.best.is_reached)
        return ~self.best.is_reached & ~self._was_broken

    @property
    def is_flat(self) -> Tensor:
        """No attack has changed these samples' outputs for the worse."""
        return (self.best.merit <= self._clean_merit.to(self.best.merit)) & (not self._probed.is_random)

    def is_misled(self, threat: ThreatModel) -> Tensor | bool:
        """Where a search keeps its best iterate, no falling loss gives a misleading gradient away."""
        if not (self._objective.has_built_in_search and self._probed.repeatable):
            return False
        return is_misled(self._probed, self._x, self._objective, threat, self.best.merit)

    def in_doubt(self, threat: ThreatModel, attacks: list[Attack]) -> Tensor:
        """Samples that a user's loss may have misled, or on which a user's gradient attack left its budget unused."""
        has_own_loss = any(type(attack.task).loss is not type(self._objective.task).loss for attack in attacks)
        if has_own_loss or not (self.took_gradients and any(has_own_code(type(attack)) for attack in attacks)):
            return torch.full_like(self.stuck, has_own_loss)
        feasible = FeasibleSet.around(self._x, threat.eps, NORMS[threat.norm], threat.space)
        return feasible.size(feasible.offset_of(self.best.inputs)).squeeze(1) < _LEAST_SHARE_OF_BUDGET * feasible.eps

    def refuse_labels(self, stuck: Tensor) -> None:
        unmoved = stuck & self.is_open & self.is_flat
        if len(self._probed.rows_to_run(unmoved)) and (unmoved & self._probed.gives_labels(self._x)).any():
            raise ValueError(LABELS_FOR_SCORES)

    def verdict(self) -> tuple[Tensor, Tensor]:
        """The samples that survive, and those that only an attack broke."""
        broken = self.best.is_reached
        if not self._probed.repeatable:
            broken = self._objective.is_reached(self._probed.logits(self.best.inputs))
        return ~(broken | self._was_broken | self.undecided), broken & ~self._was_broken

    def add(self, attack: Attack, wanted: Tensor, seen_as: ProbedModel | None = None) -> Tensor:
        """Attack those of these samples that are open. Returns which of them this attack was stuck on."""
        wanted, attack = wanted & self.is_open, attack._replace(task=self._objective.task)
        if not len(index := self._probed.rows_to_run(wanted)):
            return wanted
        with on_rows(index):
            outcome = run_attack(attack, seen_as or self._probed, self._x[index], self._y[index])
            outputs = self._outputs_of(outcome if seen_as is None else outcome._replace(logits=None))
        self.best.offer(index, outcome.inputs, outputs, only=wanted[index])
        return wanted & wanted.index_put((index,), self._is_stuck(outcome, outputs, index))

    def add_options(self, threat: ThreatModel, seed: int) -> None:
        """Attack the open samples by way of each option of the model's hard choices."""
        if self._probed.makes_choices and not has_same_verdict(task := self._objective.task, Classification()):
            raise ValueError(
                f"The search through a canonicaliser's poses looks for a wrong class, and {type(task).__name__} calls "
                "other samples broken, so the result would be too good. Leave out task=, or use GroupAverage."
            )
        for option in self._probed.options(self._x):
            self.add(ThroughChoice(threat, option, seed, self._objective.targeted), self.is_open)

    def _outputs_of(self, outcome: Outcome) -> Tensor:
        return outputs_to_choose_by(self._probed, outcome.inputs) if outcome.logits is None else outcome.logits

    def _clean_outputs(self, attacked: Tensor) -> Tensor:
        """An attack can turn a wrong answer into a right one, but the clean input is in the ball too."""
        if not (self._probed.divisible and self._ends_at_an_error):
            return self._probed.logits(self._x)
        rows = (~self.best.is_reached).nonzero().squeeze(1)  # the others are broken either way
        return attacked.index_put((rows,), self._probed.logits(self._x[rows], rows)) if len(rows) else attacked

    def _is_stuck(self, outcome: Outcome, outputs: Tensor, index: Tensor) -> Tensor:
        if outcome.stuck is None:
            return torch.zeros_like(index, dtype=torch.bool)
        if not self._probed.repeatable:
            return outcome.stuck
        objective, stuck = self._objective[index], outcome.stuck
        if self._least_loss is not None:
            stuck = stuck | (objective.loss(outputs) < self._least_loss[index])
        return stuck & has_more_to_lose(objective, outputs)
