"""Turning group layers into plain ones for deployment and for attacks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from lightning_robust._discovery import copy_without_trainer
from lightning_robust._shadowing import shadowed
from lightning_robust.nets._group_layers import GroupBatchNorm, GroupConv


def export(model: nn.Module) -> nn.Module:
    """A copy in eval mode, in which each group convolution is a `Conv2d` and each group batch norm a `BatchNorm2d`.

    It gives the same outputs without building kernels. Training it further would lose the symmetry.

    Example:
        >>> export(nn.Sequential(GroupConv(1, 2, group="C4")))[0]
        Conv2d(4, 8, kernel_size=(3, 3), stride=(1, 1), padding=(1, 1))
    """
    with torch.inference_mode(False):
        holder = nn.Sequential(copy_without_trainer(model))
        for parent in list(holder.modules()):
            for name, child in list(parent._modules.items()):
                if isinstance(child, GroupConv | GroupBatchNorm):
                    setattr(parent, name, child.export())
    return holder[0].eval()


class PlainStandIns:
    """Frozen exports of a model's group layers, which answer for them without a copy of the rest of the model."""

    def __init__(self, model: nn.Module | None) -> None:
        modules = () if model is None else model.modules()
        self.layers = {
            m: m.export().requires_grad_(False) for m in modules if isinstance(m, GroupConv | GroupBatchNorm)
        }

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer, plain in self.layers.items():
                stack.enter_context(shadowed(layer, "forward", plain.forward))
            yield
