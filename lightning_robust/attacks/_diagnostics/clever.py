"""CLEVER: an estimate of the distance to the nearest other class, from sampled gradient norms of the margins."""

import math

import torch
from torch import Tensor

from lightning_robust.attacks._checks import refuse_radius_within_one_level
from lightning_robust.attacks._diagnostics.weibull import weibull_endpoint
from lightning_robust.attacks._function import run_attack
from lightning_robust.attacks._oracle import has_no_gradient
from lightning_robust.attacks._square import black_box_search
from lightning_robust.core.discovery.batch_reader import check_batch
from lightning_robust.core.discovery.model import find_model
from lightning_robust.core.errors import MOST_QUERIES, check_count, check_number
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.labels import hard_classes
from lightning_robust.core.lockstep import lockstep
from lightning_robust.core.logits import Model, is_correct, other_logits, warn_if_invalid
from lightning_robust.core.precision import in_float64
from lightning_robust.core.probe.probed_model import LABELS_FOR_SCORES, ProbedModel
from lightning_robust.core.rows import on_rows
from lightning_robust.core.sharding import is_sharded
from lightning_robust.core.threat.feasible_set import FeasibleSet
from lightning_robust.core.threat.noise import derive_seed
from lightning_robust.core.threat.norms import NORMS, norm_name
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.core.threat.threat_model import ThreatModel, check_radius_fits, checked_space

_MOST_BATCHES = 10_000  # the paper has 500
_MOST_NORMS_AT_ONCE = 2**25
_BISECTION_STEPS = 16


def clever_estimates(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    radius: float,
    norm: str = "l2",
    batches: int = 20,
    points: int = 16,
    space: InputSpace | None = None,
    seed: int = 0,
) -> Tensor:
    """Each sample's CLEVER estimate, in float64. The settings are those of `metrics.CLEVER`.

    With the labels `y`, a misclassified sample gets 0. Without them, the predicted class counts as the right one.
    For inputs on a device without float64, the estimates are on the CPU.

    Example:
        >>> clever_estimates(lambda x: 3 * x, torch.tensor([[0.75, 0.25]]), radius=0.5, norm="linf")
        tensor([0.2500], dtype=torch.float64)
    """
    estimator, model = CleverEstimator(radius, norm, batches, points, space, seed), find_model(model)
    check_batch(x, x if y is None else y)
    if not len(x):
        return in_float64(x.new_empty(0))
    with lockstep(model), evaluation_guard(model, x) as (x,):
        return estimator(model, x, None if y is None else y.to(x.device))


