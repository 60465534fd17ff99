"""Pooling over the whole image."""

import torch
from torch import Tensor, nn

from lightning_robust.core.determinism import must_be_deterministic


class GlobalMaxPool(nn.AdaptiveMaxPool2d):
    """`AdaptiveMaxPool2d(1)`, which also trains on CUDA under `Trainer(deterministic=True)`."""

    def __init__(self) -> None:
        super().__init__(1)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102, since TorchScript skips only a branch of this very form
            if must_be_deterministic(x):
                # Unlike amax, this too gives the whole gradient to the first of equal values.
                return nn.functional.max_pool1d(x.flatten(-2), x.shape[-2] * x.shape[-1]).unsqueeze(-1)
        return nn.functional.adaptive_max_pool2d(x, 1)
