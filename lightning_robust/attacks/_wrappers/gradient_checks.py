"""Telling a gradient that misleads an attack from a sample that withstands it."""

import torch
from torch import Tensor

from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._oracle import GradientOracle
from lightning_robust.core.errors import is_ours
from lightning_robust.core.logits import is_invalid, rounding_tolerance
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.feasible_set import FeasibleSet
from lightning_robust.core.threat.norms import NORMS
from lightning_robust.core.threat.threat_model import ThreatModel
from lightning_robust.tasks import Classification
from lightning_robust.tasks.internal import ManyDecisions


def least_loss(objective: Objective, clean: Tensor, dtype: torch.dtype) -> Tensor:
    """The loss of the `clean` outputs, less their rounding. An attack that ends below it was misled."""
    outputs = clean.nan_to_num(0, 0, 0).reshape(len(clean), -1)
    if isinstance(objective.task, Classification):  # a masked class must not set the scale
        outputs = outputs.topk(2, dim=1).values
    return objective.loss(clean) - rounding_tolerance(dtype) * outputs.abs().amax(dim=1)


def has_more_to_lose(objective: Objective, outputs: Tensor) -> Tensor:
    """Not a NaN, nor a sample whose pixels or labels are all ignored or, where only their number counts, all wrong."""
    if not (isinstance(task := objective.task, ManyDecisions) and is_ours(task.loss)):
        return ~is_invalid(outputs)
    margins = task._margins(outputs, objective.y)
    are_open = margins.isfinite() & ((margins >= 0) | (not objective.has_built_in_search))
    return are_open.any(dim=1) & ~is_invalid(outputs)


def is_misled(probed: ProbedModel, x: Tensor, objective: Objective, threat: ThreatModel, merit: Tensor) -> Tensor:
    """The samples on which neither the attack, which has reached `merit`, nor its gradient shows any success.

    Each is compared with staying at `x` and with a step against the gradient. The attack's merit alone does not tell:
    a sound gradient may turn as many pixels right as wrong, and a random start may gain with a false one.
    """
    feasible = FeasibleSet.around(x, threat.eps, NORMS[threat.norm], threat.space)
    oracle = GradientOracle(probed, feasible.free)
    outputs, loss, gradient = oracle.loss_and_gradient(x, objective.with_surrogate(_smooth_loss))
    has_failed = merit <= objective.merit(outputs).to(merit)
    may_lose, margins = has_more_to_lose(objective, outputs), _margins(objective, outputs)
    del outputs

    def after_step(direction: Tensor) -> Tensor:
        return oracle.logits(feasible.inputs(feasible.steepest(direction)))

    along = _smooth_loss(objective, after_step(gradient), margins)
    outputs = after_step(-gradient)
    has_failed |= merit < objective.merit(outputs).to(merit)
    return may_lose & has_failed & (along <= loss.maximum(_smooth_loss(objective, outputs, margins)))


def _margins(objective: Objective, outputs: Tensor) -> Tensor | None:
    task = objective.task
    return task._margins(outputs.detach(), objective.y) if isinstance(task, ManyDecisions) else None


def _smooth_loss(objective: Objective, outputs: Tensor, clean_margins: Tensor | None = None) -> Tensor:
    """The task's loss, or the cross-entropy of the decisions that were right, too soft to underflow."""
    if not isinstance(task := objective.task, ManyDecisions):
        return task.loss(outputs, objective.y)
    margins = task._margins(outputs.detach(), objective.y) if clean_margins is None else clean_margins
    was_right = margins.isfinite() & (margins >= 0)
    temperature = margins.where(was_right, 0).amax(dim=1, keepdim=True).clamp(min=1)
    return task._cross_entropies(outputs, objective.y, temperature).where(was_right, 0).mean(dim=1)
