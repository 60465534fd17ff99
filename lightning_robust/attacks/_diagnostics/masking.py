"""What the masking checks measure: other attacks in the same ball, and direct signs in gradients and outputs."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from lightning_robust.attacks._base import Attack
from lightning_robust.attacks._ensemble.member_attacks import SummedLogits
from lightning_robust.attacks._ensemble.mora import MORA
from lightning_robust.attacks._fgsm import FGSM
from lightning_robust.attacks._pgd import PGD
from lightning_robust.attacks._square import Square
from lightning_robust.attacks._wrappers.transfer import Transfer
from lightning_robust.core.logits import is_invalid, log_odds_against, rounding_tolerance
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.free_entries import free_entries
from lightning_robust.core.threat.per_feature import PerFeature, Values, largest
from lightning_robust.core.threat.space import at_least_float32
from lightning_robust.core.threat.threat_model import ThreatModel, diameter

_UNBOUNDED_FACTOR = 1000
_L1_STEPS = 100  # each moves few entries


def weaker_attacks(threat: ThreatModel, queries: int, surrogate: nn.Module | None, seed: int) -> dict[str, Attack]:
    """Attacks that should break next to nothing that a working white-box attack misses."""
    eps, norm, space = threat
    attacks: dict[str, Attack] = {
        "one_step": FGSM(eps, norm, space=space),
        "black_box": Square(eps, queries, norm, space=space, seed=seed),
    }
    if surrogate is not None:
        attacks["transfer"] = Transfer(PGD(eps, norm=norm, space=space, seed=seed), surrogate)
    return attacks


def member_attack(threat: ThreatModel, members: str | None, seed: int) -> Attack:
    """A short MORA. A vote can mislead gradients and a black-box search alike, but not an attack on its members."""
    if threat.norm == "l1":  # which MORA does not work in
        return SummedLogits(PGD(threat.eps, _L1_STEPS, norm="l1"), members=members, space=threat.space, seed=seed)
    return MORA(threat.eps, 20, threat.norm, targets=2, members=members, space=threat.space, seed=seed)


def unbounded_radius(threat: ThreatModel, x: Tensor) -> float:
    """The distance at which any input can become any other, or a far larger one than eps if there are no bounds."""
    radius = diameter(threat.norm, threat.space, x.shape[1:])
    return radius if math.isfinite(radius) else _UNBOUNDED_FACTOR * largest(threat.eps)


def without_limit(attack: Attack, threat: ThreatModel, x: Tensor) -> Attack:
    """At an unbounded radius, and with no mask, under which an error need not exist."""
    (low, high), space = threat.space._bounds, replace(threat.space, mask=None)
    radius: Values = unbounded_radius(threat, x)
    if threat.norm == "linf" and isinstance(widths := high - low, PerFeature):  # steps then suit each feature's scale
        radius = widths.tensor.nan_to_num(posinf=unbounded_radius(threat, x))
    return attack._replace(eps=radius) if space == threat.space else attack._replace(eps=radius, space=space)


def may_index_by_fixed_features(probed: ProbedModel, threat: ThreatModel, x: Tensor) -> bool:
    """As a table's model does that embeds a column. `without_limit` would then move it out of range."""
    return x.ndim < 4 and probed.is_partly_opaque and free_entries(threat.eps, threat.space, x).places is not None


def direct_signs(probed: ProbedModel, x: Tensor, classes: Tensor) -> dict[str, Tensor]:
    """For each sample: whether it has no gradient, loses it only to a saturated softmax, or has random outputs."""

    def signs(chunk: slice) -> tuple[Tensor, Tensor, Tensor]:
        inputs = x[chunk].detach().requires_grad_()
        with probed.passing_gradients():
            logits = probed.padded_forward(inputs)
        margins, gradient = log_odds_against(logits, classes[chunk]), torch.zeros_like(inputs)
        if margins.requires_grad:
            (gradient,) = torch.autograd.grad(margins.sum(), inputs, materialize_grads=True)
        steepest = at_least_float32(gradient).reshape(len(inputs), -1).nan_to_num(0).abs().amax(dim=1)
        zero = steepest == 0
        # The cross-entropy's gradient is the margin's times the sigmoid of the margin.
        saturated = (margins.detach().float().sigmoid() == 0) & ~zero
        with torch.no_grad():
            again = probed.padded_forward(x[chunk])
        before, after = (z.detach().nan_to_num(0, 0, 0) for z in (logits, again))
        allowed = rounding_tolerance(probed.dtype) * before.abs().amax(dim=1).clamp(min=1e-3)
        differs = ((before - after).abs().amax(dim=1) > allowed) | (is_invalid(logits) != is_invalid(again))
        return zero, saturated, differs

    zero, saturated, random = map(torch.cat, zip(*probed.chunks.map(signs, len(x)), strict=True))
    return {"zero_gradients": zero, "saturated": saturated, "random_outputs": random}
