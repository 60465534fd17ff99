"""A report as one HTML page that loads nothing else."""

import base64
import io
import itertools
import math
from collections.abc import Callable
from importlib import resources
from typing import Any

import numpy as np
import torch

from lightning_robust.audit._examples import decode
from lightning_robust.audit._intervals import Estimate
from lightning_robust.audit._scores import NO_CLASS
from lightning_robust.audit._sections.base import Row
from lightning_robust.core.errors import import_extra
from lightning_robust.metrics.internal import draw_rates

METRIC_TITLES = {
    "miou": "mIoU",
    "pixel_accuracy": "Pixel accuracy",
    "exact_match": "Exact match",
    "micro_f1": "Micro F1",
    "macro_f1": "Macro F1",
    "mae": "MAE",
    "rmse": "RMSE",
}
_IN_UNITS_OF_THE_TARGETS = ("mae", "rmse")
_MOST_VALUES_SHOWN = 12
_MASKS = ("truth", "prediction", "attacked_prediction")


def require_page_libraries() -> None:
    for module in ("jinja2", "matplotlib"):
        import_extra(module, "report")


def render_page(report: Row) -> str:
    jinja2 = import_extra("jinja2", "report")
    loader = jinja2.FunctionLoader(lambda name: (resources.files(__package__) / name).read_text("utf-8"))
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(percent=percent, as_percent=_as_percent, number=_formatted, radius=radius, png=_png)
    environment.filters.update(
        score=score, mask_png=_mask_png, masked=masked, position=_position, briefly=_briefly, features=_features
    )
    drawers = {"curve": _draw_curve, "transfer": _draw_transfer}
    plots = {name: _plot(draw, report) for name, draw in drawers.items() if name in report["parts"]}
    colours = _colours_of_classes(report["examples"].get("masks", []))
    template = environment.get_template("report.html.jinja")
    return template.render(report, plots=plots, colours=colours, metric_titles=METRIC_TITLES)


def score(estimate: Estimate, metric: str, interval: bool = True) -> str:
    return _formatted(estimate, interval, _as_number if metric in _IN_UNITS_OF_THE_TARGETS else _as_percent)


