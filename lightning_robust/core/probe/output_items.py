"""Noticing that the first item of a model's output is not its logits."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lightning_robust.core.host_copies import indexed, read_once
from lightning_robust.core.labels import main_classes, read_labels
from lightning_robust.core.logits import class_logits, is_correct
from lightning_robust.core.rows import first_rows
from lightning_robust.core.speculation import once_confirmed

_SAMPLES_TO_JUDGE = 64
_LEAST_LEAD = 0.25
_STANDARD_DEVIATIONS = 3.5

# A small batch proves nothing, so the evidence on a model adds up over calls until there is enough.
_tallies: WeakKeyDictionary[Any, Counter[Any]] = WeakKeyDictionary()


def has_unnamed_items(output: Any) -> bool:
    """Whether only their order says which item of this output is the logits."""
    is_named = isinstance(output, Mapping) or hasattr(output, "logits")
    return not is_named and isinstance(output, tuple | list) and sum(isinstance(i, Tensor) for i in output) > 1


@torch.no_grad()
def refuse_if_another_item_fits(model: Callable[[Tensor], Any], x: Tensor, y: Tensor) -> None:
    with first_rows(x, _SAMPLES_TO_JUDGE) as inputs:
        y = read_once(indexed(y, slice(len(inputs))))
        correct = torch.stack([_correct(item, y) for item in model(inputs.clone())])
    once_confirmed(lambda: _tally(model, *correct.cpu()))


def _tally(model: Callable[[Tensor], Any], first: Tensor, *others: Tensor) -> None:
    """Each mask says which samples one item gets right."""
    tally: Counter[Any] = Counter()
    with suppress(TypeError):  # not every function has a weak reference
        tally = _tallies.setdefault(model, tally)
    tally["samples"] += len(first)
    for place, correct in enumerate(others, start=1):
        tally[place, "wins"] += int((correct & ~first).sum())
        tally[place, "losses"] += int((first & ~correct).sum())
        wins, losses = tally[place, "wins"], tally[place, "losses"]
        if wins - losses > max(_LEAST_LEAD * tally["samples"], _STANDARD_DEVIATIONS * math.sqrt(wins + losses)):
            tally.clear()
            raise ValueError(
                f"The model returns several items. The first is taken for the logits, but item {place} fits the labels "
                f"far better. Pass lambda x: model(x)[{place}], or return a dict with the key 'logits'. Under a "
                "Trainer, give the logits to a loss or a metric in the step."
            )
    if tally["samples"] >= _SAMPLES_TO_JUDGE:
        tally.clear()


def _correct(item: Any, y: Tensor) -> Tensor:
    try:
        logits = class_logits(item, len(y))
        return is_correct(logits, main_classes(read_labels(y, *logits.shape)))
    except (TypeError, ValueError):
        return torch.zeros(len(y), dtype=torch.bool, device=y.device)
