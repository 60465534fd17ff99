"""Images in one folder for each class."""

from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from lightning_robust._errors import check_count, import_extra
from lightning_robust.data._base import ImageDataModule, Sample


class ImageFolderDataModule(ImageDataModule):
    """RGB images in `root/train/CLASS/`, with a test set in `root/test/` or else `root/val/`.

    Without `root/train/`, the class folders are in `root` itself and there is no test set.

    Args:
        root: The folder.
        image_size: The shorter side is scaled to this, and the centre square is kept.
        settings: `batch_size`, `val_fraction`, `augment`, `num_workers` and `seed`.

    Attributes:
        classes: The folder names, sorted. A label is a position in this list.
        mean: With `std`, ImageNet's statistics.
    """

    in_channels = 3
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

    def __init__(self, root: str | Path, *, image_size: int = 224, **settings: Any) -> None:
        super().__init__(**settings)
        self.root = Path(root).expanduser()
        self.image_size = check_count("image_size", image_size)
        self._train_folder = self.root / "train" if (self.root / "train").is_dir() else self.root
        self.classes = _class_folders(self._train_folder)
        self.num_classes = len(self.classes)

    def _load(self, train: bool) -> Dataset[Sample]:
        folder = self._train_folder if train else self._test_folder()
        present = _class_folders(folder)
        if unknown := sorted(set(present) - set(self.classes)):
            raise ValueError(f"{folder} has classes that {self._train_folder} lacks: {unknown}. Rename or remove them.")
        vision = import_extra("torchvision", "vision")
        steps = vision.transforms
        transform = steps.Compose([steps.Resize(self.image_size), steps.CenterCrop(self.image_size), steps.ToTensor()])
        dataset = vision.datasets.ImageFolder(folder, transform, allow_empty=True)
        # torchvision numbers each folder's classes on its own, which shifts the labels of a test set that lacks one.
        labels = {index: self.classes.index(name) for name, index in dataset.class_to_idx.items() if name in present}
        dataset.samples = [
            (path, labels[index]) for path, index in dataset.samples if index in labels and not _is_hidden(Path(path))
        ]
        if not dataset.samples:
            raise FileNotFoundError(f"Found no images in the class folders of {folder}.")
        return dataset

    def _test_folder(self) -> Path:
        for name in ("test", "val"):
            if self._train_folder != self.root and (self.root / name).is_dir():
                return self.root / name
        raise FileNotFoundError(
            f"There is no test set. Put the class folders in {self.root}/train and {self.root}/test."
        )


def _class_folders(folder: Path) -> list[str]:
    names = sorted(path.name for path in folder.glob("*") if path.is_dir() and not _is_hidden(path))
    if not names:
        raise FileNotFoundError(f"Found no class folders in {folder}. Expected images such as {folder}/cat/1.png.")
    return names


def _is_hidden(path: Path) -> bool:
    """What notebooks and archivers leave behind."""
    return path.name.startswith(".") or path.name == "__MACOSX"
