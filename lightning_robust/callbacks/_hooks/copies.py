"""Copies for an extra run of a step to change, in the place of the real batch, buffers and weights."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_robust.core.host_copies import cloned
from lightning_robust.core.sharding import is_sharded


def copied_batch(batch: Any, labels: Sequence[Tensor] = ()) -> Any:
    """`labels` may be views of the batch's own that the host has read. Their copy then needs no read."""

    def copied(tensor: Tensor) -> Tensor:
        views = (view for view in labels if view._base is tensor and view.shape == tensor.shape)
        return cloned(next(views, tensor.detach()))

    return apply_to_collection(batch, Tensor, copied, allow_frozen=True)


@contextmanager
def copied_buffers(module: nn.Module) -> Iterator[None]:
    """Writing the old values back instead would break a backward pass that is still to come."""
    with ExitStack() as stack:
        for part in module.modules():
            for name, buffer in list(part.named_buffers(recurse=False)):
                stack.callback(setattr, part, name, buffer)
                setattr(part, name, buffer.clone())
        yield


@contextmanager
def copied_weights(module: nn.Module) -> Iterator[None]:
    """A step may change weights itself, such as those of a teacher that follows its student."""
    with ExitStack() as stack:
        for parameter in () if is_sharded(module) else module.parameters():
            stack.callback(setattr, parameter, "data", parameter.data)
            parameter.data = parameter.data.clone()
        yield
