"""A section of an audit: an outcome for each sample, and results made of those alone."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from lightning_robust.audit._intervals import finite
from lightning_robust.audit._settings import Settings
from lightning_robust.core.logits import Model

Row = dict[str, Any]
"""Plain values that JSON can hold."""
ADVERSARIAL = "adversarial"
"""Under this key a section may hand the runner the input behind a row, which does not stay in the row."""


class Findings(NamedTuple):
    doubts: list[str]
    """A result may be wrong or too good."""
    notes: list[str]
    """They do not affect the results."""


class DoesNotApply(Exception):
    """Raised by a section's constructor, with the reason that the report gives."""


def require_the_audits_ball(settings: Settings) -> None:
    if settings.has_own_threat:
        raise DoesNotApply("It is about changes of up to eps, and your attacks have a threat of their own.")


class Section(ABC):
    """Built from the settings, the probed model and a few inputs. report.json lists the sections under "parts"."""

    @abstractmethod
    def measure(self, model: Model, x: Tensor, y: Tensor, /) -> list[Row]:
        """Runs inside the evaluation guard, on targets that have been checked."""

    @abstractmethod
    def summarise(self, rows: list[Row]) -> Row: ...

    def broken_by(self, row: Row) -> str | None:
        """The name of an attack of this section that found an error within eps."""
        return None

    def findings(self, records: list[Row], sections: Mapping[str, "Section"]) -> Findings:
        """From the whole records of all samples. A `RobustnessWarning` from any method is a note too."""
        return Findings([], [])


def findings_of(records: list[Row], sections: Mapping[str, Section]) -> Findings:
    each = [section.findings(records, sections) for section in sections.values()]
    return Findings([text for found in each for text in found.doubts], [text for found in each for text in found.notes])


def as_rows(columns: Mapping[str, Tensor]) -> list[Row]:
    lists = [list(map(finite, c.tolist())) if c.is_floating_point() else c.tolist() for c in columns.values()]
    return [dict(zip(columns, values, strict=True)) for values in zip(*lists, strict=True)]
