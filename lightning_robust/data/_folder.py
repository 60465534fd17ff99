"""Images in one folder for each class."""

from pathlib import Path
from typing import Any

from lightning_robust.core.errors import check_count, warn
from lightning_robust.data._base import ImageDataModule
from lightning_robust.data._images import ImageFiles, images_directly_in, is_hidden
from lightning_robust.data._record import DataRecord, listed

_PARTS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_PARTS |= dict.fromkeys(("val", "valid", "validation"), "val")


class ImageFolderDataModule(ImageDataModule):
    """RGB images in `root/train/CLASS/`, `root/val/CLASS/` and `root/test/CLASS/`, with those names in any case.

    With only one of `val/` and `test/`, that is the test set, and validation uses a split of the training set. With
    the class folders in `root` itself, there is no test set.

    Args:
        root: The folder.
        image_size: The shorter side is scaled to this, and the centre square is kept.
        settings: `batch_size`, `val_fraction`, `augment`, `num_workers` and `seed`.

    Attributes:
        classes: The folder names, sorted, or the classes of the model being measured. A label is a position in them.
        mean: With `std`, ImageNet's statistics.
    """

    in_channels = 3
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

    def __init__(self, root: str | Path, *, image_size: int = 224, **settings: Any) -> None:
        super().__init__(**settings)
        self.root = Path(root).expanduser()
        self.image_size = check_count("image_size", image_size)
        self._find_folders()

    def _find_folders(self) -> None:
        self._folders = folders_of_parts(self.root)
        self._has_val_set = "val" in self._folders
        first = self._folders.get("train") or self._folders["test"]
        self.classes, self._owner_of_classes = _class_folders(first), str(first)
        self.num_classes = len(self.classes)

    def _image_size(self) -> int:
        return self.image_size

    def _load(self, part: str) -> ImageFiles:
        if part not in self._folders:
            whole = f" To audit it as it is, run: lightning-robust audit MODEL --data {self.root}" * (part == "test")
            raise FileNotFoundError(
                f"There is no {part} set. Put the class folders in {self.root}/train and {self.root}/test.{whole}"
            )
        folder = self._folders[part]
        if unknown := sorted(set(_class_folders(folder)) - set(self.classes)):
            raise ValueError(
                f"{folder} has classes that {self._owner_of_classes} lacks: {unknown}. Remove them, or give each its "
                f"name from {listed(self.classes)}."
            )
        if loose := images_directly_in(folder):
            warn(f"{folder} has images outside its class folders, which are left out: {listed(loose)}.")
        return ImageFiles(folder, self.classes, self.image_size)

    def _keep_to(self, earlier: DataRecord | None, part: str) -> None:
        if earlier is None:
            return
        earlier.check_image_size(self.image_size)
        is_comparable = earlier.is_ours or set(self.classes) & set(earlier.classes or ())
        if earlier.classes and earlier.classes != self.classes and is_comparable:
            # Labels follow the names, so that a class that is missing here does not shift the others.
            self.classes, self.num_classes = list(earlier.classes), len(earlier.classes)
            self._owner_of_classes = "the model's training data"
            self._sets, self._names, self._indices = {}, [], None

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "root": str(self.root)}


def folders_of_parts(root: Path) -> dict[str, Path]:
    names = _class_folders(root)
    found = _by_part(names)
    # A class may be called "train" too, and then holds images.
    if sum(map(len, found.values())) < len(names) and not any(subfolders(root / name) for name in found["train"]):
        return {"train": root}
    return named_parts(root, names)


def _by_part(names: list[str]) -> dict[str, list[str]]:
    return {part: [name for name in names if _PARTS.get(name.lower()) == part] for part in ("train", "val", "test")}


def named_parts(root: Path, names: list[str]) -> dict[str, Path]:
    """Those of these folders in `root` that have a split's name."""
    found = _by_part(names)
    for rivals in found.values():
        if len(rivals) > 1:
            raise ValueError(f"{root} has both {rivals[0]}/ and {rivals[1]}/. Merge them, or move one away.")
    folders = {part: root / rivals[0] for part, rivals in found.items() if rivals}
    if "val" in folders and "test" not in folders:
        folders["test"] = folders.pop("val")
    return folders


def names_a_training_split(name: str) -> bool:
    return _PARTS.get(name.lower()) == "train"


def _class_folders(folder: Path) -> list[str]:
    if not (names := subfolders(folder)):
        raise FileNotFoundError(f"Found no class folders in {folder}. Expected images such as {folder}/cat/1.png.")
    return names


def subfolders(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("*") if path.is_dir() and not is_hidden(path.name))
