"""What a checkpoint says about its module and its training data, in each version of the format."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch.utils.data import Subset

from lightning_robust.data._datasets import LabelledImages
from lightning_robust.data._images import ImageFiles, Size

CHECKPOINT_KEY = "lightning_robust"
_VERSION = 2
_OUR_PACKAGE = f"{__package__}."
_PROBES = 32
TRAINED_ON = "The data holds images that the model was trained on. Remove them."


class DataRecord(NamedTuple):
    """The data that a model was trained on.

    Attributes:
        source: The class of the data module or data set. It is compared, and never imported.
        classes: The class names, by label, if the data has any.
        global_seed: That of `seed_everything`, if it was called.
        settings: Those of one of our data modules.
        probes: For a few samples of its training set, the hashes of the name and of the content.
        held_out: The hashes of the names of those that were never trained on.
    """

    source: str
    classes: list[str] | None
    global_seed: int | None = None
    settings: dict[str, Any] | None = None
    probes: dict[int, int] | None = None
    held_out: list[int] | None = None

    @property
    def is_ours(self) -> bool:
        return self.settings is not None or self.source.startswith(_OUR_PACKAGE)

    def is_of(self, dataset: LabelledImages, names: Sequence[int]) -> bool:
        """Whether this is the training set, wherever it is now and whichever samples came or went."""
        return bool(self._probes_in(dataset, names))

    def was_trained_on(self, dataset: LabelledImages) -> bool:
        """Whether a sample of it is known to have been trained on."""
        return bool(self._probes_in(dataset, hashed_names(dataset)).difference(self.held_out or ()))

    def has_copies_in(self, dataset: LabelledImages) -> bool:
        """The same under any name, for which every sample has to be read."""
        held_out = set(self.held_out or ())
        trained = {content for name, content in (self.probes or {}).items() if name not in held_out}
        return bool(trained) and any(_hash(dataset.content(index)) in trained for index in range(len(dataset)))

    def _probes_in(self, dataset: LabelledImages, names: Sequence[int]) -> set[int]:
        probes = self.probes or {}
        return {name for at, name in enumerate(names) if name in probes and probes[name] == _hash(dataset.content(at))}

    def check_image_size(self, size: Size) -> None:
        if (trained := (self.settings or {}).get("image_size", size)) != size:
            raise ValueError(
                f"The model was trained with image_size={trained}, and this data has {size}. Give it "
                f"image_size={trained}. To measure at another size on purpose, load only the state_dict into a new "
                "module."
            )

    def check_loader(self, source: object, loader: object) -> None:
        """Refuses a loader whose classes or images do not fit."""
        self.check_classes(record_of_classes(source, loader))
        if isinstance(dataset := _whole_dataset(loader), ImageFiles):
            self.check_image_size(dataset.size)

    def doubts_about(self, dataset: object) -> list[str]:
        is_trained = isinstance(dataset, LabelledImages) and self.was_trained_on(dataset)
        return [TRAINED_ON] * is_trained

    def check_classes(self, now: "DataRecord") -> None:
        """Unrelated code may spell a class in another way, so there only a name with a new label is evidence."""
        if self.classes is None or now.classes is None:
            return
        spells_alike = self.source == now.source or (self.is_ours and now.is_ours)
        for label, name in enumerate(now.classes):
            trained = self.classes[label] if label < len(self.classes) else None
            if name != trained and (spells_alike or name in self.classes):
                raise ValueError(
                    f"Label {label} is {name!r} in this data, and was {'unused' if trained is None else repr(trained)} "
                    f"when the model was trained. Use data with the classes of training, in order: "
                    f"{listed(self.classes)}."
                )


def record_of(holder: object, classes: Sequence[str] | None, **own: Any) -> DataRecord:
    seed = os.environ.get("PL_GLOBAL_SEED")
    return DataRecord(_class_path(holder), list(classes) if classes else None, int(seed) if seed else None, **own)


def _class_path(value: object) -> str:
    kind = type(value)
    if kind.__module__.startswith(_OUR_PACKAGE):  # private files may move
        return _OUR_PACKAGE + kind.__name__
    return f"{kind.__module__}.{kind.__qualname__}"


def record_of_classes(source: object, loader: object) -> DataRecord:
    """For data that is not ours: the `classes` of the data module, or else of the loader's data set."""
    dataset = _whole_dataset(loader)
    if class_names_of(source) is None and class_names_of(dataset) and not getattr(dataset, "target_transform", None):
        return record_of(source if hasattr(source, "prepare_data") else dataset, class_names_of(dataset))
    return record_of(source, class_names_of(source))


def _whole_dataset(loader: object) -> Any:
    dataset = getattr(loader, "dataset", None)
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


def class_names_of(holder: object) -> list[str] | None:
    names = getattr(holder, "classes", None)
    if isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names):
        return [str(name) for name in names]
    return None


def listed(names: Sequence[str]) -> str:
    return ", ".join([*map(repr, names[:10]), *["..."] * (len(names) > 10)])


def hashed_names(dataset: LabelledImages) -> list[int]:
    """Hashes are short, and keep the names of files out of checkpoints."""
    return [_hash(dataset.name(index).encode(errors="surrogateescape")) for index in range(len(dataset))]


def probes_of(dataset: LabelledImages, names: Sequence[int]) -> dict[int, int]:
    chosen = sorted(range(len(names)), key=names.__getitem__)[:_PROBES]
    return {names[index]: _hash(dataset.content(index)) for index in chosen}


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "big")


def as_entry(module: str | None, record: DataRecord | None) -> dict[str, Any]:
    """Plain values under our key, for a checkpoint or for a data module's state in one."""
    return {CHECKPOINT_KEY: {"version": _VERSION, "module": module, "data": record and record._asdict()}}


def read_entry(holder: Mapping[str, Any]) -> dict[str, Any]:
    """What is under our key, in today's version."""
    entry = holder.get(CHECKPOINT_KEY, {"version": 1, "module": None})
    if entry.get("version") == 1:
        entry = {**entry, "version": 2, "data": None}
    if entry.get("version") != _VERSION:
        raise ValueError(
            f"The checkpoint has format version {entry.get('version')!r}, and this release reads up to version "
            f"{_VERSION}. Upgrade lightning_robust."
        )
    return entry


def read_record(checkpoint: Mapping[str, Any]) -> DataRecord | None:
    """Our modules write it at the top. Our data modules write it in their state, whatever the module."""
    states = (state for state in checkpoint.values() if isinstance(state, Mapping) and CHECKPOINT_KEY in state)
    records = (read_entry(holder)["data"] for holder in (checkpoint, *states))
    return next((DataRecord(**record) for record in records if record is not None), None)
