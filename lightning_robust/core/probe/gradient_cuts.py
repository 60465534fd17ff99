"""Finding the places in a forward pass where the input's gradient is lost."""

import enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_robust.core.probe.graph import nodes_behind
from lightning_robust.core.probe.quantised import is_quantised_call
from lightning_robust.core.torch_calls import CASTS, Function, is_in_place, is_metadata, name_of, tensors_in

DETACHES = frozenset({"data", "detach"})
EXPORTS = frozenset({"array", "numpy", "tolist"})
IMPORTS = frozenset({"as_tensor", "asarray", "new_tensor", "tensor"})
REMAINDERS = frozenset({"fmod", "mod", "remainder"})
FLOOR_DIVISIONS = frozenset({"floor_divide", "floordiv", "ifloordiv"})
_ROUNDINGS = FLOOR_DIVISIONS | {"ceil", "fix", "floor", "round", "sgn", "sign", "trunc"}
CLAMPS = frozenset({"clamp", "clamp_max", "clamp_min", "clip", "hardtanh"})
_LAYERS = frozenset({"conv1d", "conv2d", "conv3d", "linear", "matmul"})
_MAY_CUT = _ROUNDINGS | CLAMPS | DETACHES | EXPORTS | IMPORTS | REMAINDERS | CASTS | {"set", "setitem", "div", "divide"}


class Cut(enum.Flag):
    NONE = 0
    PASSABLE = enum.auto()
    """By torch calls that `StraightThrough` can give a gradient."""
    OPAQUE = enum.auto()
    """By code outside torch, or by quantised kernels, of which not all have a form on floats."""
    DETACHED = enum.auto()
    """Only while a pass is watched. In the end it counts as passable, or not at all."""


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
    """Watches one forward pass on inputs of this shape that require a gradient. It changes nothing."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self._shape, self._gradients_off = shape, GradientsOff()
        self._cuts: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._has_rounded, self._out_of_sight = False, Cut.NONE
        self._detached_nodes: set[Any] = set()
        self.called: set[str] = set()

    def before(self, output: Tensor, is_loss: bool = False) -> Cut:
        """A loss may detach what it also has a gradient through, as a detector does its proposals. That is no cut."""
        cut = self._cuts.get(output, Cut.NONE)
        # A rounding counts wherever it leads, since TorchScript would hide its way to the output.
        is_passable = self._has_rounded or ((self._cuts or self._out_of_sight) and not output.requires_grad)
        if Cut.DETACHED in cut and not (is_loss and self._detached_nodes <= nodes_behind(output)):
            is_passable = True
        return cut & ~Cut.DETACHED | (Cut.PASSABLE if is_passable else Cut.NONE)

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        self.called.add(name)
        is_off = self._gradients_off.applies_to(name, args)
        if name == "set_grad_enabled" and not args[0]:  # TorchScript and custom functions would run unseen
            self._out_of_sight |= Cut.PASSABLE
        is_quantised = is_quantised_call(func, name)
        if not (is_off or is_quantised or name in _MAY_CUT or self._cuts or self._out_of_sight):
            return func(*args, **kwargs)
        tensors = list(tensors_in((args, kwargs)))
        has_gradient = any(map(is_live, tensors)) and (is_off or torch.is_grad_enabled())
        result = func(*args, **kwargs)
        if is_metadata(func) and not isinstance(result, Tensor):
            return result
        cut = self._out_of_sight if any(map(self._comes_from_outside, tensors)) else Cut.NONE
        if is_quantised or (name == "set" and any(tensor in self._cuts or is_live(tensor) for tensor in tensors[1:])):
            cut |= Cut.OPAQUE  # the second is `x.data = ...`, which keeps the gradient of the old value
        for tensor in tensors:
            cut |= self._cuts.get(tensor, Cut.NONE)
        if has_gradient:
            is_cast = name in (*CASTS, "setitem") and is_whole_numbers(args[0] if name == "setitem" else result)
            has_rounded = is_cast or is_quantised or rounds(name, kwargs) or name in REMAINDERS
            self._has_rounded |= has_rounded
            if name in DETACHES:
                cut |= Cut.DETACHED
                self._detached_nodes.add(tensors[0].grad_fn)
            is_imported = name in IMPORTS and not is_live(result)
            # torch gives no gradient at a clamp's bounds, which is where black and white pixels lie.
            clamps_input = name in CLAMPS and tensors[0].shape == self._shape and self.called.isdisjoint(_LAYERS)
            cut |= Cut.PASSABLE if has_rounded or is_off or is_imported or clamps_input else Cut.NONE
        self._out_of_sight |= Cut.OPAQUE if name in EXPORTS and cut else Cut.NONE
        for tensor in tensors[:1] if is_in_place(func) else tensors_in(result):
            if cut or (self._out_of_sight and name not in IMPORTS):
                self._cuts[tensor] = cut
        return result

    def _comes_from_outside(self, tensor: Tensor) -> bool:
        """No mode sees `torch.from_numpy`, so this goes by a batch of floats that appears after values have left."""
        if not self._out_of_sight or tensor in self._cuts or isinstance(tensor, nn.Parameter) or is_live(tensor):
            return False
        return tensor.is_floating_point() and tensor.ndim > 1 and len(tensor) == self._shape[0]
