"""One class for each pixel."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.core.speculation import rarely
from lightning_robust.tasks._base import checked_ignore_index
from lightning_robust.tasks._many_decisions import ManyDecisions, binary_margins


class Segmentation(ManyDecisions):
    """Attacks push the pixels that are still right, never stop early, and keep the input of least pixel accuracy.

    Its methods get `(B, K, ...)` logits, also from a model that ends in a softmax, with any number of spatial axes.
    Masks hold class numbers, as `(B, ...)` or `(B, 1, ...)`, or are one-hot. A model with a single map of logits has
    the classes 0 and 1.

    Args:
        ignore_index: Pixels with this label count in no loss.

    Example:
        >>> logits, mask = torch.tensor([[[0.0, 0.0, 5.0], [0.0, 9.0, 0.0]]]), torch.tensor([[0, 0, 255]])
        >>> Segmentation(ignore_index=255).loss(logits, mask)  # log 2 from the first pixel; the second is wrong
        tensor([0.3466])
    """

    ignore_index = -100
    _output_form = "maps"

    def __init__(self, ignore_index: int = -100) -> None:
        self.ignore_index = checked_ignore_index(ignore_index)

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The mean over an image's pixels of the cross-entropy, with 0 for those that are wrong already."""
        y = _class_map(y, outputs.shape[1:], self.ignore_index)
        return self._mean(self._cross_entropies(outputs, y).where(self._margins(outputs.detach(), y) >= 0, 0), y)

    def _read_targets(self, y: Tensor, shape: torch.Size) -> Tensor:
        """The other private methods take what this returns."""
        classes = _class_map(y, shape, self.ignore_index)
        count = 2 if _is_single_map(shape, classes) else shape[0]
        if rarely(is_stray := ((classes < 0) | (classes >= count)) & (classes != self.ignore_index)):
            stray = int(classes[is_stray].max())
            raise ValueError(
                f"A mask holds the label {stray}, and the model has the classes 0 to {count - 1}. If it marks pixels "
                f"that do not count, give the attack task=Segmentation(ignore_index={stray})."
            )
        return classes

    def _counted(self, y: Tensor) -> Tensor:
        return y.reshape(len(y), -1) != self.ignore_index

    def _margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        if _is_single_map(outputs.shape[1:], y):
            margins = binary_margins(outputs, y)
        else:
            logits, classes = _by_pixel(outputs, y)
            margins = logits.gather(1, classes).squeeze(1) - logits.scatter(1, classes, -math.inf).amax(dim=1)
        return margins.where(self._counted(y), math.inf)

    def _cross_entropies(self, outputs: Tensor, y: Tensor, temperature: Tensor | float = 1) -> Tensor:
        if _is_single_map(outputs.shape[1:], y):
            losses = nn.functional.softplus(-binary_margins(outputs, y) / temperature)
        else:
            scale = 1 / temperature[..., None] if isinstance(temperature, Tensor) else 1 / temperature
            losses = _CrossEntropy.apply(*_by_pixel(outputs, y), scale)
        return losses.where(self._counted(y), 0)


class _CrossEntropy(torch.autograd.Function):
    """Of `scale * logits`. It needs one tensor of their size beside them, where torch's needs three."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, classes: Tensor, scale: Tensor | float) -> Tensor:
        top = logits.amax(dim=1, keepdim=True)
        log_total = (logits - top).mul_(scale).exp_().sum(dim=1, keepdim=True).log_()
        ctx.save_for_backward(logits, classes, top, log_total)
        ctx.scale = scale
        return (log_total + (top - logits.gather(1, classes)) * scale).squeeze(1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logits, classes, top, log_total = ctx.saved_tensors
        others = (logits - top).mul_(ctx.scale).sub_(log_total).exp_().scatter_(1, classes, 0)
        # On a confident pixel, the label's own `p - 1` would be all rounding.
        slopes = others.scatter_(1, classes, -others.sum(dim=1, keepdim=True))
        return slopes.mul_(gradient.unsqueeze(1) * ctx.scale), None, None


def _is_single_map(shape: torch.Size, classes: Tensor) -> bool:
    return shape.numel() == classes.shape[1:].numel()


def _by_pixel(outputs: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """`(B, K, N)` logits and `(B, 1, N)` classes that are in range, since one that is not ends a CUDA process."""
    return outputs.flatten(2), classes.reshape(len(classes), 1, -1).clamp(0, outputs.shape[1] - 1)


def _class_map(y: Tensor, shape: torch.Size, ignore_index: int) -> Tensor:
    """Class numbers as int64, for outputs of this `shape` for each sample."""
    own, of_outputs = ([size for size in sizes if size > 1] for sizes in (y.shape[1:], shape))
    has_class_axis = len(shape) > 1 and shape[0] > 1
    if has_class_axis and own == of_outputs[1:]:
        if y.is_floating_point() and rarely(y != y.round()):
            raise ValueError("Masks must hold whole class numbers. ToTensor() divides them by 255: use PILToTensor().")
        return y.long()
    if own != of_outputs or len(shape) < 2:
        raise ValueError(
            f"Segmentation needs logits of shape (classes, height, width) and a mask of shape (height, width) for each "
            f"sample, and got {tuple(shape)} and {tuple(y.shape[1:])}. Upsample the logits in the model or its step."
        )
    if not has_class_axis or len(shape) == 2:  # a single map, with or without its channel axis
        return y.round().long() if y.is_floating_point() else y.long()
    shares = y.reshape(len(y), *shape).float()
    if rarely(shares.sum(dim=1) > 1.02):
        raise ValueError("Some pixels of the masks are in several classes. For those, use task=MultiLabel().")
    largest, classes = shares.max(dim=1)
    return classes.where(largest > 0, ignore_index)
