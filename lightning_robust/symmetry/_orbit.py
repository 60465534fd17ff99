"""A logit's input gradient, averaged over the transformed copies of the input."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from lightning_robust.core.discovery.model import find_model
from lightning_robust.core.errors import warn
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.labels import hard_classes
from lightning_robust.core.logits import Model, class_logits
from lightning_robust.core.resize import check_scales, resized, zoomed
from lightning_robust.core.threat.space import InputSpace, at_least_float32
from lightning_robust.symmetry._actions import Action, explaining_new_shape, sample_elements
from lightning_robust.symmetry._gradients import differentiable
from lightning_robust.symmetry._group import Element, Group, as_group
from lightning_robust.symmetry._measure import black
from lightning_robust.symmetry._representation import Representation


def orbit_gradient(
    model: Model,
    x: Tensor,
    group: Group | str | None,
    classes: Tensor | None = None,
    *,
    aligned: bool = False,
    scales: Sequence[float] = (1.0,),
    inputs: str | Representation | None = None,
    degrees: float | None = None,
    samples: int = 8,
    seed: int = 0,
    space: InputSpace | None = None,
) -> Tensor:
    """The mean over `g`, the identity included, of a logit's gradient at `g x`. It has the shape of `x`.

    The model runs in eval mode and without a trace.

    Args:
        model: Maps inputs to logits.
        x: A batch of inputs.
        group: A `Group` or its name, or `None` for `scales` alone.
        classes: Whose logit, for each sample. By default the class that is predicted for `x`.
        aligned: Carry each gradient back to `x` by the transpose of `g`. Where an invariant model is differentiable,
            this gives the plain gradient, while the raw mean gives its symmetric part. 90° rotations of
            images that are not square need it.
        scales: Each image is also resized by these factors. Raw gradients are resized back to the grid of `x`.
        inputs: As for `metrics.EquivarianceError`, like `degrees`, `samples`, `seed` and `space`.

    Example:
        >>> orbit_gradient(lambda x: x, torch.tensor([[2.0, 1.0]]), "C4")  # the first logit is the first coordinate
        tensor([[1., 0.]])
    """
    model, scales = find_model(model), check_scales(scales)
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError("x must be a tensor of floating-point inputs. For 8-bit images, use x.float() / 255.")
    if scales != (1.0,) and x.ndim != 4:
        raise ValueError(f"scales needs images of the shape (batch, channels, height, width), got {tuple(x.shape)}.")
    elements: list[Element | None] = [None]
    if group is not None:
        act = Action.on_inputs(as_group(group), inputs, x)
        elements += sample_elements(act.group, samples, degrees, seed).elements
    if not len(x):
        return torch.zeros_like(x)
    with evaluation_guard(model, x) as (x,):
        run = differentiable(model, x, "Give its floating-point version.")
        with torch.no_grad():
            logits = class_logits(model(x.clone()), len(x))
        classes = logits.argmax(dim=1) if classes is None else hard_classes(classes, len(x), logits.shape[1])
        index, total = classes.to(x.device).clone()[:, None], at_least_float32(torch.zeros_like(x))
        x.requires_grad_()
        for element, scale in product(elements, scales):
            moved = x if element is None else act(element, x, black(space, x))
            if moved.shape != x.shape and not aligned:
                raise ValueError(
                    "A 90° rotation swaps the height and width of these images, so the raw gradients have no mean. "
                    "Pass aligned=True, or use square images."
                )
            with explaining_new_shape(x, moved):
                moved = moved if scale == 1 else zoomed(moved, scale)
                chosen = class_logits(run(moved), len(x)).gather(1, index).sum()
            if not chosen.requires_grad:
                raise ValueError("The logits have no gradient with respect to the input.")
            (gradient,) = torch.autograd.grad(chosen, x if aligned else moved, materialize_grads=True)
            total += resized(gradient, x.shape[2:])
            if gradient.reshape(len(x), -1).eq(0).all(dim=1).any():
                warn("The input gradients are all zero for some samples: the model is flat there.")
    return (total / (len(elements) * len(scales))).to(x.dtype)
