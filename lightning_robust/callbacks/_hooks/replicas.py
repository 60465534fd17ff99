"""Keeping the ranks' copies of the weights equal, which DDP leaves to the optimiser making the same step on each.

A GPU's convolutions round differently from call to call, and training amplifies that. So each rank makes its changes
alone, and then one broadcast gives all of them the first rank's.
"""

from collections.abc import Collection, Iterable
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_robust.core.collectives import copy_from_first_rank
from lightning_robust.core.sharding import is_shard, reshard


def trained_parameters(pl_module: LightningModule, owned: Collection[nn.Parameter]) -> list[Tensor]:
    """Those of the optimisers whose gradients the strategy averages, in the same order on every rank."""
    reshard(pl_module)
    wrapper = pl_module.trainer.strategy.model

    def is_averaged(name: str, parameter: Tensor) -> bool:
        if isinstance(wrapper, DistributedDataParallel):
            return name not in wrapper.parameters_to_ignore
        return is_shard(parameter)

    return [p for name, p in pl_module.named_parameters() if p in owned and p.requires_grad and is_averaged(name, p)]


def make_equal(tensors: Iterable[Any]) -> None:
    """One broadcast for all whole tensors. Shards take one for each axis of their mesh that holds copies of them."""
    by_group: dict[Any, list[Tensor]] = {}
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        if not is_shard(tensor):
            by_group.setdefault(None, []).append(tensor)
            continue
        for axis, placement in enumerate(tensor.placements):
            if placement.is_replicate() and tensor.device_mesh.size(axis) > 1:
                by_group.setdefault(tensor.device_mesh.get_group(axis), []).append(tensor.detach().to_local())
    for group, copies in by_group.items():
        copy_from_first_rank(copies, group)


def ranks_train_apart(trainer: Trainer) -> bool:
    """Post-local SGD averages the weights only now and then. Copying the first rank's would lose the others' steps."""
    return getattr(trainer.strategy, "_model_averager", None) is not None
