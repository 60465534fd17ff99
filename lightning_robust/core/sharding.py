"""Models that FSDP2 has sharded, where every forward pass and every read of a whole weight is a collective."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.core.frameworks import is_instance


def is_shard_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to this very module."""
    return is_instance(module, "torch.distributed.fsdp", "FSDPModule")


def is_sharded(model: object) -> bool:
    owner = owning_module(model)
    return owner is not None and any(map(is_shard_unit, owner.modules()))


def is_shard(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(tensor: Any) -> Tensor:
    """The tensor, gathered on the device of its mesh if it is sharded. Gradients flow back to the shards."""
    if not is_shard(tensor):
        return tensor
    kind = tensor.device_mesh.device_type  # CPUOffloadPolicy keeps shards on the CPU, where NCCL cannot gather them
    return (tensor if tensor.device.type == kind else tensor.to(kind)).full_tensor()


@torch.no_grad()
def overwrite(parameter: Any, value: Tensor) -> None:
    """Give a parameter a whole new value. If it is sharded, the first rank's value counts."""
    if is_shard(parameter):
        from torch.distributed.tensor import distribute_tensor  # slow to import

        value = distribute_tensor(value.to(parameter.dtype).contiguous(), parameter.device_mesh, parameter.placements)
    parameter.copy_(value)


def reshard(root: nn.Module) -> None:
    """A forward pass without a backward pass can leave gathered copies in the place of the parameters."""
    for unit in filter(is_shard_unit, root.modules()):
        unit.reshard()  # type: ignore[operator]


def owning_module(model: object) -> nn.Module | None:
    """The module behind a model that may be a bound method. A plain function has none."""
    owner = getattr(model, "__self__", model)
    return owner if isinstance(owner, nn.Module) else None
