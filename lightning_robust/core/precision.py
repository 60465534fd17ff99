"""Exact arithmetic on devices that round more than a CPU does."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_robust.core.shadowing import ProcessWideChange

# torch's `fp32_precision` settings, parents first. One that is "none" follows its parent.
_PARENTS = (("generic", "all"), ("cuda", "all"), ("mkldnn", "all"))
_OPERATORS = tuple((backend, operator) for backend in ("cuda", "mkldnn") for operator in ("conv", "rnn", "matmul"))


def float64_device(device: torch.device) -> torch.device:
    """Where to compute in float64 for this device: there, or on the CPU if it has none, as Apple's MPS."""
    if device.type in ("cpu", "cuda"):
        return device
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.device("cpu")
    return device


def in_float64(tensor: Tensor) -> Tensor:
    """On its `float64_device`. Convert a result to a narrower type before it goes back."""
    return tensor.to(float64_device(tensor.device)).double()


def float64_on_cpu(values: Any) -> Tensor:
    """Of a tensor on any device, or of numbers, whatever the default device is."""
    return torch.as_tensor(values.cpu() if isinstance(values, Tensor) else values, dtype=torch.float64, device="cpu")


@contextmanager
def in_full_precision(device: torch.device) -> Iterator[None]:
    """Without TF32 and without autocast, for arithmetic of our own on a user's inputs."""
    has_autocast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    with without_tf32(), torch.autocast(device.type, enabled=False) if has_autocast else nullcontext():
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Inside, float32 is not rounded to TF32 or bfloat16 by cuDNN, cuBLAS or oneDNN. Autocast is left as it is."""
    with _tf32_off.in_force():
        yield


@contextmanager
def _by_old_flags() -> Iterator[None]:
    allowed = torch._C._get_cudnn_allow_tf32()
    torch._C._set_cudnn_allow_tf32(False)
    try:
        with _highest_matmul_precision(), _old_cudnn_flag_held_off():
            yield
    finally:
        torch._C._set_cudnn_allow_tf32(allowed)


@contextmanager
def _by_new_settings() -> Iterator[None]:
    """An operator's setting is written only if it has to be: cuDNN's start at a value that cannot be set again."""
    get, put = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    saved = {}
    for key in _PARENTS + _OPERATORS:  # reading gives a setting's own value only while its parents have none
        saved[key] = get(*key)
        if key in _PARENTS:
            put(*key, "none")
    try:
        for key in _PARENTS + _OPERATORS:
            if get(*key) != "ieee":
                put(*key, "ieee")
        with _highest_matmul_precision(), _old_cudnn_flag_held_off():
            yield
    finally:
        for key in _PARENTS:
            put(*key, "none")
        for key in reversed(saved):
            if get(*key) != saved[key]:
                put(*key, saved[key])


@contextmanager
def _highest_matmul_precision() -> Iterator[None]:
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)


@contextmanager
def _old_cudnn_flag_held_off() -> Iterator[None]:
    """`cudnn.flags()` in a model's forward would set the flag, and raise if it contradicts the new settings.

    Beside those, clearing it would cut cuDNN off from `torch.backends.fp32_precision` for the rest of the process.
    """
    stand_ins: list[tuple[Any, str, Any]] = [
        (vars(type(torch.backends.cudnn))["allow_tf32"], "getter", lambda: False),
        (torch._C, "_get_cudnn_allow_tf32", lambda: False),
        (torch._C, "_set_cudnn_allow_tf32", lambda _: None),
    ]
    with ExitStack() as stack:
        for owner, name, stand_in in stand_ins:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, stand_in)
        yield


_tf32_off = ProcessWideChange(_by_new_settings if hasattr(torch._C, "_set_fp32_precision_setter") else _by_old_flags)
