"""Diversifying vulnerabilities (Yang et al., 2020)."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.attacks.internal import ActiveSamples, StepRule, last_iterate
from lightning_robust.core.errors import MOST_STEPS, check_count, check_number
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.logits import find_logits
from lightning_robust.core.rows import on_rows
from lightning_robust.core.sharding import is_sharded
from lightning_robust.core.threat.per_feature import Values
from lightning_robust.core.threat.space import InputSpace, at_least_float32
from lightning_robust.ensembles._inner_layers import intercepted, layer_at, weighted_layers
from lightning_robust.ensembles._linf import linf_feasible_set
from lightning_robust.ensembles._outputs import checked_members, read_logits, stack_logits, summed_cross_entropy


def dverge_layers(member: nn.Module, example: Tensor) -> list[str]:
    """The paths of the linear layers and convolutions before the head, or of the batch norms that follow them.

    Layers that the input's gradient does not reach, such as those that make a position bias, are left out.
    """
    layers = [after for _, after in weighted_layers(member, example)]
    with evaluation_guard(member, example) as (x,):
        layers = [path for path in layers if _Features(member, path)(x.requires_grad_()).requires_grad]
    if not layers:
        raise ValueError(
            "DVERGE found no linear layer or convolution in a member with a gradient with respect to the input. Name "
            "its layers with layers=, and freeze them with requires_grad_(False), not with no_grad or detach."
        )
    return layers[:-1] or layers


def dverge_inputs(
    member: nn.Module,
    x: Tensor,
    targets: Tensor,
    layer: str,
    eps: Values = 0.07,
    steps: int = 10,
    step_size: float | None = None,
    *,
    space: InputSpace | None = None,
) -> Tensor:
    """Inputs within the linf radius `eps` of `x`, in which the member sees the features of `targets`.

    It runs in eval mode, and leaves no trace on the member.

    Args:
        member: A classifier.
        x: The inputs, whose labels the results keep.
        targets: As many other inputs.
        layer: The dotted path of the layer whose outputs are matched.
        eps: In pixel units. Each feature may have its own.
        steps: Up to 1,000,000 sign steps, with a momentum of 1.
        step_size: That of the feature with the largest radius. By default `eps / steps`.
        space: The input bounds, mask and normalisation.
    """
    if targets.shape != x.shape:
        raise ValueError(f"targets must have the shape of x, {tuple(x.shape)}; got {tuple(targets.shape)}.")
    return distil(member, x, targets, None, layer, eps, steps, step_size, space)


@torch.compiler.disable
def distil(
    member: nn.Module,
    x: Tensor,
    targets: Tensor,
    target_rows: Tensor | None,
    layer: str,
    eps: Values,
    steps: int,
    step_size: float | None,
    space: InputSpace | None,
) -> Tensor:
    """`dverge_inputs`, for targets that are the samples `x[target_rows]`."""
    check_count("steps", steps, at_most=MOST_STEPS)
    features = _Features(member, layer)
    with evaluation_guard(member, x, targets) as (x, targets):
        feasible = linf_feasible_set(x, eps, space)
        length = feasible.eps / steps if step_size is None else check_number("step_size", step_size)
        with torch.no_grad(), on_rows(target_rows):
            wanted = features(targets)
        return last_iterate(feasible, _DistillationRule(features, wanted, steps, length))


@dataclass
class _DistillationRule(StepRule):
    features: "_Features"
    wanted: Tensor
    steps: int
    length: float

    def start(self, active: ActiveSamples) -> None:
        active.delta, active.momentum = active.feasible.centre(), active.feasible.centre()

    def evaluate(self, active: ActiveSamples, inputs: Tensor) -> None:
        active.gradient = self.features.gradient(inputs.requires_grad_(), self.wanted)

    def step(self, active: ActiveSamples, number: int) -> None:
        gradient = active.feasible.per_pixel(active.gradient).nan_to_num()
        active.momentum += gradient / gradient.abs().sum(dim=1, keepdim=True).clamp(
            min=torch.finfo(gradient.dtype).tiny
        )
        active.delta = active.feasible.step(active.delta, -active.momentum, self.length)


def dverge_loss(members: Iterable[nn.Module], distilled: Iterable[Tensor], y: Tensor) -> Tensor:
    """The sum of each member's cross-entropies on the inputs that `dverge_inputs` made for each of the others."""
    members, distilled = checked_members(members), list(distilled)
    if len(distilled) != len(members):
        raise ValueError(f"Give one batch for each of the {len(members)} members, got {len(distilled)}.")
    outputs = [member(x) for i, member in enumerate(members) for j, x in enumerate(distilled) if i != j]
    if not outputs:
        return at_least_float32(distilled[0].new_zeros(()))
    return summed_cross_entropy(*read_logits(stack_logits(outputs, len(distilled[0])), y))


class _Reached(BaseException):
    """Ends a pass at the layer. Not an Exception, so that user code lets it through."""


class _Features:
    def __init__(self, member: nn.Module, path: str) -> None:
        self._member, self._path, self._layer = member, path, layer_at(member, path, "layers")
        # FSDP2 gathers the weights for a backward pass only when that starts from the member's output.
        self._runs_to_the_end = is_sharded(member)
        self._logits: list[Tensor] = []

    def __call__(self, x: Tensor) -> Tensor:
        found = []

        def keep(forward: Callable[[Tensor], Any], inputs: Tensor) -> Any:
            output = forward(inputs)
            features = output[0] if isinstance(output, tuple | list) else output
            if not isinstance(features, Tensor):
                raise TypeError(
                    f"{self._path!r} returns a {type(output).__name__}. Choose a layer that gives a tensor."
                )
            if not self._runs_to_the_end:
                found.append(features)
                raise _Reached
            found.append(features.clone())  # an activation may follow in place
            return output

        with intercepted(self._layer, self._path, keep), suppress(_Reached):
            self._logits = [find_logits(self._member(x.clone()))]
        return found[0]

    def gradient(self, x: Tensor, wanted: Tensor) -> Tensor:
        """Of half the squared distance between the features and `wanted`."""
        features = self(x)
        if not features.requires_grad:
            raise ValueError(
                f"The output of {self._path!r} has no gradient with respect to the input. Freeze layers with "
                "requires_grad_(False), and not with no_grad or detach."
            )
        weights = [features.detach() - wanted, *map(torch.zeros_like, self._logits)]
        return torch.autograd.grad([features, *self._logits], x, weights)[0]
