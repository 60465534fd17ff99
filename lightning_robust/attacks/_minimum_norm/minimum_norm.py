"""MinimumNorm, which looks for each sample's nearest error."""

import math

import torch
from torch import Tensor

from lightning_robust.attacks._ball_attack import _FAST_PATH_THRESHOLD
from lightning_robust.attacks._base import Attack, Outcome
from lightning_robust.attacks._ensemble.majority import is_decided_by_majority, margins_of_majorities
from lightning_robust.attacks._ensemble.member_tap import ensembles_that_hide_members, tap_members
from lightning_robust.attacks._ensemble.mora import member_scores
from lightning_robust.attacks._losses import margin
from lightning_robust.attacks._minimum_norm.fallback import gradient_misleads, search_radii
from lightning_robust.attacks._minimum_norm.nearest_errors import NearestErrors
from lightning_robust.attacks._minimum_norm.race import Race, most_gradients
from lightning_robust.attacks._objective import Objective, Surrogate
from lightning_robust.attacks._oracle import GradientOracle
from lightning_robust.attacks._triage.triage import Triage
from lightning_robust.core.errors import MOST_STEPS, check_count
from lightning_robust.core.labels import main_classes
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.repeated_passes import speculate
from lightning_robust.core.rows import PROBE_SIZE, on_rows
from lightning_robust.core.slabs import map_slabs, slabs_of
from lightning_robust.core.threat.feasible_set import FeasibleSet
from lightning_robust.core.threat.norms import NORMS
from lightning_robust.core.threat.space import InputSpace

_FEWEST_STEPS = 10
_NOISE_IN_THE_PROBE = 0.01


