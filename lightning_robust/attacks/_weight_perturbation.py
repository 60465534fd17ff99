"""The step of adversarial weight perturbation (Wu, Xia and Wang, 2020), which attacks weights and not inputs."""

import torch
from torch import Tensor

from lightning_robust.core.threat.space import at_least_float32


@torch.no_grad()
def weight_perturbation(weight: Tensor, gradient: Tensor, gamma: float) -> Tensor:
    """`gamma |W| G / |G|` in the Frobenius norm and in float32 or wider, or zero if `G` is zero or not finite."""
    gradient = at_least_float32(gradient.to_dense())
    offset = gamma * at_least_float32(weight).norm() / (gradient.norm() + 1e-20) * gradient
    return offset.nan_to_num_(0, 0, 0)  # one entry that is not finite leaves all others zero or NaN
