"""Invariance for any classifier, by averaging over a group."""

import torch
from torch import Tensor, nn

from lightning_robust.core.logits import find_logits, with_batch_axis
from lightning_robust.core.threat.space import at_least_float32
from lightning_robust.nets._image_orbit import ImageOrbit
from lightning_robust.symmetry import Group
from lightning_robust.symmetry.internal import explaining_new_shape


class GroupAverage(nn.Module):
    """The mean of `model`'s outputs over the rotated and mirrored copies of an image.

    It is exactly invariant to the group's quarter turns and flips, and approximately to its other rotations. It costs
    one pass for each element. A model that knows only upright images loses accuracy, so fine-tune it wrapped.

    Args:
        model: Maps images to logits or probabilities, which may be in `.logits` or the first item. It is kept as
            `.model`. The mean is a plain tensor of the same kind.
        group: A finite group of the plane, such as `"C4"`, `"D4"`, `"flip"` or `"C8"`.

    Example:
        >>> net, x = GroupAverage(nn.Sequential(nn.Flatten(), nn.Linear(25, 3)), "D4").eval(), torch.rand(2, 1, 5, 5)
        >>> torch.equal(net(x.rot90(1, (2, 3))), net(x))
        True
    """

    def __init__(self, model: nn.Module, group: Group | str) -> None:
        super().__init__()
        self.model, self._orbit = check_module(model), ImageOrbit(group)
        self.group = self._orbit.group

    def forward(self, x: Tensor) -> Tensor:
        copies, outputs = self._orbit(x), {}
        for indices in self._passes(copies):
            with explaining_new_shape(x, copies[indices[0]]):
                output = class_scores(self.model, torch.cat([copies[index] for index in indices]))
            for place, index in enumerate(indices):
                outputs[index] = at_least_float32(output[place * len(x) : (place + 1) * len(x)])
        return (self._orbit.sum([outputs[index] for index in range(len(copies))]) / len(copies)).to(output.dtype)

    def _passes(self, copies: list[Tensor]) -> list[list[int]]:
        """In training the copies share a batch, so that batch norm's statistics do not depend on how images lie."""
        if not self.training:
            return [[index] for index in range(len(copies))]
        is_upright = [copy.shape == copies[0].shape for copy in copies]
        passes = [[index for index, found in enumerate(is_upright) if found == wanted] for wanted in (True, False)]
        return [indices for indices in passes if indices]

    def extra_repr(self) -> str:
        return f"group={self.group}"


def check_module(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {model!r}.")
    return model


def class_scores(model: nn.Module, images: Tensor) -> Tensor:
    """What the model says of each image as a whole. A map would have to turn with the image."""
    output = with_batch_axis(find_logits(model(images)), len(images))
    is_one_row_each = output.shape[:1] == images.shape[:1] and all(size == 1 for size in output.shape[2:])
    if not (is_one_row_each and output.is_floating_point()):
        raise TypeError(
            f"Expected floats of the shape ({len(images)}, classes), but the model returned {output.dtype} values of "
            f"the shape {tuple(output.shape)}. Wrap a whole classifier that returns logits, not one that returns "
            "maps, tokens or labels."
        )
    return output
