"""Changes of light and sharpness. Their results are cut to the bounds of the pixels."""

import functools
import math
from abc import abstractmethod

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from torch import Tensor

from lightning_robust.core.errors import check_count, check_number
from lightning_robust.core.precision import in_full_precision
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.geometric._transforms.affine import centres
from lightning_robust.geometric._transforms.base import Range, Transform, symmetric

_HIGHEST_ORDER = 100
_WIDEST_BLUR = 1000


class _Photometric(Transform):
    """`x + sum(a_j * direction_j(x))`."""

    _highest_amount = 1.0

    def __init__(self, amount: float, *, space: InputSpace | None = None) -> None:
        self.amount = check_number("amount", amount, at_most=self._highest_amount)
        super().__init__(space)

    @abstractmethod
    def _directions(self, intensity: Tensor) -> list[Tensor]: ...

    def _change(self, intensity: Tensor, parameters: Tensor, limits: tuple[float, float]) -> Tensor:
        # With an amount of 0 there are no parameters.
        for column, direction in zip(parameters.unbind(dim=1), self._directions(intensity), strict=False):
            intensity = intensity.addcmul(column.view(-1, 1, 1, 1), direction)
        return intensity.clamp(*limits)

    def _parameter_lipschitz(self, intensity: Tensor, limits: tuple[float, float], for_this_image: bool) -> list[float]:
        if not for_this_image:  # no direction exceeds the range of the pixels
            return [(limits[1] - limits[0]) * math.sqrt(intensity.numel())] * len(self._ranges)
        return [direction.norm().item() for direction in self._directions(intensity)][: len(self._ranges)]

    def _input_lipschitz(self) -> float:
        return 1.0


class Brightness(_Photometric):
    """`x + b`, for `b` from `-amount` to `amount`, in pixel units."""

    _highest_amount = math.inf

    @property
    def _ranges(self) -> list[Range]:
        return symmetric("brightness", self.amount)

    def _directions(self, intensity: Tensor) -> list[Tensor]:
        return [intensity.new_ones(()).expand_as(intensity)]

    def _change(self, intensity: Tensor, parameters: Tensor, limits: tuple[float, float]) -> Tensor:
        # Here, since a composition or a metric may bring another space.
        if self.amount > limits[1] - limits[0]:
            raise ValueError(
                f"Brightness({self.amount:g}) exceeds the range of the pixels. Did you mean {self.amount:g}/255? For "
                "inputs in another range, pass space=InputSpace(bounds=...)."
            )
        return super()._change(intensity, parameters, limits)

    def _parameter_lipschitz(self, intensity: Tensor, limits: tuple[float, float], for_this_image: bool) -> list[float]:
        return super()._parameter_lipschitz(intensity, limits, True)


class Contrast(_Photometric):
    """`x + c (x - mean)`, for `c` from `-amount` to `amount`. Each channel of each frame has its own mean."""

    @property
    def _ranges(self) -> list[Range]:
        return symmetric("contrast", self.amount)

    def _directions(self, intensity: Tensor) -> list[Tensor]:
        return [intensity - intensity.mean(dim=(-2, -1), keepdim=True)]

    def _input_lipschitz(self) -> float:
        return 1 + self.amount


class Blur(_Photometric):
    """`x + a (blurred - x)`, for `a` from 0 to `amount`.

    The Gaussian has `sigma` pixels, up to 1,000, and mirrors the borders.
    """

    def __init__(self, amount: float = 1.0, sigma: float = 1.0, *, space: InputSpace | None = None) -> None:
        super().__init__(amount, space=space)
        self.sigma = check_number("sigma", sigma, at_most=_WIDEST_BLUR, positive=True)

    @property
    def _ranges(self) -> list[Range]:
        return [Range("blur", 0.0, 0.0, self.amount)] if self.amount else []

    def _directions(self, intensity: Tensor) -> list[Tensor]:
        matrices = (torch.from_numpy(_blur_matrix(size, self.sigma)) for size in intensity.shape[-2:])
        down, across = (matrix.to(intensity.dtype).to(intensity.device) for matrix in matrices)
        with in_full_precision(intensity.device):
            return [down @ intensity @ across - intensity]


@functools.lru_cache(maxsize=8)
def _blur_matrix(size: int, sigma: float) -> np.ndarray:
    """It is symmetric and its rows sum to 1, so its norm is 1."""
    return gaussian_filter1d(np.eye(size), sigma, mode="reflect")


class BiasField(_Photometric):
    """Uneven light: `x (1 + sum(a_ij u^i v^j))`, where `u` and `v` run from -1 to 1 across and down the image.

    Args:
        amount: Each `a_ij` runs from `-amount` to `amount`.
        order: The largest `i + j`, up to 100. Order 1 has 2 parameters, order 2 has 5 and order 3 has 9.
        space: The bounds of the pixels, and the normalisation that batches arrive with.
    """

    def __init__(self, amount: float, order: int = 1, *, space: InputSpace | None = None) -> None:
        super().__init__(amount, space=space)
        self.order = check_count("order", order, at_most=_HIGHEST_ORDER)

    @property
    def _powers(self) -> list[tuple[int, int]]:
        return [(total - j, j) for total in range(1, self.order + 1) for j in range(total + 1)]

    @property
    def _ranges(self) -> list[Range]:
        return [each for i, j in self._powers for each in symmetric(f"bias_{'x' * i}{'y' * j}", self.amount)]

    def _directions(self, intensity: Tensor) -> list[Tensor]:
        v, u = (centres(size, intensity) for size in intensity.shape[-2:])
        return [intensity * (u**i * v.unsqueeze(1) ** j) for i, j in self._powers]

    def _input_lipschitz(self) -> float:
        return 1 + self.amount * len(self._powers)