class CleverEstimator:
    def __init__(
        self, radius: float, norm: str, batches: int, points: int, space: InputSpace | None, seed: int
    ) -> None:
        self.radius, self.norm = check_number("radius", radius, positive=True), norm_name(norm)
        self.batches = check_count("batches", batches, at_most=_MOST_BATCHES)
        self.points = check_count("points", points, at_most=MOST_QUERIES // self.batches)
        self.space, self.seed = checked_space(space), check_count("seed", seed, at_least=0)
        if self.norm == "linf":
            check_radius_fits("radius", self.radius, self.norm, self.space, 1)

    def __call__(self, model: Model, x: Tensor, y: Tensor | None) -> Tensor:
        """Runs inside the guard, on a batch that is not empty."""
        self.space.check(x)
        check_radius_fits("radius", self.radius, self.norm, self.space, x.shape[1:])
        threat = ThreatModel(self.radius, self.norm, self.space)
        refuse_radius_within_one_level(threat, x, "radius")
        probed = ProbedModel(model, x, y)
        if probed.is_random:
            raise ValueError(
                "CLEVER estimates the distance to a fixed boundary, and this model's outputs are random in eval mode. "
                "Switch the randomness off, or use AdversarialAccuracy, which averages over it."
            )
        if probed.makes_choices:
            raise ValueError(
                "CLEVER extrapolates gradients, and this model's outputs jump where its canonicaliser takes another "
                "pose, so the score would be too high. Use AdversarialDistance."
            )
        logits = probed.logits(x)
        classes = logits.argmax(dim=1) if y is None else hard_classes(y, len(x), probed.num_classes)
        correct = is_correct(logits, classes)
        feasible = FeasibleSet.around(x, self.radius, NORMS[self.norm], self.space)
        estimates = in_float64(x.new_zeros(len(x)))
        # A model that is not divisible gets the same passes on every rank.
        chosen = correct.nonzero().squeeze(1) if probed.divisible else torch.arange(len(x), device=x.device)
        fitting = max(_MOST_NORMS_AT_ONCE // (self.batches * probed.num_classes), 1)
        stuck = torch.full_like(correct, probed.is_partly_opaque)
        for part in (
            chosen.split(min(probed.chunks.size, fitting) if probed.divisible else len(x)) if len(chosen) else ()
        ):
            with on_rows(part):
                norms, nearest_error = self._sample(probed, feasible[part], classes[part])
            distances = _margins(in_float64(logits[part]), classes[part].to(norms.device)) / weibull_endpoint(norms)
            estimates[part.to(estimates.device)] = torch.minimum(distances.amin(dim=1), nearest_error).clamp(
                0, self.radius
            )
            stuck[part] |= has_no_gradient(norms).to(x.device)
        stuck &= correct
        if len(rows := probed.rows_to_run(stuck)):
            with on_rows(rows):
                if (stuck[rows] & probed.gives_labels(x[rows])).any():
                    raise ValueError(LABELS_FOR_SCORES)
                found = self._black_box_distances(probed, feasible[rows], classes[rows])
            rows, stuck = rows.to(estimates.device), stuck.to(estimates.device)
            estimates[rows] = torch.where(
                stuck[rows], torch.fmin(estimates[rows], found).clamp(max=self.radius), estimates[rows]
            )
        return estimates.where(correct.to(estimates.device), 0).nan_to_num(0)

    def _black_box_distances(self, probed: ProbedModel, feasible: FeasibleSet, classes: Tensor) -> Tensor:
        """Where gradients say nothing: to the first error on the way to the strongest input that Square finds."""
        search = black_box_search(
            ThreatModel(self.radius, self.norm, self.space), feasible.x, self.seed, early_stop=False
        )
        delta = feasible.offset_of(run_attack(search, probed, feasible.x, classes).inputs)
        right, wrong = torch.zeros_like(delta[:, :1]), torch.ones_like(delta[:, :1])
        is_error = ~is_correct(probed.logits(feasible.inputs(delta)), classes)
        for _ in range(_BISECTION_STEPS):
            middle = (right + wrong) / 2
            holds = is_correct(probed.logits(feasible.inputs(middle * delta)), classes).unsqueeze(1)
            right, wrong = torch.where(holds, middle, right), torch.where(holds, wrong, middle)
        return in_float64(feasible.size(wrong * delta).squeeze(1).where(is_error, math.inf))

    def _sample(self, probed: ProbedModel, feasible: FeasibleSet, classes: Tensor) -> tuple[Tensor, Tensor]:
        """Each batch's largest gradient norm as `(B, rivals, batches)`, and the distance of the nearest error seen."""
        count, draws = len(classes), self.batches * self.points
        norms = in_float64(feasible.x.new_zeros(self.batches, count, probed.num_classes - 1))
        nearest_error = norms.new_full((count,), math.inf)
        at_once = max(probed.chunks.size // count, 1) if probed.divisible else 1
        for first in range(0, draws, at_once):
            numbers = range(first, min(first + at_once, draws))
            delta = torch.cat([feasible.uniform_point(derive_seed(self.seed, number)) for number in numbers])
            owners = torch.arange(count, device=classes.device).repeat(len(numbers))
            with on_rows(owners):
                found, correct = _gradient_norms_at(probed, feasible[owners], delta, classes[owners])
            for number, part in zip(numbers, found.split(count), strict=True):
                norms[number // self.points] = torch.maximum(norms[number // self.points], part)
            lengths = torch.linalg.vector_norm(in_float64(delta), feasible.norm.order, dim=1)
            lengths = lengths.where(~correct.to(lengths.device), math.inf)
            nearest_error = torch.minimum(nearest_error, lengths.view(-1, count).amin(dim=0))
        return norms.movedim(0, -1), nearest_error


def _gradient_norms_at(
    probed: ProbedModel, feasible: FeasibleSet, delta: Tensor, classes: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradient norm of each margin at `x + delta`, and whether the model is right there."""
    inputs = feasible.inputs(delta).requires_grad_()
    needs_fresh_passes = is_sharded(probed.model)  # it frees its weights after each backward pass
    norms = []
    for rival in range(probed.num_classes - 1):
        if rival == 0 or needs_fresh_passes:
            with probed.passing_gradients():
                logits = probed.padded_forward(inputs)
            margins = _margins(logits, classes)
        gradient = torch.zeros_like(inputs)
        if margins.requires_grad:
            (gradient,) = torch.autograd.grad(
                margins[:, rival].sum(), inputs, retain_graph=not needs_fresh_passes, materialize_grads=True
            )
        norms.append(feasible.dual_norm(gradient))
    warn_if_invalid(logits)
    return torch.stack(norms, dim=1), is_correct(logits, classes)


def _margins(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None]) - other_logits(logits, classes)
