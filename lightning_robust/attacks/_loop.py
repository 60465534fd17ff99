"""The one search loop. An attack gives it a step rule for each run, and it does the rest."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._oracle import GradientOracle
from lightning_robust.attacks._row_updates import update_rows
from lightning_robust.attacks._search_state import SearchState
from lightning_robust.core.logits import warn_if_invalid
from lightning_robust.core.progress import progress_of_part, report_progress
from lightning_robust.core.threat.feasible_set import FeasibleSet

# On a CPU, a run takes about this many bytes of inputs at a time. Its arithmetic then stays in the cache.
_GROUP_BYTES = 2 * 2**20
# Off the CPU, finding the samples that are done means waiting for the device. Until then they take idle steps.
_STEPS_BETWEEN_DROPS = 4


class ActiveSamples(SimpleNamespace):
    """What a run knows of the samples that it still works on. Every attribute is `None` or has a row for each.

    A step rule adds what it needs, and the loop drops the rows of samples that are done.
    """

    index: Tensor
    feasible: FeasibleSet
    delta: Tensor
    """The current perturbation."""
    outputs: Tensor | None

    def keep(self, mask: Tensor) -> bool:
        """Drop the other samples, and say whether any is left."""
        if len(rows := mask.nonzero().squeeze(1)) < len(mask):
            self.take(rows)
        return len(self.index) > 0

    def take(self, rows: Tensor) -> None:
        """Go on with these rows, which ascend and may repeat."""
        vars(self).update({name: values[rows] for name, values in vars(self).items() if values is not None})


class StepRule(ABC):
    """How one run moves. It keeps whatever belongs to a sample in `active`."""

    steps: int
    keeps_best = False
    """Every iterate is a candidate for the result. Otherwise the last one is, and any that reaches the objective."""
    rows_per_sample = 1
    """The most that `start` makes, to try several things at once."""

    def select(self, index: Tensor, state: SearchState) -> Tensor:
        """Which of these active samples the run is for."""
        return index

    @abstractmethod
    def start(self, active: ActiveSamples) -> None:
        """Set the first `active.delta`."""

    @abstractmethod
    def evaluate(self, active: ActiveSamples, inputs: Tensor) -> Tensor | None:
        """Make the pass at the current iterate, and return the model's outputs if it gives any."""

    @abstractmethod
    def step(self, active: ActiveSamples, number: int) -> None:
        """Set the next `active.delta`. Left as it is after the last pass, it needs no further one."""

    def is_feasible(self, active: ActiveSamples) -> Tensor | None:
        """For a rule that may leave the ball before its last step: which iterates are inside."""
        return None


@dataclass
class AscentRule(StepRule):
    """Follows the objective's gradient from a random start, or from the input if there is no `seed`."""

    oracle: GradientOracle
    objective: Objective
    steps: int
    seed: int | None

    def start(self, active: ActiveSamples) -> None:
        active.objective, active.previous = self.objective[active.index], None
        active.delta = active.feasible.centre() if self.seed is None else active.feasible.random_start(self.seed)

    def evaluate(self, active: ActiveSamples, inputs: Tensor) -> Tensor:
        outputs, active.gradient = self.oracle.logits_and_gradient(inputs, active.objective, active.index)
        return outputs


def search(feasible: FeasibleSet, rules: Sequence[StepRule], state: SearchState) -> Tensor | None:
    """Make a run for each rule, with the results in `state.best`. Returns the model's outputs on those, if known."""

    def run(number: int, rule: StepRule, index: Tensor) -> None:
        groups = _in_groups(rule.select(index, state), rule, feasible.x, state.oracle.probed.divisible)
        for part, group in enumerate(groups):
            state.oracle.begin_run(number)
            with progress_of_part(part, len(groups)):
                run_group(rule, group)

    def run_group(rule: StepRule, index: Tensor) -> None:
        active = ActiveSamples(index=index, feasible=feasible if len(index) == len(feasible.x) else feasible[index])
        if (last := _take_steps(rule, active, None if state.is_noisy else state)) is None:
            return
        if len(rules) > 1 or (rule.keeps_best and not state.is_noisy):
            state.offer_last(active.index, last, active.outputs, may_repeat=rule.rows_per_sample > 1)
        else:  # with nothing to compare it to, the last iterate needs no pass
            update_rows(~state.best.is_reached[active.index], (state.best.inputs, last), at=active.index)

    runs = [partial(run, number, rule) for number, rule in enumerate(rules)]
    state.run_all(runs)
    if not (state.stops_early and state.oracle.was_sped_up):
        return None
    # The fast path only steers. Where the user's model does not confirm an error, the search is made again on it.
    outputs = state.oracle.probed.logits(state.best.inputs)
    disputed = (state.best.is_reached & ~state.objective.is_reached(outputs)).nonzero().squeeze(1)
    if not len(disputed):
        return outputs
    state.oracle.use_plain_path()
    state.best.forget(disputed)
    state.run_all(runs, among=disputed)
    return None


def _in_groups(index: Tensor, rule: StepRule, x: Tensor, may_split: bool) -> Sequence[Tensor]:
    """Off the CPU, passes are not chunked, so a group has no more rows than the batch."""
    if not (may_split and len(index)):
        return [index] if len(index) else []
    rows = _GROUP_BYTES // max(x[0].nbytes, 1) if x.is_cpu else len(x)
    return index.tensor_split(math.ceil(len(index) / max(rows // rule.rows_per_sample, 1)))


def last_iterate(feasible: FeasibleSet, rule: StepRule) -> Tensor:
    """One run of every step, for a search that has no verdict to give."""
    active = ActiveSamples(index=torch.arange(len(feasible.x), device=feasible.x.device), feasible=feasible)
    last = _take_steps(rule, active, None)
    assert last is not None
    return last


def _take_steps(rule: StepRule, active: ActiveSamples, state: SearchState | None) -> Tensor | None:
    """The last inputs of the samples that are still active, if any are. `state` is offered the iterates on the way."""
    state = state if state is not None and (state.stops_early or rule.keeps_best) else None
    active.outputs = None  # Square with one query takes no step
    rule.start(active)
    for number in range(rule.steps):
        is_candidate = state is not None or rule.keeps_best
        inputs = active.feasible.inputs(active.delta) if is_candidate else active.feasible.rough_inputs(active.delta)
        active.outputs = outputs = rule.evaluate(active, inputs)
        if outputs is not None:
            warn_if_invalid(outputs, None if state is None else state.rows_that_count(active.index))
        if state is not None and outputs is not None:
            only = rule.is_feasible(active)
            if not rule.keeps_best:
                is_reached = state.objective[active.index].is_reached(outputs)
                only = is_reached if only is None else only & is_reached
            may_be_taken = state.offer(active.index, inputs, outputs, only, may_repeat=rule.rows_per_sample > 1)
            drops_now = may_be_taken if inputs.is_cpu else (number + 1) % _STEPS_BETWEEN_DROPS == 0
            if state.stops_early and drops_now and not active.keep(state.is_active(active.index)):
                return None
        evaluated = active.delta
        del outputs  # a segmenter's are as large as all that the next pass needs
        rule.step(active, number)
        if active.delta is not evaluated or not is_candidate:
            active.outputs = None
        report_progress((number + 1) / rule.steps)
    return active.feasible.inputs(active.delta)
