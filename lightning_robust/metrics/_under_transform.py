"""Any metric, on inputs and targets that a group has moved."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from lightning_robust.core.logits import Model
from lightning_robust.core.threat.space import InputSpace, at_least_float32
from lightning_robust.metrics._any_metric.aimed_tasks import Displacement
from lightning_robust.metrics._any_metric.reading import Reading
from lightning_robust.metrics._any_metric.task_kind import MULTI_LABEL
from lightning_robust.metrics._any_metric.wrapper import MetricWrapper
from lightning_robust.metrics._symmetry import Moves
from lightning_robust.symmetry import Group, Representation, as_group
from lightning_robust.symmetry.internal import Action, Element

_OF_CLASSES = ("classification", "segmentation", MULTI_LABEL)
_SAY_OUTPUTS = (
    'Say outputs="invariant" if the targets stay, outputs="map" if they move with the image, or name the '
    'representation on their last axis, as in outputs="V".'
)


class UnderTransform(MetricWrapper):
    """Any metric of torchmetrics, on inputs that a group has moved. `compute` gives a dict.

    `clean` is the metric on the inputs as they are, and `transformed` the metric over the moved inputs of all tested
    elements other than the identity. `combined` is their geometric mean, and NaN if either is negative.

    Args:
        metric: A `Metric` whose `update` takes `(preds, target)`, or a `MetricCollection`. Only copies are updated.
        group: A `Group` or its name. One with up to 17 elements is tested in full.
        outputs: How the targets move: `"invariant"`; `"map"`, of which only pixels in the frame count; or the
            representation on their last axis. By default labels and single numbers stay; masks, maps with one
            channel and the targets of image metrics move with the image; and the trajectories of `ADE` and `FDE` are
            vectors. Others need it.

    The other settings are those of `EquivarianceError`.

    Example:
        >>> from torchmetrics import MeanAbsoluteError
        >>> metric, x = UnderTransform(MeanAbsoluteError(), "flip", outputs="V"), torch.tensor([[1.0, 2.0]])
        >>> result = metric(lambda x: x.abs(), x, x)  # wrong once the first coordinate is mirrored
        >>> result["clean"].item(), result["transformed"].item()
        (0.0, 1.0)
    """

    def __init__(
        self,
        metric: Metric | MetricCollection,
        group: Group | str,
        *,
        inputs: str | Representation | None = None,
        outputs: str | Representation | None = None,
        degrees: float | None = None,
        samples: int = 8,
        seed: int = 0,
        space: InputSpace | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(metric, ["clean", "transformed"], **kwargs)
        self._needs_classes = False
        self.group = as_group(group)
        self._moves = Moves(self.group, inputs, degrees, samples, seed, space)
        self._on_targets = None if outputs is None else Action(self.group, outputs)

    def measure(self, model: Model, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        on_inputs = self._moves.action_on(x, type(self).__name__)
        way_out = f"For UnderTransform: {_SAY_OUTPUTS}" if self._on_targets is None else None
        probed, readings = self._readings(model, x, y, way_out=way_out)
        on_targets = self._on_targets or Action(self.group, self._usual_outputs(readings, on_inputs, x, y))
        are_classes = any(reading.kind in _OF_CLASSES for reading in readings)
        if are_classes and not (on_targets.is_trivial or on_targets.is_map):
            raise ValueError('The targets are classes, and no vectors. Say outputs="invariant" or outputs="map".')

        def feed(part: str, outputs: Tensor, targets: Tensor, in_frame: Tensor | None = None) -> None:
            for member, reading in enumerate(readings):
                self._feed(part, member, reading.arguments(outputs, targets, in_frame))

        feed("clean", probed.logits(x), y)
        for element, outputs in self._moves.outputs(probed, on_inputs, x):
            feed("transformed", outputs, *_moved(on_targets, element, y, are_classes))
        return {}

    def _usual_outputs(self, readings: list[Reading], on_inputs: Action, x: Tensor, y: Tensor) -> str:
        kinds, entries = {reading.kind for reading in readings}, y.shape[1:].numel()
        if entries == 1 or kinds == {"classification"} or (kinds == {MULTI_LABEL} and y.ndim == 2):
            return "invariant"
        if not on_inputs.is_map:
            if kinds <= set(_OF_CLASSES) and self.group.dimension == x.shape[-1]:
                return "invariant"  # a label for each point of a cloud
            are_paths = any(isinstance(reading.traits.regression, Displacement) for reading in readings)
            if are_paths and y.shape[-1] == self.group.dimension:
                return "V"
        frame = x.shape[-(len(self.group.shift_sizes) or 2) :]
        is_like_image = on_inputs.is_map and y.shape[1:][-len(frame) :] == frame
        has_no_vectors = kinds <= set(_OF_CLASSES) or any(reading.traits.is_of_images for reading in readings)
        if is_like_image and (frame.numel() == entries or has_no_vectors):
            return "map"
        raise ValueError(f"Cannot tell how {self.group} acts on targets of the shape {tuple(y.shape)}. {_SAY_OUTPUTS}")

    def _combine(self, results: dict[str, Any]) -> dict[str, Any]:
        return {**results, "combined": _geometric_mean(results["clean"], results["transformed"])}


def _moved(act: Action, element: Element, y: Tensor, are_classes: bool) -> tuple[Tensor, Tensor | None]:
    """The targets and, unless all are, which of their pixels are in the frame."""
    if not act.is_map:
        return act(element, y if act.is_trivial else at_least_float32(y)), None
    nearest = are_classes or not y.is_floating_point()
    in_frame = act.in_frame(element, y.new_empty(y.shape[-2:], dtype=torch.float32), nearest).bool()
    return act(element, y, nearest=nearest), None if in_frame.all() else in_frame


def _geometric_mean(clean: Any, transformed: Any) -> Any:
    if isinstance(clean, Mapping):
        return {key: _geometric_mean(clean[key], transformed[key]) for key in clean if key in transformed}
    if isinstance(clean, list | tuple):
        return tuple(map(_geometric_mean, clean, transformed))
    clean, transformed = torch.as_tensor(clean), torch.as_tensor(transformed)
    if clean.shape != transformed.shape:  # as for a curve, or a value for each sample
        return torch.full((), torch.nan, device=clean.device)
    return clean.sqrt() * transformed.sqrt()  # the root of the product would make two negative scores a good one
