"""A setting with a value for each feature: a radius, a bound or a mask."""

import array
import hashlib
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Protocol

import torch
from torch import Tensor

_MOST_SHOWN = 8


def _arithmetic(operation: Callable[[Any, Any], Any]) -> Callable[["PerFeature", Any], Any]:
    def method(self: "PerFeature", other: Any) -> Any:
        if isinstance(other, Tensor):
            return operation(self.like(other), other)
        return PerFeature(operation(self.tensor, read_values("An operand", other)))

    return method


class PerFeature:
    """Values that broadcast against one sample. Unlike an array, they hash, compare as a whole, and never change.

    Beside a tensor they act as one of its dtype and device, so code that was written for one number keeps working.
    """

    __array_ufunc__ = None  # so that NumPy leaves arithmetic to the methods below

    def __init__(self, values: Tensor) -> None:
        self._is_mask, self.shape = values.dtype == torch.bool, tuple(values.shape)
        flat = values.flatten() if self._is_mask else values.flatten() + 0  # which turns -0 into 0
        self._bytes = array.array("B" if self._is_mask else "d", flat.tolist()).tobytes()

    @property
    def tensor(self) -> Tensor:
        """A copy on the CPU, of booleans or in float64."""
        dtype = torch.bool if self._is_mask else torch.float64
        return torch.frombuffer(bytearray(self._bytes), dtype=dtype).view(self.shape)

    def tolist(self) -> Any:
        return self.tensor.tolist()

    def like(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor on the device of `x`, which calls share."""
        own = torch.bool if self._is_mask else x.dtype if x.is_floating_point() else torch.float32
        return _kept_on_device(self, dtype or own, x.device)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = (value for value in (*args, *(kwargs or {}).values()) if isinstance(value, Tensor))
        beside = next(tensors, torch.empty(0))

        def converted(value: Any) -> Any:
            if isinstance(value, list | tuple) and any(isinstance(item, cls) for item in value):
                return [converted(item) for item in value]
            return value.like(beside).clone() if isinstance(value, cls) else value

        return function(*map(converted, args), **{name: converted(value) for name, value in (kwargs or {}).items()})

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(lambda own, other: other - own)
    __truediv__ = _arithmetic(operator.truediv)

    def __neg__(self) -> "PerFeature":
        return PerFeature(-self.tensor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.tensor.__array__(dtype)

    def __bool__(self) -> bool:
        return bool(self.tensor.any())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PerFeature) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.shape, self._bytes))

    def __repr__(self) -> str:
        """Short, and never the same for other values."""
        values = self.tensor
        if values.numel() <= _MOST_SHOWN:
            return repr(self.tolist())
        summary = f"{values.sum()} True" if self._is_mask else f"{values.min():.4g} to {values.max():.4g}"
        return f"<shape {self.shape}: {summary}, hash {hashlib.blake2b(self._bytes, digest_size=8).hexdigest()}>"

    def __format__(self, spec: str) -> str:
        if not spec:
            return repr(self)
        if len(self.shape) == 1 and self.shape[0] <= _MOST_SHOWN:
            return f"[{', '.join(format(value, spec) for value in self.tolist())}]"
        return f"[{self.tensor.min():{spec}} to {self.tensor.max():{spec}}]"


class Array(Protocol):
    """A tensor, an array of NumPy or a column of a data frame."""

    def tolist(self) -> Any: ...


Values = float | Sequence[Any] | Array
"""As users give them."""
Radius = float | PerFeature


@lru_cache(maxsize=64)
def _kept_on_device(values: PerFeature, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Each copy from the host would wait for the device."""
    with torch.inference_mode(False):  # autograd has to save it in later calls
        return values.tensor.to(dtype).to(device)


def read_values(name: str, values: Any) -> Tensor:
    """In float64 on the CPU, from a number, a tensor, an array, a column of a data frame, or lists of those."""
    if isinstance(values, Tensor | PerFeature):
        return (values.detach().cpu() if isinstance(values, Tensor) else values.tensor).double()
    try:
        return torch.tensor(_as_lists(values), dtype=torch.float64, device="cpu")
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a number, or an array of numbers; got {values!r:.200}.") from error


def _as_lists(values: Any) -> Any:
    if hasattr(values, "tolist"):
        return values.tolist()
    return list(map(_as_lists, values)) if isinstance(values, list | tuple) else values


def largest(values: Radius) -> float:
    return values.tensor.max().item() if isinstance(values, PerFeature) else values


def is_multiple(values: PerFeature, of: Radius) -> bool:
    if not isinstance(of, PerFeature) or values.shape != of.shape:
        return False
    return torch.allclose(values.tensor / largest(values), of.tensor / largest(of), rtol=1e-4, atol=0)


def for_one_sample(name: str, values: Values, shape: Sequence[int]) -> Tensor:
    """Broadcast to the shape of a sample. A batch axis of 1, as `keepdim` leaves it, does no harm."""
    given = read_values(name, values)
    try:
        return given.expand(1, *shape)[0]
    except RuntimeError:
        by_channel = len(shape) > 1 and given.shape == (shape[0],)
        hint = f" For one value on each channel, give it the shape {(shape[0], *[1] * (len(shape) - 1))}."
        raise ValueError(
            f"{name} has shape {tuple(given.shape)}, which does not broadcast to the shape of one sample, "
            f"{tuple(shape)}.{hint if by_channel else ''}"
        ) from None
