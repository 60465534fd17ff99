"""The evaluation guard: gradients wherever it is entered, and no trace on the model afterwards."""

import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.modules.module import register_module_forward_pre_hook

from lightning_robust.core.exported import like_ordinary_modules
from lightning_robust.core.logits import find_logits, with_batch_axis
from lightning_robust.core.random_state import forked_random_state
from lightning_robust.core.rnn import avoid_cudnn_if_compiled, differentiable_rnns
from lightning_robust.core.sharding import is_sharded, owning_module
from lightning_robust.core.user_code import modules_called_by_forward, values_named_by

# A part of torch's message, and ours.
_EXPLANATIONS = {
    "Inference tensors cannot be saved": (
        "The model holds a tensor made in inference mode, inside a container that the guard cannot see into, so it "
        "has no gradients. Use Trainer(inference_mode=False), or keep it in a buffer."
    ),
    "RNN backward can only be called in training mode": (
        "cuDNN gives no gradient through an RNN in eval mode, and the model calls one in a way that the guard cannot "
        "reach. Use nn.LSTM, nn.GRU or nn.RNN as a submodule, or set torch.backends.cudnn.enabled = False."
    ),
    "does not have a deterministic implementation": (
        "This needs {operator}, of which torch has no deterministic version on this device. Attacks and metrics "
        "differentiate all the way back to the input, also through layers and transforms that training does not. Use "
        'Trainer(deterministic="warn"), or torch.use_deterministic_algorithms(True, warn_only=True).'
    ),
}


class _Scope(NamedTuple):
    stack: ExitStack
    covered: set[nn.Module]
    hidden: list[nn.Module]
    """Those that a function has called."""

    def cover(self, module: nn.Module, freeze: bool) -> None:
        self.covered.update(module.modules())
        avoid_cudnn_if_compiled(module)
        self.stack.enter_context(like_ordinary_modules(module))
        self.stack.enter_context(_stand_in_tensors(module))
        self.stack.enter_context(protected_parameters(module, freeze))
        self.stack.enter_context(eval_mode(module))


_scopes: ContextVar[tuple[_Scope, ...]] = ContextVar("guards", default=())


