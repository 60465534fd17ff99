"""An ensemble's first-order adversarial loss, as its members' average loss less three kinds of diversity."""

import math
import re
from collections.abc import Sequence, Sized
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_robust.core.errors import check_choice, check_number
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.labels import hard_classes
from lightning_robust.core.logits import class_logits, find_logits
from lightning_robust.core.precision import in_float64
from lightning_robust.core.probe.output_kind import OutputKind, probe_output_kind
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.rows import first_rows
from lightning_robust.core.threat.space import InputSpace, along_channels
from lightning_robust.ensembles._linearised import LpBall, check_gradient, logits_after_step, value_and_gradient

LOSSES = ("cross_entropy", "squared")


class Decomposition(NamedTuple):
    """One float64 value for each sample, with `ensemble_loss = average_loss - prediction - gradient - cross`.

    They are on the inputs' device, or on the CPU if that has no float64.
    """

    ensemble_loss: Tensor
    average_loss: Tensor
    prediction: Tensor
    gradient: Tensor
    cross: Tensor


def diversity_decomposition(
    members: Sequence[nn.Module],
    x: Tensor,
    y: Tensor,
    eps: float,
    norm: str | float = "linf",
    loss: str = "cross_entropy",
    *,
    space: InputSpace | None = None,
) -> Decomposition:
    """Linearise each member, and the mean of their outputs, at `x`, and attack each in the whole eps-ball.

    Args:
        members: They run in eval mode and without a trace.
        x: `(B, ...)` inputs.
        y: Classes, or for the squared loss one number for each sample.
        eps: The radius, in pixel units.
        norm: `"linf"`, `"l2"`, `"l1.5"`, or any number from 1 up.
        loss: `"cross_entropy"` of one logit or several, or `"squared"` for one output.
        space: Gives the normalisation that `x` has. Its bounds play no part.

    Example:
        >>> members = [nn.Linear(4, 3) for _ in range(3)]
        >>> parts = diversity_decomposition(members, torch.rand(5, 4), torch.tensor([0, 1, 2, 0, 1]), eps=0.1)
        >>> torch.allclose(parts.ensemble_loss, parts.average_loss - parts.prediction - parts.gradient - parts.cross)
        True
    """
    space = space or InputSpace()
    refuse_mask(space)
    std = along_channels(space.std or 1.0, in_float64(x[:0]), space.channel_axis)
    ball = LpBall(check_number("eps", eps), norm_order(norm), 1 / std)
    loss = check_choice("loss", loss, LOSSES)
    decompose = _squared if loss == "squared" else _cross_entropy
    if not isinstance(members, Sized) or not len(members):
        raise ValueError("members must be a list of one or more networks. For an Ensemble, pass its .members.")
    with evaluation_guard(nn.ModuleList(members), x, y.to(x.device)) as (x, y):
        return decompose([probed_member(member, x, loss) for member in members], x, y, ball)


def refuse_mask(space: InputSpace) -> None:
    if space.mask is not None:
        raise ValueError("The decomposition holds for a whole ball, and not for a mask. Leave out mask=.")


def norm_order(norm: str | float) -> float:
    """The p of an lp norm, from the ways people type it."""
    text = re.sub(r"^l[_-]?|\s", "", str(norm).strip().lower())
    try:
        order = math.inf if text in ("infty", "∞") else float(text)
    except ValueError:
        order = math.nan
    if not order >= 1:
        raise ValueError(f'norm must be "linf", or name a p of at least 1, such as "l2" or 1.5; got {norm!r}.')
    return order


def probed_member(member: nn.Module, x: Tensor, loss: str) -> ProbedModel:
    """Refuses a member that the decomposition does not hold for."""
    with first_rows(x) as probe:
        if loss == "squared":
            with torch.no_grad():
                output = find_logits(member(probe.clone()))
            if output.numel() != len(probe):
                raise ValueError(
                    f"The squared loss needs one output for each sample, but the model returned {tuple(output.shape)}. "
                    'For a classifier, use loss="cross_entropy".'
                )
        elif probe_output_kind(member, probe) is not OutputKind.LOGITS:
            raise ValueError(
                "The decomposition holds only for the mean of logits, but the members return probabilities. "
                "Remove their final softmax or sigmoid."
            )
    probed = ProbedModel(member, x, form="values")
    if probed.is_random:
        raise ValueError("A member's outputs are random, so it cannot be linearised. Switch that off in eval mode.")
    if probed.is_partly_opaque:
        raise ValueError(
            "A member, or a part of it, is quantised or leaves torch, so it cannot be linearised. Measure its "
            "floating-point version."
        )
    return probed


def _logits(member: ProbedModel, x: Tensor) -> Tensor:
    with member.passing_gradients():
        return class_logits(member.forward(x), len(x))


def _scalar_output(member: ProbedModel, x: Tensor) -> Tensor:
    return _logits(member, x)[:, 1]  # a single output comes as the second of two logits


def scalar_targets(y: Tensor, batch_size: int) -> Tensor:
    if y.numel() != batch_size:
        raise ValueError(f"The squared loss needs one target for each of {batch_size} samples, got {tuple(y.shape)}.")
    return in_float64(y.reshape(batch_size))


def _squared(members: Sequence[ProbedModel], x: Tensor, y: Tensor, ball: LpBall) -> Decomposition:
    linearised = [value_and_gradient(partial(_scalar_output, member), x) for member in members]
    outputs, gradients = (torch.stack(part) for part in zip(*linearised, strict=True))
    if ball.eps > 0:
        for output, gradient in linearised:
            check_gradient(output, gradient)
    targets = scalar_targets(y, len(x))
    errors, error = (outputs - targets).abs(), (outputs.mean(dim=0) - targets).abs()
    reaches, reach = (
        torch.stack([ball.reach(gradient) for gradient in gradients]),
        ball.reach(gradients.mean(dim=0)),
    )
    return Decomposition(
        ensemble_loss=(error + reach).square(),
        average_loss=(errors + reaches).square().mean(dim=0),
        prediction=(outputs - outputs.mean(dim=0)).square().mean(dim=0),
        gradient=reaches.square().mean(dim=0) - reach.square(),
        cross=2 * ((reaches * errors).mean(dim=0) - reach * error),
    )


def _cross_entropy(members: Sequence[ProbedModel], x: Tensor, y: Tensor, ball: LpBall) -> Decomposition:
    def mean_logits(x: Tensor) -> Tensor:
        return torch.stack([_logits(member, x) for member in members]).mean(dim=0)

    with torch.no_grad():
        classes = hard_classes(y, len(x), mean_logits(x).shape[1])
    # Forward mode would stop where only the backward pass is led through.
    forward_mode = not any(member.is_adapted for member in members)
    each = torch.stack([logits_after_step(partial(_logits, m), x, classes, ball, forward_mode) for m in members])
    together = logits_after_step(mean_logits, x, classes, ball, forward_mode)
    log_each, log_together = each.log_softmax(dim=2), together.log_softmax(dim=1)
    one_hot = nn.functional.one_hot(classes.to(together.device), together.shape[1])
    return Decomposition(
        ensemble_loss=-(one_hot * log_together).sum(dim=1),
        average_loss=-(one_hot * log_each).sum(dim=2).mean(dim=0),
        prediction=together.new_zeros(len(x)),
        gradient=((log_together.exp() - one_hot) * (each.mean(dim=0) - together)).sum(dim=1),
        cross=(log_together.exp() * (log_together - log_each)).sum(dim=2).mean(dim=0),
    )
