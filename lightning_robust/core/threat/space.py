"""Where inputs live: their range in pixel units, and how batches were normalised."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor

from lightning_robust.core.slabs import split_into_slabs
from lightning_robust.core.speculation import Speculation, can_skip, rarely

PerChannel = float | Sequence[float]

_FEWEST_VALUES_TO_JUDGE = 64
_FEWEST_LEVELS = 8
_ROUNDING_OF_A_LEVEL = 0.01  # by a normalisation and its inverse


@dataclass(frozen=True)
class InputSpace:
    """The range of valid inputs, and the normalisation that batches arrive with.

    `bounds` and an attack's `eps` are always in pixel units. With `mean` and `std`, a batch holds
    `(pixels - mean) / std`.

    Args:
        bounds: The lowest and highest pixel value, or `None` for unbounded inputs.
        mean: One number, or one for each channel.
        std: One number, or one for each channel.
        channel_axis: The axis of a batch that holds the channels, such as 2 for videos with time first, or -1.

    Example:
        >>> space = InputSpace(mean=0.5, std=0.25)
        >>> space.to_pixels(torch.tensor([[-2.0, 2.0]]))
        tensor([[0., 1.]])
    """

    bounds: tuple[float, float] | None = (0.0, 1.0)
    mean: PerChannel | None = None
    std: PerChannel | None = None
    channel_axis: int = 1

    def __post_init__(self) -> None:
        if self.bounds is not None:
            bounds = tuple(torch.as_tensor(self.bounds, dtype=torch.float64, device="cpu").flatten().tolist())
            if len(bounds) != 2 or not bounds[0] < bounds[1]:
                raise ValueError(f"bounds must be (lowest, highest) with lowest < highest, or None; got {self.bounds}.")
            object.__setattr__(self, "bounds", bounds)
        if type(self.channel_axis) is not int or self.channel_axis == 0:
            raise ValueError(
                f"channel_axis must be an axis after the batch's, such as 1, 2 or -1; got {self.channel_axis!r}."
            )
        mean, std = check_statistics(self.mean, self.std)
        object.__setattr__(self, "mean", mean)
        object.__setattr__(self, "std", std)

    @property
    def _limits(self) -> tuple[float, float]:
        """The bounds, which are infinite if there are none."""
        return self.bounds or (-math.inf, math.inf)

    def to_pixels(self, x: Tensor) -> Tensor:
        """Undo the normalisation of a batch."""
        if self.mean is None or self.std is None:
            return x
        return x * along_channels(self.std, x, self.channel_axis) + along_channels(self.mean, x, self.channel_axis)

    def from_pixels(self, pixels: Tensor) -> Tensor:
        """Normalise a batch of pixels."""
        if self.mean is None or self.std is None:
            return pixels
        mean, std = (along_channels(values, pixels, self.channel_axis) for values in (self.mean, self.std))
        return (pixels - mean) / std

    def _pixels_by_slab(self, x: Tensor) -> Iterator[Tensor]:
        return (self.to_pixels(at_least_float32(slab)) for slab in split_into_slabs(x))

    def _span(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and the highest pixel, or NaN if there is one."""
        ends = torch.stack([end for pixels in self._pixels_by_slab(x) for end in torch.aminmax(pixels)])
        return ends.min(), ends.max()

    def _has_channels_last(self, x: Tensor) -> bool:
        """Whether the channels are on one of the last two axes, which image transforms take for height and width."""
        return x.ndim > 3 and self.channel_axis % x.ndim >= x.ndim - 2

    def _refuse_channels_last(self, x: Tensor, user: str) -> None:
        if self._has_channels_last(x):
            raise ValueError(
                f"{user} takes the last two axes for height and width, and channel_axis={self.channel_axis} puts the "
                "channels there. Move them before the height in the batch, and permute inside the model or its step."
            )

    def check(self, x: Tensor, holder: str = "attack") -> None:
        """Raise unless `x` is a batch of finite floats that lies within the bounds, up to rounding."""
        if not x.is_floating_point():
            raise TypeError(f"Inputs must be floating point, got {x.dtype}. For 8-bit images, use x.float() / 255.")
        if x.numel():
            Speculation().run(partial(self._check_values, x.detach(), holder))

    def _check_values(self, x: Tensor, holder: str) -> None:
        lowest, highest = self._span(x)
        if rarely(~torch.maximum(-lowest, highest).isfinite()):
            raise ValueError("The inputs contain NaN or infinity. Replace or drop those samples.")
        self._refuse_plain_pixels(x, holder)
        if self.bounds is None:
            return
        low, high = self.bounds
        scale = max((abs(bound) for bound in self.bounds if math.isfinite(bound)), default=0.0) or 1.0
        slack = scale * max(1e-5, torch.finfo(x.dtype).eps)
        if rarely((lowest < low - slack) | (highest > high + slack)):
            raise ValueError(
                f"Inputs span [{lowest:.4g}, {highest:.4g}] in pixel units, outside the bounds [{low:g}, {high:g}]. "
                f"If batches arrive normalised, give the {holder} space=InputSpace(mean=..., std=...) with the values "
                "that the data loader uses. For another range, give it space=InputSpace(bounds=...), where None "
                "means unbounded."
            )

    def _normalised_black(self) -> float:
        """In the channel where it is lowest."""
        mean, std = (torch.as_tensor(values, device="cpu") for values in (self.mean, self.std))
        return float((((self.bounds or (0.0,))[0] - mean) / std).min())

    def _refuse_plain_pixels(self, x: Tensor, holder: str) -> None:
        """Normalised pixels can lie in [0, 1] too, but not on the levels of a byte, nor with many at exactly 0."""
        if self.std is None or x.numel() < _FEWEST_VALUES_TO_JUDGE or self._normalised_black() > -0.1:
            return
        least, most = torch.aminmax(x)
        if can_skip(is_in_range := (least >= 0) & (most > 0) & (most <= 1)):
            return
        slabs, rounding = split_into_slabs(x), max(255 * torch.finfo(x.dtype).eps / 2, _ROUNDING_OF_A_LEVEL)
        are_bytes = _on_byte_levels(map(at_least_float32, slabs), rounding)
        has_many_zeros = (100 * (x.numel() - x.count_nonzero()) >= x.numel()) & (most > 0.9)
        is_suspect = is_in_range & (are_bytes | has_many_zeros) & ~_on_byte_levels(self._pixels_by_slab(x), rounding)
        if not rarely(is_suspect):
            return
        if has_many_zeros or len(torch.cat([slab.unique() for slab in slabs]).unique()) >= _FEWEST_LEVELS:
            raise ValueError(
                f"The inputs are plain pixels in [0, 1], but mean={self.mean} and std={self.std} say that they arrive "
                f"normalised, which would change what eps means. If the model or its step normalises them, give the "
                f"{holder} no mean and std."
            )


