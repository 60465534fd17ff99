"""Gradients through rounding, casts to integers, `detach` and `no_grad` (BPDA; Athalye et al., 2018).

Every call still gives the value that the model computes. Only its gradient is taken from a stand-in.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from lightning_robust._logits import find_logits
from lightning_robust.core.probe.gradient_cuts import (
    DETACHES,
    EXPORTS,
    FLOOR_DIVISIONS,
    GradientsOff,
    is_live,
    is_whole_numbers,
    rounds,
)
from lightning_robust.core.torch_calls import CASTS, Function, is_in_place, name_of, tensors_in

Passage = Callable[[], Any]
"""Makes the context in which gradients pass."""

_SIGNS = {"add": 1, "iadd": 1, "radd": 1, "isub": -1, "sub": -1, "subtract": -1}
_SMOOTH_FORMS: dict[str, Function] = {
    **dict.fromkeys((*FLOOR_DIVISIONS, "div", "divide"), lambda value, divisor, **_: value / divisor),
    **dict.fromkeys(("rshift", "irshift", "bitwise_right_shift"), lambda value, bits: value / 2**bits),
    **dict.fromkeys(("lshift", "ilshift", "bitwise_left_shift"), lambda value, bits: value * 2**bits),
    **dict.fromkeys((*CASTS, "and", "iand", "bitwise_and"), lambda value, *_, **__: value),
}


def with_gradient_of(value: Tensor, stand_in: Tensor) -> Tensor:
    return _WithGradientOf.apply(value, stand_in)


class _WithGradientOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, stand_in: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


class _Term(NamedTuple):
    source: Tensor
    sign: int
    is_cut: bool


class _Sum(NamedTuple):
    """A tensor as a sum of others, some of them detached or rounded."""

    terms: list[_Term]
    as_written: Tensor
    """It has the gradient that the model's own code gives."""


