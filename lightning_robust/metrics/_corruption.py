"""Accuracy on corrupted images."""

from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_robust.core.errors import check_choice, check_count
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.labels import hard_classes
from lightning_robust.core.lockstep import lockstep
from lightning_robust.core.logits import Model, is_correct
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.sharding import owning_module
from lightning_robust.core.threat.space import InputSpace, at_least_float32
from lightning_robust.core.threat.threat_model import checked_space
from lightning_robust.corruptions import corrupt
from lightning_robust.corruptions.internal import (
    EXTRA,
    SEVERITIES,
    STANDARD,
    STRENGTHS,
    PublishedCorruptions,
    check_severity,
)
from lightning_robust.metrics._base import RobustnessMetric


class CorruptionAccuracy(RobustnessMetric):
    """Accuracy under each corruption, as a mean over severities, and the mean of those. `compute` gives a dict.

    With `root`, the corrupted copies of each batch's images come from CIFAR-10-C or CIFAR-100-C. The keys are the
    corruptions' names and `mean`, or `subset_mean` for any other choice than the 15 standard ones at all severities.

    Without it, noise, blur and pixelation are made on the fly. Those results cannot be compared with published ones,
    so each key starts with `noncomparable_`.

    Args:
        root: The unpacked folder `CIFAR-10-C` or `CIFAR-100-C`.
        corruptions: Their names. By default the 15 standard ones, or `"noise"`, `"blur"` and `"pixelation"`.
        severities: Some of 1 to 5.
        clean: The folder that torchvision downloaded CIFAR to, or the test file in it. By default that above `root`.
        space: The input bounds and normalisation.
        seed: For the noise.
        kwargs: For `torchmetrics.Metric`.

    Example:
        >>> metric = CorruptionAccuracy(corruptions=["noise"], severities=[1])
        >>> metric(lambda x: 3 * x, torch.tensor([[0.9, 0.1]]), torch.tensor([0]))
        {'noncomparable_noise': tensor(1.), 'noncomparable_mean': tensor(1.)}
    """

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    correct: Tensor

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        corruptions: Sequence[str] | None = None,
        severities: Sequence[int] = SEVERITIES,
        clean: str | Path | None = None,
        space: InputSpace | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        default, known = (tuple(STRENGTHS),) * 2 if root is None else (STANDARD, STANDARD + EXTRA)
        label = "A corruption" if root is not None else "Without root=, a corruption"
        chosen = _distinct("corruptions", default if corruptions is None else corruptions)
        names = list(dict.fromkeys(check_choice(label, name, known) for name in chosen))
        super().__init__({"correct": torch.zeros(len(names), dtype=torch.long)}, **kwargs)
        self.corruptions = names
        self.severities = sorted(map(check_severity, _distinct("severities", severities)))
        self.space, self.seed = checked_space(space), check_count("seed", seed, at_least=0)
        self._files = None if root is None else PublishedCorruptions(root, names, clean)
        self.space._refuse_per_feature(type(self).__name__)
        low, high = self.space._limits
        if root is not None and high - low == torch.inf:
            raise ValueError("The published images are bytes. Give space= the bounds that 0 and 255 stand for.")
        self._black, self._per_byte = low, (high - low) / 255

    def measure(self, model: Model, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        self.space.check(x)
        probed = ProbedModel(model, x, y)
        classes = hard_classes(y, len(x), probed.num_classes)
        if self._files is None:
            return self._judge(probed, classes, lambda *kind: corrupt(x, *kind, space=self.space, seed=self.seed))
        images = ((self.space.to_pixels(at_least_float32(x)) - self._black) / self._per_byte).round().byte()
        return self._judge_published(probed, self._files, self._files.positions(images, classes), x)

    @torch.compiler.disable
    def update_from_files(self, model: Model, batch_size: int = 250) -> None:
        """Measure the whole published set, with no data loader or clean images. Each rank that calls it does all."""
        if self._files is None:
            raise ValueError("update_from_files reads CIFAR-10-C or CIFAR-100-C. Give the metric root=.")
        model = self._find_model(model)
        module = owning_module(model)
        state = () if module is None else chain(module.parameters(), module.buffers())
        like = next((torch.empty(0, dtype=t.dtype, device=t.device) for t in state if t.is_floating_point()), None)
        like = torch.empty(0) if like is None else like
        for index in torch.arange(len(self._files.labels), device="cpu").split(check_count("batch_size", batch_size)):
            with lockstep(model), evaluation_guard(model, like), self._with_known_probes():
                probed = ProbedModel(model, self._inputs(self._files, self.corruptions[0], 1, index, like))
                measured = self._judge_published(probed, self._files, index, like)
            self._add(measured, len(index))
            self._computed, self._update_count = None, self._update_count + 1  # as torchmetrics does in update()

    def _inputs(self, files: PublishedCorruptions, name: str, severity: int, index: Tensor, like: Tensor) -> Tensor:
        images = files.pixels(name, severity, index).to(at_least_float32(like[:0]))
        return self.space.from_pixels(self._black + self._per_byte * images).to(like.dtype)

    def _judge_published(
        self, probed: ProbedModel, files: PublishedCorruptions, index: Tensor, like: Tensor
    ) -> dict[str, Tensor]:
        classes = hard_classes(files.labels[index].to(like.device), len(index), probed.num_classes)
        return self._judge(probed, classes, lambda name, severity: self._inputs(files, name, severity, index, like))

    def _judge(self, probed: ProbedModel, classes: Tensor, make: Callable[[str, int], Tensor]) -> dict[str, Tensor]:
        verdicts = [
            is_correct(probed.logits(make(name, severity)), classes)
            for name in self.corruptions
            for severity in self.severities
        ]
        return {"correct": torch.stack(verdicts, dim=1).view(len(classes), len(self.corruptions), -1).sum(dim=2)}

    def compute(self) -> dict[str, Tensor]:
        """NaN if there were no samples."""
        shares = self.correct / (self.total * len(self.severities))
        result = dict(zip(self.corruptions, shares, strict=True))
        if self._files is None:
            return {f"noncomparable_{name}": share for name, share in (result | {"mean": shares.mean()}).items()}
        is_standard = set(self.corruptions) == set(STANDARD) and tuple(self.severities) == SEVERITIES
        return result | {"mean" if is_standard else "subset_mean": shares.mean()}


def _distinct(name: str, values: Sequence[Any]) -> list[Any]:
    if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
        raise TypeError(f"{name} must be a list with at least one entry, got {values!r}.")
    return list(dict.fromkeys(values))
