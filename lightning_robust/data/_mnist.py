"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Xiao, Rasul and Vollgraf)."""

import gzip
import struct
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_robust.data._datasets import DIGITS, StoredImages
from lightning_robust.data._published import PublishedDataModule

_DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_CLOTHES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")


class _IdxDataModule(PublishedDataModule):
    """Reads the IDX files itself, since torchvision cannot use compressed ones or a folder that is read-only."""

    num_classes, in_channels = 10, 1
    _classes: tuple[str, ...]

    def _folders(self) -> list[Path]:
        return [self.root / self._torchvision_name / "raw", self.root / "raw", self.root]

    def _holds_data(self, folder: Path) -> bool:
        return all(path.is_file() for train in (True, False) for path in _files(folder, train))

    def _load(self, part: str) -> StoredImages:
        image_file, label_file = _files(self._find_folder(), part == "train")
        images, labels = _read_idx(image_file, dimensions=3), _read_idx(label_file, dimensions=1)
        if len(images) != len(labels):
            raise ValueError(f"{image_file} has {len(images)} images for {len(labels)} labels. Fetch both files again.")
        return StoredImages(images.unsqueeze(1), labels, self._classes)


class MNISTDataModule(_IdxDataModule):
    """Digits of shape `(1, 28, 28)`. `root` may also hold the four IDX files directly, compressed or not."""

    mean, std = (0.1307,), (0.3081,)
    _torchvision_name = "MNIST"
    _classes = DIGITS
    _may_mirror = False


class FashionMNISTDataModule(_IdxDataModule):
    """Clothes of shape `(1, 28, 28)`. It looks in `root` as `MNISTDataModule` does, then in Debian's package."""

    mean, std = (0.2860,), (0.3530,)
    _torchvision_name = "FashionMNIST"
    _classes = _CLOTHES

    def _folders(self) -> list[Path]:
        return [*super()._folders(), _DEBIAN_FASHION_MNIST]


def _files(folder: Path, train: bool) -> list[Path]:
    prefix = "train" if train else "t10k"
    plain = [folder / f"{prefix}-images-idx3-ubyte", folder / f"{prefix}-labels-idx1-ubyte"]
    return [path if path.is_file() else path.with_suffix(".gz") for path in plain]


def _read_idx(path: Path, dimensions: int) -> Tensor:
    header = struct.Struct(f">{1 + dimensions}I")
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = header.unpack_from(content)
        if magic != 0x800 + dimensions:
            raise ValueError("it is not an IDX file of bytes")
        return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header.size).reshape(shape).copy())
    except (EOFError, ValueError, gzip.BadGzipFile, struct.error, zlib.error) as error:
        raise ValueError(f"{path} is damaged ({error}). Delete it and fetch it again.") from error
