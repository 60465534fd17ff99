"""Putting a comparison's two files into a folder, which may be an audit's, without losing another comparison."""

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from lightning_robust.audit._report.files import _move_all_or_none, _new_folder_in, _write

JSON, PAGE = "comparison.json", "comparison.html"


def save_files(folder: Path, texts: dict[str, str]) -> Path | None:
    """Write both of `texts`, by file name, or change nothing. Returns where other files went, if any were there."""
    folder.mkdir(parents=True, exist_ok=True)
    old = [folder / name for name in (PAGE, JSON) if (folder / name).exists()]
    with TemporaryDirectory(prefix=".unfinished-", dir=folder) as name:
        staging = Path(name)
        for file, text in texts.items():
            _write(staging / file, text)
        coming = [(staging / file, folder / file) for file in (JSON, PAGE)]
        if not old or (old[-1].name == JSON and old[-1].read_bytes() == (staging / JSON).read_bytes()):
            for source, target in coming:
                source.replace(target)
            return None
        aside = _new_folder_in(folder, old[-1].stat().st_mtime)
        try:
            _move_all_or_none([(path, aside / path.name) for path in old] + coming)
        finally:
            with suppress(OSError):  # it is empty only if the old files went back
                aside.rmdir()
    return aside
