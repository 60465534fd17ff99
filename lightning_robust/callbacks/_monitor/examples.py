"""Keeping a few of the adversarial inputs that a metric's attack finds."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_robust.attacks import Attack
from lightning_robust.attacks.internal import nested_attacks
from lightning_robust.core.collectives import objects_from_each_rank
from lightning_robust.core.discovery.model import find_model
from lightning_robust.core.errors import warn
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.lockstep import lockstep, on_any_rank
from lightning_robust.core.logits import Model
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.random_state import forked_random_state, generators_of
from lightning_robust.core.threat.space import InputSpace, at_least_float32
from lightning_robust.geometric.internal import picture_of
from lightning_robust.metrics import AccuracyCurve, AdversarialAccuracy, AdversarialDistance, MaskingChecks
from lightning_robust.metrics.internal import listening_for_errors
from lightning_robust.tasks import Classification


class Example(NamedTuple):
    """One sample that the attack broke.

    Attributes:
        position: Among the samples of its rank.
        digest: Of the original, which tells it again on another rank.
        label: `None` unless the task is classification, and so is `prediction`, the answer after the attack.
        pictures: The original and the result, in [0, 1].
        largest_change: In pixel units.
    """

    position: int
    digest: bytes
    label: int | None
    prediction: int | None = None
    pictures: tuple[np.ndarray, ...] = ()
    largest_change: float = 0.0


def finds_examples(metric: Metric) -> bool:
    return isinstance(metric, AdversarialAccuracy | AccuracyCurve | AdversarialDistance | MaskingChecks)


class Examples:
    """Those of one metric in one pass: the first of each class, then the second, and so on."""

    def __init__(self, limit: int, class_names: list[str]) -> None:
        self.class_names = class_names
        self._limit = limit
        self._kept: list[Example] = []
        self._seen = 0

    @contextmanager
    def collecting(self, metric: Any, model: Model, x: Tensor, y: Tensor, are_stand_ins: bool) -> Iterator[None]:
        """Around the metric's update with this batch."""
        if x.ndim not in (4, 5):
            warn(f"log_images draws images and videos, and a sample has the shape {tuple(x.shape[1:])}.")
            yield
            return
        has_classes = isinstance(metric.attack.task, Classification)
        found: dict[int, tuple[Example, Tensor]] = {}
        rows = {_digest(x[row]): row for row in reversed(range(len(x)))}

        def listen(attack: Attack, originals: Tensor, attacked: Tensor, labels: Tensor) -> None:
            # The other attacks of MaskingChecks include one without a limit.
            if are_stand_ins or (isinstance(metric, MaskingChecks) and attack is not metric.attack):
                return
            for digest, result, label in zip(map(_digest, originals), attacked.detach(), labels, strict=True):
                if (row := rows.get(digest)) is not None:
                    example = Example(self._seen + row, digest, int(label) if has_classes else None)
                    found.setdefault(row, (example, result))

        with listening_for_errors(listen):
            yield
        chosen = self._first([*self._kept, *(example for example, _ in found.values())])
        is_wanted = any(example.position >= self._seen for example in chosen)
        predictions = _predictions(model, x, {r: f[1] for r, f in found.items()}, is_wanted) if has_classes else {}
        # A random model may answer rightly this time, and then there is no error to show.
        new = [
            example._replace(prediction=predictions.get(row))
            for row, (example, _) in found.items()
            if not has_classes or predictions.get(row, example.label) != example.label
        ]
        space, kept = next(nested_attacks(metric.attack)).space, []  # a wrapper leaves it to the attack inside
        for example in self._first([*self._kept, *new]):
            row = example.position - self._seen
            kept.append(example if row < 0 else _pictured(example, x[row, None], found[row][1][None], space))
        self._kept, self._seen = kept, self._seen + len(x)

    def of_all_ranks(self, world_size: int) -> list[Example]:
        """Every rank has to call it. A sampler deals samples out one by one, so these are the ones of one device."""
        own = self._kept, bool(self.class_names)
        ranks = objects_from_each_rank(own) if world_size > 1 else [own]
        if not all(has_names for _, has_names in ranks):  # only one rank may have met a label that the step changes
            self.class_names = []
        return self._first(example for kept, _ in ranks for example in kept)

    def _first(self, examples: Iterable[Example]) -> list[Example]:
        counts: Counter[int | None] = Counter()
        places: dict[bytes, tuple[int, Example]] = {}
        for example in sorted(examples, key=lambda example: example.position):
            if example.digest not in places:
                counts[example.label] += 1
                places[example.digest] = counts[example.label], example
        return [example for _, example in sorted(places.values(), key=lambda place: place[0])[: self._limit]]


def _predictions(model: Model, x: Tensor, results: dict[int, Tensor], is_wanted: bool) -> dict[int, int]:
    """In one pass over the batch, since the step may read more of each row than its input."""
    model = find_model(model)
    with lockstep(model):
        if not on_any_rank(is_wanted):
            return {}
        with evaluation_guard(model, x) as (inputs,), forked_random_state((), generators_of(model)):
            probed = ProbedModel(model, inputs)
            for row, result in results.items():
                inputs[row] = result
            return dict(enumerate(probed.logits(inputs).argmax(dim=1).tolist()))


def _pictured(example: Example, x: Tensor, result: Tensor, space: InputSpace) -> Example:
    before, after = (space.to_pixels(at_least_float32(image)) for image in (x, result))
    pictures = picture_of(x, x, space), picture_of(result, x, space)
    return example._replace(pictures=pictures, largest_change=(after - before).abs().max().item())


def _digest(sample: Tensor) -> bytes:
    return hashlib.blake2b(sample.detach().cpu().contiguous().view(torch.uint8).numpy().data, digest_size=16).digest()
