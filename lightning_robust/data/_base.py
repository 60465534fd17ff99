"""What the data modules share: the validation split, augmentation and the loaders."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sized
from typing import Any, cast

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset

from lightning_robust._errors import check_count, check_number, import_extra

Sample = tuple[Tensor, int]


class ImageDataModule(LightningDataModule, ABC):
    """A labelled image set.

    Args:
        batch_size: For each device.
        val_fraction: The share of the training set that is held out for validation.
        augment: Shift training images by up to an eighth of their size, and mirror them unless they are digits.
        num_workers: Loader processes for each device.
        seed: Fixes the split, and with the epoch the order of the training samples.

    Attributes:
        num_classes: The number of classes.
        in_channels: The channels of an image.
        mean: With `std`, the statistics to give the model. Batches are not normalised.
    """

    num_classes: int
    in_channels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    _may_mirror = True

    def __init__(
        self,
        *,
        batch_size: int = 128,
        val_fraction: float = 0.1,
        augment: bool = False,
        num_workers: int = 0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.batch_size = check_count("batch_size", batch_size)
        self.val_fraction = check_number("val_fraction", val_fraction, at_most=1, positive=True)
        self.augment = augment
        self.num_workers = check_count("num_workers", num_workers, at_least=0)
        self.seed = check_count("seed", seed, at_least=0)
        self._splits: dict[str, Dataset[Sample]] = {}

    @abstractmethod
    def _load(self, train: bool) -> Dataset[Sample]:
        """The whole training set, or the test set."""

    def train_dataloader(self) -> DataLoader[Sample]:
        dataset = self._split("train")
        share = getattr(self.trainer, "distributed_sampler_kwargs", None) or {"num_replicas": 1, "rank": 0}
        # The order follows from the seed and the epoch, on one device too, so a resumed run sees the same batches.
        sampler = _EpochSampler(dataset, **share, seed=self.seed)
        sampler.set_epoch(0 if self.trainer is None else self.trainer.current_epoch)
        return self._loader(dataset, sampler=sampler)

    def val_dataloader(self) -> DataLoader[Sample]:
        return self._loader(self._split("val"))

    def test_dataloader(self) -> DataLoader[Sample]:
        return self._loader(self._split("test"))

    def _loader(self, dataset: Dataset[Sample], **settings: Any) -> DataLoader[Sample]:
        return DataLoader(dataset, self.batch_size, num_workers=self.num_workers, **settings)

    def _split(self, name: str) -> Dataset[Sample]:
        if name not in self._splits:
            self._splits |= {"test": self._load(train=False)} if name == "test" else self._split_training_set()
        return self._splits[name]

    def _split_training_set(self) -> dict[str, Dataset[Sample]]:
        whole = self._load(train=True)
        size = len(cast(Sized, whole))
        held_out = max(1, round(self.val_fraction * size))
        if held_out >= size:
            raise ValueError(f"val_fraction={self.val_fraction} leaves none of {size} samples to train on. Lower it.")
        order = torch.randperm(size, generator=torch.Generator().manual_seed(self.seed)).tolist()
        train: Dataset[Sample] = Subset(whole, order[held_out:])
        if self.augment:
            train = _Transformed(train, self._augmentation(whole[0][0].shape[-1]))
        return {"train": train, "val": Subset(whole, order[:held_out])}

    def _augmentation(self, size: int) -> Callable[[Tensor], Tensor]:
        transforms = import_extra("torchvision.transforms", "vision")
        mirror = [transforms.RandomHorizontalFlip()] if self._may_mirror else []
        return transforms.Compose([transforms.RandomCrop(size, padding=size // 8), *mirror])


class StoredImages(Dataset[Sample]):
    """`(N, C, H, W)` bytes in memory, served as floats in [0, 1]."""

    def __init__(self, images: Tensor, labels: Tensor, white: int = 255) -> None:
        self._images, self._labels, self._white = images, labels.tolist(), white

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> Sample:
        return self._images[index] / self._white, self._labels[index]


class _Transformed(Dataset[Sample]):
    def __init__(self, dataset: Dataset[Sample], transform: Callable[[Tensor], Tensor]) -> None:
        self._dataset, self._transform = dataset, transform

    def __len__(self) -> int:
        return len(cast(Sized, self._dataset))

    def __getitem__(self, index: int) -> Sample:
        image, label = self._dataset[index]
        return self._transform(image), label


class _EpochSampler(DistributedSampler[int]):
    """Moves on to the next epoch by itself, for loops that never call `set_epoch`."""

    def __iter__(self) -> Any:
        yield from super().__iter__()
        self.epoch += 1
