"""Where inputs live: their range in pixel units, which entries may change, and how batches were normalised."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache, partial
from typing import Any, cast

import torch
from torch import Tensor

from lightning_robust.core.slabs import split_into_slabs
from lightning_robust.core.speculation import Speculation, can_skip, rarely
from lightning_robust.core.threat.per_feature import PerFeature, Values, for_one_sample, largest, read_values

PerChannel = float | Sequence[float]

_FEWEST_VALUES_TO_JUDGE = 64
_FEWEST_LEVELS = _FEWEST_ROWS_TO_JUDGE = 8
_USUAL_DEVIATIONS, _IMPLAUSIBLE_DEVIATIONS = 3, 10
_ROUNDING_OF_A_LEVEL = 0.01  # by a normalisation and its inverse
_FOR_NO_BOUND = "Where there is no bound, give -inf or inf, which YAML writes as -.inf and .inf."


@dataclass(frozen=True)
class InputSpace:
    """The range of valid inputs, the entries that may change, and the normalisation that batches arrive with.

    `bounds` and an attack's `eps` are always in pixel units, which for a table are its columns' own. With `mean` and
    `std`, a batch holds `(pixels - mean) / std`.

    Args:
        bounds: `(low, high)`, or `None` for unbounded inputs. Each is a number, or a list, array or tensor that
            broadcasts against one sample. They may be infinite, and a feature whose bounds are equal is fixed.
        mean: One number, or one for each channel. The channels of a table are its columns.
        std: One number, or one for each channel.
        channel_axis: The axis of a batch that holds the channels, such as 2 for videos with time first, or -1.
        mask: True where an attack may change an entry. It broadcasts against one sample, so `(H, W)` gives a patch.

    Example:
        >>> space = InputSpace(mean=0.5, std=0.25)
        >>> space.to_pixels(torch.tensor([[-2.0, 2.0]]))
        tensor([[0., 1.]])
        >>> InputSpace(bounds=([18, 0], [99, math.inf]), mask=[False, True]).mask
        [False, True]
    """

    bounds: tuple[Values, Values] | None = (0.0, 1.0)
    mean: PerChannel | None = None
    std: PerChannel | None = None
    channel_axis: int = 1
    mask: Values | None = None

    def __post_init__(self) -> None:
        if self.bounds is not None:
            object.__setattr__(self, "bounds", _checked_bounds(self.bounds))
        if self.mask is not None:
            object.__setattr__(self, "mask", _checked_mask(self.mask))
        if type(self.channel_axis) is not int or self.channel_axis == 0:
            raise ValueError(
                f"channel_axis must be an axis after the batch's, such as 1, 2 or -1; got {self.channel_axis!r}."
            )
        mean, std = check_statistics(self.mean, self.std)
        object.__setattr__(self, "mean", mean)
        object.__setattr__(self, "std", std)

    def __repr__(self) -> str:
        names = (field.name for field in fields(self) if field.name != "mask" or self.mask is not None)
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    @property
    def _bounds(self) -> tuple[float | PerFeature, float | PerFeature]:
        """Infinite if there are none."""
        return cast(tuple[float, float], self.bounds or (-math.inf, math.inf))

    @property
    def _limits(self) -> tuple[float, float]:
        """The lowest and the highest of all bounds."""
        low, high = self._bounds
        return -largest(-low), largest(high)

    @property
    def _has_bounds_per_feature(self) -> bool:
        return isinstance(self._bounds[0], PerFeature)

    @property
    def _is_per_feature(self) -> bool:
        return self.mask is not None or self._has_bounds_per_feature

    def _may_change(self, shape: Sequence[int]) -> Tensor:
        """For each entry of a sample."""
        low, high = (for_one_sample("bounds", bound, shape) for bound in self._bounds)
        return (low < high) & for_one_sample("mask", self.mask or True, shape).bool()

    def _refuse_per_feature(self, user: str) -> None:
        """For what changes a whole image at once."""
        if self.mask is not None:
            raise ValueError(f"{user} changes every entry, and cannot keep to a mask. Give it a space without mask=.")
        if self._has_bounds_per_feature:
            raise ValueError(f"{user} needs one range for all entries. Give it a space with two numbers as bounds=.")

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
        if self._is_per_feature:
            self._may_change(x.shape[1:])  # checks the shapes
        if x.numel():
            Speculation().run(partial(self._check_values, x.detach(), holder))

    def _check_values(self, x: Tensor, holder: str) -> None:
        lowest, highest = self._span(x)
        if rarely(~torch.maximum(-lowest, highest).isfinite()):
            raise ValueError("The inputs contain NaN or infinity. Replace or drop those samples.")
        if x.ndim == 2 and max(len(cast(tuple[float], values or ())) for values in (self.mean, self.std)) > 1:
            self._refuse_raw_columns(x, holder)
        elif not self._has_bounds_per_feature:
            self._refuse_plain_pixels(x, holder)
        if self._has_bounds_per_feature:
            return self._check_each_feature(x)
        if self.bounds is None:
            return
        low, high = self._limits
        scale = max((abs(bound) for bound in self._limits if math.isfinite(bound)), default=0.0) or 1.0
        slack = max(scale, *map(abs, cast(tuple[float], self.mean or (0.0,)))) * _rounding_of(x)
        if rarely((lowest < low - slack) | (highest > high + slack)):
            raise ValueError(
                f"Inputs span [{lowest:.4g}, {highest:.4g}] in pixel units, outside the bounds [{low:g}, {high:g}]. "
                f"If batches arrive normalised, give the {holder} space=InputSpace(mean=..., std=...) with the values "
                "that the data loader uses. For another range, give it space=InputSpace(bounds=...), where None "
                "means unbounded. For a table, bounds=(low, high) takes a value for each feature."
            )

    def _check_each_feature(self, x: Tensor) -> None:
        for pixels in self._pixels_by_slab(x):
            low, high = (cast(PerFeature, bound).like(pixels) for bound in self._bounds)
            origin = self.to_pixels(torch.zeros_like(pixels[:1]))  # the mean, which a normalisation is rounded with
            sizes = [values.abs().nan_to_num(posinf=0) for values in (low, high, origin)]
            slack = sizes[0].maximum(sizes[1]).maximum(sizes[2]) * _rounding_of(x)
            if rarely(is_outside := (pixels < low - slack) | (pixels > high + slack)):
                first = tuple(is_outside.nonzero()[0].tolist())
                value, least, most = (values.expand_as(pixels)[first].item() for values in (pixels, low, high))
                raise ValueError(
                    f"Feature {', '.join(map(str, first[1:]))} has the value {value:.6g}, outside the bounds "
                    f"[{least:.6g}, {most:.6g}]. Bounds have to hold for all data, and not only for the training set: "
                    "widen them, or clip the data. If batches arrive standardised, give InputSpace that mean and std."
                )

    def _refuse_raw_columns(self, x: Tensor, holder: str) -> None:
        """Taken for standardised ones, they would move by eps / std, and open bounds would not show it."""
        if len(x) < _FEWEST_ROWS_TO_JUDGE:
            return
        x = at_least_float32(x)
        mean, std = (along_channels(cast(tuple[float], values), x) for values in (self.mean, self.std))
        fits_raw = (x - mean).abs() <= _USUAL_DEVIATIONS * std + _rounding_of(x) * mean.abs()
        is_near_mean, is_far_from_0 = (2 * f.sum(dim=0) > len(x) for f in (fits_raw, x.abs() > _IMPLAUSIBLE_DEVIATIONS))
        if rarely(is_near_mean.all() & is_far_from_0.any()):
            raise ValueError(
                "The inputs are a table's raw values, but mean and std say that they arrive standardised, which would "
                f"change what eps means. If the model or its step standardises them, give the {holder} "
                "space=InputSpace(bounds=...) with no mean and std."
            )

    def _normalised_black(self) -> float:
        """In the channel where it is lowest."""
        mean, std = (torch.as_tensor(values, device="cpu") for values in (self.mean, self.std))
        return float((((self._limits[0] if self.bounds else 0.0) - mean) / std).min())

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


def _checked_bounds(bounds: Any) -> tuple[float, float] | tuple[PerFeature, PerFeature]:
    """If one has a value for each feature, both do."""
    wanted = "bounds must be (lowest, highest) with lowest < highest, or None"
    if not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise ValueError(f"{wanted}; got {bounds!r:.200}. For a table, give all the lowest values and all the highest.")
    try:
        low, high = (read_values("Each of the bounds", bound) for bound in bounds)
    except TypeError as error:
        raise TypeError(f"{error} {_FOR_NO_BOUND}") from None
    if low.numel() == high.numel() == 1:
        if not low.item() < high.item():
            raise ValueError(f"{wanted}; got {bounds}.")
        return low.item(), high.item()
    try:
        low, high = torch.broadcast_tensors(low, high)
    except RuntimeError:
        shapes = f"{tuple(low.shape)} and {tuple(high.shape)}"
        raise ValueError(f"The two bounds have the shapes {shapes}, which do not broadcast together.") from None
    if not low.numel():
        raise ValueError(f"{wanted}; got {bounds}.")
    if (is_wrong := ~(low <= high) | low.isposinf() | high.isneginf()).any():
        first = tuple(is_wrong.nonzero()[0].tolist())
        raise ValueError(
            f"bounds must have low <= high, and feature {', '.join(map(str, first))} has [{low[first]:g}, "
            f"{high[first]:g}]. {_FOR_NO_BOUND}"
        )
    return PerFeature(low), PerFeature(high)


def _checked_mask(mask: Any) -> PerFeature:
    values = read_values("mask", mask)
    if not ((values == 0) | (values == 1)).all():
        raise ValueError("mask must hold True or False for each entry, and neither weights nor the numbers of columns.")
    if not values.any():
        raise ValueError("mask is False everywhere, so nothing could change. It is True where an entry may change.")
    return PerFeature(values.bool())


def _rounding_of(x: Tensor) -> float:
    return max(1e-5, torch.finfo(x.dtype).eps)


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
    means, stds = (tuple(read_values(*given).flatten().tolist()) for given in (("mean", mean), ("std", std)))
    if not means or not stds or not all(map(math.isfinite, means + stds)) or min(stds) <= 0:
        raise ValueError(f"mean must be finite and std above 0, and 1 for a constant; got mean={mean} and std={std}.")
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
