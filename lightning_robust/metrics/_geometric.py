"""The shares of images that are safe, unsafe and unknown under a range of transforms."""

from typing import Any

import torch
from torch import Tensor

from lightning_robust.core.logits import Model
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.geometric import Search, Transform, Verdict
from lightning_robust.geometric.internal import Validator
from lightning_robust.metrics._base import RobustnessMetric


class GeometricRobustness(RobustnessMetric):
    """The verdicts of `geometric.validate`, as a dict of the shares `safe`, `unsafe` and `unknown`.

    Report `safe`. It is strong evidence and no proof, unless `lipschitz` is given: then the dict repeats it as
    `certified`. After Ctrl-C the metric holds the batch's verdicts so far, with the other images as unknown.

    Args:
        transform: The range, such as `Affine(degrees=20)`.
        search: By default `BoxSearch()`. With `max_seconds`, the result depends on the machine.
        lipschitz: Turns on sound mode: a bound for the model's logits, or `"auto"`.
        space: Replaces that of the transform.
        max_memory_mb: For the tensors of one forward pass.
        batch_size: The inputs in one pass, if the memory limit is not to decide that.
        kwargs: For `torchmetrics.Metric`.
    """

    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    def __init__(
        self,
        transform: Transform,
        search: Search | None = None,
        *,
        lipschitz: float | str | None = None,
        space: InputSpace | None = None,
        max_memory_mb: float = 1024,
        batch_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(dict.fromkeys(map(str, Verdict), torch.tensor(0)), **kwargs)
        self._validator = Validator(transform, search, lipschitz, space, max_memory_mb, batch_size)

    def measure(self, model: Model, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        result = self._validator.measure(model, x, y)
        masks = {
            str(verdict): torch.tensor([found is verdict for found in result.verdicts], device=x.device)
            for verdict in Verdict
        }
        if result.interrupted:
            self._add(masks, len(x))
            raise KeyboardInterrupt
        return masks

    def compute(self) -> dict[str, Tensor]:
        """The shares, which are NaN if there were no samples."""
        shares = super().compute()
        return {**shares, "certified": shares["safe"]} if self._validator.is_sound else shares
