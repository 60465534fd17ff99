"""For each torch function that sound mode knows, its Lipschitz constant in the l2 norm."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lightning_robust.core.precision import float64_on_cpu
from lightning_robust.core.torch_calls import Function, argument
from lightning_robust.spectral import LayerOperator, norm_upper_bound


class NoRule(Exception):
    """The function is used in a way that has no bound here."""


class TracedCall(NamedTuple):
    """A call, with the bound of each tensor that depends on the input. `bound` gives `None` for constants."""

    func: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    bound: Callable[[Any], float | None]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return argument(self.args, self.kwargs, position, name, default)


def _of_one_input(factor: Callable[[TracedCall], float]) -> Callable[[TracedCall], float]:
    def rule(call: TracedCall) -> float:
        own = call.bound(call.args[0]) if call.args else None
        if own is None or any(call.bound(other) is not None for other in (*call.args[1:], *call.kwargs.values())):
            raise NoRule
        return own * factor(call)

    return rule


def _nonnegative_map(call: TracedCall) -> float:
    """A linear map with no negative entries: the root of its largest row sum times its largest column sum."""
    # On the CPU, since CUDA has no deterministic backward pass for some pooling and padding.
    args, kwargs = tree_map_only(Tensor, Tensor.cpu, (call.args[1:], call.kwargs))
    with torch.enable_grad():
        ones = torch.ones_like(call.args[0], device="cpu", requires_grad=True)
        rows = call.func(ones, *args, **kwargs) - call.func(ones.detach() * 0, *args, **kwargs)
        (columns,) = torch.autograd.grad(rows.sum(), ones)
    return (1 + 1e-5) * math.sqrt(rows.max().item() * columns.max().item())


def _convolution(call: TracedCall) -> float:
    weight = call.argument(1, "weight").detach()
    defaults = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
    settings = {
        name: call.argument(place, name, value) for place, (name, value) in enumerate(defaults.items(), start=3)
    }
    kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[weight.ndim - 3]
    layer = kind(weight.shape[1] * settings["groups"], len(weight), weight.shape[2:], **settings, device="meta")
    layer.weight = nn.Parameter(weight)
    return norm_upper_bound(LayerOperator(layer, call.args[0].shape[1 - weight.ndim :]))


def _linear(call: TracedCall) -> float:
    weight = float64_on_cpu(call.argument(1, "weight").detach())
    return torch.linalg.matrix_norm(torch.atleast_2d(weight), 2).item() if weight.isfinite().all() else math.inf


def _batch_norm(call: TracedCall) -> float:
    variance, weight = call.argument(2, "running_var"), call.argument(3, "weight")
    if variance is None or call.argument(5, "training", False):
        raise NoRule
    scales = (float64_on_cpu(variance) + call.argument(7, "eps", 1e-5)).rsqrt()
    return (scales if weight is None else scales * float64_on_cpu(weight)).abs().max().item()


def _max_pool(call: TracedCall) -> float:
    """The root of the most windows that share an input."""
    axes, kernel = int(call.func.__name__[-2]), call.argument(1, "kernel_size")
    settings = (kernel, call.argument(2, "stride") or kernel, call.argument(4, "dilation", 1))
    sizes, strides, dilations = (float64_on_cpu(setting).expand(axes) for setting in settings)
    return ((dilations * (sizes - 1) + 1) / strides).ceil().prod().item() ** 0.5


def _adaptive_max_pool(call: TracedCall) -> float:
    """Its windows are those of the adaptive mean."""
    average = getattr(nn.functional, f"adaptive_avg_pool{call.func.__name__[-2:]}")
    sizes = call.args[0].shape[-int(call.func.__name__[-2]) :]
    outputs = average(call.args[0], call.argument(1, "output_size")).shape[-len(sizes) :]
    return math.prod(1 if n % m == 0 else math.ceil(m / n) + 1 for n, m in zip(sizes, outputs, strict=True)) ** 0.5


def _clamp(call: TracedCall) -> float:
    """Limits that are tensors can broadcast the input."""
    shapes = (getattr(argument, "shape", ()) for argument in (*call.args, *call.kwargs.values()))
    return math.sqrt(torch.broadcast_shapes(*shapes).numel() / call.args[0].numel())


def _dropout(call: TracedCall) -> float:
    if call.argument(2, "training", True):
        raise NoRule
    return 1.0


def _operands(call: TracedCall) -> list[float | None]:
    """Their bounds after broadcasting."""
    if len(call.args) != 2 or call.kwargs:
        raise NoRule
    size = torch.broadcast_shapes(*(getattr(operand, "shape", ()) for operand in call.args)).numel()
    bounds = zip(call.args, map(call.bound, call.args), strict=True)
    return [None if bound is None else bound * math.sqrt(size / operand.numel()) for operand, bound in bounds]


def _sum(call: TracedCall) -> float:
    return sum(bound or 0.0 for bound in _operands(call))


def _product(call: TracedCall) -> float:
    for bound, other in zip(_operands(call), reversed(call.args), strict=True):
        if bound is not None and call.bound(other) is None:
            return bound * float64_on_cpu(other).abs().max().item()
    raise NoRule


def _quotient(call: TracedCall) -> float:
    top, bottom = _operands(call)
    if top is None or bottom is not None:
        raise NoRule
    return top * float64_on_cpu(call.args[1]).abs().min().reciprocal().item()


def _concatenation(call: TracedCall) -> float:
    return math.hypot(*(call.bound(part) or 0.0 for part in call.argument(0, "tensors")))


def _on_axes(name: str) -> str:
    return " ".join(f"{name}{axes}d" for axes in (1, 2, 3))


_FACTORS: dict[str, Callable[[TracedCall], float]] = {
    "relu relu6 hardtanh tanh abs neg amax clone contiguous detach float double to": lambda call: 1.0,
    "view reshape flatten unflatten squeeze unsqueeze permute transpose": lambda call: 1.0,
    "clamp": _clamp,
    "sigmoid": lambda call: 0.25,
    "gelu": lambda call: 1.13,
    "silu": lambda call: 1.1,
    "leaky_relu": lambda call: max(1.0, abs(call.argument(1, "negative_slope", 0.01))),
    "elu": lambda call: max(1.0, abs(call.argument(1, "alpha", 1.0))),
    f"mean sum pad expand repeat __getitem__ {_on_axes('avg_pool')} {_on_axes('adaptive_avg_pool')}": _nonnegative_map,
    "linear": _linear,
    "batch_norm": _batch_norm,
    f"dropout {_on_axes('dropout')}": _dropout,
    _on_axes("conv"): _convolution,
    _on_axes("max_pool"): _max_pool,
    _on_axes("adaptive_max_pool"): _adaptive_max_pool,
}
_BY_NAMES: dict[str, Callable[[TracedCall], float]] = {
    **{names: _of_one_input(factor) for names, factor in _FACTORS.items()},
    "add sub __rsub__": _sum,
    "mul": _product,
    "div": _quotient,
    "cat stack": _concatenation,
}

RULES: dict[Any, Callable[[TracedCall], float]] = {
    func: rule
    for names, rule in _BY_NAMES.items()
    for name in names.split()
    for owner in (torch, Tensor, nn.functional)
    for func in (getattr(owner, name, None), getattr(owner, f"{name}_", None))
    # These take their arguments in another order than their namesakes in nn.functional.
    if callable(func) and not (owner is torch and name in ("batch_norm", "dropout"))
}