def are_whole(values: Tensor, rounding: float = _ROUNDING_OF_A_LEVEL) -> Tensor:
    return ((values - values.round()).abs() < rounding).all()


def _on_byte_levels(slabs: Iterable[Tensor], rounding: float) -> Tensor:
    return torch.stack([are_whole(255 * slab, rounding) for slab in slabs]).all()


def check_statistics(
    mean: PerChannel | None, std: PerChannel | None
) -> tuple[tuple[float, ...], tuple[float, ...]] | tuple[None, None]:
    """Return a normalisation's mean and standard deviation as tuples of plain floats."""
    if mean is None and std is None:
        return None, None
    if mean is None or std is None:
        raise ValueError("Give both mean and std, or neither. Use mean=0 or std=1 for the one that does nothing.")
    means, stds = (tuple(torch.as_tensor(v, dtype=torch.float64, device="cpu").flatten().tolist()) for v in (mean, std))
    if not means or not stds or not all(map(math.isfinite, means + stds)) or min(stds) <= 0:
        raise ValueError(f"mean must be finite and std above 0, got mean={mean} and std={std}.")
    if len(means) != len(stds) and 1 not in (len(means), len(stds)):
        raise ValueError(f"mean has {len(means)} values and std has {len(stds)}. Give one for each channel.")
    return means, stds


def along_channels(values: PerChannel | Tensor, x: Tensor, axis: int = 1) -> Tensor:
    """Shape per-channel values so that they broadcast over the batch `x`. Calls may share the result."""
    if isinstance(values, tuple | float) and not (x.is_cpu or torch.compiler.is_compiling()) and type(x) is Tensor:
        vector = _kept_on_device(values, x.dtype, x.device)
    else:
        vector = torch.as_tensor(values, dtype=x.dtype, device=x.device).flatten()
    if len(vector) == 1:
        return vector[0]
    if not -x.ndim < axis < x.ndim or x.shape[axis] != len(vector):
        raise ValueError(
            f"The normalisation has {len(vector)} channels, but inputs have shape {tuple(x.shape)}, with channels "
            f"on axis {axis}. Give mean and std one value for each channel, or give InputSpace the channel_axis."
        )
    return vector.view(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


@lru_cache(maxsize=64)
def _kept_on_device(values: tuple[float, ...] | float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Each copy from the host would wait for the device."""
    with torch.inference_mode(False):  # autograd has to save it in later calls
        return torch.tensor(values, dtype=dtype, device=device).flatten()


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
