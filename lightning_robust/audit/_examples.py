"""A few example images, the same ones for any batch size and number of ranks."""

import base64
import math
import zlib

import numpy as np
from torch import Tensor

from lightning_robust.audit._sections.base import Row
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.geometric.internal import picture_of

_SHORTEST_SIDE, _LONGEST_SIDE = 8, 256


class Gallery:
    """Takes the first example of each class, up to a limit. Samples have to come in the order of their indices."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._classes: set[int] = set()

    def admits(self, label: int) -> bool:
        if label in self._classes or len(self._classes) >= self._limit:
            return False
        self._classes.add(label)
        return True


def take_examples(records: list[Row], section: str, limit: int) -> list[Row]:
    """Moves the pictures out of the records, which are in the order of their indices."""
    gallery, examples = Gallery(limit), []
    for record in records:
        pictures = record.get(section, {}).pop("pictures", None)
        if pictures is not None and gallery.admits(record["label"]):
            sample = {key: record[key] for key in ("index", "name", "label") if key in record}
            examples.append(sample | record[section] | pictures)
    return examples


def has_pictures(x: Tensor) -> bool:
    """Images and videos do, and so do grey images without an axis for the channel."""
    return x.ndim in (4, 5) or (x.ndim == 3 and min(x.shape[1:]) >= _SHORTEST_SIDE)


def before_and_after(x: Tensor, changed: Tensor, space: InputSpace) -> Row:
    """Of a batch of one image or video. The difference is scaled to the whole range, around grey."""
    before, after = (picture_of(image, x, space) for image in (x, changed))
    difference = after - before
    scaled = 0.5 + difference / (2 * np.abs(difference).max() or 1)
    return {"before": _encode(before), "after": _encode(after), "difference": _encode(scaled)}


def masks_before_and_after(x: Tensor, changed: Tensor, masks: dict[str, Tensor], space: InputSpace) -> Row | None:
    """Of a batch of one image, or of the middle slice of a volume. Other inputs have no picture."""
    masks = {name: mask.squeeze() for name, mask in masks.items()}
    if x.ndim == 5 and all(mask.shape == x.shape[2:] for mask in masks.values()):
        middle = x.shape[2] // 2
        x, changed, masks = x[:, :, middle], changed[:, :, middle], {name: mask[middle] for name, mask in masks.items()}
    if x.ndim not in (3, 4) or any(mask.ndim != 2 for mask in masks.values()):
        return None
    images = {"before": _encode(picture_of(x, x, space)), "after": _encode(picture_of(changed, x, space))}
    return images | {name: _packed(mask.numpy().astype("<i4")) | {"dtype": "<i4"} for name, mask in masks.items()}


def _encode(picture: np.ndarray) -> Row:
    return _packed((255 * picture).round().astype(np.uint8))


def _packed(picture: np.ndarray) -> Row:
    stride = math.ceil(max(picture.shape[:2]) / _LONGEST_SIDE)
    pixels = picture[::stride, ::stride]
    return {"shape": list(pixels.shape), "bytes": base64.b64encode(zlib.compress(pixels.tobytes())).decode()}


def decode(picture: Row) -> np.ndarray:
    content = zlib.decompress(base64.b64decode(picture["bytes"]))
    return np.frombuffer(content, picture.get("dtype", np.uint8)).reshape(picture["shape"])
