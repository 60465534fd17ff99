"""The evaluation guard: gradients wherever it is entered, and no trace on the model afterwards."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust._sharding import is_sharded, owning_module


@contextmanager
def evaluation_guard(model: object, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Put a model in eval mode with input gradients available, and restore everything on the way out.

    Inside, inference mode, autocast and compilation are off, and parameters are frozen. On exit, also after an
    exception, each submodule's mode, the buffers, `.grad`, `requires_grad` and the random state of torch, numpy and
    Python are as they were. Autocast stays as it is if the parameters and the inputs mix floating-point types, since
    such a model cannot run without it.

    Args:
        model: A module or one of its methods. A plain function hides its modules, so they keep their modes.
        tensors: The inputs, then anything else. The guard yields private copies of them that autograd accepts.

    Example:
        >>> model = nn.Linear(4, 3)
        >>> with torch.inference_mode(), evaluation_guard(model, torch.rand(2, 4)) as (x,):
        ...     (gradient,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x)
        >>> model.training, model.weight.grad
        (True, None)
    """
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
        stack.enter_context(_stand_in_tensors(module))
        stack.enter_context(_frozen_parameters(module))
        stack.enter_context(_eval_mode(module))
        try:
            yield tuple(tensor.detach().clone() for tensor in tensors)
        except RuntimeError as error:
            if str(error).startswith("Inference tensors cannot be saved"):
                raise RuntimeError(
                    "The model holds a tensor made in inference mode, inside a container that the guard cannot "
                    "see into, so it has no gradients. Use Trainer(inference_mode=False), or keep it in a buffer."
                ) from error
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


@contextmanager
def forked_random_state(devices: set[torch.device]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy")) is not None:
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices:
            if device.type not in ("cpu", "meta"):
                backend = torch.get_device_module(device)
                stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


@contextmanager
def _eval_mode(root: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in root.modules()]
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
def _frozen_parameters(root: nn.Module) -> Iterator[None]:
    saved = [(parameter, parameter.requires_grad, parameter.grad) for parameter in root.parameters()]
    # FSDP2 reads requires_grad at its first forward pass and remembers the answer.
    freeze = not is_sharded(root)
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
