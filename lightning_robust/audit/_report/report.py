"""An audit's result, and its two files."""

import copy
import json
import math
from pathlib import Path
from typing import Any

from lightning_robust.audit._report.files import attachments_in, files_in, replace_files
from lightning_robust.audit._report.page import render_page
from lightning_robust.audit._report.summary import summary_of
from lightning_robust.core.errors import warn

FORMAT_VERSION = 4
_STEM = "report"
_KEYS = {"name", "task", "labels", "settings", "metrics", "parts", "samples", "doubts", "warnings"}


class Report:
    """What `audit` returns. `print(report)` gives a summary."""

    def __init__(self, content: dict[str, Any]) -> None:
        self._stored, self._content = content, _migrated(content)
        self._folder: Path | None = None  # where its adversarial inputs are

    @classmethod
    def load(cls, path: str | Path) -> "Report":
        """Read a `report.json`, of this release or an earlier one, or the folder that holds it."""
        file = Path(path) / f"{_STEM}.json" if Path(path).is_dir() else Path(path)
        try:
            content = json.loads(file.read_bytes())
            version, report = content["format_version"], cls(content)
            if version == FORMAT_VERSION and not content.keys() >= _KEYS:
                raise KeyError(_KEYS - content.keys())
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{file} is damaged, or is no audit report. Run the audit again.") from error
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"{file} has format version {version!r}, and this release reads up to version {FORMAT_VERSION}. "
                "Upgrade lightning_robust."
            )
        report._folder = file.parent.absolute()
        return report

    @property
    def task(self) -> str:
        """`"classification"`, `"segmentation"`, `"regression"` or `"multi-label classification"`."""
        return self._content["task"]

    @property
    def metrics(self) -> dict[str, dict[str, float]]:
        """The task's usual metrics, the main one first, as in `report.metrics["miou"]["attacked"]` or `["clean"]`.

        They are `accuracy`; `miou` and `pixel_accuracy`; `mae` and `rmse`; or `exact_match`, `micro_f1` and
        `macro_f1`. One that is undefined is NaN.
        """
        return {
            name: {side: math.nan if found["value"] is None else found["value"] for side, found in sides.items()}
            for name, sides in self._content["metrics"].items()
        }

    @property
    def clean_accuracy(self) -> float:
        """The share of samples that are classified correctly as they are. Only a classifier has one."""
        return self._accuracy("clean")

    @property
    def robust_accuracy(self) -> float:
        """The share that no attack of the audit broke within eps: an estimate from above. Only a classifier has one."""
        return self._accuracy("attacked")

    def _accuracy(self, side: str) -> float:
        if self.task != "classification":
            raise ValueError(
                f"An audit of {self.task} has no accuracy with one class for each sample. Read "
                f"report.metrics[name][{side!r}], where name is {' or '.join(map(repr, self.metrics))}."
            )
        return self._content["metrics"]["accuracy"][side]["value"]

    @property
    def extra_metrics(self) -> dict[str, float]:
        """The results of `metrics=`, with keys such as `"distance/median"` or `"f1/attacked"`. NaN if not finite."""
        return {
            f"{metric['name']}/{key}" if key else metric["name"]: math.nan if value is None else value
            for metric in self._content["extra_metrics"]
            for key, value in metric["values"].items()
        }

    @property
    def skipped(self) -> dict[str, str]:
        """The sections that did not run, each with the reason."""
        return dict(self._content["skipped"])

    @property
    def doubts(self) -> list[str]:
        """Reasons why a result may be wrong or too good. With any, `--fail-under` does not pass."""
        return list(self._content["doubts"])

    @property
    def warnings(self) -> list[str]:
        """The doubts, and after them the notes, which do not affect the results."""
        return list(self._content["warnings"])

    def to_dict(self) -> dict[str, Any]:
        """A copy of all that `report.json` holds, as plain values, in the format version that it names."""
        return copy.deepcopy(self._stored)

    def save(self, folder: str | Path) -> None:
        """Write `report.json`, `report.html` and any adversarial inputs, or nothing.

        Another report there is moved into a subfolder.
        """
        folder = Path(folder).expanduser()
        text = json.dumps(self._stored, allow_nan=False) + "\n"
        listed = (self._content["adversarial"] or {}).get("files", [])
        attached = {name: path for name, path in attachments_in(self._folder).items() if name in listed}
        try:
            page = render_page(self._content)
        except ModuleNotFoundError:
            if not files_in(folder, _STEM):  # keep the results, unless that leaves another report's page beside them
                replace_files(folder, _STEM, text, None, attached)
            raise
        if (aside := replace_files(folder, _STEM, text, page, attached)) is not None:
            warn(f"The folder held another report, which is now in {aside}")
        if len(attached) < len(listed):
            warn(f"The report is saved without adversarial inputs that are no longer in {self._folder}.")

    def __str__(self) -> str:
        return summary_of(self._content)


def _migrated(content: dict[str, Any]) -> dict[str, Any]:
    """In today's format."""
    if content["format_version"] == 1:  # it had no notes: each warning was given as a reason for doubt
        content = content | {"format_version": 2, "doubts": content["warnings"]}
    if content["format_version"] == 2:  # it was only for classifiers
        accuracy = {"clean": content["clean_accuracy"], "attacked": content["robust_accuracy"]}
        content = content | {"format_version": 3, "task": "classification", "metrics": {"accuracy": accuracy}}
    if content["format_version"] == 3:  # it always had labels and the preset's attacks
        settings = content["settings"] | {"attacks": None, "own_threat": False}
        added = {"labels": "given", "settings": settings, "extra_metrics": [], "adversarial": None}
        content = content | {"format_version": 4, **added}
    return content
