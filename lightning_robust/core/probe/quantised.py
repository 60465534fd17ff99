"""torch's quantised kernels as the calls on floats that they round."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_robust.core.torch_calls import Function


def is_quantised_call(func: Function, name: str) -> bool:
    return "quantize" in f"{name}{getattr(func, '__module__', '')}" and not name.startswith("fake")


def float_form(name: str) -> Function | None:
    """It takes the kernel's arguments, with floats in place of the quantised tensors."""
    kind, *variants = name.split("_")
    form = _FORMS.get(kind)
    if form is None or "relu" not in variants:
        return form
    return lambda *args, **kwargs: form(*args, **kwargs).relu()


def _linear(x: Tensor, packed: Any, *_: Any, **__: Any) -> Tensor:
    weight, bias = packed.unpack()
    return F.linear(x, weight.dequantize(), bias)


def _convolution(convolve: Function, x: Tensor, packed: Any, *_: Any, **__: Any) -> Tensor:
    weight, bias = packed.unpack()
    return convolve(x, weight.dequantize(), bias, packed.stride(), packed.padding(), packed.dilation(), packed.groups())


_FORMS: dict[str, Function] = {
    **dict.fromkeys(("dequantize", "quantize"), lambda x, *_, **__: x),
    "linear": _linear,
    "conv2d": partial(_convolution, F.conv2d),
    "conv3d": partial(_convolution, F.conv3d),
    "add": lambda first, second, *_, **__: first + second,
    "mul": lambda first, second, *_, **__: first * second,
    "cat": lambda tensors, dim, *_, **__: torch.cat(tensors, dim),
    "relu6": lambda x, *_, **__: F.relu6(x),
    "hardswish": lambda x, *_, **__: F.hardswish(x),
}
