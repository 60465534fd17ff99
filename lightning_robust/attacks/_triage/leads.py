"""What Triage knows of each sample: for each likely wrong class, the point that came nearest to it."""

import math

import torch
from torch import Tensor

from lightning_robust.attacks._row_updates import update_rows
from lightning_robust.core.threat.space import at_least_float32


class Leads:
    """A lead is a sample with one wrong class. Its margin is how far the label is ahead of that class.

    Attributes:
        classes: `(B, L)`, the likeliest first. Margins and points start with the same two axes.
    """

    def __init__(self, classes: Tensor, x: Tensor, entries: int) -> None:
        self.classes = classes
        self.points = at_least_float32(x[:0]).new_zeros(*classes.shape, entries)
        self.clean_margins = self.points.new_full(classes.shape, math.inf)
        self.passes_left = classes.new_zeros(len(classes))
        self.margins = self.clean_margins.clone()

    def shares(self) -> Tensor:
        """How much of each clean margin is left: 1 if no run has gained anything."""
        shares = self.margins / self.clean_margins.abs().clamp(min=torch.finfo(self.margins.dtype).tiny)
        return shares.nan_to_num(1).clamp(max=1)

    def gains(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """The class with the least share, and how far its margin has fallen."""
        lead = samples, self.shares()[samples].argmin(dim=1)
        return self.classes[lead], self.clean_margins[lead] - self.margins[lead]

    def note(self, samples: Tensor, columns: Tensor, margins: Tensor, points: Tensor) -> None:
        """Keep the points that are better than those known, of which there is at most one for each lead."""
        leads, all_margins = samples * self.classes.shape[1] + columns, self.margins.view(-1)
        pairs = (all_margins, margins), (self.points.flatten(0, 1), points)
        update_rows(margins < all_margins[leads], *pairs, at=leads)
