"""What the host knows of small tensors on a device, such as labels, so that one read serves every question about them.

Only tensors that this library made for one step or call are remembered, since a user's may be refilled unseen.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_copies: WeakIdKeyDictionary = WeakIdKeyDictionary()  # each with the version of the tensor that it holds for


def on_host(tensor: Tensor) -> Tensor:
    """Its values on the CPU, only to be read."""
    if tensor.is_cpu:
        return tensor
    known = _known(tensor)
    return tensor.detach().cpu() if known is None else known


def remember(tensor: Tensor, values: Tensor) -> Tensor:
    """Returns `tensor`, for which `on_host` now gives these `values` until it is changed."""
    if _has_use_for_a_copy(tensor):
        _copies[tensor] = tensor._version, values
    return tensor


def read_once(tensor: Tensor) -> Tensor:
    """The tensor or a view of it, for which `on_host` does not wait."""
    return remember(tensor.view_as(tensor), on_host(tensor)) if _has_use_for_a_copy(tensor) else tensor


def cloned(tensor: Tensor) -> Tensor:
    """A clone, of which the host knows as much."""
    known = _known(tensor)
    return tensor.clone() if known is None else remember(tensor.clone(), known)


def indexed(tensor: Tensor, index: Tensor | slice) -> Tensor:
    """`tensor[index]`, which the host knows if it knows both."""
    known, known_index = _known(tensor), _known(index) if isinstance(index, Tensor) else index
    return tensor[index] if known is None or known_index is None else remember(tensor[index], known[known_index])


def true_rows(mask: Tensor) -> Tensor:
    """The indices in a mask. `nonzero` would wait even for one that the host knows."""
    rows = on_host(mask).nonzero().squeeze(1)
    return rows if mask.is_cpu else remember(torch.argsort((~mask).byte(), stable=True)[: len(rows)], rows)


def _has_use_for_a_copy(tensor: Tensor) -> bool:
    """A tensor of inference mode does not count its changes."""
    return not (tensor.is_cpu or torch.compiler.is_compiling() or tensor.is_inference())


def _known(tensor: Tensor) -> Tensor | None:
    version, values = _copies.get(tensor, (None, None)) if _has_use_for_a_copy(tensor) else (None, None)
    return values if values is not None and version == tensor._version else None
