"""A proved upper bound on an operator's norm.

A convolution is padding, and then some rows of a circular convolution on the padded grid. Padding scales a norm by at
most the square root of the most copies that one pixel gets. Split into the phases of its stride, the circular
convolution is one small matrix at each frequency, and its norm is the largest of theirs (Sedghi, Gupta and Long, 2019).
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_robust.core.precision import float64_on_cpu, without_tf32
from lightning_robust.core.sharding import whole
from lightning_robust.nets import GroupConv
from lightning_robust.spectral._operator import CONVOLUTIONS, LayerOperator

_ROUNDING_MARGIN = 1 + 1e-9
_VALUES_AT_ONCE = 2**22


@without_tf32()  # a group convolution's kernel is a matrix product
def norm_upper_bound(operator: LayerOperator) -> float:
    """A number that the operator's norm does not exceed. Weights that are not finite give infinity.

    It is exact for linear layers, batch norm, and circular convolutions that keep the size but for a stride that
    divides it. Zero padding is close on large inputs. Reflect and replicate padding give a looser bound.

    Example:
        >>> layer = nn.Conv1d(1, 1, 3, padding=1)
        >>> _ = nn.init.ones_(layer.weight)
        >>> round(norm_upper_bound(LayerOperator(layer, (1, 100))), 6)
        3.0
    """
    layer = operator.layer
    if isinstance(layer, _BatchNorm):
        return _ROUNDING_MARGIN * _scales(layer).abs().max().nan_to_num(math.inf, math.inf).item()
    if type(layer).forward is GroupConv.forward:
        layer = layer.export()
    elif not (operator.is_stock and isinstance(layer, (nn.Linear, *CONVOLUTIONS))):
        raise ValueError(
            f"There is no proved bound for a {type(layer).__name__}, only for torch's own Linear, Conv1d, Conv2d, "
            "Conv3d and batch norm, and for group convolutions. estimate_singular gives an estimate."
        )
    weight = _exact(layer.weight)
    if operator.batch_norm is not None:
        scales = _scales(operator.batch_norm)
        weight = weight * scales.repeat_interleave(len(weight) // len(scales)).view(-1, *[1] * (weight.ndim - 1))
    if not weight.isfinite().all():
        return math.inf
    if isinstance(layer, nn.Linear):
        return _ROUNDING_MARGIN * torch.linalg.matrix_norm(weight, 2).item()
    axes = [_grid_and_copies(layer, axis, size) for axis, size in enumerate(operator.input_shape[1:])]
    circular_norm = _circular_norm(_polyphase(layer, weight), [grid for grid, _ in axes])
    return _ROUNDING_MARGIN * circular_norm * math.sqrt(math.prod(copies for _, copies in axes))


def _exact(tensor: Tensor) -> Tensor:
    return float64_on_cpu(whole(tensor).detach())


def _indices(count: int) -> Tensor:
    return float64_on_cpu(range(count))


def _scales(norm: Any) -> Tensor:
    return (1 if norm.weight is None else _exact(norm.weight)) / (_exact(norm.running_var) + norm.eps).sqrt()


def _grid_and_copies(layer: Any, axis: int, size: int) -> tuple[int, int]:
    """Along one axis: the length of the circular grid in strides, and the most copies of one pixel on it."""
    stride, reach = layer.stride[axis], layer.dilation[axis] * (layer.kernel_size[axis] - 1)
    if isinstance(layer.padding, str):
        before, after = (reach // 2, reach - reach // 2) if layer.padding == "same" else (0, 0)
    else:
        before = after = layer.padding[axis]
    if layer.padding_mode == "circular" and size % stride == 0 and before + after <= reach:
        return size // stride, 1  # the input is such a grid already, and no output appears twice
    grid = math.ceil((before + size + after) / stride)
    if layer.padding_mode == "zeros":
        return grid, 1
    sources = nn.functional.pad(_indices(size).view(1, 1, -1), (before, after), layer.padding_mode)
    return grid, int(sources.flatten().long().bincount().max())


def _polyphase(layer: Any, weight: Tensor) -> Tensor:
    """The kernel for stride 1 whose input channels are also the stride's phases: `(groups, out, in, *taps)`."""
    taps = [d * (k - 1) // s + 1 for k, d, s in zip(layer.kernel_size, layer.dilation, layer.stride, strict=True)]
    spread = weight.new_zeros(*weight.shape[:2], *(n * s for n, s in zip(taps, layer.stride, strict=True)))
    places = [slice(0, d * (k - 1) + 1, d) for k, d in zip(layer.kernel_size, layer.dilation, strict=True)]
    spread[(slice(None), slice(None), *places)] = weight
    split = spread.reshape(*weight.shape[:2], *(n for pair in zip(taps, layer.stride, strict=True) for n in pair))
    phases_first = split.permute(0, 1, *range(3, split.ndim, 2), *range(2, split.ndim, 2))
    return phases_first.reshape(layer.groups, len(weight) // layer.groups, -1, *taps)


def _circular_norm(kernel: Tensor, grid: list[int]) -> float:
    def points(sizes: list[int]) -> Tensor:
        return torch.cartesian_prod(*map(_indices, sizes)).reshape(-1, len(sizes))

    taps = list(kernel.shape[3:])
    # One tap acts alike at all frequencies, and a real kernel alike at opposite ones.
    counts = [n if length > 1 else 1 for n, length in zip(grid, taps, strict=True)]
    frequencies = points([*counts[:-1], counts[-1] // 2 + 1]) / float64_on_cpu(grid)
    matrices = kernel.flatten(3).to(torch.complex128)
    largest = 0.0
    for part in frequencies.split(max(1, _VALUES_AT_ONCE // kernel.shape[:3].numel())):
        responses = (matrices @ torch.exp(2j * math.pi * points(taps) @ part.T.to(torch.complex128))).movedim(-1, 0)
        largest = max(largest, torch.linalg.matrix_norm(responses, 2).max().item())
    return largest
