"""Gradients through cuDNN's RNNs, which have no backward pass in eval mode and no second derivative.

torch's recurrent layers all call four functions of `torch._VF`. Standing in for those reaches every such layer,
wherever a model keeps it, and leaves the layer's own mode and the convolutions alone.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import nn

from lightning_robust.core.shadowing import ProcessWideChange, set_inside, shadowed
from lightning_robust.core.torch_calls import Function, name_of

_KERNELS = ("lstm", "gru", "rnn_tanh", "rnn_relu")

_is_twice: ContextVar[bool] = ContextVar("is_twice", default=False)
_scripts_with_rnn: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()  # inlining a graph takes milliseconds


@contextmanager
def differentiable_rnns(*, twice: bool = False) -> Iterator[None]:
    """Inside, RNNs compute the same, and can be differentiated in either mode. See also `avoid_cudnn_if_compiled`."""
    with set_inside(_is_twice, twice), _restoring_cudnn(), _stand_ins.in_force():
        yield


@contextmanager
def _standing_in() -> Iterator[None]:
    def stand_in(kernel: Function, *args: Any, **kwargs: Any) -> Any:
        return (_without_cudnn if _is_twice.get() else _ready_for_backward)(kernel, *args, **kwargs)

    with ExitStack() as stack:
        for name in _KERNELS:
            stack.enter_context(shadowed(torch._VF, name, partial(stand_in, getattr(torch, name))))
        yield


_stand_ins = ProcessWideChange(_standing_in)


def avoid_cudnn_if_compiled(model: object) -> None:
    """Inside `differentiable_rnns`, and until it ends. TorchScript and exported graphs do not call the stand-ins."""
    if _has_compiled_rnn(model):
        torch.backends.cudnn.enabled = False


def _ready_for_backward(kernel: Function, *args: Any, **kwargs: Any) -> Any:
    """Training mode without dropout gives the outputs of eval mode, and makes cuDNN keep what it needs."""
    if torch.is_grad_enabled() and not kwargs:
        dropout = 6 if isinstance(args[3], list | tuple) else 5  # a packed sequence has one more before the weights
        if not args[dropout + 1]:
            args = (*args[:dropout], 0.0, True, *args[dropout + 2 :])
    return kernel(*args, **kwargs)


def _without_cudnn(kernel: Function, *args: Any, **kwargs: Any) -> Any:
    with _restoring_cudnn():
        torch.backends.cudnn.enabled = False
        return kernel(*args, **kwargs)


@contextmanager
def _restoring_cudnn() -> Iterator[None]:
    """`torch.backends.cudnn.flags` would reset the other settings, and fails on some values of `fp32_precision`."""
    was_enabled = torch.backends.cudnn.enabled
    try:
        yield
    finally:
        if torch.backends.cudnn.enabled != was_enabled:
            torch.backends.cudnn.enabled = was_enabled


def _has_compiled_rnn(model: Any) -> bool:
    if isinstance(model, torch.jit.ScriptModule):
        if model not in _scripts_with_rnn:
            methods = map(model._c._get_method, model._c._method_names())
            _scripts_with_rnn[model] = any(map(_has_compiled_rnn, (*methods, *model.children())))
        return _scripts_with_rnn[model]
    if isinstance(model, torch.ScriptFunction | torch.ScriptMethod):
        graph = cast(Any, model).inlined_graph
        return any(graph.findNode(f"aten::{name}") is not None for name in _KERNELS)
    if isinstance(model, torch.fx.GraphModule) and any(name_of(node.target) in _KERNELS for node in model.graph.nodes):
        return True
    return isinstance(model, nn.Module) and any(map(_has_compiled_rnn, model.children()))
