"""A report as one HTML page that loads nothing else."""

import itertools
from typing import Any

import numpy as np
import torch

from lightning_robust.audit._examples import decode
from lightning_robust.audit._report import wording
from lightning_robust.audit._report.formatting import IN_UNITS_OF_THE_TARGETS
from lightning_robust.audit._report.rendering import draw_curve, mark_sizes, plot, png_of, render
from lightning_robust.audit._scores import NO_CLASS
from lightning_robust.audit._sections.base import Row
from lightning_robust.core.errors import import_extra
from lightning_robust.metrics.internal import draw_rates

_MASKS = ("truth", "prediction", "attacked_prediction")


def require_page_libraries() -> None:
    for module in ("jinja2", "matplotlib"):
        import_extra(module, "report")


def render_page(report: Row) -> str:
    drawers = {"curve": _draw_curve, "transfer": _draw_transfer}
    derived = {
        "plots": {name: plot(draw, report) for name, draw in drawers.items() if name in report["parts"]},
        "colours": _colours_of_classes(report["examples"].get("masks", [])),
        "features": _features(report["settings"]),
        "terms": wording.terms_of(report),
        "threat": wording.threat_of(report),
        "own_attacks": wording.own_attacks(report),
        "titles": wording.SECTION_TITLES,
        "metric_titles": wording.METRIC_TITLES,
        "metric_meanings": wording.METRIC_MEANINGS,
    }
    return render("report.html.jinja", report | derived, {"png": _png, "mask_png": _mask_png})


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
    return png_of(pixels if pixels.ndim == 3 else np.stack([pixels] * 3, axis=2))


def _mask_png(mask: Row, colours: dict[int, tuple[int, ...]]) -> str:
    pixels = decode(mask)
    classes, places = np.unique(pixels, return_inverse=True)
    return png_of(np.array([colours[label] for label in classes], np.uint8)[places.reshape(pixels.shape)])


def _colours_of_classes(examples: list[Row]) -> dict[int, tuple[int, ...]]:
    """Only the classes in the pictures take one, so that colours seldom repeat. Ignored pixels are white."""
    maps = import_extra("matplotlib", "report").colormaps
    palette = [*maps["tab20"].colors[::2], *maps["tab20"].colors[1::2], *maps["tab20b"].colors]
    shown = {int(label) for example in examples for mask in _MASKS for label in np.unique(decode(example[mask]))}
    colours = dict(zip(sorted(shown - {NO_CLASS}), itertools.cycle(palette)))
    return {label: tuple(round(255 * part) for part in colours.get(label, (1, 1, 1))) for label in sorted(shown)}


def _draw_curve(ax: Any, report: Row) -> None:
    points, names = report["parts"]["curve"]["points"], list(report["metrics"])
    is_share = names[0] not in IN_UNITS_OF_THE_TARGETS
    for name in names:
        estimates = [point.get("metrics", point)[name] for point in points]
        draw_curve(ax, points, estimates, 100 if is_share else 1, label=wording.METRIC_TITLES.get(name))
    mark_sizes(ax, report["settings"])
    ax.set_ylim((-2, 102) if is_share else (0, None))
    if len(names) == 1:
        ax.set_ylabel(f"{wording.terms_of(report).measure}, %")
    else:
        ax.set_ylabel("%" if is_share else "Error")
        ax.legend()


def _draw_transfer(ax: Any, report: Row) -> None:
    rates = [[rate["value"] for rate in row] for row in report["parts"]["transfer"]["matrix"]]
    draw_rates(ax, torch.from_numpy(np.array(rates, dtype=float)))
