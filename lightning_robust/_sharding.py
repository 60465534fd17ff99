"""Recognising models that FSDP2 has sharded, where every forward pass is a collective."""

from torch import nn


def is_shard_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to this very module."""
    return "FSDPModule" in class_names(module)


def is_sharded(model: object) -> bool:
    owner = owning_module(model)
    return owner is not None and any(map(is_shard_unit, owner.modules()))


def owning_module(model: object) -> nn.Module | None:
    """The module behind a model that may be a bound method. A plain function has none."""
    owner = getattr(model, "__self__", model)
    return owner if isinstance(owner, nn.Module) else None


def class_names(value: object) -> set[str]:
    """For type checks that need no import, and that cover both `lightning` and `pytorch_lightning`."""
    return {cls.__name__ for cls in type(value).__mro__}
