"""Whether a sample's gradient predicts how its margin changes."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_robust.attacks._loop import ActiveSamples, StepRule
from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._oracle import GradientOracle
from lightning_robust.attacks._search_state import SearchState
from lightning_robust.core.labels import main_classes
from lightning_robust.core.precision import without_tf32
from lightning_robust.core.threat.noise import derive_seed

# Kinks spoil the prediction of long moves, and rounding that of short ones. A wrong gradient spoils both.
_SHARES_OF_WAY = (1 / 4, 1 / 256)
_MOVES_OF_EACH_LENGTH = 6
_MOST_RELATIVE_ERROR = 0.15
_LEAST_SHARE_OF_PREDICTED_GAIN = 0.1
CHECKS = 2
"""A sample has to fail at so many points, since one may lie at a kink."""

Gains = Callable[[Tensor], tuple[Tensor, Tensor]]


class GradientCheck(StepRule):
    """Takes the true gradient at a random point, and tries it on moves towards other random points.

    Along the gradient itself, one that leaves out a part of the model would look right. A sample also fails if the
    search has gained next to nothing of what the gradient predicts, as when that is dead or shattered.

    Args:
        gains: For some samples: a wrong class, and how much of the margin to it a search has gained in the ball.
        suspects: The samples to check. It clears those that pass.
    """

    steps = 1 + len(_SHARES_OF_WAY) * _MOVES_OF_EACH_LENGTH

    def __init__(self, oracle: GradientOracle, objective: Objective, gains: Gains, seed: int, suspects: Tensor) -> None:
        self._oracle, self._objective, self._gains, self._seed = oracle, objective, gains, seed
        self._suspects = suspects

    def select(self, index: Tensor, state: SearchState) -> Tensor:
        return self._oracle.probed.samples_to_run(index, self._suspects[index])

    def start(self, active: ActiveSamples) -> None:
        rivals, active.gain = self._gains(active.index)
        active.objective = self._objective[active.index].towards(rivals)
        active.delta = active.origin = active.feasible.random_start(self._seed)
        active.errors, active.changes = active.delta.new_zeros(2, len(active.index), len(_SHARES_OF_WAY))
        active.gradient = None

    def evaluate(self, active: ActiveSamples, inputs: Tensor) -> Tensor:
        oracle, where = self._oracle, (inputs, active.objective, active.index)
        with oracle.probed.with_same_draws(inputs), without_tf32():  # its rounding would drown the changes
            if active.gradient is None:
                outputs, active.first_loss, active.gradient = oracle.loss_and_gradient(*where)
            else:
                outputs, active.loss = oracle.logits_and_loss(*where)
        return outputs

    def step(self, active: ActiveSamples, number: int) -> None:
        if number:
            scale, change = (number - 1) % len(_SHARES_OF_WAY), active.loss - active.first_loss
            predicted = _predicted_change(active, active.delta - active.origin)
            active.errors[:, scale] = active.errors[:, scale].hypot(change - predicted)
            active.changes[:, scale] = active.changes[:, scale].hypot(torch.maximum(change.abs(), predicted.abs()))
        if number + 1 == self.steps:
            self._judge(active)
            return
        pair, scale = divmod(number, len(_SHARES_OF_WAY))
        if not scale:
            active.elsewhere = active.feasible.random_start(derive_seed(self._seed, pair))
        active.delta = torch.lerp(active.origin, active.elsewhere, _SHARES_OF_WAY[scale])

    def _judge(self, active: ActiveSamples) -> None:
        assert active.outputs is not None
        compared = torch.stack([main_classes(active.objective.y), active.objective.rivals], dim=1)
        largest = active.outputs.gather(1, compared).nan_to_num(0, 0, 0).abs().amax(dim=1, keepdim=True)
        rounding = torch.finfo(self._oracle.probed.dtype).eps * largest
        fails_long, fails_short = (active.errors > _MOST_RELATIVE_ERROR * active.changes + 2 * rounding).unbind(dim=1)
        is_wrong = fails_long & (fails_short | (active.changes <= 8 * rounding)[:, 1])  # a lost move proves nothing
        promised = _predicted_change(active, active.feasible.steepest(active.gradient))
        self._suspects[active.index] &= is_wrong | ~(active.gain > _LEAST_SHARE_OF_PREDICTED_GAIN * promised)


def _predicted_change(active: ActiveSamples, move: Tensor) -> Tensor:
    return torch.linalg.vecdot(active.feasible.per_pixel(active.gradient), move)
