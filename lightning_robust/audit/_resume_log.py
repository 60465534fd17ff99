"""Outcomes that are logged as they come, so that a killed audit resumes where it stopped."""

import json
import math
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lightning_robust.audit._kept_inputs import KEPT, Kept
from lightning_robust.audit._sections.base import Row

_ROUNDING = 1e-3


class SampleFingerprint(NamedTuple):
    """An outcome is reused only for the same sample, at which the model still has the same margin and gradient norm."""

    position: int
    content: str
    response: list[float | None]


class ResumeLog:
    """Each process appends to a file of its own, and reads those of all earlier runs with the same digest.

    Attributes:
        inputs_folder: For adversarial inputs that are kept, if the audit has a folder. A row names its file there.
    """

    def __init__(self, folder: Path | None, digest: str) -> None:
        self._folder = None if folder is None else folder / "progress"
        self._prefix = digest[:32]
        self.inputs_folder = (self._folder or Path()) / self._prefix
        self._own_file = f"{self._prefix}-{uuid.uuid4().hex}.jsonl"
        self._entries: dict[tuple[str, int, str], tuple[list[float | None], Row, list[str]]] = {}
        if self._folder is not None:
            self._folder.mkdir(parents=True, exist_ok=True)
        for path in self._files():
            with path.open("rb") as lines:
                for line in lines:
                    with suppress(ValueError, TypeError):  # a kill may have torn the last line
                        self._load_entry(*json.loads(line))

    def _load_entry(self, section: str, fingerprints: list[list], rows: list[Row], notes: list[str]) -> None:
        for (position, content, response), row in zip(fingerprints, rows, strict=True):
            self._entries[section, position, content] = response, row, notes

    def find(self, section: str, fingerprint: SampleFingerprint) -> tuple[Row, list[str]] | None:
        """The outcome, and the warnings that came with its batch."""
        entry = self._entries.pop((section, fingerprint.position, fingerprint.content), None)
        if entry is None or not all(map(_agree, entry[0], fingerprint.response)):
            return None
        kept = entry[1].get(KEPT)
        return entry[1:] if kept is None or (self.inputs_folder / Kept(*kept).file).exists() else None

    def append(self, section: str, fingerprints: list[SampleFingerprint], rows: list[Row], notes: list[str]) -> None:
        if self._folder is not None:
            with (self._folder / self._own_file).open("a", encoding="ascii") as file:
                file.write(json.dumps([section, fingerprints, rows, notes]) + "\n")

    def discard(self) -> None:
        with suppress(FileNotFoundError):  # another rank may remove the folder while this one lists it
            for path in self._files():
                path.unlink(missing_ok=True)
        if self._folder is not None:
            shutil.rmtree(self.inputs_folder, ignore_errors=True)
            with suppress(OSError):  # it may hold the progress of other settings
                self._folder.rmdir()

    def _files(self) -> list[Path]:
        return [] if self._folder is None else sorted(self._folder.glob(f"{self._prefix}-*.jsonl"))


def _agree(then: float | None, now: float | None) -> bool:
    return then is now if then is None or now is None else math.isclose(then, now, rel_tol=_ROUNDING, abs_tol=_ROUNDING)
