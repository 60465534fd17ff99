"""Each member's gradient with respect to its input, kept in the graph so that a loss can be made of it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_robust.core.guard import needs_autocast
from lightning_robust.core.labels import is_soft, read_labels
from lightning_robust.core.logits import class_logits, other_logits
from lightning_robust.core.rnn import avoid_cudnn_if_compiled, differentiable_rnns
from lightning_robust.core.sharding import is_sharded
from lightning_robust.core.threat.space import at_least_float32
from lightning_robust.ensembles._outputs import checked_members
from lightning_robust.ensembles._wrong_classes import unmasked

_SHORTEST = 1e-12


def input_gradients(members: Iterable[nn.Module], x: Tensor, y: Tensor) -> Tensor:
    """`(members, B, D)`: the gradient of each sample's cross-entropy, which can be differentiated again.

    The members run in their present mode, uncompiled and without autocast.

    Example:
        >>> input_gradients([nn.Linear(4, 3), nn.Linear(4, 3)], torch.rand(5, 4), torch.zeros(5)).shape
        torch.Size([2, 5, 4])
    """
    return torch.stack([loss_and_gradient(member, x, y)[1] for member in checked_members(members)])


@torch.compiler.disable
def loss_and_gradient(member: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The mean cross-entropy, and the `(B, D)` gradients of its sum, which do not shrink as the batch grows."""
    check_twice_differentiable(member, "A loss made of input gradients")
    if not x.is_floating_point():
        raise TypeError(f"Input gradients need floating-point inputs, got {x.dtype}.")
    with second_order(member, x):
        inputs = x if x.requires_grad else x.detach().requires_grad_()
        losses = sample_losses(member(inputs.clone()), y, len(x))
        gradient = None
        if losses.requires_grad:
            (gradient,) = torch.autograd.grad(losses.sum(), inputs, create_graph=True, allow_unused=True)
    if gradient is None:
        raise ValueError(
            "A member's output has no gradient with respect to its input. Freeze layers with requires_grad_(False), "
            "and not with no_grad or detach."
        )
    return losses.mean(), at_least_float32(gradient).reshape(len(x), -1)


@contextmanager
def second_order(member: nn.Module, x: Tensor) -> Iterator[None]:
    """Compiled graphs, fused attention and cuDNN's RNNs have no second derivative. In float16 gradients vanish."""
    kind = x.device.type
    autocast = torch.autocast(kind, enabled=torch.is_autocast_enabled(kind) and needs_autocast(member, x))
    with (
        torch.enable_grad(),
        autocast,
        torch.compiler.set_stance("force_eager"),
        sdpa_kernel(SDPBackend.MATH),
        differentiable_rnns(twice=True),
    ):
        avoid_cudnn_if_compiled(member)
        yield


def check_twice_differentiable(model: nn.Module, user: str) -> None:
    if is_sharded(model):
        raise ValueError(
            f"{user} cannot run under FSDP2, which frees the gathered weights after the first of the two backward "
            'passes. Use strategy="ddp".'
        )
    is_shared = torch.distributed.is_available() and torch.distributed.is_initialized()
    synced = any(isinstance(module, nn.SyncBatchNorm) and module.training for module in model.modules())
    if synced and is_shared and torch.distributed.get_world_size() > 1:
        raise ValueError(f"{user} needs a second derivative, which SyncBatchNorm lacks. Use sync_batchnorm=False.")


def sample_losses(output: object, y: Tensor, batch_size: int) -> Tensor:
    logits = at_least_float32(class_logits(output, batch_size))
    labels = read_labels(y, *logits.shape)
    if is_soft(labels):
        return nn.functional.cross_entropy(logits, labels, reduction="none")
    # Through the margin, since 1 - p rounds to 0 for a confident sample, which would change the gradient's direction.
    rest = unmasked(other_logits(logits, labels)).logsumexp(dim=1)
    return -nn.functional.logsigmoid(logits.gather(1, labels[:, None])[:, 0] - rest)


def pair_cosines(gradients: Tensor) -> Tensor:
    """`(pairs, B)`. A gradient that is too short to have a direction gives 0."""
    lengths = gradients.norm(dim=-1, keepdim=True)
    directions = gradients * ((lengths > _SHORTEST) / lengths.clamp(min=_SHORTEST))
    with torch.autocast(gradients.device.type, enabled=False):
        cosines = torch.einsum("ibd,jbd->ijb", directions, directions)
    first, second = torch.triu_indices(len(gradients), len(gradients), offset=1, device=gradients.device)
    return cosines[first, second]
