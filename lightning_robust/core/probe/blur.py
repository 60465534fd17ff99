"""Blurred gradients for ReLUs. One that is off hides every direction behind it from a search.

The model's own call gives every value. Only the derivative changes, from a step to `sigmoid(h / (width * s))`, where
`s` is the standard deviation of that sample's pre-activations `h`: in the same feature map, or else in the same layer.
A max-pool hides directions in the same way, and gets a softmax of the same width.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_robust.core.guard import as_module, at_end_of_guard
from lightning_robust.core.logits import Model
from lightning_robust.core.probe.soft_pooling import soft_backward
from lightning_robust.core.rows import on_rows
from lightning_robust.core.threat.space import at_least_float32
from lightning_robust.core.torch_calls import Function, argument, is_in_place, name_of

_SMALLEST_MAP = 16  # fewer places give no reliable spread
_FAR = 20  # further out, slopes would be subnormal numbers, which slow a CPU down tenfold
_BACKWARD_NODES = ("Relu", "LeakyRelu", "Clamp", "Hardtanh", "MaxPool2D")
_SHARPEST = 1e20
_KINKED = re.compile("relu|clamp|clip|hardtanh|max_pool2d")

_Backward = Callable[[Tensor], Tensor]


class Blur:
    """For one model, inside the guard.

    Attributes:
        batch_axes: For each ReLU in turn, the axis that grows with the batch, so that no spread mixes two samples. It
            is not the first in a transformer that puts time first.
    """

    def __init__(self, model: Model, forward: Callable[[Tensor], object], x: Tensor) -> None:
        scripts = [part.forward for part in as_module(model).modules() if _is_scripted_module(part)]
        scripts += [model] if isinstance(model, torch.jit.ScriptFunction) else []
        self._mode = _InOperators if scripts else _InCalls
        if scripts:
            _stop_optimising(scripts)
        self.batch_axes: Sequence[int] = ()
        shapes = []
        for count in (2, 3):
            rows = x.new_zeros(count, dtype=torch.long)
            with on_rows(rows), self.one_pass(1) as slopes:
                forward(x[rows].requires_grad_())
            shapes.append(slopes.shapes)
        pairs = (zip(few, more, strict=False) for few, more in zip(*shapes, strict=False))
        self.batch_axes = [next((axis for axis, (a, b) in enumerate(sizes) if a != b), 0) for sizes in pairs]

    @contextmanager
    def one_pass(self, width: float) -> Iterator["_Slopes"]:
        """Enter it before any other mode, so that it sees the calls which those make."""
        slopes = _Slopes(width, self.batch_axes)
        with self._mode(slopes):
            yield slopes


def _is_scripted_module(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) and isinstance(
        getattr(module, "forward", None), torch.ScriptMethod
    )


def _stop_optimising(scripts: list[Any]) -> None:
    """Until the guard ends. TorchScript's optimised graphs have one backward node for many operators."""
    stack = ExitStack()
    stack.enter_context(torch.jit.optimized_execution(False))
    at_end_of_guard(stack.close)
    for script in scripts:
        script._debug_flush_compilation_cache()


class _Rectifier(NamedTuple):
    """A function with a kink at 0."""

    ceiling: float = math.inf
    leak: float = 0


def _rectifier(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Rectifier | None:
    if name in ("relu", "relu6"):
        return _Rectifier(6 if name == "relu6" else math.inf)
    if name == "leaky_relu":
        return _Rectifier(leak=argument(args, kwargs, 1, "negative_slope", 0.01))
    if name in ("clamp", "clamp_min", "clip", "hardtanh"):
        suffix, default = ("_val", 1) if name == "hardtanh" else ("", None)
        floor, ceiling = argument(args, kwargs, 1, f"min{suffix}"), argument(args, kwargs, 2, f"max{suffix}", default)
        if isinstance(floor, int | float) and floor == 0 and not isinstance(ceiling, Tensor):
            return _Rectifier(math.inf if ceiling is None else ceiling)
    return None


class _Slopes:
    """Of one pass. `shapes` are those of the ReLUs' inputs so far."""

    def __init__(self, width: float, batch_axes: Sequence[int]) -> None:
        self._width, self._batch_axes = width, iter(batch_axes)
        self.shapes: list[torch.Size] = []

    def of_call(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Backward | None:
        """Its blurred backward pass, if it is a ReLU or a max-pool that has a gradient to pass."""
        if not _KINKED.search(getattr(func, "__name__", "")):  # most calls, which should cost little
            return None
        name, h = name_of(func), argument(args, kwargs, 0, "input")
        if (rectifier := _rectifier(name, args, kwargs)) is None and name != "max_pool2d":
            return None
        if not (isinstance(h, Tensor) and h.requires_grad and torch.is_grad_enabled()):
            return None
        self.shapes.append(h.shape)
        batch_axis = next(self._batch_axes, 0)
        if h.ndim < 2 or not h.numel():
            return None
        is_a_map = h.ndim > 3 and batch_axis == 0 and h.shape[2:].numel() >= _SMALLEST_MAP
        axes, wide = [axis for axis in range(2 * is_a_map, h.ndim) if axis != batch_axis], at_least_float32(h.detach())
        centred = wide - wide.mean(axes, keepdim=True)
        deviation = centred.square_().mean(axes, keepdim=True).sqrt_()  # many times as fast as torch.std
        # A layer of one unit has no spread, and keeps its true gradient. So does one that holds an infinity.
        sharpness = (self._width * deviation).reciprocal_().nan_to_num_(nan=_SHARPEST, posinf=_SHARPEST)
        if rectifier is None:
            return soft_backward(wide, sharpness, args, kwargs)
        slope = _smooth_step(torch.mul(wide, sharpness, out=centred))
        if rectifier.ceiling < math.inf:
            slope -= _smooth_step((wide - rectifier.ceiling) * sharpness)
        return (slope.mul_(1 - rectifier.leak).add_(rectifier.leak) if rectifier.leak else slope).to(h.dtype).mul


def _smooth_step(distance: Tensor) -> Tensor:
    return distance.clamp_(-_FAR, _FAR).sigmoid_()


def _set_backward(result: Tensor, backward: _Backward) -> None:
    if result.grad_fn is not None and result.grad_fn.name().startswith(_BACKWARD_NODES):
        result.grad_fn.register_hook(lambda _, after: None if after[0] is None else (backward(after[0]),))


class _InCalls(TorchFunctionMode):
    def __init__(self, slopes: _Slopes) -> None:
        super().__init__()
        self._slopes = slopes

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (backward := self._slopes.of_call(func, args, kwargs)) is None:
            return func(*args, **kwargs)
        # Changing a view in place is recorded on the tensor that it is a view of.
        on_a_copy = bool(args) and args[0]._base is not None and (is_in_place(func) or kwargs.get("inplace"))
        result = func(args[0].clone(), *args[1:], **kwargs) if on_a_copy else func(*args, **kwargs)
        _set_backward(result, backward)
        return args[0].copy_(result) if on_a_copy else result


class _InOperators(TorchDispatchMode):
    """TorchScript makes no calls in Python. Down here, a result gets its place in the graph only after it returns."""

    def __init__(self, slopes: _Slopes) -> None:
        super().__init__()
        self._slopes = slopes
        self._waiting: list[tuple[Tensor, _Backward]] = []

    def __torch_dispatch__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._attach()
        backward, result = self._slopes.of_call(func, args, kwargs or {}), func(*args, **(kwargs or {}))
        if backward is not None:
            self._waiting.append((result, backward))
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._attach()

    def _attach(self) -> None:
        if self._waiting:
            _set_backward(*self._waiting.pop())
