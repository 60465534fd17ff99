"""A family of changes to an image, with a range for each parameter, and the composition of several."""

import copy
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_robust.core.image_layout import refuse_channels_last
from lightning_robust.core.precision import float64_on_cpu, in_float64
from lightning_robust.core.threat.space import InputSpace, at_least_float32
from lightning_robust.core.threat.threat_model import checked_space


class Range(NamedTuple):
    name: str
    lower: float
    identity: float
    upper: float


def symmetric(name: str, half_width: float, identity: float = 0.0) -> list[Range]:
    """No range if it has no width."""
    return [Range(name, identity - half_width, identity, identity + half_width)] if half_width else []


class Transform(ABC):
    """The base of the transforms. It holds settings only.

    Images are `(B, C, H, W)`. Videos are `(B, C, T, H, W)` or `(B, T, C, H, W)`, and all frames get the same change.

    Attributes:
        space: The bounds of the pixels, and the normalisation that batches arrive with.
    """

    def __init__(self, space: InputSpace | None) -> None:
        self.space = _checked_space(space)

    @property
    @abstractmethod
    def _ranges(self) -> list[Range]: ...

    @abstractmethod
    def _change(self, intensity: Tensor, parameters: Tensor, limits: tuple[float, float]) -> Tensor:
        """`intensity` is `(B, planes, H, W)` pixels less the value of black, within `limits` before and after."""

    @abstractmethod
    def _parameter_lipschitz(self, intensity: Tensor, limits: tuple[float, float], for_this_image: bool) -> list[float]:
        """For each parameter, a bound on the l2 norm of the result's derivative, all over the range.

        It holds `for_this_image`, the `(planes, H, W)` `intensity`, or else for every image of that shape.
        """

    @abstractmethod
    def _input_lipschitz(self) -> float:
        """An l2 Lipschitz constant with respect to the image, for all parameters in the range."""

    @property
    def names(self) -> list[str]:
        """Of the parameters, in the order of their columns."""
        return [each.name for each in self._ranges]

    @property
    def lower(self) -> Tensor:
        return float64_on_cpu([each.lower for each in self._ranges])

    @property
    def upper(self) -> Tensor:
        return float64_on_cpu([each.upper for each in self._ranges])

    @property
    def identity(self) -> Tensor:
        """The parameters that change nothing."""
        return float64_on_cpu([each.identity for each in self._ranges])

    def apply(self, x: Tensor, parameters: Tensor | Sequence[float] | Sequence[Sequence[float]]) -> Tensor:
        """Transform each sample by its own row of the `(B, N)` parameters, or all by the same `(N,)`."""
        self._check_inputs(x)
        rows = in_float64(parameters) if isinstance(parameters, Tensor) else float64_on_cpu(parameters)
        size = len(self._ranges)
        if rows.shape not in ((size,), (1, size), (len(x), size)) or not rows.isfinite().all():
            raise ValueError(
                f"parameters must be finite, with a column for each of {self.names} and one row or {len(x)}; got the "
                f"shape {tuple(rows.shape)}."
            )
        return self._apply(x, rows.expand(len(x), size))

    def _apply(self, x: Tensor, parameters: Tensor) -> Tensor:
        if not len(x):
            return x.clone()
        intensity = self._intensity(x)
        rounded = parameters.to(intensity.dtype).to(x.device)
        changed = self._change(intensity, rounded, self._intensity_limits).reshape(x.shape)
        result = self.space.from_pixels(changed + self._black if self._black else changed).to(x.dtype)
        # The clean input's verdict must not depend on the rounding of a transform.
        unchanged = (parameters == self.identity.to(parameters)).all(dim=1)
        return (
            torch.where(unchanged.to(x.device).view(-1, *[1] * (x.ndim - 1)), x, result) if unchanged.any() else result
        )

    def _lipschitz_constants(self, sample: Tensor) -> list[float]:
        """`_parameter_lipschitz` in the units of the model's inputs, for a batch of one."""
        constants = self._parameter_lipschitz(
            self._intensity(float64_on_cpu(sample.detach()))[0], self._intensity_limits, True
        )
        if not all(map(math.isfinite, constants)):
            raise ValueError("Sound mode needs finite bounds on the pixels for a composition. Set InputSpace(bounds=).")
        smallest_std = 1.0 if self.space.std is None else float64_on_cpu(self.space.std).min().item()
        return [constant / smallest_std for constant in constants]

    def _intensity(self, x: Tensor) -> Tensor:
        pixels = self.space.to_pixels(at_least_float32(x)).flatten(1, -3)
        return pixels - self._black if self._black else pixels

    @property
    def _black(self) -> float:
        lowest = self.space._limits[0]
        return lowest if math.isfinite(lowest) else 0.0

    @property
    def _intensity_limits(self) -> tuple[float, float]:
        lowest, highest = self.space._limits
        return lowest - self._black, highest - self._black

    def _check_inputs(self, x: Tensor) -> None:
        if x.ndim not in (4, 5):
            raise ValueError(
                f"{type(self).__name__} takes images (batch, channels, height, width), or videos with a time axis "
                f"before or after the channels; got the shape {tuple(x.shape)}. Add the missing axes with unsqueeze."
            )
        refuse_channels_last(x, self.space, type(self).__name__)
        self.space.check(x, holder="transform")

    def __repr__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if name != "space" or value != InputSpace()}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


