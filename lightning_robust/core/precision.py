"""Exact arithmetic on devices that round more than a CPU does."""

import torch
from torch import Tensor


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
