"""A picture of one image's worst transform."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from lightning_robust.core.discovery.model import find_model
from lightning_robust.core.errors import import_extra
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.image_layout import looks_channels_last
from lightning_robust.core.labels import hard_classes
from lightning_robust.core.logits import Model
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.space import InputSpace, at_least_float32
from lightning_robust.geometric._margins import MarginFunction
from lightning_robust.geometric._transforms.base import Transform

_POINTS_PER_CURVE, _MEGABYTES, _COLUMNS = 101, 256, 3


def plot_worst_case(
    model: Model, x: Tensor, y: Tensor, transform: Transform, worst: Tensor, verdict: str
) -> tuple[Any, list[Any]]:
    """`x` and `y` are a batch of one."""
    pyplot, names, changed = import_extra("matplotlib.pyplot", "report"), transform.names, transform.apply(x, worst)
    sweeps = np.linspace(transform.lower.numpy(), transform.upper.numpy(), _POINTS_PER_CURVE).T
    points = np.tile(worst.numpy(), (1 + sweeps.size, 1))
    for axis, sweep in enumerate(sweeps):
        points[1 + axis * len(sweep) : 1 + (axis + 1) * len(sweep), axis] = sweep
    lowest, *along = _margins_at(find_model(model), x, y, transform, points)

    rows = math.ceil((2 + len(names)) / _COLUMNS)
    figure = pyplot.figure(figsize=(3.2 * _COLUMNS, 3 * rows), layout="constrained")
    axes = [figure.add_subplot(rows, _COLUMNS, place + 1) for place in range(2 + len(names))]
    for ax, image, title in ((axes[0], x, "Input"), (axes[1], changed, "Worst transform found")):
        ax.imshow(picture_of(image, x, transform.space), cmap="gray", vmin=0, vmax=1)
        ax.set(title=title, xticks=[], yticks=[])
    for ax, name, sweep, curve, at in zip(axes[2:], names, sweeps, np.reshape(along, sweeps.shape), worst, strict=True):
        ax.plot(sweep, curve)
        ax.plot([at.item()], [lowest], "o", color="tab:red")
        ax.axhline(0, color="black", linewidth=0.8)
        ax.set(xlabel=f"{name} (worst: {at:.3g})", ylabel="Margin")
        if ax is not axes[2]:
            ax.sharey(axes[2])
    for ax in axes[2:]:
        ax.autoscale()
    figure.suptitle(f"{verdict.capitalize()}: the lowest margin found is {lowest:.3g}")
    return figure, axes


def _margins_at(model: Model, x: Tensor, y: Tensor, transform: Transform, points: np.ndarray) -> np.ndarray:
    with evaluation_guard(model, x, y.to(x.device)) as (x, y):
        probed = ProbedModel(model, x)
        margins = MarginFunction(probed, x, hard_classes(y, 1, probed.num_classes), transform, _MEGABYTES, None)
        return margins.with_rounding(np.zeros(len(points), dtype=np.int64), points)[0]


def picture_of(image: Tensor, original: Tensor, space: InputSpace) -> np.ndarray:
    pixels, reference = (space.to_pixels(at_least_float32(batch.detach().cpu()))[0] for batch in (image, original))
    if space._has_channels_last(image):
        pixels = pixels.movedim(space.channel_axis % image.ndim - 1, -3)
    elif looks_channels_last(image):
        pixels = pixels.movedim(-1, -3)
    if pixels.ndim == 2:  # grey, without an axis for the channel
        pixels = pixels[None]
    if pixels.ndim == 4:
        time_axis = 1 if len(pixels) in (1, 3) else 0
        pixels = pixels.select(time_axis, pixels.shape[time_axis] // 2)
    low, high = space._limits if np.isfinite(space._limits).all() else (reference.min().item(), reference.max().item())
    pixels = ((pixels - low) / ((high - low) or 1)).clamp(0, 1)
    return (pixels.permute(1, 2, 0) if len(pixels) == 3 else pixels.mean(dim=0)).numpy()
