"""Updating the rows that a mask picks, without waiting for a GPU to say how many there are."""

import torch
from torch import Tensor


def update_rows(
    wanted: Tensor, *pairs: tuple[Tensor, Tensor], at: Tensor | None = None, source: Tensor | None = None
) -> None:
    """For each pair of a target and its new values, and each wanted `i`: `target[at[i]] = values[source[i]]`.

    Both default to `i`. Entries with the same place must agree in `wanted` and in `source`.
    """
    if wanted.is_cpu:  # there it is much faster to touch only those rows
        if len(rows := wanted.nonzero().squeeze(1)):
            places, rows = rows if at is None else at[rows], rows if source is None else source[rows]
            for target, values in pairs:
                target.index_copy_(0, places, values.index_select(0, rows))
        return
    for target, values in pairs:
        mask, values = wanted.view(-1, *[1] * (values.ndim - 1)), values if source is None else values[source]
        if at is None:
            target.copy_(torch.where(mask, values, target))
        else:
            target[at] = torch.where(mask, values, target[at])


def best_row_of_group(groups: Tensor, *merits: Tensor) -> Tensor:
    """For each row, the best among those with its number in `groups`. Later merits settle ties, then the order does."""
    rows = torch.arange(len(groups), device=groups.device)
    for key in reversed((-groups, *merits)):
        rows = rows[key[rows].argsort(descending=True, stable=True)]
    return rows[torch.searchsorted(groups[rows], groups.contiguous())]
