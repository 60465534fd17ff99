"""The Square attack (Andriushchenko et al., 2020; in l1, Croce and Hein, 2021): random search, with no gradients."""

import bisect
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_robust.attacks._ball_attack import BallAttack
from lightning_robust.attacks._base import Outcome
from lightning_robust.attacks._loop import ActiveSamples, StepRule
from lightning_robust.attacks._losses import margin
from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._oracle import GradientOracle
from lightning_robust.attacks._row_updates import update_rows
from lightning_robust.attacks._windows import AddedWindows, L1Windows, L2Windows, LinfWindows, Windows, free_image
from lightning_robust.core.errors import MOST_QUERIES, check_count, check_number, check_restarts
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.free_entries import free_entries
from lightning_robust.core.threat.noise import derive_seed, sample_keys
from lightning_robust.core.threat.per_feature import Values
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.core.threat.threat_model import ThreatModel
from lightning_robust.tasks import Classification, Task

# The window's area halves after each of these queries. Rescaled, they are counted as if there were 10,000.
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_SMALLEST_IMAGE = 8
_QUERIES_FOR_AN_ENTRY, _FEWEST_QUERIES, _PUBLISHED_QUERIES = 50, 100, 5000
_PUBLISHED_WINDOWS: dict[str, type[Windows]] = {"linf": LinfWindows, "l2": L2Windows, "l1": L1Windows}


class Square(BallAttack):
    """Redraws the perturbation in a random, shrinking window, and keeps the change if the model's margin falls.

    It reads only the model's outputs, so masked gradients do not mislead it.

    Args:
        eps: The radius of the ball, in pixel units. In linf, each feature may have its own.
        queries: Forward passes for each sample in a run, up to ten million.
        norm: `"linf"`, `"l2"` or `"l1"`.
        first_area: The share of the image that the first windows cover.

    The other arguments are those of `APGD`. The last two axes of the inputs are the image. In a flat vector, a window
    is a run of neighbouring features. With a mask, windows cover only what may change.

    Example:
        >>> x, y = torch.tensor([[0.75, 0.25]]), torch.tensor([0])
        >>> Square(eps=0.125, queries=50)(lambda x: 3 * x.detach(), x, y)
        tensor([[0.6250, 0.3750]])
    """

    _norms = ("linf", "l2", "l1")
    _needs_follow_up = False
    _rescales_schedule = True

    def __init__(
        self,
        eps: Values,
        queries: int = 5000,
        norm: str = "linf",
        *,
        first_area: float = 0.8,
        restarts: int = 1,
        early_stop: bool = True,
        targeted: bool = False,
        space: InputSpace | None = None,
        seed: int = 0,
        tuned: bool = True,
        task: Task | None = None,
    ) -> None:
        super().__init__(eps, norm, targeted, space, seed, tuned, "float32", task)
        self.queries = check_count("queries", queries, at_most=MOST_QUERIES)
        self.first_area = check_number("first_area", first_area, at_most=1, positive=True)
        self.restarts = check_restarts(restarts, self.queries, MOST_QUERIES)
        self.early_stop = early_stop

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        def plan(oracle: GradientOracle, objective: Objective) -> list[StepRule]:
            aim = objective.with_surrogate(margin) if type(self.task).loss is Classification.loss else objective
            shape, order = free_image(x.shape, free_entries(self.eps, self.space, x))
            windows = self._windows(shape)(shape, order)
            seeds = (derive_seed(self.seed, run) for run in range(self.restarts))
            steps, rescales = self.queries - 1, self._rescales_schedule  # the loop makes the last query itself
            return [
                _SquareRule(oracle, aim, steps, seed, windows, self.first_area, rescales=rescales) for seed in seeds
            ]

        return self._search_ball(probed, x, y, plan)

    def _windows(self, shape: tuple[int, int, int]) -> type[Windows]:
        return _PUBLISHED_WINDOWS[self.norm]


class SquareOfAutoAttack(Square):
    """Its windows shrink after the same queries, however many there are."""

    _rescales_schedule = False


@dataclass
class _SquareRule(StepRule):
    """Its iterates are proposals, each made from the best one so far."""

    oracle: GradientOracle
    objective: Objective
    steps: int
    seed: int
    windows: Windows
    first_area: float
    rescales: bool = field(default=True, kw_only=True)
    keeps_best = True

    def start(self, active: ActiveSamples) -> None:
        active.objective, active.keys = self.objective[active.index], sample_keys(active.feasible.x)
        active.delta = active.accepted = self.windows.start(active.feasible, active.keys, self.seed)
        active.loss = torch.full_like(active.delta[:, 0], -torch.inf)

    def evaluate(self, active: ActiveSamples, inputs: Tensor) -> Tensor:
        return self.oracle.logits(inputs, active.index)

    def step(self, active: ActiveSamples, number: int) -> None:
        loss = active.objective.progress(active.outputs).to(active.loss)
        update_rows(loss > active.loss, (active.accepted, active.delta), (active.loss, loss))
        position = (number + 1) * 10_000 // (self.steps + 1) if self.rescales else number
        area = self.first_area / 2 ** bisect.bisect_left(_HALVINGS, position)
        seed = derive_seed(self.seed, number + 1)
        active.delta = self.windows.redraw(active.feasible, active.accepted, area, active.keys, seed)


class _SquareInAnyNorm(Square):
    """The published windows suit only whole images in l2, and find fewer errors than added ones in l1."""

    def _windows(self, shape: tuple[int, int, int]) -> type[Windows]:
        is_published = self.norm == "linf" or (self.norm == "l2" and min(shape[1:]) >= _SMALLEST_IMAGE)
        return super()._windows(shape) if is_published else AddedWindows


def black_box_search(threat: ThreatModel, x: Tensor, seed: int, early_stop: bool) -> Square:
    """For samples that have no gradient. Inputs with few entries need fewer queries than images."""
    entries = free_entries(threat.eps, threat.space, x).size
    queries = min(max(_QUERIES_FOR_AN_ENTRY * entries, _FEWEST_QUERIES), _PUBLISHED_QUERIES)
    return _SquareInAnyNorm(threat.eps, queries, threat.norm, early_stop=early_stop, space=threat.space, seed=seed)
