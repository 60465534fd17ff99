"""The adversarial inputs behind the verdicts of a section that runs metrics."""

from collections.abc import Callable

from torch import Tensor

from lightning_robust.attacks import Attack
from lightning_robust.audit._digests import digest
from lightning_robust.audit._sections.base import ADVERSARIAL, Row
from lightning_robust.audit._settings import Settings
from lightning_robust.metrics.internal import listening_for_errors


def with_adversarial_inputs(measure: Callable[[], list[Row]], settings: Settings, x: Tensor, y: Tensor) -> list[Row]:
    """If inputs are kept, each row gets the first error that a metric found within eps."""
    if not settings.keep_adversarial:
        return measure()
    found: dict[str, Tensor] = {}  # by content, since a metric attacks only some rows and does not say which

    def note(_: Attack, inputs: Tensor, attacked: Tensor, labels: Tensor) -> None:
        for before, after, label in zip(inputs, attacked, labels, strict=True):
            if settings.threat.overstep(before[None], after[None]) is None:
                found.setdefault(digest(before, label), after)

    with listening_for_errors(note):
        rows = measure()
    return [row | {ADVERSARIAL: found.get(key)} for row, key in zip(rows, map(digest, x, y), strict=True)]
