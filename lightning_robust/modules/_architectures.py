"""The named architectures as LightningModules."""

from typing import Any

from lightning_robust.core.threat.space import PerChannel
from lightning_robust.modules._classifier import Classifier, settings_in
from lightning_robust.nets import standard_cnn
from lightning_robust.nets.internal import resnet


class StandardCNN(Classifier):
    """`nets.standard_cnn`, whose arguments it takes, with `optimizer`, `lr`, `weight_decay` and `scheduler`."""

    def __init__(
        self,
        num_classes: int = 10,
        in_channels: int = 3,
        *,
        depth: int = 10,
        width: int = 16,
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        **training: Any,
    ) -> None:
        super().__init__(
            standard_cnn(num_classes, in_channels, depth=depth, width=width, mean=mean, std=std), **training
        )
        self._remember(**settings_in(locals()))


class ResNet(Classifier):
    """A CIFAR-style ResNet.

    Args:
        num_classes: The number of logits.
        in_channels: The channels of the input.
        depth: 18, 20, 34 or 50.
        batch_norm: Whether a batch norm follows each convolution.
        mean: With `std`, the normalisation that the network applies to its input.
        std: See `mean`.
        training: `optimizer`, `lr`, `weight_decay` and `scheduler`, as for `Classifier`.
    """

    def __init__(
        self,
        num_classes: int = 10,
        in_channels: int = 3,
        *,
        depth: int = 18,
        batch_norm: bool = True,
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        **training: Any,
    ) -> None:
        super().__init__(resnet(depth, num_classes, in_channels, mean, std, batch_norm), **training)
        self._remember(**settings_in(locals()))
