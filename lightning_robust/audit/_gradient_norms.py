"""The size of each sample's input gradient. It changes when the user fixes a masked one, though no output does."""

import torch
from torch import Tensor

from lightning_robust.attacks.internal import GradientOracle, Objective
from lightning_robust.audit._intervals import finite
from lightning_robust.core.precision import in_float64
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.slabs import map_slabs, slabs_of
from lightning_robust.core.threat.free_entries import FreeEntries


def gradient_norms(
    probed: ProbedModel, x: Tensor, objective: Objective, free: FreeEntries | None = None
) -> list[float | None]:
    oracle = GradientOracle(probed, free)

    def norms(slab: slice) -> Tensor:
        _, gradient = oracle.logits_and_gradient(x[slab], objective[slab])
        return in_float64(gradient.reshape(len(gradient), -1).abs()).sum(dim=1)

    return list(map(finite, torch.cat(map_slabs(norms, slabs_of(x, probed.divisible))).tolist()))
