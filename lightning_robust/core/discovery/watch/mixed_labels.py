"""MixUp and CutMix written as a weighted sum of two losses, which is one loss on soft labels."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.core.discovery.watch.dataflow import MIXED, Origin
from lightning_robust.core.discovery.watch.score_uses import Use
from lightning_robust.core.logits import class_logits
from lightning_robust.core.torch_calls import Function, tensors_in


class MixedLosses:
    """Each loss becomes a leaf of autograd, so that the first sum of them reveals their weights."""

    def __init__(self) -> None:
        self._terms: list[tuple[Use, Tensor]] = []
        self._weights: list[Tensor] = []

    def takes(self, use: Use) -> bool:
        if MIXED not in use.sources:
            return False
        is_hard = use.labels.numel() == len(use.scores.value)
        if is_hard and use.labels.is_floating_point():
            is_hard = bool((use.labels == use.labels.long()).all())
        is_same = all(use.scores.point == other.scores.point for other, _ in self._terms)
        return use.kind == "loss" and is_hard and is_same and not self._weights

    def compute(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any], use: Use | None) -> Any:
        """Make a call of the step, which is a loss if there is a `use`."""
        if use is not None:
            self._terms.append((use, func(*args, **kwargs).detach().requires_grad_()))
            with torch.enable_grad():
                return self._terms[-1][1].clone()
        if self._terms and not self._weights and any(t.grad_fn is not None for t in tensors_in((args, kwargs))):
            with torch.enable_grad():
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def is_complete(self, result: Any) -> bool:
        if len(self._terms) < 2 or self._weights or not isinstance(result, Tensor) or result.grad_fn is None:
            return False
        losses = [loss for _, loss in self._terms]
        weights = torch.autograd.grad(result, losses, torch.ones_like(result), retain_graph=True, allow_unused=True)
        self._weights = [] if any(weight is None for weight in weights) else list(weights)
        return bool(self._weights)

    def merged(self, uses: list[Use]) -> list[Use]:
        """With one use in the place of the mixed ones."""
        if not self._weights:
            return uses
        point = self._terms[0][0].scores.point
        first = next(use for use in uses if use.scores.point == point and use.kind == "loss")
        size, classes = class_logits(first.scores.value, len(first.scores.value)).shape
        shares = first.scores.value.new_zeros(size, classes, dtype=torch.float32)
        for (use, _), weight in zip(self._terms, self._weights, strict=True):
            labels = use.labels.reshape(size).long()
            counts = labels != (use.ignore_index if use.ignore_index is not None else -1)
            shares += (weight.abs().reshape(-1) * counts)[:, None] * nn.functional.one_hot(labels * counts, classes)
        totals = shares.sum(dim=1, keepdim=True)
        soft = replace(first, labels=(shares / totals).nan_to_num(0), label_origin=Origin(first.label_origin.sources))
        return [soft, *(use for use in uses if use.scores.point != point)]
