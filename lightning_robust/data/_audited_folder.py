"""An image folder as the data of an audit: in any layout, with the labels and the preprocessing of its model."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from lightning_robust.data._audit_layout import audited_parts, held_out_beside, sign_of_splits
from lightning_robust.data._class_matching import ModelClasses, are_numbers, has_two_orders, match_folders
from lightning_robust.data._folder import ImageFolderDataModule, names_a_training_split, subfolders
from lightning_robust.data._images import ImageFiles, Preprocess, Size, images_directly_in
from lightning_robust.data._record import TRAINED_ON, DataRecord, hashed_names, listed

_BATCH_BYTES = 32_000_000
_IMAGE_SUFFIX = re.compile(
    r"\.(hei[cf]|hif|avif|webp|jp2|jx[lr]|exr|hdr|svg|dcm|dicom|nii"
    r"|raw|dng|cr[23w]|nef|nrw|arw|sr[2fw]|orf|rw[2l]|raf|pef|x3f|3fr|iiq)",
    re.IGNORECASE,
)


class AuditedFolder(ImageFolderDataModule):
    """Without splits, the whole folder is the test set. Every label is 0 until `match_classes` has been called.

    Attributes:
        is_flat: Whether it has no test split.
        has_labels: Whether the audited images are in class folders.
    """

    def _find_folders(self) -> None:
        if not self.root.is_dir():
            raise FileNotFoundError(f"There is no folder {self.root}. Check the path.")
        self._folders = audited_parts(self.root)
        self.read_as(self.image_size, None)
        self._has_val_set, self.is_flat = "val" in self._folders, "test" not in self._folders
        self._labels: dict[str, int] | None = None
        self._held_out: set[int] | None = None
        self._audited = self._folders.get("test") or self._folders["train"]
        self._split_name, self.has_labels, self.classes = "test", True, []

    def choose_split(self, split: str, may_split_training_set: bool) -> None:
        """Finds the images to audit, and refuses a folder of which some would be left out."""
        if split == "val" and not self._has_val_set:
            is_named_val = not self.is_flat and self._audited.name.lower().startswith("val")
            if may_split_training_set and "train" in self._folders and subfolders(self._folders["train"]):
                self._audited, self._split_name = self._folders["train"], "train"
            elif is_named_val:
                self._folders["val"], self._has_val_set = self._audited, True
            else:
                raise ValueError(f"{self.root} has no val/ folder. Leave --split out, to audit {self._audited}.")
        if split == "val" and self._has_val_set:
            self._audited, self._split_name = self._folders["val"], "val"
        is_training_split = self.is_flat and self._audited != self.root and self._split_name == "test"
        knows_held_out = self._restored is not None and self._restored.probes
        if is_training_split and not knows_held_out and (other := held_out_beside(self._audited)):
            raise ValueError(
                f"{self.root} has no test/ or val/, and {self._audited} is for training. Give --data {other}."
            )
        if loose := images_directly_in(self._audited):
            if len(self._files(self._audited, {"": 0})) > len(loose):
                raise ValueError(
                    f"{self._audited} has images both in class folders and beside them: {listed(loose)}. Move those "
                    "into their class folders or away. For images without labels, give a folder without subfolders."
                )
            self.has_labels = False
        elif not subfolders(self._audited):
            self._files(self._audited, {"": 0})  # which says that there are none

    def shared_size(self, at_most: int) -> Size | None:
        return self._load(self._split_name).shared_size(at_most)

    def read_as(self, size: Size, preprocess: Preprocess | None) -> None:
        """`preprocess` takes the place of scaling and cropping to that size."""
        self._size, self._preprocess, self._sets = size, preprocess, {}

    def limit_batch_size(self, shape: Sequence[int]) -> None:
        channels, height, width = shape
        self.batch_size = max(1, min(self.batch_size, _BATCH_BYTES // (4 * channels * height * width)))

    def match_classes(self, model: ModelClasses, class_map: Mapping[str, str]) -> tuple[list[str] | None, str]:
        """Returns the names of the classes, and how the folders were matched to them."""
        folders = subfolders(self._audited)
        in_training = subfolders(self._folders["train"]) if "train" in self._folders else []
        in_training = in_training or ([] if has_two_orders(folders) else folders)
        splits = sign_of_splits(self._audited) if self.is_flat and self._audited == self.root else None
        try:
            matching = match_folders(folders, model, class_map, None if self.is_flat else in_training or None)
        except ValueError as error:
            raise ValueError(" ".join(filter(None, [splits, str(error), self._hint_at_val()]))) from None
        if splits and matching.is_guessed:
            raise ValueError(
                f"{splits} If they are classes, give --class-names them in the order of the model's labels."
            )
        self._labels, self.classes, self._sets = matching.labels, matching.names or [], {}
        return matching.names, matching.method

    def _hint_at_val(self) -> str | None:
        """A competition's test set has no labels, and may lie in one folder such as `unknown/`."""
        val = self._folders.get("val", self._audited)
        if len(subfolders(self._audited)) <= 1 < len(subfolders(val)):
            return f"To audit the labelled images in {val}, give --split val."
        return None

    def doubts_about_files(self) -> list[str]:
        """What the user meant to be audited, and is not."""
        images, doubts = self._all_files(), []
        paths = [Path(path) for path, _ in images.samples]
        filled = {path.relative_to(self._audited).parts[0] for path in paths}
        if self.has_labels and (empty := [name for name in subfolders(self._audited) if name not in filled]):
            doubts.append(
                f"These class folders in {self._audited} give no image, so the result says nothing of them: "
                f"{listed(empty)}. Put PNG or JPEG files there, or remove them."
            )
        read = {path.with_suffix("") for path in paths}  # a camera may save each picture in two formats
        others = (path for path in map(Path, images.other_files) if path.with_suffix("") not in read)
        if unread := [path for path in others if _IMAGE_SUFFIX.fullmatch(path.suffix)]:
            doubts.append(
                f"Images in a format that Pillow does not read are left out: {len(unread):,}, such as {unread[0]}. "
                "Convert them to PNG or JPEG, or move them away."
            )
        return doubts

    @property
    def names_its_classes(self) -> bool:
        """Folders called 0, 1 and so on may number other classes than the model's."""
        return not are_numbers(subfolders(self._audited))

    def leave_out_trained(self, record: DataRecord | None, training_paths: Sequence[Path]) -> list[str]:
        """Without a test split, keeps to the images that training held out. Returns doubts if there are none.

        Args:
            record: That of the checkpoint.
            training_paths: The folders that other settings of the training run name.
        """
        if self._split_name == "train":
            return []
        images = self._set(self._split_name)
        if not self.is_flat:
            return [] if record is None else record.doubts_about(images)
        if record is not None and record.probes:
            names = hashed_names(images)
            if record.is_of(images, names) and (held_out := set(names) & set(record.held_out or ())):
                self._held_out, self._sets = held_out, {}
                return []
            if record.has_copies_in(images):
                return [TRAINED_ON]
            is_of_folder = record.source == f"{__package__}.{ImageFolderDataModule.__name__}"
            training_paths = [Path(record.settings["root"])] if is_of_folder and record.settings else []
        if names_a_training_split(self._audited.resolve().name) or any(map(self._is_trained_in, training_paths)):
            return [
                f"The model may have been trained on the images in {self._audited}. Audit a folder of held-out images."
            ]
        return []

    def _is_trained_in(self, root: Path) -> bool:
        """Whether the audited folder is the training split of that one, or a class folder in it."""
        audited, root = self._audited.resolve(), root.resolve()
        trained = next((root / name for name in subfolders(root) if names_a_training_split(name)), root)
        return audited == trained or (not self.has_labels and audited.parent == trained != Path.cwd())

    def describe(self) -> str:
        """Which files are audited, and which are not."""
        images = self._set(self._split_name)
        assert isinstance(images, ImageFiles)
        if self._split_name == "train":
            return f"The validation share of the {len(images):,} images in {self._audited}."
        held_out = "" if self._held_out is None else " that were held out for validation when the model was trained"
        sentence = f"The {len(images):,} images in {self._audited}{held_out}."
        others = Counter(Path(path).suffix.lower() or "no suffix" for path in images.other_files)
        if others:
            counts = ", ".join(f"{count:,} with {suffix}" for suffix, count in others.most_common())
            sentence += f" Files that Pillow does not read as images are left out: {counts}."
        if self._audited != self.root and (beside := images_directly_in(self.root)):
            sentence += f" Those beside the splits are left out: {listed(beside)}."
        return " ".join(filter(None, [sentence, self._hint_at_val()]))

    def _keep_to(self, earlier: DataRecord | None, part: str) -> None:
        if earlier is not None:
            earlier.check_image_size(self.image_size)

    def _all_files(self) -> ImageFiles:
        folders = subfolders(self._audited) if self.has_labels else [""]
        labels = dict.fromkeys(folders, 0) if self._labels is None else self._labels
        return self._files(self._audited, {folder: labels[folder] for folder in folders})

    def _load(self, part: str) -> ImageFiles:
        images = self._all_files()
        if self._held_out is not None:
            pairs = zip(images.samples, hashed_names(images), strict=True)
            images.samples = [sample for sample, name in pairs if name in self._held_out]
        return images

    def _files(self, folder: Path, labels: Mapping[str, int]) -> ImageFiles:
        return ImageFiles(folder, self.classes, self._size, labels, self._preprocess)
