"""Rotation, zoom, shear and shift, by bilinear sampling."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.core.determinism import deterministic_resampling
from lightning_robust.core.errors import check_number
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.geometric._transforms.base import Range, Transform, symmetric

OneOrTwo = float | Sequence[float]


class Affine(Transform):
    """Each setting is a half-width, and each that is not 0 makes parameters. What comes in from outside is black.

    The output pixel `p`, measured from the centre, reads the input at `Rot(degrees) Shear diag(scale) p + translate`.
    So positive degrees rotate the picture anticlockwise, a scale above 1 shrinks it, and a positive shift moves it
    left or up.

    Args:
        degrees: Of the angle.
        scale: Of the factor around 1. One number zooms both axes together; `(x, y)` gives each its own factor.
        translate: Of the shifts, as a share of the width and of the height. One number or `(x, y)`.
        shear: Of the two off-diagonal entries of `Shear`. One number or `(x, y)`.
        space: The bounds of the pixels, and the normalisation that batches arrive with.

    Example:
        >>> Affine(degrees=20, scale=0.1, translate=(0.05, 0)).names
        ['degrees', 'scale', 'translate_x']
    """

    def __init__(
        self,
        degrees: float = 0,
        scale: OneOrTwo = 0,
        translate: OneOrTwo = 0,
        shear: OneOrTwo = 0,
        *,
        space: InputSpace | None = None,
    ) -> None:
        if isinstance(degrees, tuple | list):
            raise TypeError(f"degrees is one half-width: degrees=20 covers -20 to 20. Got {degrees!r}.")
        self.degrees = check_number("degrees", degrees, at_most=180)
        self.scale = _half_widths("scale", scale, "0.1 covers the factors from 0.9 to 1.1")
        self.translate = _half_widths("translate", translate, "0.1 covers a tenth of the size, either way")
        self.shear = _half_widths("shear", shear, "0.1 covers about 6 degrees, either way")
        super().__init__(space)

    @property
    def _ranges(self) -> list[Range]:
        def per_axis(name: str, half_widths: OneOrTwo, identity: float = 0.0) -> list[Range]:
            x, y = _pair(half_widths)
            return symmetric(f"{name}_x", x, identity) + symmetric(f"{name}_y", y, identity)

        scale = symmetric("scale", self.scale, 1) if isinstance(self.scale, float) else per_axis("scale", self.scale, 1)
        rotation = symmetric("degrees", self.degrees)
        return rotation + scale + per_axis("shear", self.shear) + per_axis("translate", self.translate)

    def _change(self, intensity: Tensor, parameters: Tensor, limits: tuple[float, float]) -> Tensor:
        given, zero = dict(zip(self.names, parameters.unbind(dim=1), strict=True)), intensity.new_zeros(len(intensity))
        scale_x, scale_y = (given.get(f"scale_{axis}", given.get("scale", zero + 1)) for axis in "xy")
        shear_x, shear_y, shift_x, shift_y, angle = (
            given.get(name, zero) for name in ("shear_x", "shear_y", "translate_x", "translate_y", "degrees")
        )
        cos, sin = angle.deg2rad().cos(), angle.deg2rad().sin()
        height, width = intensity.shape[2:]
        # grid_sample's coordinates span -1 to 1 on both axes. Without the aspect ratio, a rotation would shear.
        source_x = ((cos - sin * shear_y) * scale_x, (cos * shear_x - sin) * scale_y * (height / width), 2 * shift_x)
        source_y = ((sin + cos * shear_y) * scale_x * (width / height), (sin * shear_x + cos) * scale_y, 2 * shift_y)
        by_x, by_y, offset = torch.stack([*source_x, *source_y], dim=1).view(-1, 2, 3, 1, 1).unbind(dim=2)
        # Not affine_grid: its matrix product may run in TF32, which is off by a tenth of a pixel on large images.
        grid = (by_x * centres(width, intensity) + offset) + by_y * centres(height, intensity).unsqueeze(1)
        with deterministic_resampling(grid if grid.requires_grad else intensity):
            return nn.functional.grid_sample(intensity, grid.permute(0, 2, 3, 1), align_corners=False)

    def _parameter_lipschitz(self, intensity: Tensor, limits: tuple[float, float], for_this_image: bool) -> list[float]:
        height, width = intensity.shape[1:]
        y, x = torch.meshgrid(*(centres(size, intensity).abs() * size / 2 for size in (height, width)), indexing="ij")
        radius, zoom, shear = x.hypot(y), 1 + max(_pair(self.scale)), 1 + max(_pair(self.shear))
        # How fast each pixel's source moves, in pixels for each unit of a parameter.
        speeds: dict[str, Tensor | int] = {
            "degrees": shear * zoom * radius * math.pi / 180,
            "scale": shear * radius,
            "scale_x": shear * x,
            "scale_y": shear * y,
            "shear_x": zoom * y,
            "shear_y": zoom * x,
            "translate_x": width,
            "translate_y": height,
        }
        padded = nn.functional.pad(intensity, (1, 1, 1, 1))
        across, down = padded.diff(dim=2).abs(), padded.diff(dim=1).abs()
        gradients: Tensor | tuple[Tensor, Tensor]
        if not for_this_image:
            gradients = intensity.new_full((2, *intensity.shape), limits[1] - limits[0])
        elif all(name.startswith("translate") for name in self.names):
            gradients = across, down  # all pixels mix their neighbours' differences alike, which cannot add to the norm
        else:
            shift = max(share * size for share, size in zip(_pair(self.translate), (width, height), strict=True))
            reach = radius * (shear * zoom * (1 + min(math.radians(self.degrees), 2)) - 1) + shift
            gradients = _largest_gradients(reach, across, down)
        along = {"translate_x": gradients[0], "translate_y": gradients[1]}
        return [
            (speeds[name] * (along[name] if name in along else torch.hypot(*gradients))).norm().item()
            for name in self.names
        ]

    def _input_lipschitz(self) -> float:
        # Each output is a weighted mean, and at most the square of this many outputs read one pixel.
        return 1 + 2 * math.sqrt(2) / (1 - max(_pair(self.scale))) / (1 - max(_pair(self.shear)))


def centres(count: int, like: Tensor) -> Tensor:
    """Of the pixels along an axis that spans -1 to 1."""
    return torch.arange(1 - count, count, 2, dtype=like.dtype, device=like.device) / count


def _largest_gradients(reach: Tensor, across: Tensor, down: Tensor) -> Tensor:
    """Bounds on the bilinear image's gradient along x and y, within `reach` of each pixel: `(2, planes, H, W)`."""
    pool = nn.functional.max_pool2d
    nearby = torch.stack([pool(across, (3, 2), stride=1), pool(down, (2, 3), stride=1)])
    largest = nearby
    for covered in range(1, math.ceil(reach.max().item())):
        nearby = pool(nearby, 3, stride=1, padding=1)
        largest = torch.where(reach > covered, nearby, largest)
    return largest


def _pair(value: OneOrTwo) -> Sequence[float]:
    return value if isinstance(value, Sequence) else (value, value)


def _half_widths(name: str, value: OneOrTwo, example: str) -> OneOrTwo:
    value = value.tolist() if hasattr(value, "tolist") else value
    is_pair = isinstance(value, tuple | list)
    numbers: tuple[Any, ...] = tuple(_pair(value) if is_pair else [value])
    if len(numbers) != 1 + is_pair or not all(0 <= n < 1 for n in numbers if isinstance(n, int | float)):
        raise ValueError(
            f"{name} takes a half-width from 0 to below 1, or one for x and one for y: {name}={example}. Got {value!r}."
        )
    checked = tuple(check_number(name, number, at_most=math.nextafter(1, 0)) for number in numbers)
    return checked if is_pair else checked[0]
