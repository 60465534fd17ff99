"""The gradient alignment loss (Kariyappa and Qureshi, 2019)."""

from collections.abc import Iterable

from torch import Tensor, nn

from lightning_robust.ensembles._input_gradients import input_gradients, pair_cosines


def gal_penalty(members: Iterable[nn.Module], x: Tensor, y: Tensor) -> Tensor:
    """A smooth maximum of the cosines between the members' input gradients, as a mean over the batch.

    One member has no pair, and gives 0.

    Example:
        >>> import torch
        >>> twins = [nn.Linear(4, 3)] * 2
        >>> round(gal_penalty(twins, torch.rand(5, 4), torch.zeros(5)).item(), 3)
        1.0
    """
    cosines = pair_cosines(input_gradients(members, x, y))
    return cosines.logsumexp(dim=0).mean() if len(cosines) else cosines.sum()