def _as_number(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= value < 1e9 else f"{value:.4g}"


def percent(estimate: Estimate, interval: bool = True) -> str:
    return _formatted(estimate, interval, _as_percent)


def _as_percent(value: float) -> str:
    """Rounding never shows 0% or 100% for a value that is neither."""
    return f"{value if value in (0, 1) else min(max(value, 0.001), 0.999):.1%}"


def _formatted(estimate: Estimate, interval: bool = True, write: Callable[[float], str] = "{:.3g}".format) -> str:
    value, low, high = estimate["value"], estimate["low"], estimate["high"]
    if value is None:
        return "undefined"
    if not interval or low is None or high is None:
        return write(value)
    return f"{write(value)} ({write(low)} to {write(high)})"


def radius(eps: float | list[Any]) -> str:
    if isinstance(eps, list):
        return f"{radius(np.min(eps))} to {radius(np.max(eps))} by feature"
    levels = round(255 * eps)
    is_in_levels = 0 < levels < 255 and math.isclose(levels, 255 * eps, rel_tol=1e-6) and round(eps, 3) != eps
    return f"{levels}/255" if is_in_levels else f"{eps:.4g}"


def masked(settings: Row) -> str:
    """The end of a phrase that names the radius."""
    mask = settings["space"].get("mask")
    return "" if mask is None or np.all(mask) else f", on the {_as_percent(np.mean(mask))} of entries in the mask"


def _position(point: Row) -> str:
    """Of a point of the curve."""
    return radius(point["eps"]) if "eps" in point else f"{point['multiple']:g} times eps"


def _briefly(values: Any) -> str:
    if np.size(array := np.array(values, dtype=float)) <= _MOST_VALUES_SHOWN:
        return str(values)
    return f"of shape {array.shape}, in report.json"


def _features(settings: Row) -> list[tuple[Any, ...]]:
    """The radius, the bounds and the mask of each column, if those of a table differ."""
    space = settings["space"]
    given = settings["eps"], *(space["bounds"] or (None, None)), space.get("mask", True)
    columns = np.broadcast_arrays(*(np.array(values, dtype=object) for values in given))
    if (shape := columns[0].shape)[:-1] not in ((), (1,)) or not shape:  # `keepdim` leaves an axis for the batch
        return []
    return list(zip(*(column.flatten() for column in columns), strict=True))


def _png(picture: Row) -> str:
    pixels = decode(picture)
    return _png_of(pixels if pixels.ndim == 3 else np.stack([pixels] * 3, axis=2))


def _mask_png(mask: Row, colours: dict[int, tuple[int, ...]]) -> str:
    pixels = decode(mask)
    classes, places = np.unique(pixels, return_inverse=True)
    return _png_of(np.array([colours[label] for label in classes], np.uint8)[places.reshape(pixels.shape)])


def _png_of(colours: np.ndarray) -> str:
    buffer = io.BytesIO()
    import_extra("matplotlib.image", "report").imsave(buffer, colours, format="png", metadata={"Software": None})
    return _data_url("image/png", buffer)


def _colours_of_classes(examples: list[Row]) -> dict[int, tuple[int, ...]]:
    """Only the classes in the pictures take one, so that colours seldom repeat. Ignored pixels are white."""
    maps = import_extra("matplotlib", "report").colormaps
    palette = [*maps["tab20"].colors[::2], *maps["tab20"].colors[1::2], *maps["tab20b"].colors]
    shown = {int(label) for example in examples for mask in _MASKS for label in np.unique(decode(example[mask]))}
    colours = dict(zip(sorted(shown - {NO_CLASS}), itertools.cycle(palette)))
    return {label: tuple(round(255 * part) for part in colours.get(label, (1, 1, 1))) for label in sorted(shown)}


def _plot(draw: Callable[[Any, Row], None], report: Row) -> str:
    """Without pyplot, which would open a window. No text of the user's goes into a plot."""
    figure, buffer = import_extra("matplotlib.figure", "report").Figure((5, 3.4), layout="constrained"), io.BytesIO()
    draw(figure.subplots(), report)
    figure.savefig(buffer, format="svg")
    return _data_url("image/svg+xml", buffer)


def _data_url(kind: str, buffer: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _draw_curve(ax: Any, report: Row) -> None:
    points, settings = report["parts"]["curve"]["points"], report["settings"]
    are_multiples = "multiple" in points[0]
    radii, names = [point["multiple" if are_multiples else "eps"] for point in points], list(report["metrics"])
    is_share = names[0] not in _IN_UNITS_OF_THE_TARGETS
    for name in names:
        estimates = [point.get("metrics", point)[name] for point in points]
        ends = np.array([[estimate[key] for estimate in estimates] for key in ("value", "low", "high")], dtype=float)
        value, low, high = ends * (100 if is_share else 1)
        ax.errorbar(radii, value, [value - low, high - value], marker="o", capsize=3, label=METRIC_TITLES.get(name))
    ax.axvline(1 if are_multiples else settings["eps"], color="0.5", linestyle=":")
    ax.set_xlabel("Multiple of each feature's radius" if are_multiples else f"Radius ({settings['norm']})")
    ax.set_ylim((-2, 102) if is_share else (0, None))
    if len(names) == 1:
        ax.set_ylabel("Accuracy, %")
    else:
        ax.set_ylabel("%" if is_share else "Error")
        ax.legend()
    ax.locator_params(axis="x", nbins=6)
    ax.grid(alpha=0.3)


def _draw_transfer(ax: Any, report: Row) -> None:
    rates = [[rate["value"] for rate in row] for row in report["parts"]["transfer"]["matrix"]]
    draw_rates(ax, torch.from_numpy(np.array(rates, dtype=float)))
