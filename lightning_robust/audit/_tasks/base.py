"""The part of an audit that depends on its task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from lightning_robust.audit._sections.base import Row, Section
from lightning_robust.audit._settings import Settings
from lightning_robust.core.logits import Model
from lightning_robust.core.probe.probed_model import ProbedModel

SectionBuilder = Callable[[Settings, ProbedModel, Tensor], Section]


class CleanBatch(NamedTuple):
    probed: ProbedModel
    targets: Tensor
    """As the sections take them."""
    records: list[Row]
    responses: list[list[float | None]]
    """A few numbers for each sample, which change if the model's outputs or gradients do."""


class TaskAudit(ABC):
    """Built inside the guard, from the settings, the model and a few samples.

    Attributes:
        probed: The model, on those samples.
        num_classes: How many class names it takes, if any.
        builders: Of every section, by name. Those of other tasks say why they do not apply.
    """

    probed: ProbedModel
    num_classes: int | None
    builders: Mapping[str, SectionBuilder]

    @abstractmethod
    def measure_clean(self, model: Model, x: Tensor, y: Tensor) -> CleanBatch: ...

    @abstractmethod
    def is_worst_so_far(self, record: Row, name: str, row: Row, sections: Mapping[str, Section]) -> bool:
        """Whether the input behind this section's `row` beats those of the sections that are in `record`."""

    def evidence(self, probed: ProbedModel, inputs: Tensor, y: Tensor, rows: list[Row]) -> dict[str, Tensor]:
        """What is kept of the adversarial inputs behind a section's `rows`."""
        return {"inputs": inputs, "label": y}

    @abstractmethod
    def conclude(self, record: Row, sections: Mapping[str, Section]) -> None:
        """Adds the sample's worst case over all sections."""

    @abstractmethod
    def results(self, records: list[Row]) -> Row:
        """The report's main results, among them `metrics` and `classes`."""

    @abstractmethod
    def doubts(self, records: list[Row], selection: str) -> list[str]: ...

    @abstractmethod
    def take_examples(self, records: list[Row], limit: int) -> dict[str, list[Row]]:
        """Moves the pictures out of the records."""
