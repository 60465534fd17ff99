"""Putting the files of a report or a comparison into a folder, so that they never disagree and no other is lost."""

import itertools
import json
import os
import shutil
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from tempfile import TemporaryDirectory

_ATTACHED = "adversarial"


def attachment_name(number: int, digest: str) -> str:
    """With a hash of the content, so that a report never takes the files of another for its own."""
    return f"{_ATTACHED}/part-{number:05}-{digest[:12]}.safetensors"


def attachments_in(folder: Path | None) -> dict[str, Path]:
    """By their names in a report. The user's own files in the same subfolder are not among them."""
    paths = [] if folder is None else sorted(folder.glob(f"{_ATTACHED}/part-[0-9]*-{'[0-9a-f]' * 12}.safetensors"))
    return {f"{_ATTACHED}/{path.name}": path for path in paths}


def files_in(folder: Path, stem: str) -> list[Path]:
    """The page and the JSON, in this order."""
    return [path for suffix in (".html", ".json") if (path := folder / f"{stem}{suffix}").exists()]


def replace_files(
    folder: Path, stem: str, content: str, page: str | None, attached: dict[str, Path] | None = None
) -> Path | None:
    """Write `STEM.json` and `STEM.html` and copy all of `attached`, by file name, or change nothing.

    Without `attached`, the adversarial inputs in the folder are another's. Returns where older files went, if any did.
    """
    folder.mkdir(parents=True, exist_ok=True)
    texts = {f"{stem}.json": content} | ({} if page is None else {f"{stem}.html": page})
    old, there = files_in(folder, stem), {} if attached is None else attachments_in(folder)
    is_a_repeat = _holds_the_same_result(folder / f"{stem}.json", content)
    # A repeat keeps the inputs that are there, since the report being saved may have lost its own.
    old += [] if is_a_repeat else there.values()
    copies = {name: path for name, path in (attached or {}).items() if not (is_a_repeat and name in there)}
    with TemporaryDirectory(prefix=".unfinished-", dir=folder) as name:
        staging = Path(name)
        for file, text in texts.items():
            _write(staging / file, text)
        for file, source in copies.items():
            shutil.copyfile(source, staging / Path(file).name)
        aside = _new_folder_in(folder, min(path.stat().st_mtime for path in old)) if old else staging
        # The page leaves first and comes last, so that not even a kill leaves one beside the JSON of another report.
        leaving = [(path, aside / path.relative_to(folder)) for path in old]
        coming = [(staging / Path(file).name, folder / file) for file in (*copies, *texts)]
        try:
            _move_all_or_none(leaving + coming)
        finally:
            for emptied in (*[folder / _ATTACHED] * bool(there or copies), aside / _ATTACHED, aside):
                with suppress(OSError):
                    emptied.rmdir()
    if is_a_repeat:
        shutil.rmtree(aside, ignore_errors=True)  # the new report is in place, even if this fails
    return aside if old and not is_a_repeat else None


def _holds_the_same_result(file: Path, text: str) -> bool:
    """All but the facts of the run, since a hash of the weights and the settings miss other code and other data."""
    try:
        return json.loads(file.read_bytes()) | {"run": None} == json.loads(text) | {"run": None}
    except (OSError, TypeError, ValueError):
        return False


def _write(path: Path, text: str) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def _new_folder_in(parent: Path, written: float) -> Path:
    stem = f"earlier-{datetime.fromtimestamp(written, timezone.utc):%Y%m%d-%H%M%S}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    folder = next(path for path in map(parent.joinpath, names) if not path.exists())
    folder.mkdir()
    return folder


def _move_all_or_none(moves: list[tuple[Path, Path]]) -> None:
    try:
        for source, target in moves:
            if not target.parent.exists():
                target.parent.mkdir()
            source.replace(target)
    except BaseException:
        for source, target in reversed(moves):
            if target.exists() and not source.exists():
                target.replace(source)
        raise
