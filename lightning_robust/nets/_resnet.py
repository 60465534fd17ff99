"""Residual networks for small images: a 3x3 first convolution and no pooling before the first stage."""

from collections.abc import Callable
from typing import NamedTuple, cast

from torch import Tensor, nn

from lightning_robust.core.errors import check_count
from lightning_robust.core.threat.space import PerChannel
from lightning_robust.nets._network import NetSpec, layout_at


class Layout(NamedTuple):
    width: int
    blocks: tuple[int, ...]
    bottleneck: bool = False


LAYOUTS = {
    18: Layout(64, (2, 2, 2, 2)),
    20: Layout(16, (3, 3, 3)),
    34: Layout(64, (3, 4, 6, 3)),
    50: Layout(64, (3, 4, 6, 3), bottleneck=True),
}


def conv_bn(in_channels: int, out_channels: int, size: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(in_channels, out_channels, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return [conv, nn.BatchNorm2d(out_channels)]


def conv_alone(in_channels: int, out_channels: int, size: int, stride: int = 1) -> list[nn.Module]:
    """With a bias, and weights that keep the size of its inputs."""
    conv = nn.Conv2d(in_channels, out_channels, size, stride, padding=size // 2)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="linear")
    nn.init.zeros_(conv.get_parameter("bias"))
    return [conv]


class ResidualBlock(nn.Module):
    def __init__(
        self, in_channels: int, width: int, stride: int, bottleneck: bool, conv_bn: Callable[..., list[nn.Module]]
    ) -> None:
        super().__init__()
        self.out_channels = 4 * width if bottleneck else width
        if bottleneck:
            self.branch = nn.Sequential(
                *conv_bn(in_channels, width, 1),
                nn.ReLU(),
                *conv_bn(width, width, 3, stride),
                nn.ReLU(),
                *conv_bn(width, self.out_channels, 1),
            )
        else:
            self.branch = nn.Sequential(*conv_bn(in_channels, width, 3, stride), nn.ReLU(), *conv_bn(width, width, 3))
        reshapes = stride != 1 or in_channels != self.out_channels
        self.shortcut = nn.Sequential(*(conv_bn(in_channels, self.out_channels, 1, stride) if reshapes else ()))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.relu(self.branch(x) + self.shortcut(x))


def residual_blocks(
    layout: Layout, conv_bn: Callable[..., list[nn.Module]] = conv_bn, pool: Callable[[], nn.Module] | None = None
) -> tuple[nn.Sequential, int]:
    """The blocks, and the channels that they end with. A `pool` before each later stage takes the stride's place."""
    blocks, channels = nn.Sequential(), layout.width
    for stage, count in enumerate(layout.blocks):
        if stage > 0 and pool is not None:
            blocks.append(pool())
        for position in range(count):
            stride = 2 if stage > 0 and position == 0 and pool is None else 1
            block = ResidualBlock(channels, layout.width * 2**stage, stride, layout.bottleneck, conv_bn)
            blocks.append(block)
            channels = block.out_channels
    return blocks, channels


def _shrink_branches(blocks: nn.Sequential) -> None:
    """Without batch norm, the outputs and the effect of a step would grow with the number of blocks."""
    for block in blocks:
        for layer in cast(ResidualBlock, block).branch:
            if isinstance(layer, nn.Conv2d):
                layer.weight.detach().mul_(len(blocks) ** -0.5)


def resnet(
    depth: int,
    num_classes: int,
    in_channels: int,
    mean: PerChannel | None,
    std: PerChannel | None,
    batch_norm: bool = True,
) -> nn.Module:
    if not isinstance(batch_norm, bool):
        raise TypeError(f"batch_norm must be True or False, got {batch_norm!r}.")
    layout, layers = layout_at(depth, LAYOUTS), conv_bn if batch_norm else conv_alone
    stem = nn.Sequential(*layers(check_count("in_channels", in_channels), layout.width, 3), nn.ReLU())
    blocks, channels = residual_blocks(layout, layers)
    if not batch_norm:
        _shrink_branches(blocks)
    body = {"stem": stem, "blocks": blocks, "pool": nn.AdaptiveAvgPool2d(1)}
    return NetSpec(num_classes, in_channels, mean, std).plain_net(body, channels)


def resnet18(
    num_classes: int = 10,
    in_channels: int = 3,
    *,
    batch_norm: bool = True,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
) -> nn.Module:
    """Four stages of 64 to 512 channels, with two basic blocks each."""
    return resnet(18, num_classes, in_channels, mean, std, batch_norm)


def resnet20(
    num_classes: int = 10,
    in_channels: int = 3,
    *,
    batch_norm: bool = True,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
) -> nn.Module:
    """Three stages of 16 to 64 channels, with three basic blocks each."""
    return resnet(20, num_classes, in_channels, mean, std, batch_norm)


def resnet34(
    num_classes: int = 10,
    in_channels: int = 3,
    *,
    batch_norm: bool = True,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
) -> nn.Module:
    """Four stages of 64 to 512 channels, with 3, 4, 6 and 3 basic blocks."""
    return resnet(34, num_classes, in_channels, mean, std, batch_norm)


def resnet50(
    num_classes: int = 10,
    in_channels: int = 3,
    *,
    batch_norm: bool = True,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
) -> nn.Module:
    """Four stages of 256 to 2048 channels, with 3, 4, 6 and 3 bottleneck blocks."""
    return resnet(50, num_classes, in_channels, mean, std, batch_norm)
