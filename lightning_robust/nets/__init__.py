"""The architectures as plain `nn.Module`s. They take pixels and normalise inside, so that eps is in pixel units."""

from lightning_robust.nets._cnn import standard_cnn
from lightning_robust.nets._dla import dla
from lightning_robust.nets._equivariant import equivariant_cnn, scale_equivariant_cnn
from lightning_robust.nets._export import export
from lightning_robust.nets._group_average import GroupAverage
from lightning_robust.nets._group_layers import GroupBatchNorm, GroupConv, GroupPool, LiftingConv, SymmetricPool
from lightning_robust.nets._group_resnet import group_resnet
from lightning_robust.nets._hybrid import cascaded_gcnn, parallel_gcnn, weighted_parallel_gcnn
from lightning_robust.nets._normalize import Normalize
from lightning_robust.nets._resnet import resnet18, resnet20, resnet34, resnet50
from lightning_robust.nets._scale import MultiScale

__all__ = [
    "GroupAverage",
    "GroupBatchNorm",
    "GroupConv",
    "GroupPool",
    "LiftingConv",
    "MultiScale",
    "Normalize",
    "SymmetricPool",
    "cascaded_gcnn",
    "dla",
    "equivariant_cnn",
    "export",
    "group_resnet",
    "parallel_gcnn",
    "resnet18",
    "resnet20",
    "resnet34",
    "resnet50",
    "scale_equivariant_cnn",
    "standard_cnn",
    "weighted_parallel_gcnn",
]
