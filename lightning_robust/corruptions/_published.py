"""The files of CIFAR-10-C and CIFAR-100-C (Hendrycks and Dietterich, 2019).

Each corruption is one `.npy` file of bytes, `(5 * N, 32, 32, 3)`: the N test images in order, for each severity.
"""

import functools
import hashlib
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_robust.corruptions._generated import SEVERITIES

STANDARD = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
EXTRA = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
_CLEAN_FILES = {10: "cifar-10-batches-py/test_batch", 100: "cifar-100-python/test"}


class PublishedCorruptions:
    """Holds paths and labels. Images stay on disk until they are asked for."""

    def __init__(self, root: str | Path, names: Sequence[str], clean: str | Path | None) -> None:
        self._root = Path(root).expanduser().absolute()
        labels = self._open("labels")
        if labels.ndim != 1 or labels.dtype.kind not in "iu" or not len(labels) or len(labels) % len(SEVERITIES):
            raise ValueError(f"{self._root / 'labels.npy'} should hold 50,000 class numbers. Unpack the set again.")
        self.labels = torch.from_numpy(labels[: len(labels) // len(SEVERITIES)].astype(np.int64))
        for name in names:
            images = self._open(name)
            if images.shape != (len(labels), 32, 32, 3) or images.dtype != np.uint8:
                raise ValueError(
                    f"{self._root / name}.npy holds {images.dtype} of shape {images.shape}, and not uint8 of shape "
                    f"{(len(labels), 32, 32, 3)}. Unpack the set again."
                )
        place = self._root.parent if clean is None else Path(clean).expanduser().absolute()
        self._clean = place if place.is_file() else place / _CLEAN_FILES[10 if self.labels.max() < 10 else 100]

    def pixels(self, name: str, severity: int, index: Tensor) -> Tensor:
        """`(B, 3, 32, 32)` bytes."""
        rows = (severity - 1) * len(self.labels) + index.cpu().numpy()
        return torch.from_numpy(np.array(self._open(name)[rows])).permute(0, 3, 1, 2).contiguous()

    def positions(self, images: Tensor, classes: Tensor) -> Tensor:
        """The index in the test set of each clean image, given as bytes."""
        if not self._clean.is_file():
            raise FileNotFoundError(
                f"Batches are matched to their corrupted copies through the clean test set, and {self._clean} is "
                "missing. Point clean= at the folder that torchvision downloaded CIFAR to, or call update_from_files."
            )
        known, labels = _index_of(self._clean, self._clean.stat().st_mtime_ns)
        if labels != self.labels.tolist():
            raise ValueError(f"The labels in {self._clean} are not those of {self._root}. Give clean= the same set.")
        found = [known.get(_key(*sample)) for sample in zip(images.cpu().numpy(), classes.tolist(), strict=True)]
        if None in found:
            raise ValueError(
                "The batch holds images that are not in CIFAR's test set, and only that has corrupted copies. Measure "
                "in Trainer.test, without resizing or augmentation, and declare normalisation with space=; or call "
                "update_from_files."
            )
        return torch.tensor(found, device="cpu")

    def _open(self, name: str) -> np.ndarray:
        path = self._root / f"{name}.npy"
        if not path.is_file():
            raise FileNotFoundError(f"Found no {path}. Point root= at the unpacked folder CIFAR-10-C or CIFAR-100-C.")
        try:
            return np.load(path, mmap_mode="r", allow_pickle=False)
        except (EOFError, ValueError) as error:
            raise ValueError(f"{path} is damaged or cut short. Unpack the set again.") from error


def _key(image: np.ndarray, label: int) -> tuple[bytes, int]:
    return hashlib.blake2b(image.tobytes(), digest_size=16).digest(), label


@functools.lru_cache(maxsize=2)
def _index_of(path: Path, _modified: int) -> tuple[dict[tuple[bytes, int], int], list[int]]:
    try:
        with path.open("rb") as file:
            content = _ArrayUnpickler(file, encoding="latin1").load()
        labels = list(content["fine_labels" if "fine_labels" in content else "labels"])
        keys = [_key(*sample) for sample in zip(content["data"], labels, strict=True)]
    except (AttributeError, EOFError, KeyError, TypeError, ValueError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} is not the Python version of CIFAR's test set: {error}") from error
    return {key: position for position, key in enumerate(keys)}, labels


class _ArrayUnpickler(pickle.Unpickler):
    """CIFAR comes as a pickle. This one builds arrays and runs nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        is_array = module.split(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype")
        if not is_array and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}.")
        return np.empty(0).__reduce__()[0] if name == "_reconstruct" else super().find_class(module, name)
