"""Noise, blur and pixelation for images of any size."""

import math

import torch
from torch import Tensor, nn

from lightning_robust.core.errors import check_choice, check_count
from lightning_robust.core.image_layout import refuse_channels_last
from lightning_robust.core.precision import in_full_precision
from lightning_robust.core.threat.noise import derive_seed, normal_from_uniform, uniform_per_sample
from lightning_robust.core.threat.space import InputSpace, at_least_float32
from lightning_robust.core.threat.threat_model import checked_space

STRENGTHS = {
    "noise": (0.04, 0.08, 0.12, 0.18, 0.26),  # the standard deviation, as a share of the input range
    "blur": (0.4, 0.6, 0.8, 1.1, 1.5),  # the standard deviation in pixels, for a shorter side of 32
    "pixelation": (0.8, 0.65, 0.5, 0.4, 0.3),  # the share of the resolution that is left
}
SEVERITIES = (1, 2, 3, 4, 5)


def check_severity(severity: int) -> int:
    if check_count("A severity", severity) not in SEVERITIES:
        raise ValueError(f"Severities go from 1 to 5, got {severity}.")
    return int(severity)


def corrupt(x: Tensor, kind: str, severity: int, *, space: InputSpace | None = None, seed: int = 0) -> Tensor:
    """A corrupted copy of a batch. These are this library's own recipes, and not those of CIFAR-10-C or ImageNet-C.

    Args:
        x: Images, with height and width on the last two axes. Noise takes inputs of any shape.
        kind: `"noise"`, `"blur"` or `"pixelation"`.
        severity: From 1 to 5.
        space: The input bounds and normalisation. Without bounds, the range counts as 1.
        seed: With a sample's own bytes, it fixes that sample's noise.

    Example:
        >>> corrupt(torch.arange(4.0).view(1, 1, 2, 2) / 4, "pixelation", 3)
        tensor([[[[0.3750, 0.3750],
                  [0.3750, 0.3750]]]])
    """
    kind, space = check_choice("kind", kind, STRENGTHS), checked_space(space)
    strength = STRENGTHS[kind][check_severity(severity) - 1]
    space._refuse_per_feature("A corruption")
    space.check(x)
    if kind != "noise" and x.ndim < 3:
        raise ValueError(f'{kind} needs images, and the inputs have shape {tuple(x.shape)}. Use only "noise".')
    if kind != "noise":
        refuse_channels_last(x, space, kind)
    if not x.numel():
        return x.clone()
    pixels = space.to_pixels(at_least_float32(x))
    low, high = space._limits
    if kind == "noise":
        uniform = uniform_per_sample(
            x, x.shape[1:].numel(), derive_seed(check_count("seed", seed, at_least=0), severity)
        )
        deviation = strength * (high - low if math.isfinite(high - low) else 1)
        pixels = pixels + deviation * normal_from_uniform(uniform).view(x.shape)
    else:
        planes = pixels.reshape(-1, 1, *x.shape[-2:])
        with in_full_precision(x.device):
            pixels = (_blurred if kind == "blur" else _pixelated)(planes, strength).reshape(x.shape)
    return space.from_pixels(pixels.clamp(low, high)).to(x.dtype)


def _blurred(planes: Tensor, strength: float) -> Tensor:
    deviation = strength * min(planes.shape[2:]) / 32
    reach = math.ceil(4 * deviation)
    offsets = torch.arange(-reach, reach + 1, dtype=planes.dtype, device=planes.device)
    taps = (-0.5 * (offsets / deviation).square()).softmax(dim=0)
    planes = nn.functional.pad(planes, (reach,) * 4, mode="replicate")
    return nn.functional.conv2d(nn.functional.conv2d(planes, taps.view(1, 1, -1, 1)), taps.view(1, 1, 1, -1))


def _pixelated(planes: Tensor, strength: float) -> Tensor:
    if planes.is_mps:  # which averages only over areas that divide the size
        return _pixelated(planes.cpu(), strength).to(planes.device)
    coarse = nn.functional.interpolate(planes, [max(int(strength * size), 1) for size in planes.shape[2:]], mode="area")
    return nn.functional.interpolate(coarse, planes.shape[2:], mode="nearest-exact")
