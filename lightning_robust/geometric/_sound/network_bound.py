"""A proved Lipschitz bound on a feed-forward net's margin, from the torch functions that its forward pass calls."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_robust.core.logits import Model, find_logits
from lightning_robust.core.precision import float64_on_cpu
from lightning_robust.core.rows import current_rows
from lightning_robust.core.shadowing import shadowed
from lightning_robust.core.sharding import is_sharded, owning_module
from lightning_robust.core.torch_calls import Function, is_metadata
from lightning_robust.geometric._sound.lipschitz_rules import RULES, NoRule, TracedCall

_UNTRACEABLE = "part of the model runs where it cannot be traced, as TorchScript does"


def margin_bounds(model: Model, x: Tensor, classes: Tensor) -> Tensor:
    """For each class in `classes`, the most that its margin changes over an l2 distance of 1. Use it in the guard."""
    if is_sharded(model):
        raise _refusal("the weights are sharded")
    module = owning_module(model)
    if module is not None and any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise _refusal(_UNTRACEABLE)
    other_input = torch.rand(x[:1].shape, generator=torch.Generator().manual_seed(0), device="cpu").to(x)
    if current_rows(len(x)) is not None:
        raise _refusal("its step reads more of each sample than the input, or cannot be run on one sample")
    trace, other = _BoundTrace(model, x[:1]), _BoundTrace(model, other_input)
    # A detour that bypasses the dispatcher too, as a fused kernel does, comes back as a constant that is not constant.
    constants = (trace.constants, other.constants)
    are_constant = len(constants[0]) == len(constants[1]) and all(map(_is_equal, *constants))
    if trace.overall is None or trace.missed_a_kernel or not are_constant:
        raise _refusal(_UNTRACEABLE)
    if trace.head is None:
        bounds = float64_on_cpu([math.sqrt(2) * trace.overall] * len(classes))
    else:
        weight, before = trace.head
        rows = torch.cat([torch.zeros_like(weight), weight]) if len(weight) == 1 else weight
        bounds = before * torch.stack([(rows - rows[label]).norm(dim=1).max() for label in classes.tolist()])
    if not bounds.isfinite().all():
        raise _refusal("the product of the layers' norms is not finite")
    return bounds


def _refusal(cause: str) -> ValueError:
    return ValueError(
        f'lipschitz="auto" has no proved bound for this model: {cause}. It covers convolutions, linear layers, batch '
        "norm, pooling, residual sums, ReLU, leaky ReLU, ELU, GELU, SiLU, tanh and sigmoid. Give a bound as "
        "lipschitz=NUMBER, or leave it out."
    )


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first is second or torch.equal(first, second)
    return type(first) is type(second) and bool(first == second)


class _BoundTrace(TorchFunctionMode):
    """One pass, in which each tensor that depends on the input gets a bound. Tensors that share memory share it.

    Attributes:
        overall: The bound of the logits.
        head: If a linear layer made the logits, its weight and the bound of its input.
        constants: All other arguments that met those tensors.
        missed_a_kernel: Whether a kernel read one of those tensors without a call of a torch function.
    """

    def __init__(self, model: Model, x: Tensor) -> None:
        super().__init__()
        x = x.clone()
        self._alive, self._bounds = [x], {_memory(x): 1.0}  # a freed tensor's address would be used again
        self.constants: list[Any] = []
        self.head: tuple[Tensor, float] | None = None
        self.missed_a_kernel = self._is_in_a_call = False
        try:
            with torch.no_grad(), self, _KernelWatch(self._run_kernel):
                output = model(x)
        except RuntimeError as error:  # TorchScript's optimiser fails under a dispatch mode
            raise _refusal(f"tracing its pass raised {error!r}, as when {_UNTRACEABLE}") from error
        logits = find_logits(output)
        self.overall = self._bound(logits)
        if logits is not self._alive[-1]:
            self.head = None

    def _bound(self, value: Any) -> float | None:
        return self._bounds.get(_memory(value)) if isinstance(value, Tensor) and value.numel() else None

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self._is_in_a_call:
            return func(*args, **(kwargs or {}))
        with shadowed(self, "_is_in_a_call", True):
            return self._run_function(TracedCall(func, args, kwargs or {}, self._bound))

    def _run_kernel(self, kernel: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_in_a_call:
            return kernel(*args, **kwargs)
        with shadowed(self, "_is_in_a_call", True):
            self.missed_a_kernel |= any(self._bound(leaf) is not None for leaf in tree_leaves((args, kwargs)))
            return kernel(*args, **kwargs)

    def _run_function(self, call: TracedCall) -> Any:
        func, args = call.func, call.args
        leaves = tree_leaves((args, call.kwargs))
        if all(self._bound(leaf) is None for leaf in leaves):
            return func(*args, **call.kwargs)
        if is_metadata(func) and not isinstance(answer := func(*args, **call.kwargs), Tensor):
            return answer
        self.constants += [leaf for leaf in leaves if self._bound(leaf) is None]
        try:
            if func not in RULES or "out" in call.kwargs:
                raise NoRule
            self._record(call, RULES[func](call))
        except NoRule:
            raise _refusal(f"it calls {getattr(func, '__name__', func)} on values that depend on the input") from None
        return self._alive[-1]

    def _record(self, call: TracedCall, bound: float) -> None:
        first = call.args[0] if call.args and isinstance(call.args[0], Tensor) else torch.empty(0)
        version, before = first._version, self._bound(first)
        output = call.func(*call.args, **call.kwargs)
        if not isinstance(output, Tensor) or output.dtype != self._alive[0].dtype:
            raise NoRule
        if first._version != version and first.nbytes != first.untyped_storage().nbytes():
            raise NoRule  # in place on a part, which changes the bound of the whole
        self._alive.append(output)
        self._bounds[_memory(output)] = max(bound if bound == bound else math.inf, self._bound(output) or 0.0)
        self.head = None
        if call.func is torch.nn.functional.linear and output.ndim == first.ndim == 2 and before is not None:
            self.head = float64_on_cpu(call.argument(1, "weight").detach()), before


class _KernelWatch(TorchDispatchMode):
    """Sees the kernels of TorchScript and of extensions too."""

    def __init__(self, run: Function) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return self._run(func, args, kwargs or {})


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
