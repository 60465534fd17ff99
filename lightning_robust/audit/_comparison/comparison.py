"""`compare`, and what it returns."""

import copy
import json
from pathlib import Path
from typing import Any, NamedTuple

from lightning_robust.audit._comparison.content import content_of
from lightning_robust.audit._comparison.page import render_page
from lightning_robust.audit._comparison.summary import failures_of, summary_of
from lightning_robust.audit._report.files import replace_files
from lightning_robust.audit._report.report import Report
from lightning_robust.core.errors import warn


class Difference(NamedTuple):
    difference: float
    low: float
    high: float
    p_value: float


class Comparison:
    """Its attributes are listed with `compare`."""

    def __init__(self, content: dict[str, Any]) -> None:
        self._content = content
        self.difference, self.low, self.high, self.p_value = _difference(content["robust"])
        self.clean = None if content["clean"] is None else _difference(content["clean"])
        self.doubts: list[str] = [doubt["text"] for doubt in content["doubts"]]
        self.failures = failures_of(content)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._content)

    def save(self, folder: str | Path) -> None:
        text, page = json.dumps(self._content, allow_nan=False) + "\n", render_page(self._content)
        if (aside := replace_files(Path(folder).expanduser(), "comparison", text, page)) is not None:
            warn(f"The folder held another comparison, which is now in {aside}")

    def __str__(self) -> str:
        return summary_of(self._content)


def _difference(result: dict[str, Any]) -> Difference:
    return Difference(*(result[key] for key in Difference._fields))


def compare(report_a: Report | str | Path, report_b: Report | str | Path) -> Comparison:
    """Test whether two classifiers differ, from their audits of the same samples under the same threat.

    Args:
        report_a: The baseline: a `Report`, its folder or its `report.json`.
        report_b: The one to judge against it.

    Returns:
        An object whose `difference` is b's robust accuracy less a's, with the 95% confidence interval from `low` to
            `high`, and the `p_value` of the exact McNemar test. `clean` has the same four for clean accuracy, or is
            `None` without labels. `doubts` says why the difference may mislead, and `failures` why b does not pass
            `--fail-if-worse`. `save(folder)` writes `comparison.html` and `comparison.json`, `to_dict()` gives what
            the latter holds, and `print` a summary.

    Raises:
        ValueError: If the samples, their labels, the threat or the attacks differ, or a model is no classifier.

    Example:
        >>> import torch
        >>> from lightning_robust.audit import audit
        >>> data = [(torch.tensor([[0.55, 0.45]]).repeat(8, 1), torch.zeros(8, dtype=torch.long))]
        >>> a = audit(lambda x: 5 * x, data, eps=0.1, progress=False)
        >>> b = audit(lambda x: 5 * x + torch.tensor([1, 0]), data, eps=0.1, progress=False)
        >>> comparison = compare(a, b)
        >>> comparison.difference, round(comparison.p_value, 3)
        (1.0, 0.008)
    """
    return Comparison(content_of(_content(report_a), _content(report_b)))


def _content(report: Report | str | Path) -> dict[str, Any]:
    if isinstance(report, str | Path):
        report = Report.load(Path(report).expanduser())
    if not isinstance(report, Report):
        raise TypeError(f"compare takes a Report, an audit's folder or its report.json, got {type(report).__name__}.")
    return report._content