class MinimumNorm(Attack):
    """Returns the nearest misclassified input that it finds, or the input itself if that is wrong or it finds none.

    It makes short runs to the likely wrong classes, and long ones to those that seem nearest. The model itself confirms
    each result, which lies just past the boundary. An ensemble that votes or averages probabilities is also attacked
    through its members, and a sample whose gradient is dead or misleads gets a search over radii with `Triage`. A
    random model has no fixed boundary, and is refused. `AdversarialDistance` is the metric for it.

    Args:
        norm: `"l2"`, `"linf"` or `"l1"`.
        steps: Of a long run, at least 10. The short ones follow in proportion, and l1 takes half as many again.
        space: The input bounds and normalisation. By default, pixels in [0, 1].
        seed: For the check of the gradient, and for `Triage`.
        tuned: Take the fast path where it gives the model's own results.

    Example:
        >>> x, y = torch.tensor([[0.75, 0.25]]), torch.tensor([0])
        >>> MinimumNorm("linf")(lambda x: 3 * x, x, y).round(decimals=2)
        tensor([[0.5000, 0.5000]])
    """

    _needs_follow_up = False
    _seeks_nearest_error = True
    _searches_radii = True
    """Otherwise a sample whose gradient is of no use gets NaN for a distance, and is left to the caller."""
    _needs_classes = True

    def __init__(
        self, norm: str = "l2", *, steps: int = 20, space: InputSpace | None = None, seed: int = 0, tuned: bool = True
    ) -> None:
        super().__init__(None, norm, space=space, seed=seed)
        self.steps = check_count("steps", steps, at_least=_FEWEST_STEPS, at_most=MOST_STEPS)
        self.tuned = tuned

    def _check_inputs(self, x: Tensor) -> None:
        self.space.check(x)
        if torch.finfo(x.dtype).bits < 32:
            raise ValueError(
                f"Rounding to {x.dtype} would take away the small moves that reach the nearest error, so distances "
                "would be too large. Keep the inputs in float32, as mixed precision does, or in float64."
            )

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        return Outcome(self._nearest(probed, x, y)[0])

    def _nearest(self, probed: ProbedModel, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs, and their distances: 0 if a sample is wrong already, and infinite if no error was found."""
        if probed.is_random:
            raise ValueError(
                "The model is random in eval mode, so no input is its nearest error. Measure its accuracy at some "
                "radii instead, with AccuracyCurve(Triage(eps), radii)."
            )
        if not probed.repeatable:
            raise ValueError(
                "A sample's output depends on the rest of its batch in eval mode, so an error would not hold in "
                "another. Give batch norm layers running statistics, and normalise inputs with fixed numbers."
            )
        objective = Objective(main_classes(Objective.reading(y, probed, self.task).y))
        inputs, distances = x.clone(), x.new_zeros(len(x))

        def search(slab: slice) -> None:
            self._move_to_errors(probed, objective[slab], inputs[slab], distances[slab])

        map_slabs(search, slabs_of(x, probed.divisible))
        return inputs, distances

    def _move_to_errors(self, probed: ProbedModel, objective: Objective, x: Tensor, distances: Tensor) -> None:
        """Overwrites `x` and `distances`."""
        scores = probed.logits(x)
        is_correct, everyone = ~objective.is_reached(scores), torch.arange(len(x), device=x.device)
        if len(rows := probed.samples_to_run(everyone, is_correct)):
            nearest = NearestErrors(
                probed, objective[rows], FeasibleSet.around(x[rows], 0, NORMS[self.norm], self.space)
            )
            with on_rows(rows):
                self._improve(nearest, scores[rows], is_correct[rows])
            x[rows], distances[rows] = nearest.inputs, nearest.distances.where(is_correct[rows], 0)

    def _improve(self, nearest: NearestErrors, scores: Tensor, is_wanted: Tensor) -> None:
        probed, x = nearest.probed, nearest.feasible.x
        paths = ensembles_that_hide_members(probed, x)
        for path in paths:
            with tap_members(probed, x, path) as tap:
                likelihoods = member_scores(probed, tap, x)
                for surrogate in margins_of_majorities(tap):
                    self._race(nearest, probed, surrogate, likelihoods, is_wanted)
        if is_decided_by_majority(probed, x):
            in_doubt = nearest.distances.isinf()
        else:
            unsquashed = None if paths else probed.unsquashed(x)
            oracle = self._race(nearest, unsquashed or probed, margin, scores, is_wanted)
            in_doubt = nearest.distances.isinf() | (probed.is_partly_opaque or "vote" in paths.values())
        if not paths:  # a vote jumps, whatever its gradient says
            in_doubt |= gradient_misleads(nearest, oracle, scores, self.seed)
        in_doubt |= probed.makes_choices  # a nearer error may lie behind another option
        if not self._searches_radii:
            nearest.distances[in_doubt] = math.nan
            return
        triage = Triage(0, self.norm, space=self.space, seed=self.seed, tuned=self.tuned)
        search_radii(nearest, in_doubt & is_wanted, triage)

    def __repr__(self) -> str:
        names = ("norm", "steps", "space", "seed", "tuned")
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def _race(
        self, nearest: NearestErrors, seen_as: ProbedModel, surrogate: Surrogate, scores: Tensor, is_wanted: Tensor
    ) -> GradientOracle:
        """Returns the oracle that steered it."""
        feasible, oracle = nearest.feasible, GradientOracle(seen_as, nearest.feasible.free)
        objective = nearest.objective.with_surrogate(surrogate, (nearest.objective.y + 1) % scores.shape[1])
        oracle.allow_blur(feasible.x)
        is_worth_it = feasible.x.numel() * most_gradients(self.steps, feasible.norm) >= _FAST_PATH_THRESHOLD
        if self.tuned and is_worth_it and seen_as.allows_fast_path:
            first = nearest.everyone[:PROBE_SIZE]
            # Noise breaks the ties that flat backgrounds cause in max-pooling, where either gradient is right.
            ball = FeasibleSet.around(feasible.x[first], _NOISE_IN_THE_PROBE, NORMS["linf"], self.space)
            with on_rows(first):
                oracle.try_fast_path(
                    ball.inputs(ball.random_start(self.seed)), objective[first], compiles=True, user=self
                )

        def race() -> Tensor:
            return Race(oracle, objective, feasible, scores, nearest.farthest).run(self.steps)

        nearest.offer_ray(speculate(race, seen_as.model, feasible.x, Race), is_wanted)
        return oracle
