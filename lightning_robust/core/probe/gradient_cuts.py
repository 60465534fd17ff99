"""Finding the places in a forward pass where the input's gradient is lost."""

import enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_robust.core.torch_calls import CASTS, Function, is_in_place, is_metadata, name_of, tensors_in

DETACHES = frozenset({"data", "detach"})
EXPORTS = frozenset({"array", "numpy", "tolist"})
_IMPORTS = frozenset({"as_tensor", "asarray", "new_tensor", "tensor"})
FLOOR_DIVISIONS = frozenset({"floor_divide", "floordiv", "ifloordiv"})
_ROUNDINGS = FLOOR_DIVISIONS | {"ceil", "fix", "floor", "round", "sgn", "sign", "trunc"}
_MAY_CUT = _ROUNDINGS | DETACHES | EXPORTS | CASTS | {"div", "divide"}


class Cut(enum.Flag):
    NONE = 0
    PASSABLE = enum.auto()
    """By torch calls that `StraightThrough` can give a gradient."""
    OPAQUE = enum.auto()
    """By code outside torch, or by quantised kernels."""


def is_live(value: object) -> bool:
    """Whether a gradient flows from this value to something that came before it, which the input is."""
    return isinstance(value, Tensor) and value.grad_fn is not None


def rounds(name: str, kwargs: dict[str, Any]) -> bool:
    return name in _ROUNDINGS or (name in ("div", "divide") and kwargs.get("rounding_mode") is not None)


def is_whole_numbers(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and not (value.is_floating_point() or value.is_complex())
        and value.dtype != torch.bool
    )


class GradientsOff:
    """Tells the model's own `no_grad` and inference mode from the forward pass of a custom autograd function.

    That one runs without gradients too, and gets its own afterwards.
    """

    def __init__(self) -> None:
        self._was_asked_for = False

    def applies_to(self, name: str, args: tuple[Any, ...]) -> bool:
        """Call it for every torch call."""
        if name == "set_grad_enabled":
            self._was_asked_for = not args[0]
            return False
        if torch.is_grad_enabled():
            self._was_asked_for = False
        return self._was_asked_for or torch.is_inference_mode_enabled()


class GradientCuts(TorchFunctionMode):
    """Watches one forward pass on `batch_size` inputs that require a gradient. It changes nothing."""

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self._batch_size, self._gradients_off = batch_size, GradientsOff()
        self._cuts: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._has_rounded = self._has_exported = False
        self.called: set[str] = set()

    def before(self, output: Tensor) -> Cut:
        # A rounding counts wherever it leads, since TorchScript would hide its way to the output.
        is_passable = self._has_rounded or (len(self._cuts) and not output.requires_grad)
        return self._cuts.get(output, Cut.NONE) | (Cut.PASSABLE if is_passable else Cut.NONE)

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        self.called.add(name)
        is_off = self._gradients_off.applies_to(name, args)
        is_quantised = "quantize" in f"{name}{getattr(func, '__module__', '')}" and not name.startswith("fake")
        if not (is_off or is_quantised or name in _MAY_CUT or self._cuts or self._has_exported):
            return func(*args, **kwargs)
        tensors = list(tensors_in((args, kwargs)))
        has_gradient = any(map(is_live, tensors if is_off else tensors[:1])) and (is_off or torch.is_grad_enabled())
        result = func(*args, **kwargs)
        if is_metadata(func) and not isinstance(result, Tensor):
            return result
        cut = Cut.OPAQUE if is_quantised or any(map(self._comes_from_outside, tensors)) else Cut.NONE
        for tensor in tensors:
            cut |= self._cuts.get(tensor, Cut.NONE)
        if has_gradient:
            has_rounded = rounds(name, kwargs) or (name in CASTS and is_whole_numbers(result))
            self._has_rounded |= has_rounded
            cut |= Cut.PASSABLE if has_rounded or is_off or name in DETACHES else Cut.NONE
        self._has_exported |= name in EXPORTS and bool(cut)
        for tensor in tensors[:1] if is_in_place(func) else tensors_in(result):
            if cut or (self._has_exported and name not in _IMPORTS):
                self._cuts[tensor] = cut
        return result

    def _comes_from_outside(self, tensor: Tensor) -> bool:
        """No mode sees `torch.from_numpy`, so this goes by a batch of floats that appears after values have left."""
        if not self._has_exported or tensor in self._cuts or isinstance(tensor, nn.Parameter) or is_live(tensor):
            return False
        return tensor.is_floating_point() and tensor.ndim > 1 and len(tensor) == self._batch_size
