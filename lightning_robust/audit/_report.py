"""An audit's result, and its two files."""

import copy
import json
import os
import uuid
from pathlib import Path
from typing import Any

from lightning_robust.audit._page import percent, radius, render_page

FORMAT_VERSION = 1


class Report:
    """What `audit` returns. `print(report)` gives a summary."""

    def __init__(self, content: dict[str, Any]) -> None:
        self._content = content

    @classmethod
    def load(cls, path: str | Path) -> "Report":
        """Read a `report.json`, or the folder that holds one."""
        file = Path(path) / "report.json" if Path(path).is_dir() else Path(path)
        try:
            content = json.loads(file.read_bytes())
            version = content["format_version"]
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{file} is damaged, or is no audit report. Run the audit again.") from error
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{file} has format version {version!r}, and this release reads version {FORMAT_VERSION}. "
                "Upgrade lightning_robust."
            )
        return cls(content)

    @property
    def clean_accuracy(self) -> float:
        """The share of samples that are classified correctly as they are."""
        return self._content["clean_accuracy"]["value"]

    @property
    def robust_accuracy(self) -> float:
        """The share that no attack of the audit broke within eps. It is an estimate from above."""
        return self._content["robust_accuracy"]["value"]

    @property
    def warnings(self) -> list[str]:
        """Reasons to doubt the figures."""
        return list(self._content["warnings"])

    def to_dict(self) -> dict[str, Any]:
        """A copy of all that `report.json` holds, as plain values."""
        return copy.deepcopy(self._content)

    def save(self, folder: str | Path) -> None:
        """Write `report.json` and `report.html`. Each replaces an older file whole or not at all."""
        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            page = render_page(self._content)
        finally:  # the figures are kept even if the page cannot be drawn
            _write_atomically(folder / "report.json", json.dumps(self._content, allow_nan=False) + "\n")
        _write_atomically(folder / "report.html", page)

    def __str__(self) -> str:
        content, settings = self._content, self._content["settings"]
        lines = [
            f"{content['name']}: {settings['preset']} audit of {len(content['samples']):,} samples, with 95% intervals",
            f"  Clean accuracy: {percent(content['clean_accuracy'])}",
            f"  Robust accuracy, {settings['norm']} {radius(settings['eps'])}: {percent(content['robust_accuracy'])}",
        ]
        if geometric := content["parts"].get("geometric"):
            lines.append(f"  Safe under {geometric['transform']}, not proved: {percent(geometric['safe'])}")
        if content["run"]["resumed_outcomes"]:
            lines.append("  It resumed an earlier run.")
        if content["skipped"]:
            lines.append(f"  Skipped: {', '.join(content['skipped'])}")
        return "\n".join([*lines, *(f"  Warning: {message}" for message in content["warnings"])])


def _write_atomically(path: Path, text: str) -> None:
    unfinished = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with unfinished.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
