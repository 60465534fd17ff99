"""What the other packages of this library use beyond the public names. None of it is public."""

from lightning_robust.nets._canonicalized import Canonicalized
from lightning_robust.nets._group_average import check_module
from lightning_robust.nets._normalize import normalised
from lightning_robust.nets._resnet import resnet
