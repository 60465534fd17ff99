"""What is known of the audited model's classes, and of the folders that it was trained on."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_robust.cli._pretrained.model import Pretrained
from lightning_robust.cli._rebuilding import as_written
from lightning_robust.data.internal import DataRecord, ModelClasses, check_new_names


def classes_of(
    outputs: int | None, pretrained: Pretrained | None, record: DataRecord | None, given: list[str] | None
) -> ModelClasses:
    if pretrained is not None:
        classes = pretrained.classes
    elif record is not None and record.classes:
        classes = ModelClasses(len(record.classes), record.classes, are_folders=True, may_differ=not record.is_ours)
    else:
        classes = ModelClasses(outputs)
    if not given:
        return classes
    if classes.names is not None:
        check_new_names(classes, given)
        return classes._replace(ids=given) if len(given) == classes.outputs else classes
    if classes.outputs not in (None, len(given)):
        raise ValueError(f"There are {len(given)} class names for a model with {classes.outputs} classes.")
    return ModelClasses(len(given), given, may_differ=True)  # they may be only the names to show


def training_paths(*settings: Any) -> list[Path]:
    """The folders among a training run's settings that may hold its training images."""
    found: list[Path] = []
    for entries in (entry for entry in as_written(settings, namespace_class=False) if isinstance(entry, Mapping)):
        for key, value in entries.items():
            words = str(key).lower().split("_")
            if not any(word.startswith(("val", "test", "eval", "log", "out", "default", "save")) for word in words):
                is_folder = isinstance(value, str) and os.path.isdir(os.path.expanduser(value))
                found += [Path(value).expanduser()] if is_folder else training_paths(value)
    return found
