"""How a model answers when its input is rotated, flipped or shifted."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_robust.core.errors import check_choice
from lightning_robust.core.labels import hard_classes
from lightning_robust.core.logits import Model, find_logits, is_correct
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.rows import first_rows
from lightning_robust.core.step_task import current_step_task
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.core.threat.threat_model import checked_space
from lightning_robust.metrics._base import RobustnessMetric
from lightning_robust.symmetry import Group, Representation, as_group, equivariance_errors
from lightning_robust.symmetry.internal import Action, Element, black, check_kind, explaining_new_shape, sample_elements


class EquivarianceError(RobustnessMetric):
    """How far `model(g x)` is from `g model(x)`, as a mean over samples and group elements. Labels play no part.

    Args:
        group: A `Group` or its name. One with up to 17 elements is tested in full.
        kind: `"eta"` divides the distance by `|J|_F |x|`, and `"relative"` by the output's length. `"kl"` is the
            divergence between the two predictions.
        inputs: `"image"`, or the representation on their last axis. By default images for a group of the plane and
            4-D batches, and otherwise `"V"`. A 90° rotation swaps an image's height and width, and crops nothing.
        outputs: `"invariant"`; `"map"` for dense outputs, of which only pixels in the frame count; or the
            representation on their last axis, such as `"V"`. By default `"map"` in a step that segments images, and
            otherwise `"invariant"`.
        over_group: `"max"` takes each sample's largest error among the tested elements.
        degrees: For `"SO(2)"` and `"O(2)"`, the widest angle. By default the whole circle.
        samples: How many elements of a larger group are tested, up to 10,000.
        seed: Chooses them.
        space: The normalisation that batches arrive with, so that rotated images are filled with black.
        kwargs: For `torchmetrics.Metric`.

    Example:
        >>> metric = EquivarianceError("SO(3)", "relative", outputs="V")
        >>> bool(metric(lambda x: 2 * x, torch.rand(4, 3), torch.zeros(4)) < 1e-6)
        True
    """

    higher_is_better = False
    plot_lower_bound = 0.0

    error: Tensor

    def __init__(
        self,
        group: Group | str,
        kind: str = "eta",
        *,
        inputs: str | Representation | None = None,
        outputs: str | Representation | None = None,
        over_group: str = "mean",
        degrees: float | None = None,
        samples: int = 8,
        seed: int = 0,
        space: InputSpace | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(["error"], **kwargs)
        self._needs_classes = False
        self.group = as_group(group)
        self._outputs = outputs
        self.kind = check_kind(kind, Action(self.group, outputs or "invariant"))
        self.over_group = check_choice("over_group", over_group, ("mean", "max"))
        self._moves = Moves(self.group, inputs, degrees, samples, seed, space)
        self._settings: dict[str, Any] = {"inputs": inputs, "space": space}
        self._settings |= {"degrees": degrees, "samples": samples, "seed": seed}

    def measure(self, model: Model, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        step, on_inputs = current_step_task(), self._moves.action_on(x, "The equivariance error")
        segments = step is not None and step.kind == "segmentation" and on_inputs.is_map
        outputs = self._outputs or ("map" if segments else "invariant")
        with torch.no_grad(), first_rows(x) as probe:
            output = find_logits(model(probe.clone()))
        if Action(self.group, outputs).is_trivial and output.ndim <= 2:  # for its warnings about the outputs
            ProbedModel(model, x, form="classes" if self.kind == "kl" or not y.is_floating_point() else "values")
        errors = equivariance_errors(model, x, self.group, self.kind, outputs=outputs, **self._settings)
        return {"error": errors.amax(1) if self.over_group == "max" else errors.mean(1)}

    def compute(self) -> Tensor:
        """In float64. NaN if there were no samples, or if an output was NaN."""
        return self.error / self.total


class TransformedAccuracy(RobustnessMetric):
    """Accuracy on inputs that a group has moved. `compute` gives a dict.

    `clean` is the plain accuracy, `mean` that over the tested elements other than the identity, and `combined` their
    geometric mean. `worst` is the share of samples that are right as they are and under every element. If only some
    elements are tested it is named `worst_sampled`, and is an estimate from above.

    The settings are those of `EquivarianceError`.

    Example:
        >>> metric = TransformedAccuracy("flip", inputs="V")  # mirrors the first coordinate
        >>> result = metric(lambda x: 3 * x, torch.tensor([[1.0, 0.0], [0.0, 1.0]]), torch.tensor([0, 1]))
        >>> result["clean"].item(), result["worst"].item()
        (1.0, 0.5)
    """

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    clean: Tensor
    transformed: Tensor
    always: Tensor

    def __init__(
        self,
        group: Group | str,
        *,
        inputs: str | Representation | None = None,
        degrees: float | None = None,
        samples: int = 8,
        seed: int = 0,
        space: InputSpace | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(dict.fromkeys(("clean", "transformed", "always"), torch.tensor(0)), **kwargs)
        self.group = as_group(group)
        self._moves = Moves(self.group, inputs, degrees, samples, seed, space)
        self._elements, self._is_complete = self._moves.elements, self._moves.is_complete

    def measure(self, model: Model, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        act, probed = self._moves.action_on(x, type(self).__name__), ProbedModel(model, x, y)
        classes = hard_classes(y, len(x), probed.num_classes)
        clean = is_correct(probed.logits(x), classes)
        moved = torch.stack([is_correct(logits, classes) for _, logits in self._moves.outputs(probed, act, x)])
        return {"clean": clean, "transformed": moved.sum(dim=0), "always": clean & moved.all(dim=0)}

    def compute(self) -> dict[str, Tensor]:
        """Shares of all samples, or NaN if there were none."""
        clean, mean = self.clean / self.total, self.transformed / (self.total * len(self._elements))
        worst = "worst" if self._is_complete else "worst_sampled"
        return {"clean": clean, "mean": mean, worst: self.always / self.total, "combined": (clean * mean).sqrt()}


class Moves:
    """The elements of a group that a metric tests, and what they do to its inputs."""

    def __init__(
        self,
        group: Group,
        inputs: str | Representation | None,
        degrees: float | None,
        samples: int,
        seed: int,
        space: InputSpace | None,
    ) -> None:
        self.elements, self.is_complete = sample_elements(group, samples, degrees, seed)
        if not self.elements:
            raise ValueError(f"{group} holds only the identity, so there is nothing to test. Choose a larger group.")
        if inputs is not None and Action(group, inputs).is_trivial:
            raise ValueError('Inputs that are "invariant" never move. Say inputs="image", or name a representation.')
        checked_space(space)
        self._group, self._inputs, self._space = group, inputs, space

    def action_on(self, x: Tensor, user: str) -> Action:
        (self._space or InputSpace(None)).check(x)
        act = Action.on_inputs(self._group, self._inputs, x)
        if act.is_map and self._space is not None:
            self._space._refuse_channels_last(x, user)
        return act

    def outputs(self, probed: ProbedModel, act: Action, x: Tensor) -> Iterator[tuple[Element, Tensor]]:
        fill = black(self._space, x)
        for element in self.elements:
            inputs = act(element, x, fill)
            with explaining_new_shape(x, inputs):
                outputs = probed.logits(inputs)
            yield element, outputs
