"""A comparison as one HTML page, whose size does not grow with the number of samples or classes."""

from typing import Any

from lightning_robust.audit._comparison.summary import classes_that_moved, direction, results_of, verdict
from lightning_robust.audit._report.rendering import draw_curve, mark_sizes, plot, render
from lightning_robust.audit._sections.base import Row

_MOST_CLASSES, _MOST_SAMPLES = 15, 50


def render_page(content: Row) -> str:
    derived = {
        "plot": plot(_draw_curves, content) if content["a"]["curve"] and content["b"]["curve"] else None,
        "results": results_of(content),
        "fell": classes_that_moved(content, -1),
        "rose": classes_that_moved(content, 1),
        "worse": _samples_that_moved(content, -1),
        "better": _samples_that_moved(content, 1),
        "most_classes": _MOST_CLASSES,
        "most_samples": _MOST_SAMPLES,
    }
    return render("comparison.html.jinja", content | derived, {"verdict": verdict, "direction": direction})


def _samples_that_moved(content: Row, sign: int) -> list[Row]:
    """Those whose robustness changed come first. Robust ranks above only right, and that above wrong."""

    def change(sample: Row) -> int:
        before, after = (2 * sample[side]["robust"] + sample[side]["correct"] for side in "ab")
        return sign * (after - before)

    return sorted((sample for sample in content["changed"] if change(sample) > 0), key=change, reverse=True)


def _draw_curves(ax: Any, content: Row) -> None:
    for side, style in (("a", {"color": "#e69f00", "marker": "s", "linestyle": "--"}), ("b", {"color": "#0072b2"})):
        points = content[side]["curve"]
        draw_curve(ax, points, [point["accuracy"] for point in points], 100, label=side.upper(), **style)
    mark_sizes(ax, content["settings"])
    ax.set(ylim=(-2, 102), ylabel=f"{content['wording']['measure']}, %")
    ax.legend()
