"""What a metric takes and how it decides, from its class and its settings."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from torchmetrics import Metric, classification, image, regression

from lightning_robust.core.errors import is_ours
from lightning_robust.metrics._any_metric.aimed_tasks import Displacement
from lightning_robust.metrics._displacement import DisplacementError
from lightning_robust.tasks import Regression

Family = Literal["binary", "multiclass", "multilabel", "overlap", "values", "unknown"]
"""`"overlap"` is for the metrics of `torchmetrics.segmentation`, which take masks and no probabilities."""

_COUNT_DECISIONS = (
    *(classification.BinaryStatScores, classification.BinaryConfusionMatrix),
    *(classification.MulticlassStatScores, classification.MulticlassConfusionMatrix),
    *(classification.MultilabelStatScores, classification.MultilabelConfusionMatrix),
    *(classification.MulticlassExactMatch, classification.MultilabelExactMatch),
)
_ABSOLUTE_ERRORS = (
    *(regression.MeanAbsoluteError, regression.MeanAbsolutePercentageError, regression.LogCoshError),
    *(regression.SymmetricMeanAbsolutePercentageError, regression.WeightedMeanAbsolutePercentageError),
)
_OF_SINGLE_PIXELS = (image.PeakSignalNoiseRatio, image.SpectralAngleMapper)
_FAMILIES: dict[str, Family] = {
    "torchmetrics.classification.Binary": "binary",
    "torchmetrics.classification.Multiclass": "multiclass",
    "torchmetrics.classification.Multilabel": "multilabel",
    "torchmetrics.segmentation.": "overlap",
    "torchmetrics.regression.": "values",
    "torchmetrics.image.": "values",
    "lightning_robust.metrics.DisplacementError": "values",
}


class MetricTraits(NamedTuple):
    """What the reading of a batch needs to know of one metric.

    Attributes:
        takes_outputs: Its `update` is not one that we know, so it gets the model's outputs and the targets as they are.
        counts_decisions: It sees only which answer wins, and not by how much.
        threshold: The probability above which it takes a yes or no as yes.
        regression: For a metric of values, the task whose loss fits it.
        is_of_images: Its targets are pictures, whose channels are no vectors.
        reads_neighbours: It needs whole pictures, as SSIM does.
    """

    family: Family = "unknown"
    takes_outputs: bool = True
    counts_decisions: bool = False
    ignore_index: int | None = None
    threshold: float = 0.5
    top_k: int = 1
    num_classes: int | None = None
    regression: Regression | None = None
    is_of_images: bool = False
    reads_neighbours: bool = False


def traits_of(metric: Metric) -> MetricTraits:
    """A wrapper such as `ClasswiseWrapper`, or a formula of metrics, has those of the first metric inside."""
    parts = list(working_parts(metric))
    first, family = parts[0], _family_of(parts[0])
    if family == "unknown" or any(_family_of(part) != family for part in parts):
        return MetricTraits(ignore_index=_setting(metric, "ignore_index", int))
    is_of_classes = family != "values"
    of_images = [part for part in parts if any(name.startswith("torchmetrics.image.") for name in _class_names(part))]
    return MetricTraits(
        family,
        takes_outputs=not all(map(_has_known_update, parts)),
        counts_decisions=family == "overlap" or all(isinstance(part, _COUNT_DECISIONS) for part in parts),
        ignore_index=_setting(first, "ignore_index", int),
        threshold=_setting(first, "threshold", float, 0.5) if is_of_classes else 0.5,
        top_k=_setting(first, "top_k", int, 1),
        num_classes=_setting(first, "num_classes", int),
        regression=None if is_of_classes else _regression_for(first),
        is_of_images=bool(of_images),
        reads_neighbours=not all(isinstance(part, _OF_SINGLE_PIXELS) for part in of_images),
    )


def working_parts(metric: Metric) -> Iterator[Metric]:
    """The metrics behind those of torchmetrics' wrappers that pass their arguments on."""
    home = type(metric).update.__module__
    passes_on = home.startswith(("torchmetrics.wrappers.", "torchmetrics.metric")) and "transformations" not in home
    held = [
        each for child in metric.children() for each in ([child] if isinstance(child, Metric) else child.children())
    ]
    inner = [part for part in held if passes_on and isinstance(part, Metric)]
    yield from [found for part in inner for found in working_parts(part)] or [metric]


def _class_names(metric: Metric) -> list[str]:
    return [".".join([*kind.__module__.split(".")[:2], kind.__name__]) for kind in type(metric).__mro__]


def _family_of(metric: Metric) -> Family:
    names = _class_names(metric)
    return next((family for start, family in _FAMILIES.items() for name in names if name.startswith(start)), "unknown")


def _has_known_update(metric: Metric) -> bool:
    return type(metric).update.__module__.startswith("torchmetrics.") or is_ours(type(metric).update)


def _setting(metric: Metric, name: str, kind: type, default: Any = None) -> Any:
    return value if isinstance(value := getattr(metric, name, None), kind) else default


def _regression_for(metric: Metric) -> Regression:
    if isinstance(metric, DisplacementError):
        return Displacement(metric.steps)
    return Regression("absolute" if isinstance(metric, _ABSOLUTE_ERRORS) else "squared")
