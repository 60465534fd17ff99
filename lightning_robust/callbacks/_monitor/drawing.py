"""The monitor's pictures. They are drawn without pyplot, which could open a window and would keep each figure."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from lightning_robust.callbacks._monitor.examples import Example

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PANEL_INCHES = 2.4
_LONGEST_NAME = 20


def new_figure(width: float = 5.0, height: float = 3.5) -> "Figure":
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=100, layout="constrained")


def draw_examples(examples: Sequence[Example], class_names: Sequence[str]) -> "Figure":
    """A row for each. The perturbation is scaled to the whole range, around grey."""
    figure = new_figure(3 * _PANEL_INCHES, len(examples) * (_PANEL_INCHES + 0.4))
    for axes, example in zip(figure.subplots(len(examples), 3, squeeze=False), examples, strict=True):
        before, after = example.pictures
        change = after - before
        panels = {
            f"Original\n{_name(example.label, class_names)}": before,
            f"Perturbation, magnified\nup to {example.largest_change:.3g}": 0.5 + change / (2 * abs(change).max() or 1),
            f"Result\n{_name(example.prediction, class_names)}": after,
        }
        for ax, (title, picture) in zip(axes, panels.items(), strict=True):
            ax.imshow(picture, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
            ax.set_title(title, fontsize=10, parse_math=False, usetex=False)  # a class may be named "$5 or $10"
            ax.set_axis_off()
    return figure


def rendered(figure: "Figure") -> np.ndarray:
    """`(H, W, 3)` bytes."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def _name(label: int | None, class_names: Sequence[str]) -> str:
    if label is None or label >= len(class_names):
        return "" if label is None else f"class {label}"
    name = "".join(letter if letter.isprintable() else "?" for letter in class_names[label])
    return f"{name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + '…'} ({label})"
