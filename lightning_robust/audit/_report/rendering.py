"""Filling a template, and pictures that are a part of the page."""

import base64
import inspect
import io
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any

import numpy as np

from lightning_robust.audit._intervals import Estimate
from lightning_robust.audit._report import formatting, wording
from lightning_robust.audit._sections.base import Row
from lightning_robust.core.errors import import_extra

_FILTERS = {
    name: function
    for module in (formatting, wording)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if not name.startswith("_")
}


def render(template: str, values: Row, filters: Mapping[str, Callable[..., Any]] | None = None) -> str:
    jinja2 = import_extra("jinja2", "report")
    loader = jinja2.FunctionLoader(lambda name: (resources.files(__package__) / name).read_text("utf-8"))
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(_FILTERS, **filters or {})
    return environment.get_template(template).render(values)


def png_of(colours: np.ndarray) -> str:
    buffer = io.BytesIO()
    import_extra("matplotlib.image", "report").imsave(buffer, colours, format="png", metadata={"Software": None})
    return _data_url("image/png", buffer)


def plot(draw: Callable[[Any, Row], None], content: Row) -> str:
    """Without pyplot, which would open a window. No text of the user's goes into a plot."""
    figure, buffer = import_extra("matplotlib.figure", "report").Figure((5, 3.4), layout="constrained"), io.BytesIO()
    draw(figure.subplots(), content)
    figure.savefig(buffer, format="svg")
    return _data_url("image/svg+xml", buffer)


def _data_url(kind: str, buffer: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def draw_curve(ax: Any, points: list[Row], estimates: Sequence[Estimate], scale: float, **style: Any) -> None:
    sizes = [point.get("eps", point.get("multiple")) for point in points]
    ends = np.array([[estimate[key] for estimate in estimates] for key in ("value", "low", "high")], dtype=float)
    value, low, high = ends * scale
    ax.errorbar(sizes, value, [value - low, high - value], capsize=3, **{"marker": "o"} | style)


def mark_sizes(ax: Any, settings: Row) -> None:
    """The horizontal axis of a curve."""
    are_multiples = isinstance(settings["eps"], list)
    ax.axvline(1 if are_multiples else settings["eps"], color="0.5", linestyle=":")
    ax.set_xlabel("Multiple of each feature's limit" if are_multiples else f"Size of the change ({settings['norm']})")
    ax.locator_params(axis="x", nbins=6)
    ax.grid(alpha=0.3)
