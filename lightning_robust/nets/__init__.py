"""The architectures as plain `nn.Module`s. They take pixels and normalise inside, so that eps is in pixel units."""

from lightning_robust.nets._cnn import standard_cnn
from lightning_robust.nets._dla import dla
from lightning_robust.nets._normalize import Normalize
from lightning_robust.nets._resnet import resnet18, resnet20, resnet34, resnet50

__all__ = ["Normalize", "dla", "resnet18", "resnet20", "resnet34", "resnet50", "standard_cnn"]
