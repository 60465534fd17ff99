"""A plain convolutional network, the baseline for the other architectures."""

from collections.abc import Sequence

from torch import nn

from lightning_robust.core.errors import check_count
from lightning_robust.core.threat.space import PerChannel
from lightning_robust.nets._network import NetSpec, layout_at
from lightning_robust.nets._pooling import GlobalMaxPool

# Each convolution's channels as a multiple of the width. A 2x2 max-pool separates the stages.
_STAGES = {
    4: ((1,), (2,), (4,), (8,)),
    10: ((1,), (2,), (2, 4), (4, 8), (8, 16), (16, 16)),
}


def conv_block(in_channels: int, out_channels: int, size: int = 3) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, size, padding=size // 2)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU())


def conv_stages(channels: int, width: int, stages: Sequence[Sequence[int]]) -> tuple[nn.Sequential, int]:
    """The layers, and the channels that they end with."""
    layers = nn.Sequential()
    for index, stage in enumerate(stages):
        if index:
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        for multiple in stage:
            layers.extend(conv_block(channels, width * multiple))
            channels = width * multiple
    return layers, channels


def standard_cnn(
    num_classes: int = 10,
    in_channels: int = 3,
    *,
    depth: int = 10,
    width: int = 16,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
) -> nn.Module:
    """3x3 convolutions with batch norm and ReLU, then global max pooling and a linear layer. Any image size works.

    Args:
        num_classes: The number of logits.
        in_channels: The channels of the input.
        depth: The number of convolutions, 4 or 10.
        width: The channels of the first convolution.
        mean: With `std`, the normalisation that the network applies to its input.
        std: See `mean`.
    """
    stages = layout_at(depth, _STAGES)
    features, channels = conv_stages(check_count("in_channels", in_channels), check_count("width", width), stages)
    body = {"features": features, "pool": GlobalMaxPool()}
    return NetSpec(num_classes, in_channels, mean, std).plain_net(body, channels)
