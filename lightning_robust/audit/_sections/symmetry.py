"""The sections that transform the input: equivariance under a group, and verdicts over a range of transforms."""

import dataclasses
import statistics

import torch
from torch import Tensor

from lightning_robust.audit._examples import Gallery, before_and_after
from lightning_robust.audit._intervals import finite, mean, share
from lightning_robust.audit._sections.attack_accounts import ranges_of
from lightning_robust.audit._sections.base import DoesNotApply, Row, Section, as_rows
from lightning_robust.audit._settings import Settings
from lightning_robust.core.image_layout import looks_channels_last
from lightning_robust.core.logits import Model
from lightning_robust.core.precision import in_float64
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.geometric import Verdict
from lightning_robust.geometric.internal import Validator
from lightning_robust.metrics import EquivarianceError, TransformedAccuracy
from lightning_robust.symmetry.internal import FixedShapeError


class EquivarianceSection(Section):
    def __init__(self, settings: Settings, probed: ProbedModel, x: Tensor) -> None:
        if settings.group is None and x.ndim != 4:
            raise DoesNotApply(f"{_no_images(x)} Name a group that acts on them to measure this.")
        _require_channels_first(settings, x)
        group, inputs = settings.group or "C4", "image" if x.ndim == 4 else None
        self._error = EquivarianceError(group, "relative", inputs=inputs, space=settings.space, seed=settings.seed)
        self._accuracy = TransformedAccuracy(group, inputs=inputs, space=settings.space, seed=settings.seed)
        if x.ndim == 4 and x.shape[2] != x.shape[3]:
            try:
                self._accuracy.measure(probed.model, x, torch.zeros(len(x), dtype=torch.long, device=x.device))
            except FixedShapeError as error:
                raise DoesNotApply(str(error)) from error

    def measure(self, model: Model, x: Tensor, classes: Tensor) -> list[Row]:
        moved = self._accuracy.measure(model, x, classes)
        right = in_float64(moved["transformed"]) / len(self._accuracy._elements)
        return as_rows({**self._error.measure(model, x, classes), "share_right": right, "always": moved["always"]})

    def summarise(self, rows: list[Row]) -> Row:
        worst = "worst" if self._accuracy._is_complete else "worst_sampled"
        return {
            "group": self._error.group.name,
            "error": mean((row["error"] for row in rows), lowest=0),
            "mean": mean((row["share_right"] for row in rows), 0, 1),
            worst: share(row["always"] for row in rows),
        }


class GeometricSection(Section):
    def __init__(self, settings: Settings, probed: ProbedModel, x: Tensor) -> None:
        if settings.transform is None and x.ndim not in (4, 5):
            raise DoesNotApply(_no_images(x))
        _require_channels_first(settings, x)
        transform, search = settings.transform or settings.budget.transform, settings.search or settings.budget.search
        space = dataclasses.replace(settings.space, mask=None)  # a transform is another threat, and moves everything
        if space._has_bounds_per_feature:
            raise DoesNotApply("Transforms need one range for all entries, and the bounds differ between features.")
        self._validator = Validator(transform, search, space=None if space == InputSpace() else space)
        self._validator.transform._check_inputs(x)
        self._gallery = Gallery(settings.examples)

    def measure(self, model: Model, x: Tensor, classes: Tensor) -> list[Row]:
        result = self._validator.measure(model, x, classes)
        if result.interrupted:
            raise KeyboardInterrupt
        rows: list[Row] = []
        for i, (verdict, worst) in enumerate(zip(result.verdicts, result.parameters, strict=True)):
            row: Row = {"verdict": str(verdict), "margin": finite(result.margins[i].item())}
            row |= {"parameters": worst.tolist(), "queries": int(result.queries[i])}
            was_moved = not worst.equal(result.transform.identity)
            if verdict is Verdict.UNSAFE and was_moved and self._gallery.admits(int(classes[i])):
                image = x[i : i + 1]
                row["pictures"] = before_and_after(image, result.transform.apply(image, worst), result.transform.space)
            rows.append(row)
        return rows

    def summarise(self, rows: list[Row]) -> Row:
        transform = self._validator.transform
        return {
            "transform": repr(transform),
            "search": repr(self._validator.search),
            "ranges": ranges_of(transform),
            "median_queries": statistics.median(row["queries"] for row in rows),
            **{name: share(row["verdict"] == name for row in rows) for name in map(str, Verdict)},
        }


def _require_channels_first(settings: Settings, x: Tensor) -> None:
    if settings.space._has_channels_last(x) or looks_channels_last(x):
        raise DoesNotApply("The inputs have their channels last, and images have (channels, height, width).")


def _no_images(x: Tensor) -> str:
    return f"The inputs have the shape {tuple(x.shape[1:])}, and images have (channels, height, width)."
