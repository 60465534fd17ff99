"""Refusing a model that rounds to half precision anywhere, which is more than a proof allows for."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.rows import first_rows
from lightning_robust.core.sharding import owning_module
from lightning_robust.core.torch_calls import Function, tensors_in

_HALF = {torch.float16, torch.bfloat16}


def refuse_half_precision(probed: ProbedModel, x: Tensor) -> None:
    """A model may use autocast inside its forward pass and still return float32, so one pass is watched."""
    module = owning_module(probed.model)
    dtypes = {x.dtype, probed.dtype, *(() if module is None else (weight.dtype for weight in module.parameters()))}
    with torch.no_grad(), first_rows(x, 1) as first, _Dtypes() as made:
        probed.forward(first)
    if (dtypes | made.seen) & _HALF or torch.is_autocast_enabled(x.device.type):
        raise ValueError(
            "Sound mode cannot allow for the rounding of half precision. Use float32 or float64, with no autocast or "
            "cast to half precision inside the model."
        )


class _Dtypes(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[torch.dtype] = set()

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.seen.update(tensor.dtype for tensor in tensors_in(result))
        return result
