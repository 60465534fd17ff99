"""What tells a sample from others: hashes, by which two audits are paired, and the name of its file."""

import hashlib
import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_robust.audit._data_checks import origin_of
from lightning_robust.audit._digests import digest
from lightning_robust.audit._sections.base import Row
from lightning_robust.audit._settings import Settings
from lightning_robust.core.threat.space import InputSpace, at_least_float32

_HASH_LENGTH = 16
_LEVELS = 255
_ROUND_UP_FROM = 0.63  # not a half, where greys such as 0.5 lie, which a normalisation's rounding would tip either way
_READERS_OF_FOLDERS = ("lightning_robust.data.", "torchvision.datasets.folder")


def identify(dataset: Any, index: int, x: Tensor, settings: Settings) -> Row:
    """`x` is a batch of this one sample."""
    row = {"input_hash": _input_hash(x, settings.space)}
    dataset, index = origin_of(dataset, index)
    # Another class may look its samples up in another way.
    reader = getattr(getattr(type(dataset), "__getitem__", None), "__module__", None)
    if str(reader).startswith(_READERS_OF_FOLDERS) and hasattr(dataset, "samples"):
        path = Path(dataset.samples[index][0])
        if path.is_file():  # torchvision takes a loader that may read from elsewhere
            row["file_hash"] = hashlib.sha256(path.read_bytes()).hexdigest()[:_HASH_LENGTH]
        if settings.examples:  # without, the report holds none of the data
            row["name"] = dataset.name(index) if hasattr(dataset, "name") else _relative(path, dataset.root)
    return row


def _input_hash(x: Tensor, space: InputSpace) -> str:
    """An image has the same under any normalisation."""
    pixels = space.to_pixels(at_least_float32(x.cpu()))
    low, high = space._limits
    if (low, high) == (0, 1) or (x.ndim > 3 and 0 < high - low < math.inf):
        levels = _LEVELS * (pixels - low) / (high - low)
        return digest((levels + (1 - _ROUND_UP_FROM)).floor().to(torch.int16))[:_HASH_LENGTH]
    return digest(pixels.float())[:_HASH_LENGTH]


def _relative(path: Path, root: str | Path) -> str:
    return Path(os.path.relpath(path, root)).as_posix()
