"""Gradients under `torch.use_deterministic_algorithms`, where CUDA refuses the backward pass of some operators."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch._decomp import get_decompositions
from torch.overrides import TorchFunctionMode

from lightning_robust.core.torch_calls import Function

_MODES = ("bilinear", "nearest", "bicubic")
_PADDINGS = ("zeros", "border", "reflection")


def must_be_deterministic(x: Tensor) -> bool:
    """Whether torch may refuse a backward pass on this tensor's device. On a CPU it never does."""
    return torch.are_deterministic_algorithms_enabled() and not x.is_cpu


def deterministic_resampling(x: Tensor) -> AbstractContextManager[Any]:
    """Inside, `grid_sample` on images that come from `x` has a backward pass that torch accepts."""
    return _SamplingByIndex() if x.requires_grad and must_be_deterministic(x) else nullcontext()


class _SamplingByIndex(TorchFunctionMode):
    """With torch's own decomposition, as `interpolate` does by itself."""

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_sampling = func is nn.functional.grid_sample and args[0].ndim == 4
        return (_sampled if is_sampling else func)(*args, **(kwargs or {}))


def _sampled(images: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool | None) -> Tensor:
    operator = torch.ops.aten.grid_sampler_2d.default
    by_index = get_decompositions([operator])[operator]
    return by_index(images, grid, _MODES.index(mode), _PADDINGS.index(padding_mode), bool(align_corners))
