"""Hashes that tell whether two runs, or two ranks, have the same weights, data and settings."""

import hashlib
import uuid
from collections.abc import Iterator, Mapping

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
    if isinstance(value, Tensor):
        dense = value.detach().dequantize() if value.is_quantized else value.detach().to_dense()
        yield value.dtype, tuple(value.shape)
        yield dense.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, nn.Module):
        state = {name: entry for name, entry in value.state_dict().items() if isinstance(entry, Tensor)}
        yield from _pieces(state)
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