class StraightThrough(TorchFunctionMode):
    """For one forward pass.

    Where a tensor meets its own cut copy with the other sign, the model's gradient stays. That is a straight-through
    estimator which its author chose, or the fraction `x - x.floor()`, whose gradient is true.
    """

    def __init__(self) -> None:
        super().__init__()
        self._gradients_off = GradientsOff()
        self._floats: WeakIdKeyDictionary = WeakIdKeyDictionary()  # integers cannot hold a gradient themselves
        self._sums: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._signs: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        is_off = self._gradients_off.applies_to(name, args) and "out" not in kwargs
        if is_off and (torch.is_inference_mode_enabled() or any(map(self.has_gradient, tensors_in((args, kwargs))))):
            with torch.inference_mode(False), torch.enable_grad():
                return self._call(func, name, args, kwargs)
        return self._call(func, name, args, kwargs) if torch.is_grad_enabled() else func(*args, **kwargs)

    def has_gradient(self, tensor: Tensor) -> bool:
        return is_live(tensor) or tensor in self._floats

    def _call(self, func: Function, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        first = args[0] if args else None
        if isinstance(first, Tensor) and is_live(first):
            if name in EXPORTS:
                return func(first.detach(), *args[1:], **kwargs)
            if name in DETACHES or (name == "requires_grad" and is_in_place(func)):
                return first if is_in_place(func) else self._note_cut(first.view_as(first), first)
            if rounds(name, kwargs):
                return self._rounded(func, name, args, kwargs)
        if name in _SIGNS and len(args) == 2 and not kwargs:
            return self._sum(func, name, args)
        if name == "mul" and len(args) == 2 and self._restores_a_sign(*args):
            args = tuple(self._signs.get(factor, factor) for factor in args)
        result = self._through_integers(func, name, args, kwargs)
        if name in CASTS and is_live(first) and is_whole_numbers(result):
            self._floats[result] = with_gradient_of(result.float(), args[0])
            self._note_cut(result, args[0])
        elif (
            (name in CASTS or name in ("clamp", "clip")) and isinstance(result, Tensor) and args and first in self._sums
        ):
            self._sums[result] = _Sum(self._sums[first].terms, func(self._sums[first].as_written, *args[1:], **kwargs))
        return result

    def _note_cut(self, result: Tensor, source: Tensor) -> Tensor:
        terms = [term._replace(is_cut=True) for term in self._terms(source)]
        self._sums[result] = _Sum(terms, result.detach())
        return result

    def _rounded(self, func: Function, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        source, rest = args[0], args[1:]
        smooth = _SMOOTH_FORMS[name](source, *rest) if name in _SMOOTH_FORMS else source
        result = with_gradient_of(func(source.detach().clone(), *rest, **kwargs), smooth)
        if is_in_place(func):
            return source.copy_(result)
        if name in ("sgn", "sign"):
            self._signs[result] = result.detach()
        return self._note_cut(result, smooth)

    def _restores_a_sign(self, first: Any, second: Any) -> bool:
        """As in `x.sign() * x.abs().sqrt()`, whose gradient is true."""
        is_pair = is_live(first) and is_live(second) and first.shape == second.shape
        return is_pair and (first in self._signs) != (second in self._signs)

    def _terms(self, value: Any) -> list[_Term]:
        if not isinstance(value, Tensor):
            return []
        return [_Term(value, 1, False), *(self._sums[value].terms if value in self._sums else ())]

    def _sum(self, func: Function, name: str, args: tuple[Any, ...]) -> Any:
        left = self._terms(args[0])
        right = [term._replace(sign=term.sign * _SIGNS[name]) for term in self._terms(args[1])]
        cancels = any(a.source is b.source and a.sign != b.sign and a.is_cut != b.is_cut for a in left for b in right)
        first, second = (self._sums[a].as_written if isinstance(a, Tensor) and a in self._sums else a for a in args)
        if is_in_place(func):
            self._sums.pop(args[0], None)
            return self._through_integers(func, name, (args[0], second) if cancels else args, {})
        result = self._through_integers(func, name, args, {})
        if not isinstance(result, Tensor) or not self.has_gradient(result):
            return result
        as_written = func(first, second) if first is not args[0] or second is not args[1] else None
        if cancels and as_written is not None and result.is_floating_point():
            result = with_gradient_of(result, as_written)
        self._sums[result] = _Sum([*left, *right], result if as_written is None else as_written)
        return result

    def _through_integers(self, func: Function, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes the call on the integers' floats too. Where it needs integers, as an index does, the gradient ends."""
        if not self._floats or not any(tensor in self._floats for tensor in tensors_in((args, kwargs))):
            return func(*args, **kwargs)
        smooth = None
        with suppress(Exception):
            floats, named = tree_map_only(Tensor, lambda tensor: self._floats.get(tensor, tensor), (args, kwargs))
            floats = (floats[0].clone(), *floats[1:]) if is_in_place(func) else floats
            smooth = _SMOOTH_FORMS.get(name, func)(*floats, **named)
        result = func(*args, **kwargs)
        if not (isinstance(result, Tensor) and isinstance(smooth, Tensor) and smooth.requires_grad):
            return result
        if smooth.shape == result.shape and is_whole_numbers(result):
            self._floats[result] = with_gradient_of(result.float(), smooth)
        elif smooth.shape == result.shape and result.is_floating_point():
            passing = with_gradient_of(result, smooth)
            return result.copy_(passing) if is_in_place(func) else passing
        return result


@contextmanager
def _saving_copies() -> Iterator[None]:
    """Code that expects no gradient may overwrite what the backward pass needs."""
    with saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda copy: copy), StraightThrough():
        yield


def working_passage(model: Callable[[Tensor], Any], x: Tensor) -> Passage | None:
    """The cheapest one with which the model runs both ways, if there is any."""
    for passage in (StraightThrough, _saving_copies):
        inputs = x.detach().requires_grad_()
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a passage that is not taken
            with passage():
                output = find_logits(model(inputs.clone()))
            if output.requires_grad:
                torch.autograd.grad(output.sum(), inputs, allow_unused=True)
            return passage
    return None
