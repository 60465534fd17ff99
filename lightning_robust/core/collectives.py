"""Exchanges between ranks, each as one collective on a device that the process group supports."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def collective_device(preferred: torch.device, group: Any = None) -> torch.device:
    """NCCL takes no CPU tensors, and under FSDP2's `CPUOffloadPolicy` the parameters are such."""
    kinds = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    if preferred.type in kinds:
        return preferred
    return torch.device("cpu" if "cpu" in kinds else kinds[0])


def copy_from_first_rank(tensors: Sequence[Tensor], group: Any = None) -> None:
    """Give tensors of any dtypes, layouts and devices the bits that they have on the group's first rank."""
    if not tensors:
        return
    device = collective_device(tensors[0].device, group)
    # Through data: under manual optimisation, a backward pass that has saved them may still be to come.
    tensors = sorted((tensor.data for tensor in tensors), key=lambda tensor: -tensor.itemsize)  # keeps each aligned
    sizes = [tensor.nbytes for tensor in tensors]
    message = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    slots = [part.view(like.dtype).view(like.shape) for part, like in zip(message.split(sizes), tensors, strict=True)]
    is_first = dist.get_rank(group) == 0
    for slot, tensor in zip(slots, tensors, strict=True) if is_first else ():
        slot.copy_(tensor)
    dist.broadcast(message, 0 if group is None else dist.get_global_rank(group, 0), group)
    for slot, tensor in () if is_first else zip(slots, tensors, strict=True):
        tensor.copy_(slot)


def summed_over_ranks(tensors: Sequence[Tensor]) -> list[Tensor]:
    """For tensors of one dtype. Each sum is on the device of its tensor."""
    device = collective_device(tensors[0].device)
    message = torch.cat([tensor.flatten().to(device) for tensor in tensors])
    dist.all_reduce(message)
    parts = message.split([tensor.numel() for tensor in tensors])
    return [part.view(like.shape).to(like.device) for part, like in zip(parts, tensors, strict=True)]


def from_each_rank(number: int) -> list[int]:
    numbers = torch.zeros(dist.get_world_size(), dtype=torch.int64, device="cpu")
    numbers[dist.get_rank()] = number
    return summed_over_ranks([numbers])[0].tolist()


def objects_from_each_rank(value: Any, group: Any = None) -> list[Any]:
    """Slow, so not for every step."""
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values
