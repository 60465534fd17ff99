"""Reading labels in the forms that data loaders give them."""

import torch
from torch import Tensor

from lightning_robust.core.host_copies import on_host, remember


def read_labels(y: Tensor, batch_size: int, num_classes: int) -> Tensor:
    """Class indices as int64 of shape `(B,)`, or soft labels as floats of shape `(B, K)`.

    Nothing about them is guessed, since a class out of range would end a CUDA process.
    """
    if not isinstance(y, Tensor):
        raise TypeError(f"Labels must be a tensor, got a {type(y).__name__}. Convert them with torch.as_tensor.")
    if y.shape == (batch_size, num_classes):
        return _read_distributions(y, on_host(y))
    if y.shape not in ((batch_size,), (batch_size, 1)):
        raise ValueError(
            f"Labels have shape {tuple(y.shape)}. For {batch_size} inputs and {num_classes} classes, give "
            f"({batch_size},), ({batch_size}, 1) or soft labels of shape ({batch_size}, {num_classes})."
        )
    y, seen = y.reshape(batch_size), on_host(y).reshape(batch_size)
    if y.is_floating_point() and not torch.equal(seen, seen.round()):
        if num_classes != 2:
            raise ValueError(f"Labels must be whole class numbers, or soft labels with {num_classes} columns.")
        return _read_distributions(*(torch.stack([1 - shares, shares], dim=1) for shares in (y, seen)))
    classes = seen.long()
    if ((classes < 0) | (classes >= num_classes)).any():
        raise ValueError(
            f"Labels span {int(classes.min())} to {int(classes.max())}, out of range for a model with {num_classes} "
            f"classes. Number the classes from 0 to {num_classes - 1}, or give the model one logit for each class."
        )
    return remember(y.long(), classes)


def hard_classes(y: Tensor, batch_size: int, num_classes: int) -> Tensor:
    """The classes, for a metric."""
    refuse_real_targets(y)
    classes = read_labels(y, batch_size, num_classes)
    if is_soft(classes):
        raise ValueError("Metrics need one class for each sample, but the labels are soft. Mix only in training.")
    return classes


def refuse_real_targets(y: Tensor) -> None:
    """One fractional number for each sample is a soft label only where training says so."""
    if isinstance(y, Tensor) and are_real_targets(y):
        raise ValueError(
            "The targets are real numbers, as in regression, and this needs whole class numbers. For regression, give "
            "PGD or APGD task=Regression(), and measure with UnderAttack. For soft labels of two classes in training, "
            "use attack.for_training(...)."
        )


def are_real_targets(y: Tensor) -> bool:
    if not (y.is_floating_point() and y.ndim > 0 and y.numel() == len(y)):
        return False
    return bool(((seen := on_host(y)) != seen.round()).any())


def are_distributions(values: Tensor) -> bool:
    if values.ndim != 2 or values.shape[1] < 2 or values.dtype == torch.bool:
        return False
    return bool((values >= 0).all() & ((values.sum(dim=1) - 1).abs() < 0.02).all())


def _read_distributions(y: Tensor, seen: Tensor) -> Tensor:
    """`seen` is `y` on the host."""
    y, seen = (y, seen) if y.dtype == torch.float64 else (y.float(), seen.float())
    if not are_distributions(seen):
        raise ValueError(
            "Soft labels must be at least 0 and sum to 1 for each sample. Multi-label targets need PGD or APGD with "
            "task=MultiLabel(), and real numbers task=Regression(). Measure those with UnderAttack."
        )
    return y.argmax(dim=1) if (seen.amax(dim=1) == 1).all() else y


def is_soft(labels: Tensor) -> bool:
    return labels.ndim == 2


def main_classes(labels: Tensor) -> Tensor:
    """The class of each hard label, or the heaviest class of each soft one."""
    return labels.argmax(dim=1) if is_soft(labels) else labels
