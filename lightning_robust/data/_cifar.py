"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009)."""

from pathlib import Path

import torch

from lightning_robust.data._datasets import StoredImages
from lightning_robust.data._published import PublishedDataModule


class _CIFARDataModule(PublishedDataModule):
    in_channels = 3

    def _folders(self) -> list[Path]:
        unpacked = self._torchvision_class().base_folder
        return [self.root if self.root.name == unpacked else self.root / unpacked]

    def _holds_data(self, folder: Path) -> bool:
        layout = self._torchvision_class()
        return all((folder / name).is_file() for name, _ in layout.train_list + layout.test_list)

    def _load(self, part: str) -> StoredImages:
        folder = self._find_folder()
        try:
            dataset = self._torchvision_class()(folder.parent, train=part == "train")
        except RuntimeError as error:
            raise ValueError(
                f"The files in {folder} fail their checksums. Delete them and fetch them again."
            ) from error
        images = torch.from_numpy(dataset.data).permute(0, 3, 1, 2).contiguous()
        return StoredImages(images, torch.tensor(dataset.targets), dataset.classes)


class CIFAR10DataModule(_CIFARDataModule):
    """Photographs of shape `(3, 32, 32)` in 10 classes."""

    num_classes = 10
    mean, std = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
    _torchvision_name = "CIFAR10"


class CIFAR100DataModule(_CIFARDataModule):
    """Photographs of shape `(3, 32, 32)` in 100 classes."""

    num_classes = 100
    mean, std = (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)
    _torchvision_name = "CIFAR100"
