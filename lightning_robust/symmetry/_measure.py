"""Measuring how far a whole model is from equivariant."""

import torch
from torch import Tensor

from lightning_robust.core.errors import check_choice, warn
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.logits import Model, class_logits, find_logits, with_batch_axis
from lightning_robust.core.precision import float64_device, in_float64, without_tf32
from lightning_robust.core.sharding import is_sharded
from lightning_robust.core.threat.space import InputSpace, at_least_float32
from lightning_robust.symmetry._actions import Action, explaining_new_shape, sample_elements
from lightning_robust.symmetry._gradients import differentiable
from lightning_robust.symmetry._group import Group, as_group
from lightning_robust.symmetry._representation import Representation

KINDS = ("eta", "relative", "kl")
_JACOBIAN_PASSES = 32


def equivariance_errors(
    model: Model,
    x: Tensor,
    group: Group | str,
    kind: str = "eta",
    *,
    inputs: str | Representation | None = None,
    outputs: str | Representation = "invariant",
    degrees: float | None = None,
    samples: int = 8,
    seed: int = 0,
    space: InputSpace | None = None,
) -> Tensor:
    """The float64 error of each sample under each tested element, as `(B, elements)`.

    The model runs in eval mode, without TF32 and without a trace. The settings are those of
    `metrics.EquivarianceError`. For a device without float64, the result is on the CPU.

    Example:
        >>> equivariance_errors(lambda x: x.sum(dim=(2, 3)), torch.ones(1, 1, 4, 4), "C4", "relative").tolist()
        [[0.0, 0.0, 0.0]]
    """
    group = as_group(group)
    on_inputs, on_outputs = Action.on_inputs(group, inputs, x), Action(group, outputs)
    if on_inputs.is_map and space is not None:
        space._refuse_channels_last(x, "The equivariance error")
    kind = check_kind(kind, on_outputs)
    elements = sample_elements(group, samples, degrees, seed).elements

    def run(x: Tensor) -> Tensor:
        output = with_batch_axis(find_logits(model(x.clone())), len(x))
        if len(output) != len(x):
            raise ValueError(f"Expected one output for each of {len(x)} samples, got the shape {tuple(output.shape)}.")
        return at_least_float32(output)

    errors = []
    with evaluation_guard(model, x) as (x,), without_tf32():
        scale = _jacobian_norm(run, x, is_sharded(model), seed) * _lengths(x) if kind == "eta" else None
        with torch.no_grad():
            original = in_float64(run(x))
            for element in elements:
                moved = on_inputs(element, x, black(space, x))
                with explaining_new_shape(x, moved):
                    actual = in_float64(run(moved))
                expected, in_frame = on_outputs(element, original), on_outputs.in_frame(element, original)
                if actual.shape != expected.shape:
                    raise ValueError(
                        f"On a transformed input the outputs have the shape {tuple(actual.shape)}, where "
                        f'{tuple(expected.shape)} is due. Say outputs="map" if they move with the image, and use '
                        "square images if their size is fixed."
                    )
                if kind == "kl":
                    errors.append(_divergence(expected, actual, in_frame, on_outputs.is_map))
                else:
                    distance = _lengths((actual - expected) * in_frame)
                    reference = _lengths(expected * in_frame) if scale is None else scale
                    errors.append(torch.where(distance == 0, 0, distance / reference))
    result = torch.stack(errors, dim=1)
    if not result.isfinite().all():
        warn("The model returned NaN or infinite outputs, or the error has a denominator of 0, so it is not finite.")
    return result


def check_kind(kind: str, on_outputs: Action) -> str:
    kind = check_choice("kind", kind, KINDS)
    if kind == "kl" and not (on_outputs.is_trivial or on_outputs.is_map):
        raise ValueError(
            'kind="kl" needs logits, for the input or for each pixel. For vectors use "relative" or "eta".'
        )
    return kind


def black(space: InputSpace | None, x: Tensor) -> Tensor | float:
    """The pixel value 0, in the units of the batch."""
    return 0.0 if space is None else space.from_pixels(at_least_float32(torch.zeros_like(x[:1])))


def _lengths(batch: Tensor) -> Tensor:
    return in_float64(batch).reshape(len(batch), -1).norm(dim=1)


def _divergence(expected: Tensor, actual: Tensor, in_frame: Tensor, is_map: bool) -> Tensor:
    def log_probabilities(logits: Tensor) -> Tensor:
        if not is_map:
            return class_logits(logits, len(logits)).log_softmax(dim=1)
        logits = logits.unsqueeze(1) if logits.ndim == 3 and in_frame.ndim == 2 else logits
        return (torch.cat([torch.zeros_like(logits), logits], dim=1) if logits.shape[1] == 1 else logits).log_softmax(1)

    p, q = log_probabilities(expected), log_probabilities(actual)
    each = torch.where(p == -torch.inf, 0, p.exp() * (p - q)).sum(dim=1).clamp(min=0)
    weights = in_frame.expand_as(each).reshape(len(each), -1)
    return (each.reshape(len(each), -1) * weights).sum(dim=1) / weights.sum(dim=1)


def _jacobian_norm(run: Model, x: Tensor, fresh_passes: bool, seed: int) -> Tensor:
    """Exact for few outputs. Otherwise the mean of `|J^T v|^2` over random signs `v`, the same for every sample."""
    run = differentiable(run, x, 'The eta error divides by its length, so use kind="relative".')
    x = x.detach().requires_grad_()
    output = run(x)
    size = output[0].numel()
    if size <= _JACOBIAN_PASSES:
        probes = torch.eye(size, device="cpu")
    else:
        signs = torch.randint(2, (_JACOBIAN_PASSES, size), generator=torch.Generator().manual_seed(seed), device="cpu")
        probes = (2 * signs.double() - 1) / _JACOBIAN_PASSES**0.5
    squares = torch.zeros(len(x), dtype=torch.float64, device=float64_device(x.device))
    for index, probe in enumerate(probes.to(output) if output.requires_grad else ()):
        if fresh_passes and index:  # a sharded model frees its weights after each backward pass
            output = run(x)
        total = (output.reshape(len(x), -1) * probe).sum()
        (gradient,) = torch.autograd.grad(total, x, retain_graph=not fresh_passes, materialize_grads=True)
        squares += _lengths(gradient).square()
    if (squares == 0).any():
        warn('The input gradients are all zero for some samples, and eta divides by them. Use kind="relative".')
    return squares.sqrt()