def _checked_space(space: InputSpace | None) -> InputSpace:
    (checked := checked_space(space))._refuse_per_feature("A transform")
    return checked


def checked_transform(transform: Transform, space: InputSpace | None) -> Transform:
    """A copy in `space`, if one is given."""
    if not isinstance(transform, Transform):
        raise TypeError(
            f"Expected a transform of lightning_robust.geometric, such as Affine(degrees=20), or Compose([...]) for "
            f"several; got {transform!r}."
        )
    if space is not None:
        transform = copy.copy(transform)
        transform.space = _checked_space(space)
    return transform


class Compose(Transform):
    """Transforms one after another, with all their parameters searched together.

    Args:
        transforms: In the order in which they act. A second `degrees` is named `degrees_2`.
        space: By default that of the parts.
    """

    def __init__(self, transforms: Sequence[Transform], *, space: InputSpace | None = None) -> None:
        if not isinstance(transforms, Sequence) or not transforms:
            raise TypeError(f"Compose needs a list, as in [Affine(degrees=20), Brightness(0.1)]; got {transforms!r}.")
        self.transforms = [checked_transform(transform, None) for transform in transforms]
        spaces = {transform.space for transform in self.transforms} - {InputSpace()}
        if space is None and len(spaces) > 1:
            raise ValueError("The transforms have different spaces. Give Compose the space= of the batches.")
        super().__init__(next(iter(spaces), None) if space is None else space)

    @property
    def _ranges(self) -> list[Range]:
        seen, ranges = Counter[str](), []
        for each in (each for transform in self.transforms for each in transform._ranges):
            seen[each.name] += 1
            ranges.append(each if seen[each.name] == 1 else each._replace(name=f"{each.name}_{seen[each.name]}"))
        return ranges

    def _change(self, intensity: Tensor, parameters: Tensor, limits: tuple[float, float]) -> Tensor:
        columns = parameters.split([len(transform._ranges) for transform in self.transforms], dim=1)
        for transform, own in zip(self.transforms, columns, strict=True):
            intensity = transform._change(intensity, own, limits) if own.shape[1] else intensity
        return intensity

    def _parameter_lipschitz(self, intensity: Tensor, limits: tuple[float, float], for_this_image: bool) -> list[float]:
        constants: list[float] = []
        for transform in self.transforms:
            if transform._ranges:
                own = transform._parameter_lipschitz(intensity, limits, for_this_image and not constants)
                constants = [constant * transform._input_lipschitz() for constant in constants] + own
        return constants

    def _input_lipschitz(self) -> float:
        return math.prod(transform._input_lipschitz() for transform in self.transforms)
