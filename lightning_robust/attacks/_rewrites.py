"""The tuned forward pass: the user's own `forward`, with some of its torch calls swapped for cheaper ones.

The swaps are planned from a tape and hold copies of the weights, so they live for one call of an attack.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_robust.attacks._tape import Call, Tape, is_metadata
from lightning_robust.attacks._winograd import WinogradConvolution

Function = Callable[..., Any]

_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
_CONVOLUTION_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_BATCH_NORM_ARGUMENTS = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
_RELUS = (F.relu, torch.relu, Tensor.relu)
_ADDS = (torch.add, Tensor.add, Tensor.__add__)
_IN_PLACE_ADDS = (Tensor.add_, Tensor.__iadd__)
_VALUE_READS = (Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.item, Tensor.numpy, Tensor.tolist)


class NotTunable(Exception):
    """Why a model has to take the plain path."""


class Rewrites(TorchFunctionMode):
    """Inside its `with` block, a forward pass that makes the same calls as the taped one gets the cheaper ones."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        if any(call.func in _VALUE_READS and call.args[0].requires_grad for call in tape.calls):
            raise NotTunable("its forward pass reads activations into Python, so it may branch on them")
        swaps = _convolution_swaps(tape.calls)
        if not swaps:
            raise NotTunable("it has no convolution with fixed weights")
        swaps = _in_place_swaps(tape.calls) | swaps
        # Channels-last strides rule out some views that the model counts on.
        swaps |= {call: _view_or_reshape for call in tape.calls if call.func is Tensor.view}
        self._plan = [(call.func, swaps.get(call, call.func)) for call in tape.calls]
        self._position = 0

    def __enter__(self) -> "Rewrites":
        self._position = 0
        return super().__enter__()

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not is_metadata(func):
            if self._position == len(self._plan) or self._plan[self._position][0] != func:
                raise NotTunable("its forward pass does not always make the same calls")
            func = self._plan[self._position][1]
            self._position += 1
        return func(*args, **(kwargs or {}))


class _FrozenConvolution:
    """A convolution with channels-last weights, which also does the batch norm and the ReLU that follow it."""

    def __init__(self, convolution: Call, batch_norm: Call | None, relu: bool) -> None:
        self._func, self._relu = convolution.func, relu
        self._settings = _named(convolution, _CONVOLUTION_ARGUMENTS)
        example, self._original = self._settings.pop("input"), self._settings.pop("weight")
        weight, bias = self._original, self._settings.pop("bias", None)
        if batch_norm is not None:
            norm = _named(batch_norm, _BATCH_NORM_ARGUMENTS)
            weight, bias = nn.utils.fuse_conv_bn_weights(
                weight, bias, norm["running_mean"], norm["running_var"], norm["eps"], norm["weight"], norm["bias"]
            )
        self._weight = weight.detach().to(memory_format=torch.channels_last) if weight.ndim == 4 else weight.detach()
        self._bias = None if bias is None else bias.detach()
        self._winograd = None
        if WinogradConvolution.suits(example, self._weight, **self._settings):
            self._winograd = WinogradConvolution(self._weight, self._bias, relu)

    def __call__(self, x: Tensor, weight: Tensor, *_: Any, **__: Any) -> Tensor:
        if weight is not self._original:
            raise NotTunable("its forward pass does not always use the same weights")
        if self._winograd is not None and not torch.is_autocast_enabled("cpu"):
            return self._winograd(x)
        output = self._func(x, self._weight, self._bias, **self._settings)
        return output.relu_() if self._relu else output


def _convolution_swaps(calls: list[Call]) -> dict[Call, Function]:
    batch_norms = {call.sole_source: call for call in calls if call.func is F.batch_norm and _is_foldable(call)}
    relus = {call.sole_source: call for call in calls if call.func in _RELUS}
    swaps: dict[Call, Function] = {}
    for convolution in calls:
        if convolution.func in _CONVOLUTIONS and _has_fixed_weights(convolution):
            batch_norm = batch_norms.get(convolution)
            relu = relus.get(batch_norm or convolution)
            swaps[convolution] = _FrozenConvolution(convolution, batch_norm, relu is not None)
            swaps |= {absorbed: _pass_through for absorbed in (batch_norm, relu) if absorbed is not None}
    return swaps


def _in_place_swaps(calls: list[Call]) -> dict[Call, Function]:
    """ReLUs and sums may overwrite a result that has no other reader, no alias and no use in the backward pass."""
    swaps: dict[Call, Function] = {}
    disposable: set[Call] = set()
    for call in calls:
        may_overwrite = call.sole_source in disposable
        if may_overwrite and call.func in _RELUS:
            swaps[call] = _relu_in_place
        elif may_overwrite and call.func in _ADDS and _is_plain_sum(call):
            swaps[call] = Tensor.add_
        if call.func in (*_CONVOLUTIONS, F.batch_norm, *_ADDS) or (may_overwrite and call.func in _IN_PLACE_ADDS):
            disposable.add(call)
    return swaps


def _named(call: Call, names: tuple[str, ...]) -> dict[str, Any]:
    return dict(zip(names, call.args, strict=False)) | call.kwargs


def _has_fixed_weights(convolution: Call) -> bool:
    """Weights that the forward pass computes, as under a parametrisation, are left alone."""
    named = _named(convolution, _CONVOLUTION_ARGUMENTS)
    return len(convolution.args) >= 2 and _are_fixed(named["weight"], named.get("bias"))


def _is_foldable(batch_norm: Call) -> bool:
    named = _named(batch_norm, _BATCH_NORM_ARGUMENTS)
    return not named["training"] and _are_fixed(named["weight"], named["bias"])


def _are_fixed(*weights: Tensor | None) -> bool:
    return all(weight is None or type(weight) is nn.Parameter for weight in weights)


def _is_plain_sum(call: Call) -> bool:
    if call.kwargs or len(call.args) != 2:
        return False
    return all(
        isinstance(t, Tensor) and (t.shape, t.dtype) == (call.output.shape, call.output.dtype) for t in call.args
    )


def _pass_through(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x


def _relu_in_place(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.relu_()


def _view_or_reshape(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    try:
        return x.view(*args, **kwargs)
    except RuntimeError:
        return x.contiguous().view(*args, **kwargs)
