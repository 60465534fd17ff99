"""The data sets behind the data modules."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.utils.data import Dataset, Subset

Sample = tuple[Tensor, int]

DIGITS = tuple("0123456789")


class LabelledImages(Dataset[Sample], ABC):
    """A data set whose samples can be recognised in a later run."""

    classes: list[str]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """It stays the same when other samples come or go. Another data set may use it too."""

    @abstractmethod
    def content(self, index: int) -> bytes: ...


class StoredImages(LabelledImages):
    """`(N, C, H, W)` bytes in memory, served as floats in [0, 1]."""

    def __init__(self, images: Tensor, labels: Tensor, classes: Sequence[str], white: int = 255) -> None:
        self._images, self._labels, self.classes, self._white = images, labels.tolist(), list(classes), white

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> Sample:
        return self._images[index] / self._white, self._labels[index]

    def name(self, index: int) -> str:
        return str(index)

    def content(self, index: int) -> bytes:
        return self._images[index].numpy().tobytes()


class Transformed(Dataset[Sample]):
    def __init__(self, dataset: Subset[Sample], transform: Callable[[Tensor], Tensor]) -> None:
        self._dataset, self._transform = dataset, transform

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Sample:
        image, label = self._dataset[index]
        return self._transform(image), label