@contextmanager
def evaluation_guard(model: object, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Put a model in eval mode with input gradients available, and restore everything on the way out.

    Inside, inference mode, autocast and compilation are off, and parameters are frozen. On exit, also after an
    exception, each submodule's mode, the buffers, `.grad`, `requires_grad` and the random state of torch, numpy and
    Python are as they were. Autocast stays as it is if the parameters and the inputs mix floating-point types, since
    such a model cannot run without it. RNNs have gradients on cuDNN too, with their dropout off.

    Args:
        model: A module, one of its methods, or a function. The modules behind a function are guarded as it calls them.
        tensors: The inputs, then anything else. The guard yields private copies of them that autograd accepts.

    Example:
        >>> model = nn.Linear(4, 3)
        >>> with torch.inference_mode(), evaluation_guard(model, torch.rand(2, 4)) as (x,):
        ...     (gradient,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x)
        >>> model.training, model.weight.grad
        (True, None)
    """
    with guard_without_copies(model, *tensors):
        yield tuple(tensor.detach().clone() for tensor in tensors)


@contextmanager
def guard_without_copies(model: object, *tensors: Tensor) -> Iterator[None]:
    """`evaluation_guard`, for a caller that hands on only copies of parts of the tensors."""
    module = owning_module(model)
    if module is None:
        module = nn.Module()
    state = list(chain(module.parameters(), module.buffers()))
    if any(map(nn.parameter.is_lazy, state)):
        raise ValueError("The model has lazy parameters that do not exist yet. Run one forward pass on it first.")
    devices = {tensor.device for tensor in chain(state, tensors)}
    is_mixed = needs_autocast(module, *tensors[:1])
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in filter(torch.amp.is_autocast_available, {"cpu"} | {device.type for device in devices}):
            keep = is_mixed and torch.is_autocast_enabled(kind)
            stack.enter_context(torch.autocast(kind, enabled=keep, cache_enabled=False))
        # Changing modes and batch sizes would use up the recompilations that the user's training needs.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(forked_random_state(devices))
        stack.enter_context(differentiable_rnns())
        stack.enter_context(_scope(model, module))
        try:
            yield
        except (IndexError, RuntimeError, ValueError) as error:
            for symptom, explanation in _EXPLANATIONS.items():
                if found := re.search(f"(.*){symptom}", str(error)):
                    raise RuntimeError(explanation.format(operator=found[1].strip())) from error
            if tensors and len(_scopes.get()) == 1:
                refuse_bound_inputs(model, tensors[0])
            raise


def needs_autocast(module: nn.Module, *inputs: Tensor) -> bool:
    """Whether the parameters and the inputs mix floating-point types."""
    return len({tensor.dtype for tensor in chain(module.parameters(), inputs) if tensor.is_floating_point()}) > 1


def seed_global_generators(seed: int, device: torch.device) -> None:
    """For other people's code. It touches only the generators that the guard restores."""
    random.seed(seed)
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type not in ("cpu", "meta"):
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def at_end_of_guard(callback: Callable[[], None]) -> None:
    """Of the innermost one, if there is any."""
    for scope in _scopes.get()[-1:]:
        scope.stack.callback(callback)


def is_guarded() -> bool:
    return bool(_scopes.get())


@contextmanager
def _scope(model: object, module: nn.Module) -> Iterator[None]:
    """Guards `module`. A function shows its modules only by calling them, so each is guarded at its first call."""
    with ExitStack() as stack:
        scope = _Scope(stack, set(), [])
        stack.callback(_scopes.reset, _scopes.set((*_scopes.get(), scope)))
        scope.cover(module, freeze=True)
        if _is_plain_function(model):
            stack.enter_context(register_module_forward_pre_hook(_cover_hidden_module))
            for named in (model, *values_named_by(model)):
                avoid_cudnn_if_compiled(named)
            for hidden in modules_called_by_forward(model):
                _cover_hidden_module(hidden, None)
        yield


def _cover_hidden_module(module: nn.Module, _inputs: Any) -> None:
    scopes = _scopes.get()
    if scopes and not any(module in scope.covered for scope in scopes):
        has_modes = any(isinstance(part, _DropoutNd) for part in module.modules())
        if has_modes or next(chain(module.parameters(), module.buffers()), None) is not None:
            # Not frozen, since it may be a network that a user's attack trains.
            scopes[-1].cover(module, freeze=False)
            scopes[-1].hidden.append(module)
        else:  # a frozen script has no parameters
            avoid_cudnn_if_compiled(module)


class _FunctionAsModule(nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function
        self.called = nn.ModuleDict({str(n): m for n, m in enumerate(m for s in _scopes.get() for m in s.hidden)})

    def forward(self, x: Tensor) -> Any:
        return self.function(x)


def as_module(model: object) -> nn.Module:
    """Inside the guard. A plain function becomes a module that holds those which it has called so far."""
    owner = owning_module(model)
    return _FunctionAsModule(model) if owner is None else owner


def _is_plain_function(model: object) -> bool:
    return callable(model) and owning_module(model) is None


def refuse_bound_inputs(model: Any, x: Tensor) -> None:
    """For when a model has failed on a part of the inputs `x`."""

    def runs(inputs: Tensor) -> bool:
        try:
            with torch.no_grad():
                return len(with_batch_axis(find_logits(model(inputs.clone())), len(inputs))) == len(inputs)
        except Exception:
            return False

    if _is_plain_function(model) and runs(x) and not runs(torch.cat([x, x[:1]])):
        raise ValueError(
            f"The model runs on these {len(x)} inputs together, and on no other number, as a function does that binds "
            "a second input such as a mask. Attacks and metrics call it on parts of the batch. Put that input in the "
            "batch and use it in a LightningModule's step, which RobustnessMonitor and audit() follow."
        )


@contextmanager
def eval_mode(root: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in root.modules() if hasattr(module, "training")]  # not if frozen
    try:
        if any(training for _, training in modes):
            root.eval()
        yield
    finally:
        # Through train(), parents first, so that a layer which overrides it can undo what eval() did.
        for module, training in modes:
            if module.training != training:
                module.train(training)
        for module, training in modes:
            if module.training != training:
                module.training = training


@contextmanager
def protected_parameters(root: nn.Module, freeze: bool) -> Iterator[None]:
    saved = [(parameter, parameter.requires_grad, parameter.grad) for parameter in root.parameters()]
    # FSDP2 reads requires_grad at its first forward pass and remembers the answer.
    freeze = freeze and not is_sharded(root)
    try:
        for parameter, _, _ in saved:
            parameter.grad = None
            if freeze:
                parameter.requires_grad = False
        yield
    finally:
        for parameter, requires_grad, grad in saved:
            parameter.requires_grad = requires_grad
            parameter.grad = grad


@contextmanager
def _stand_in_tensors(root: nn.Module) -> Iterator[None]:
    """Swap in copies of the buffers, and of every tensor made in inference mode, which autograd refuses.

    Copying saved values back into the buffers instead would break a backward pass that is still to come.
    """
    copies: dict[int, Tensor] = {}  # by identity, so that shared tensors stay shared

    def stand_in(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copy = tensor.detach().clone()
            copies[id(tensor)] = nn.Parameter(copy, requires_grad=False) if isinstance(tensor, nn.Parameter) else copy
        return copies[id(tensor)]

    with ExitStack() as stack:
        for module in root.modules():
            attributes, buffers = dict(vars(module)), dict(module._buffers.items())
            _assign(module._buffers, {name: stand_in(value) for name, value in buffers.items() if value is not None})
            stack.callback(_restore_buffers, module, buffers, dict(module._buffers.items()), attributes)
            holders: tuple[dict[str, Any], ...] = (vars(module), module._parameters)
            for holder in holders:
                found = {name: v for name, v in holder.items() if isinstance(v, Tensor) and v.is_inference()}
                if found:
                    _assign(holder, {name: stand_in(value) for name, value in found.items()})
                    stack.callback(_assign, holder, found)
        yield


def _restore_buffers(
    module: nn.Module,
    originals: dict[str, Tensor | None],
    stand_ins: dict[str, Tensor | None],
    attributes: dict[str, object],
) -> None:
    current = dict(module._buffers.items())
    if current.keys() != stand_ins.keys() or any(current[name] is not stand_ins[name] for name in current):
        # The module rebuilt a cache. Attributes that describe it, such as its size, have to go back with it.
        vars(module).clear()
        vars(module).update(attributes)
    for name in current.keys() - originals.keys():
        del module._buffers[name]
    _assign(module._buffers, originals)


def _assign(holder: dict[str, Any], values: dict[str, Any]) -> None:
    for name, value in values.items():  # TorchScript's holders have no update()
        holder[name] = value
