"""The bookkeeping of a search: each sample's best input so far, and which samples still need work."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._oracle import GradientOracle
from lightning_robust.attacks._row_updates import best_row_of_group, update_rows
from lightning_robust.core.guard import evaluation_guard, seed_global_generators
from lightning_robust.core.logits import warn_if_invalid
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.progress import progress_of_part
from lightning_robust.core.speculation import can_skip

_PASSES_TO_CHOOSE_BY = 32


class BestSoFar:
    """For each sample, the input of the highest loss among those that reach the objective, or else among all.

    With `keeps_first`, the first input that reaches it is final. Otherwise soft labels go by their loss alone.
    """

    def __init__(self, x: Tensor, objective: Objective, keeps_first: bool = False) -> None:
        self._objective, self._keeps_first = objective, keeps_first
        self.inputs = x.clone()
        self.everyone = torch.arange(len(x), device=x.device)
        self.is_reached = torch.zeros_like(self.everyone, dtype=torch.bool)
        self.merit = torch.full_like(self.everyone, -math.inf, dtype=torch.promote_types(x.dtype, torch.float32))

    def offer(
        self, index: Tensor, inputs: Tensor, outputs: Tensor, only: Tensor | None = None, may_repeat: bool = False
    ) -> Tensor:
        """Offer these inputs, or `only` those in a mask. Returns for each row whether its sample took one."""
        objective, was_reached = self._objective[index], self.is_reached[index]
        is_reached, merit = objective.is_reached(outputs), objective.merit(outputs).to(self.merit)
        better = merit > self.merit[index]
        if self._keeps_first:
            better = (better | is_reached) & ~was_reached
        elif not objective.has_soft_labels:
            better = torch.where(is_reached == was_reached, better, is_reached)
        better = better if only is None else better & only
        source = best_row_of_group(index, 2 * better + is_reached, merit) if may_repeat else None
        better = better if source is None else better[source]
        pairs = (self.inputs, inputs), (self.is_reached, is_reached), (self.merit, merit)
        update_rows(better, *pairs, at=index, source=source)
        return better

    def forget(self, samples: Tensor) -> None:
        self.is_reached[samples], self.merit[samples] = False, -math.inf


class SearchState:
    """The state of a search in several runs, each on the samples that have survived the earlier ones.

    Attributes:
        is_noisy: The model or its inputs are random, so the best-looking step of a run is just the luckiest, and one
            error is no reason to stop. Only each run's last input counts, and is judged on the mean of many passes.
        stops_early: A sample is done once the objective is reached on it. The clean input is tried first.
        found_in: The number of the run that found each sample's best input, or -1 for the clean input.
    """

    def __init__(self, oracle: GradientOracle, x: Tensor, objective: Objective, early_stop: bool) -> None:
        self.oracle, self.objective, self._x = oracle, objective, x
        self.is_noisy = not oracle.probed.repeatable or oracle.probed.gradient_transform.inputs is not None
        self.stops_early = early_stop and not self.is_noisy
        self.best = BestSoFar(x, objective, keeps_first=self.stops_early)
        self.found_in, self._run = torch.full_like(self.best.everyone, -1), -1
        self._may_have_finished = False

    def run_all(self, runs: Sequence[Callable[[Tensor], object]], among: Tensor | None = None) -> None:
        """Call each run in turn with the indices of the active samples, of all or `among` these."""
        index, x = (self.best.everyone, self._x) if among is None else (among, self._x[among])
        if self.stops_early:
            self._run = -1
            warn_if_invalid(outputs := self.oracle.logits(x, among))
            is_ranked = self.objective.has_built_in_search
            self.offer(index, x, outputs, only=None if is_ranked else self.objective[index].is_reached(outputs))
        for self._run, run in enumerate(runs):
            if self._may_have_finished:
                index, self._may_have_finished = index[self.is_active(index)], False
            if not len(index):
                break
            with progress_of_part(self._run, len(runs)):
                run(index)

    def offer(
        self, index: Tensor, inputs: Tensor, outputs: Tensor, only: Tensor | None = None, may_repeat: bool = False
    ) -> bool:
        """Inputs that are within the budget, or `only` those in a mask. With `may_repeat`, several for one sample.

        Returns whether any may have been taken.
        """
        if only is not None and can_skip(only):
            return False
        if can_skip(taken := self.best.offer(index, inputs, outputs, only, may_repeat)):
            return False
        self.found_in[index] = self.found_in[index].masked_fill_(taken, self._run)
        self._may_have_finished = self.stops_early
        return True

    def offer_last(
        self, index: Tensor, inputs: Tensor, outputs: Tensor | None = None, may_repeat: bool = False
    ) -> None:
        """The result of a run, with the model's own outputs if they are known."""
        if self.is_noisy:
            outputs = outputs_to_choose_by(self.oracle.probed, inputs)
        elif outputs is None:
            outputs = self.oracle.logits(inputs, index)
        warn_if_invalid(outputs, self.rows_that_count(index))
        self.offer(index, inputs, outputs, may_repeat=may_repeat)

    def rows_that_count(self, index: Tensor) -> Tensor | None:
        """Off the CPU, samples that are done take some more steps. `None` stands for all."""
        return self.is_active(index) if self.stops_early and not index.is_cpu else None

    def is_active(self, index: Tensor) -> Tensor:
        """A sharded model keeps one sample active to the end, so that every rank makes the same passes."""
        if not self.stops_early:
            return torch.ones_like(index, dtype=torch.bool)
        active = ~self.best.is_reached[index]
        if not self.oracle.probed.divisible:
            active[:1] |= ~active.any()
        return active


def outputs_to_choose_by(probed: ProbedModel, inputs: Tensor) -> Tensor:
    """Choosing by the verdict of a random model would count its chance errors as the attack's work."""
    transform = probed.gradient_transform
    if not probed.is_random and transform.inputs is None:
        return probed.logits(inputs)
    averaged = probed.with_gradient_transform(samples=max(transform.samples, _PASSES_TO_CHOOSE_BY))
    with evaluation_guard(None, inputs):
        seed_global_generators(0, inputs.device)  # the same draws for every candidate, so that chance hardly decides
        return GradientOracle(averaged).logits(inputs)
