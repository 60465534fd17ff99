"""The runs of a stage: descent on the margins of many leads at once."""

import math
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from lightning_robust.attacks._loop import ActiveSamples, AscentRule, StepRule
from lightning_robust.attacks._objective import Objective, Surrogate
from lightning_robust.attacks._oracle import GradientOracle
from lightning_robust.attacks._search_state import SearchState
from lightning_robust.attacks._triage.leads import Leads
from lightning_robust.attacks._triage.schedule import Stage
from lightning_robust.core.probe.straight_through import with_gradient_of
from lightning_robust.core.threat.norms import unit_length

_BLURRED_SHARE_OF_RUN = 0.6


@dataclass
class StageRuns:
    """Makes the step rules of one stage. Each sample has a slot for each of the stage's ranks.

    Attributes:
        detour: The loss for a stage that takes one, if the model has any.
        budget: If the stage opens a round, the passes that each sample gets for it.
        columns: `(B, slots)`: the lead in each slot.
    """

    oracle: GradientOracle
    detour: Surrogate | None
    objective: Objective
    leads: Leads
    stage: Stage
    seed: int
    budget: int | None
    columns: Tensor = field(init=False)
    is_wanted: Tensor = field(init=False)

    def rules(self) -> list[StepRule]:
        """One for all slots. A model that is not divisible gets no more rows at once than the batch has."""
        slots = range(len(self._ranks))
        parts = [slots] if self.oracle.probed.divisible else [range(slot, slot + 1) for slot in slots]
        return [_Descent(self, part) for part in parts if part]

    def fill_slots(self, is_broken: Tensor) -> None:
        leads, stage, shares = self.leads, self.stage, self.leads.shares()
        if self.budget is not None:
            leads.passes_left.fill_(self.budget)
        order = (torch.zeros_like(shares) if stage.by_likelihood else shares).argsort(dim=1, stable=True)
        self.columns = order[:, self._ranks.start : self._ranks.stop]
        # Without an early stop, a broken sample still gets the runs that all get.
        if stage.by_likelihood:
            shares = shares.amin(dim=1, keepdim=True).expand_as(shares)
        is_near = shares.masked_fill(is_broken.unsqueeze(1), 1).gather(1, self.columns) < stage.below
        self.is_wanted = is_near & (is_near.cumsum(dim=1) * stage.passes <= leads.passes_left.unsqueeze(1))
        leads.passes_left -= self.is_wanted.sum(dim=1) * stage.passes

    @property
    def _ranks(self) -> range:
        return range(self.stage.ranks.start, min(self.stage.ranks.stop, self.leads.classes.shape[1]))


class _Descent(StepRule):
    def __init__(self, runs: StageRuns, slots: range) -> None:
        self._runs, self._stage, self._leads, self._slots = runs, runs.stage, runs.leads, slots
        self.steps, self.rows_per_sample = runs.stage.steps + 1, len(slots)  # the last iterate needs no gradient

    def select(self, index: Tensor, state: SearchState) -> Tensor:
        if self._slots.start == 0:
            self._runs.fill_slots(state.best.is_reached)
        self.keeps_best = not state.stops_early
        self._is_wanted = self._runs.is_wanted[:, self._slots.start : self._slots.stop]
        return state.oracle.probed.samples_to_run(index, self._is_wanted[index].any(dim=1))

    def start(self, active: ActiveSamples) -> None:
        is_wanted = self._is_wanted[active.index]
        rows, slots = torch.arange(len(is_wanted), device=is_wanted.device), torch.zeros_like(active.index)
        if self.rows_per_sample > 1:
            rows, slots = (is_wanted | ~is_wanted.any(dim=1, keepdim=True)).nonzero().unbind(dim=1)
            active.take(rows)
        # A row that only keeps the batch whole, or the ranks in step, stays at the input.
        active.moves = is_wanted[rows, slots].unsqueeze(1).to(active.feasible.lower)
        slots = slots + self._slots.start
        active.column = self._runs.columns[active.index, slots]
        lead = active.index, active.column
        active.objective = self._runs.objective[active.index].towards(self._leads.classes[lead])
        if self._stage.takes_detour and self._runs.detour is not None:
            active.objective = active.objective.with_surrogate(
                partial(_steered_by, self._runs.detour, self._runs.objective), active.objective.rivals
            )
        if self._stage.start == "random":
            first = active.feasible.far_point(slots.unsqueeze(1) + self._runs.seed, self._stage.reach)
        else:
            first = self._leads.points[lead] if self._stage.start == "best" else active.feasible.centre()
        active.delta = active.best_delta = first.mul_(active.moves)
        active.best_margin, active.direction, self._progress = torch.full_like(first[:, 0], math.inf), None, 0.0

    def evaluate(self, active: ActiveSamples, inputs: Tensor) -> Tensor:
        oracle, blur = self._runs.oracle, self._stage.blur * max(1 - self._progress / _BLURRED_SHARE_OF_RUN, 0)
        if self._progress < 1:
            outputs, loss, active.gradient = oracle.loss_and_gradient(inputs, active.objective, active.index, blur)
        else:
            outputs, loss = oracle.logits_and_loss(inputs, active.objective, active.index)
        active.margin = -loss.to(active.best_margin)
        return outputs

    def is_feasible(self, active: ActiveSamples) -> Tensor | None:
        return torch.zeros_like(active.index, dtype=torch.bool) if self._is_outside else None

    @property
    def _is_outside(self) -> bool:
        return self._stage.reach > 1 and not self._progress

    def step(self, active: ActiveSamples, number: int) -> None:
        stage = self._stage
        if self._is_outside:
            active.delta = active.best_delta = active.feasible.project(active.delta)
            active.margin = active.best_margin
        if number == 0 and stage.start == "input":
            self._leads.clean_margins[active.index, active.column] = active.margin
        is_better = (active.margin < active.best_margin).unsqueeze(1).to(active.delta)
        active.best_delta = torch.lerp(active.best_delta, active.delta, is_better)  # much faster than where
        active.best_margin = torch.fmin(active.best_margin, active.margin)
        if number == stage.steps:
            self._leads.note(active.index, active.column, active.best_margin, active.best_delta)
            return
        unit = unit_length(active.feasible.free.of(active.gradient).to(active.delta), 2)
        active.direction = unit if active.direction is None else unit.add_(active.direction, alpha=stage.momentum)
        length = stage.length * active.feasible.eps * _cosine(self._progress)
        active.delta = active.feasible.step(active.delta, active.direction, length * active.moves)
        active.gradient, self._progress = None, (number + 1) / stage.steps


class Deepening(AscentRule):
    """Raises the task's own loss from each sample's best input, where a first error is not enough."""

    keeps_best = True

    def select(self, index: Tensor, state: SearchState) -> Tensor:
        self._best = state.best
        return index

    def start(self, active: ActiveSamples) -> None:
        super().start(active)
        active.delta = active.feasible.project(active.feasible.offset_of(self._best.inputs[active.index]))

    def step(self, active: ActiveSamples, number: int) -> None:
        length = active.feasible.eps / 2 * _cosine(number / self.steps)
        active.delta = active.feasible.step(active.delta, active.gradient, length)


def _steered_by(detour: Surrogate, aim: Objective, objective: Objective, logits: Tensor) -> Tensor:
    """The value is still the margin, so that runs compare."""
    assert aim.surrogate is not None
    return with_gradient_of(aim.surrogate(objective, logits).detach(), detour(objective, logits))


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
