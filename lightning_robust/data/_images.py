"""Reading image files as a viewer shows them."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.errors import import_extra
from lightning_robust.data._datasets import LabelledImages, Sample

_FILES_FOR_THE_SCALE = 64
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)  # in EXIF

Size = int | tuple[int, int]
"""The side of a square, or a height and a width."""

Preprocess = Callable[[Any], Tensor]
"""From a Pillow image in RGB to what the model gets."""


class ImageFiles(LabelledImages):
    """The images in `folder/CLASS/`, at any depth, as RGB squares. A label is a position in `classes`.

    Args:
        folder: It holds the class folders.
        classes: The names of the classes.
        size: The shorter side is scaled to this, and the centre square is kept. A pair is the size of every file.
        labels: The label of each class folder, if they are not named as in `classes`. `""` is `folder` itself.
        preprocess: In place of that scaling and cropping.
    """

    def __init__(
        self,
        folder: Path,
        classes: Sequence[str],
        size: Size,
        labels: Mapping[str, int] | None = None,
        preprocess: Preprocess | None = None,
    ) -> None:
        self.folder, self.size, self.classes, self._preprocess = folder, size, list(classes), preprocess
        self.other_files: list[str] = []
        suffixes = _readable_suffixes()

        def is_image(path: str) -> bool:
            if any(map(is_hidden, self._relative(path).parts)):
                return False
            if not (is_readable := Path(path).suffix.lower() in suffixes):
                self.other_files.append(path)
            return is_readable

        labels = {name: label for label, name in enumerate(classes)} if labels is None else labels
        self.samples: list[tuple[str, int]] = import_extra("torchvision.datasets.folder", "vision").make_dataset(
            folder, labels, is_valid_file=is_image, allow_empty=True
        )
        if not self.samples:
            place = f"{'' if '' in labels else 'the class folders of '}{folder}"
            unread = f" Pillow does not read {self.other_files[0]}: use PNG or JPEG." if self.other_files else ""
            raise FileNotFoundError(f"Found no images in {place}.{unread}")

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Sample:
        path, label = self.samples[index]
        try:
            image, white = _read_image(path, lambda: self._white)
        except OSError as error:
            raise OSError(f"Cannot read the image {path} ({error}). Replace or remove it.") from error
        if self._preprocess is not None:
            return self._preprocess(image if white is None else _in_8_bits(image, white)), label
        pixels = centre_crop(image, self.size)
        return pixels if white is None else (pixels / white).clamp(0, 1).repeat(3, 1, 1), label

    @cached_property
    def _white(self) -> int:
        """For 32-bit images. A dark one does not show its scale, so others of the set have a say."""
        whites = [1]
        for path, _ in self.samples[:: math.ceil(len(self.samples) / _FILES_FOR_THE_SCALE)]:
            with suppress(OSError, ValueError), import_extra("PIL.Image", "vision").open(path) as image:
                if image.mode in ("I", "F"):
                    whites.append(_white_of(torch.from_numpy(np.array(image, np.float32)), path))
        return max(whites)

    def shared_size(self, at_most: int) -> Size | None:
        """The size that all the files have by their headers, if no side is longer than that."""
        sizes = set()
        for path, _ in self.samples:
            # A damaged file is named when it is read.
            with suppress(OSError), import_extra("PIL.Image", "vision").open(path) as image:
                width, height = image.size
                is_turned = width != height and image.getexif().get(_ORIENTATION) in _SIDEWAYS
                sizes.add((width, height) if is_turned else (height, width))
                if len(sizes) > 1 or max(width, height) > at_most:
                    return None
        return next((height if height == width else (height, width) for height, width in sizes), None)

    def name(self, index: int) -> str:
        return self._relative(self.samples[index][0]).as_posix()

    def content(self, index: int) -> bytes:
        return Path(self.samples[index][0]).read_bytes()

    def _relative(self, path: str) -> Path:
        return Path(path).relative_to(self.folder)


def is_hidden(name: str) -> bool:
    """What notebooks and archivers leave behind."""
    return name.startswith(".") or name == "__MACOSX"


def images_directly_in(folder: Path) -> list[str]:
    suffixes = _readable_suffixes()
    files = (path for path in folder.glob("*") if path.suffix.lower() in suffixes and path.is_file())
    return sorted(path.name for path in files if not is_hidden(path.name))


def _readable_suffixes() -> set[str]:
    pillow, stub = import_extra("PIL.Image", "vision"), import_extra("PIL.ImageFile", "vision").StubImageFile
    formats = pillow.registered_extensions()
    # Pillow recognises videos and HDF5 files, for example, but cannot decode them. It reads MPO as JPEG.
    stubs = {"MPEG", *(kind.format for kind in stub.__subclasses__())}
    return {suffix for suffix, name in formats.items() if name in {*pillow.OPEN, "MPO"} - stubs}


def _read_image(path: str, white_of_set: Callable[[], int]) -> tuple[Any, int | None]:
    """A Pillow image in RGB, or one of grey floats with the value that is white."""
    pillow = import_extra("PIL.Image", "vision")
    with pillow.open(path) as image:
        image.load()
        import_extra("PIL.ImageOps", "vision").exif_transpose(image, in_place=True)
    white = None
    if image.mode.startswith(("I", "F")):  # converting these to RGB would clip them at 255
        grey = torch.from_numpy(np.array(image, np.float32))
        is_16_bit = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
        white = 65535 if is_16_bit else max(_white_of(grey, path), white_of_set())
        image = pillow.fromarray(grey.masked_fill(grey == image.info.get("transparency", -1), white).numpy())
    elif image.has_transparency_data:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    else:
        image = image.convert("RGB")
    return image, white


def centre_crop(image: Any, size: Size) -> Tensor:
    vision = import_extra("torchvision.transforms.functional", "vision")
    return vision.to_tensor(vision.center_crop(vision.resize(image, size), size))


def _in_8_bits(image: Any, white: int) -> Any:
    grey = (np.array(image) * (255 / white)).round().clip(0, 255).astype(np.uint8)
    return import_extra("PIL.Image", "vision").fromarray(grey).convert("RGB")


def _white_of(grey: Tensor, path: str) -> int:
    """A file of 32-bit numbers does not say which of them is white."""
    lowest, highest = map(float, torch.aminmax(grey))
    is_whole = grey.equal(grey.round())
    if lowest >= 0:
        if highest <= 1:
            return 1
        if highest <= 255 and (highest > 2 or is_whole):  # just above 1 may as well be an overshoot
            return 255
        if highest <= 65535 and is_whole:
            return 65535
    raise ValueError(
        f"The pixels of {path} run from {lowest:g} to {highest:g}, which does not tell black and white. "
        "Save it with floats from 0 to 1, or with 8 or 16 bits."
    )
