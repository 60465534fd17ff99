"""A plain convolutional network, the baseline for the other architectures."""

from collections import OrderedDict

from torch import nn

from lightning_robust._errors import check_count
from lightning_robust._space import PerChannel
from lightning_robust.nets._normalize import input_layer

# Each convolution's channels as a multiple of the width. A 2x2 max-pool separates the stages.
_STAGES = {
    4: ((1,), (2,), (4,), (8,)),
    10: ((1,), (2,), (2, 4), (4, 8), (8, 16), (16, 16)),
}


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
    if depth not in _STAGES:
        raise ValueError(f"depth must be one of {list(_STAGES)}, got {depth!r}.")
    channels, width = check_count("in_channels", in_channels), check_count("width", width)
    layers: list[nn.Module] = []
    for stage in _STAGES[depth]:
        if layers:
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        for out_channels in (width * multiple for multiple in stage):
            layers += [nn.Conv2d(channels, out_channels, 3, padding=1), nn.BatchNorm2d(out_channels), nn.ReLU()]
            channels = out_channels
    return nn.Sequential(
        OrderedDict(
            normalize=input_layer(mean, std),
            features=nn.Sequential(*layers),
            pool=nn.AdaptiveMaxPool2d(1),
            flatten=nn.Flatten(),
            head=nn.Linear(channels, check_count("num_classes", num_classes)),
        )
    )
