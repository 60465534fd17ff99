"""What an audit measured and against what, in words for a reader who does not know this library."""

from typing import NamedTuple

import numpy as np

from lightning_robust.audit._report.formatting import as_percent, radius
from lightning_robust.audit._sections.base import Row
from lightning_robust.audit._settings import EXTRA

METRIC_TITLES = {
    "miou": "mIoU",
    "pixel_accuracy": "Pixel accuracy",
    "exact_match": "Exact match",
    "micro_f1": "Micro F1",
    "macro_f1": "Macro F1",
    "mae": "MAE",
    "rmse": "RMSE",
}
METRIC_MEANINGS = {
    "miou": "the overlap of predicted and true masks, as a mean over the classes",
    "pixel_accuracy": "the share of pixels that get the right class",
    "exact_match": "the share of samples with every label right",
    "micro_f1": "the F1 score of all labels together",
    "macro_f1": "the mean of each label's F1 score",
    "mae": "the mean absolute error, so lower is better",
    "rmse": "the root mean squared error, so lower is better",
}
SECTION_TITLES = {
    "curve": "Smaller and larger changes",
    "masking": "Checks for misleading gradients",
    "equivariance": "Symmetry",
    "geometric": "Rotations and other transforms",
    "transfer": "Attacks shared between ensemble members",
    "diversity": "Diversity of ensemble members",
}
# By a part of the name. The first that fits counts.
_ATTACK_MEANINGS = {
    "Square": "a random search that needs no gradients",
    "Triage": "this library's default, a series of gradient searches",
    "APGD": "a gradient search that tunes its own step size",
    "PGD": "the standard gradient search",
    "FAB": "a search for the nearest decision boundary",
    "MORA": "a gradient search made for ensembles",
    "SummedLogits": "a gradient search on the sum of an ensemble's members",
    "SEA": "gradient searches made for segmentation",
}
_CHANGES = {
    "linf": "changes of up to {} to each input value",
    "l2": "changes to an input with a Euclidean length of up to {}",
    "l1": "changes to an input's values that add up to at most {}",
}
_PARAMETERS = {"degrees": "rotation", "scale": "zoom", "translate": "shift"}
_AXES = {"x": "horizontal ", "y": "vertical "}


class Terms(NamedTuple):
    """Without labels a sample can only keep its answer, and under a user's own threat nothing is within eps."""

    measure: str
    result: str
    right: str


def terms_of(report: Row) -> Terms:
    is_stability = report["labels"] == "predicted"
    measure, right = ("Stability", "unchanged") if is_stability else ("Accuracy", "right")
    if report["settings"]["own_threat"]:
        return Terms(measure, f"{measure} under your attacks", right)
    return Terms(measure, "Stability under attack" if is_stability else "Robust accuracy", right)


def threat_of(report: Row) -> str:
    """What follows "against"."""
    settings = report["settings"]
    if settings["own_threat"]:
        return "the changes that your attacks make"
    return changes_within(settings)


def changes_within(settings: Row) -> str:
    eps, norm, bounds = settings["eps"], settings["norm"], settings["space"]["bounds"]
    if isinstance(eps, list):
        text = f"changes to each feature of up to its own limit, from {radius(np.min(eps))} to {radius(np.max(eps))}"
    else:
        text = _CHANGES[norm].format(radius(eps))
    if bounds and all(isinstance(bound, int | float) for bound in bounds):
        text += f", on a scale of {bounds[0]:g} to {bounds[1]:g}"
    if (mask := settings["space"].get("mask")) is not None and not np.all(mask):
        text += f", in the {as_percent(np.mean(mask))} of values that may change"
    return f"{text} (the {norm} norm)"


def own_attacks(report: Row) -> list[str]:
    """Those that replaced ours. A threat of their own is named beside each."""
    if (names := report["settings"]["attacks"]) is None:
        return []
    turns = [t for t in report["parts"]["attacks"]["turns"] if t["name"] in names or t["name"].startswith(EXTRA)]
    return [f"{t['name']}, with {changes_of(t)}" if report["settings"]["own_threat"] else t["name"] for t in turns]


def changes_of(turn: Row) -> str:
    """What one of the user's attacks may do to an input."""
    return ", or ".join(
        "no stated limit" if threat is None else transforms_of(threat) if "ranges" in threat else changes_within(threat)
        for threat in turn["threats"]
    )


def attack_meaning(name: str) -> str:
    """Of one of the audit's own attacks, or an extra one."""
    if name.startswith(EXTRA):
        return "added by you"
    return next((meaning for part, meaning in _ATTACK_MEANINGS.items() if part in name), "")


def parameter(name: str, *values: float) -> str:
    """Of a transform, at one value or over a range."""
    kind, _, axis = name.partition("_")
    title = _AXES[axis] + _PARAMETERS.get(kind, kind) if axis in _AXES else _PARAMETERS.get(name, name)
    written = [f"{100 * v:.3g}%" if kind == "translate" else f"{v:.3g}{'°' * (kind == 'degrees')}" for v in values]
    return f"{title} {'from ' * (len(values) > 1)}{' to '.join(written)}"


def transforms_of(geometric: Row) -> str:
    return ", ".join(parameter(each["name"], each["lower"], each["upper"]) for each in geometric["ranges"])


def class_name(label: int, names: list[str] | None) -> str:
    return names[label] if names else f"class {label}"
