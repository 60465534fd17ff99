"""CNNs with group convolutions in their first stage only. Their logits are not invariant."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_robust.core.errors import check_count
from lightning_robust.core.resize import check_scales
from lightning_robust.core.threat.space import PerChannel
from lightning_robust.nets._basis import plane_group
from lightning_robust.nets._cnn import conv_block, conv_stages
from lightning_robust.nets._group_layers import GroupConv, LiftingConv
from lightning_robust.nets._network import NetSpec, Network, layout_at
from lightning_robust.nets._pooling import GlobalMaxPool
from lightning_robust.nets._scale import MultiScale
from lightning_robust.symmetry import Group

Stages = tuple[tuple[int, ...], ...]

# The trunks: each convolution's channels as a multiple of the width, with a 2x2 max-pool before each stage.
_SHORT: Stages = ((2,), (4,), (8,))
_PARALLEL = {4: _SHORT, 10: ((2, 2, 4), (4, 8), (8, 16, 16, 32))}
_PARALLEL_WITH_SCALES = {4: _SHORT, 10: ((2, 2), (4, 8, 8, 16, 16, 32))}
_CASCADED: dict[int, Stages] = {4: ((4,), (8,)), 10: ((4, 8), (8, 16), (16, 32, 32))}
_WEIGHTED = {4: _SHORT, 10: ((2, 2, 4, 8, 16, 16, 32, 32),)}


class _Concatenation(nn.Module):
    def __init__(self, *branches: nn.Module) -> None:
        super().__init__()
        self.branches = nn.ModuleDict({str(index): branch for index, branch in enumerate(branches)})

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.branches.values()], dim=1)


class _WeightedSum(nn.Module):
    def __init__(self, plain: nn.Module, lifted: nn.Module) -> None:
        super().__init__()
        self.plain, self.lifted = plain, lifted
        self.share_logits = nn.Parameter(torch.full((2,), 0.5))

    def forward(self, x: Tensor) -> Tensor:
        shares = self.share_logits.softmax(dim=0)
        return nn.functional.relu(shares[0] * self.plain(x) + shares[1] * self.lifted(x))


def parallel_gcnn(
    num_classes: int = 10,
    in_channels: int = 3,
    *,
    depth: int = 10,
    width: int = 16,
    group: Group | str | None = None,
    scales: Sequence[float] | None = None,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
) -> Network:
    """A plain convolution beside a lifting one, concatenated, and then a plain CNN.

    Args:
        num_classes: The number of logits.
        in_channels: The channels of the input.
        depth: 4 or 10.
        width: The channels of the plain branch, and the fields of the lifted one.
        group: C_n or D_n. By default C4, and C8 with `scales`.
        scales: Factors such as `(0.5, 1, 2)`. Each adds a branch with its own weights on the resized image, and a 1x1
            convolution then fuses all branches.
        mean: With `std`, the normalisation that the network applies to its input.
        std: See `mean`.
    """
    if group is None:
        group = "C4" if scales is None else "C8"
    lift = LiftingConv(in_channels, check_count("width", width), group=group)
    plain, channels = conv_block(in_channels, width), width + lift.out_channels
    spec = NetSpec(num_classes, in_channels, mean, std)
    if scales is None:
        return _hybrid(spec, _Concatenation(plain, lift), channels, layout_at(depth, _PARALLEL), width)
    zooms = [MultiScale(conv_block(in_channels, width), [scale]) for scale in check_scales(scales)]
    branches = _Concatenation(plain, nn.Sequential(lift, nn.ReLU()), *zooms)
    first = nn.Sequential(branches, conv_block(channels + width * len(zooms), 2 * width, size=1))
    return _hybrid(spec, first, 2 * width, layout_at(depth, _PARALLEL_WITH_SCALES), width)


def cascaded_gcnn(
    num_classes: int = 10,
    in_channels: int = 3,
    *,
    depth: int = 10,
    width: int = 16,
    group: Group | str = "C4",
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
) -> Network:
    """A plain convolution whose channels are read as `width` fields, a group convolution, and then a plain CNN.

    The arguments are those of `parallel_gcnn`.
    """
    channels = check_count("width", width) * plane_group(group).order
    plain = conv_block(check_count("in_channels", in_channels), channels)
    first = nn.Sequential(*plain, GroupConv(width, width, group=group), nn.ReLU())
    return _hybrid(NetSpec(num_classes, in_channels, mean, std), first, channels, layout_at(depth, _CASCADED), width)


def weighted_parallel_gcnn(
    num_classes: int = 10,
    in_channels: int = 3,
    *,
    depth: int = 10,
    width: int = 16,
    group: Group | str = "C4",
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
) -> Network:
    """A plain convolution and a lifting one, added with two learned shares, and then a plain CNN.

    The arguments are those of `parallel_gcnn`.
    """
    lift = LiftingConv(in_channels, check_count("width", width), group=group)
    first = _WeightedSum(conv_block(in_channels, width), nn.Sequential(lift, nn.Conv2d(lift.out_channels, width, 1)))
    return _hybrid(NetSpec(num_classes, in_channels, mean, std), first, width, layout_at(depth, _WEIGHTED), width)


def _hybrid(spec: NetSpec, first: nn.Module, channels: int, trunk: Stages, width: int) -> Network:
    features, channels = conv_stages(channels, width, ((), *trunk))
    body = {"stem": first, "features": features, "pool": GlobalMaxPool()}
    return spec.group_net(body, channels, halvings=len(trunk))
