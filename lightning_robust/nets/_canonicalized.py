"""Invariance for any classifier, by turning each image into a learned pose first (Kaba et al., 2023)."""

import torch
from torch import Tensor, nn

from lightning_robust.core.ensemble import as_logits
from lightning_robust.core.probe.choices import choose_best
from lightning_robust.core.probe.straight_through import with_gradient_of
from lightning_robust.core.threat.space import at_least_float32
from lightning_robust.nets._group_average import class_scores
from lightning_robust.nets._image_orbit import ImageOrbit
from lightning_robust.symmetry import Group

_THUMBNAIL = 16
_COLOURS = 3


class Canonicalized(nn.Module):
    """Gives `model` the copy of each image that `scorer` rates highest, or the mean of those that tie."""

    def __init__(self, model: nn.Module, group: Group | str) -> None:
        super().__init__()
        self._orbit = ImageOrbit(group)
        self.group, self.net = self._orbit.group, model
        self.scorer: nn.Module = PoseScorer(sees_corners=not self._orbit.interpolates)

    def forward(self, x: Tensor) -> Tensor:
        return self.logits_and_scores(x)[0]

    def logits_and_scores(self, x: Tensor, damping: float = 1.0) -> tuple[Tensor, Tensor]:
        """The scores are `(B, elements)`, with the identity first. In training, `damping` divides their gradient."""
        copies = self._orbit(x)
        if self._orbit.swaps_axes and x.shape[2] != x.shape[3]:
            raise ValueError(
                f"{self.group} has quarter turns, so the chosen copies of these {x.shape[2]}x{x.shape[3]} images would "
                'not fit into one batch. Pad or crop them to a square, or use "flips", "C2" or GroupAverage.'
            )
        # A pass for each copy: in one batch, rounding could depend on a copy's place, and decide a near tie.
        scores = at_least_float32(torch.stack([self.scorer(copy) for copy in copies], dim=1))
        scores = with_gradient_of(scores, scores / damping) if self.training else scores
        weights = choose_best(scores, may_saturate=self.training)
        parts = [weights[:, index, None, None, None] * copy for index, copy in enumerate(copies)]
        chosen = self._orbit.sum(parts).to(x.dtype)
        return as_logits(self.net, class_scores(self.net, chosen), chosen), scores

    def extra_repr(self) -> str:
        return f"group={self.group}"


class PoseScorer(nn.Module):
    """How upright each image looks, as `(B,)`. It reads a thumbnail, so images may have any size and any channels.

    Args:
        sees_corners: Otherwise it sees a disc, since empty corners would give away which copies were interpolated.
    """

    def __init__(self, sees_corners: bool) -> None:
        super().__init__()
        self.sees_corners, self.layers = sees_corners, nn.Sequential()
        # No batch norm, so that a sample's pose depends neither on the batch nor on the mode.
        for before, after in ((_COLOURS, 16), (16, 32), (32, 32)):
            self.layers.extend([nn.Conv2d(before, after, 3, stride=2, padding=1), nn.GroupNorm(1, after), nn.SiLU()])
        self.head = nn.Linear(32 * (_THUMBNAIL // 8) ** 2, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # in 16 bits, scores often tie
            return self.head(self.layers(self._thumbnail(x).to(self.head.weight.dtype)).flatten(1)).squeeze(1)

    def _thumbnail(self, x: Tensor) -> Tensor:
        x = at_least_float32(x if x.shape[1] == _COLOURS else x.mean(dim=1, keepdim=True))
        small = _resizing(x.shape[2], x) @ x @ _resizing(x.shape[3], x).T
        if not self.sees_corners:
            steps, (height, width) = _centres(_THUMBNAIL, x) - 0.5, x.shape[2:]
            radii = torch.hypot(steps.unsqueeze(1) * height, steps * width) / min(height, width)
            small = small * (radii < 0.5 - 1 / _THUMBNAIL)
        return small.expand(-1, _COLOURS, -1, -1)


def _resizing(size: int, like: Tensor) -> Tensor:
    """A triangle filter as a matrix. Unlike `interpolate` with antialiasing, it has a gradient on every device."""
    distances = (_centres(_THUMBNAIL, like).unsqueeze(1) - _centres(size, like)).abs() * min(size, _THUMBNAIL)
    weights = (1 - distances).relu()
    return weights / weights.sum(dim=1, keepdim=True)


def _centres(size: int, like: Tensor) -> Tensor:
    return (torch.arange(size, device=like.device, dtype=like.dtype) + 0.5) / size
