"""Hashes that tell whether two runs, or two ranks, have the same weights, data and settings."""

import hashlib
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.symmetry import Group


def digest(*values: object) -> str:
    """A value that it cannot look into, such as a user's function or class, never hashes the same twice."""
    hashed = hashlib.sha256()
    for piece in _pieces(values):
        hashed.update(piece if isinstance(piece, bytes) else ascii(piece).encode())
    return hashed.hexdigest()


def _pieces(value: object) -> Iterator[object]:
    if isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):  # such as whole numbers with their scales
        yield from _pieces([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif isinstance(value, Tensor):
        dense = value.detach().dequantize() if value.is_quantized else value.detach().to_dense()
        yield value.dtype, tuple(value.shape)
        yield dense.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, nn.Module):
        yield from _pieces(dict(_weights_of(value)))
    elif isinstance(value, Mapping):
        yield from _pieces(list(value.items()))
    elif isinstance(value, list | tuple):
        yield len(value)
        for item in value:
            yield from _pieces(item)
    elif isinstance(value, Group):
        yield from _pieces(value._identity)
    elif type(value).__module__.startswith("lightning_robust.") and hasattr(value, "__dict__"):
        yield from _pieces((type(value).__qualname__, vars(value)))
    else:
        yield value if isinstance(value, str | bytes | int | float | torch.dtype | None) else uuid.uuid4()


def _weights_of(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, entry in module.state_dict().items():
        yield from _named_tensors(name, entry)
    for name, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):  # its state_dict leaves packed weights out
            for attribute in ("_packed_params", "param"):
                if isinstance(packed := getattr(part, attribute, None), torch.ScriptObject):
                    yield from _named_tensors(f"{name}.{attribute}", packed)


def _named_tensors(name: str, entry: Any) -> Iterator[tuple[str, Tensor]]:
    """Quantised layers keep their weights in tuples, and in packed objects."""
    if isinstance(entry, Tensor):
        yield name, entry
    elif isinstance(entry, torch.ScriptObject):
        yield from _named_tensors(name, entry.__getstate__())
    elif isinstance(entry, Mapping | list | tuple):
        for key, item in entry.items() if isinstance(entry, Mapping) else enumerate(entry):
            yield from _named_tensors(f"{name}.{key}", item)
