"""Which of a model's classes each class folder stands for."""

import difflib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from lightning_robust.data._imagenet import ID, NUM_CLASSES, imagenet_classes
from lightning_robust.data._record import listed

_MOST_LINES = 20
_FILE = "give --class-map a YAML file with a line 'FOLDER: CLASS' for each, where CLASS is a name or a number"


class ModelClasses(NamedTuple):
    """What is known of a model's outputs.

    Attributes:
        outputs: How many there are.
        names: By label. A name may list synonyms, with commas between them.
        ids: Further names, by label, such as WordNet ids.
        are_folders: Whether the names are those of the folders that it was trained on.
        may_differ: Whether unrelated code gave the names, so that folders may spell them in another way.
        order: `"sorted"` or `"numeric"`, if the user says that its labels are the folders in that order.
    """

    outputs: int | None = None
    names: Sequence[str] | None = None
    ids: Sequence[str] | None = None
    are_folders: bool = False
    may_differ: bool = False
    order: str | None = None


class Matching(NamedTuple):
    """The label of each folder, the names of all classes if they have any, and a sentence on how they were matched.

    `is_guessed` says that only their order or their numbers matched them, which any folders would have.
    """

    labels: dict[str, int]
    names: list[str] | None
    method: str
    is_guessed: bool = False


def match_folders(
    folders: Sequence[str], model: ModelClasses, class_map: Mapping[str, str], in_training: Sequence[str] | None
) -> Matching:
    """`in_training` are the class folders of the training split, or else of the test split, if there are splits."""
    targets, order = _targets(folders, class_map), list(in_training or folders)
    by_map = "by the class map, or else " if class_map else ""
    method = f"Folders were matched to the model's classes {by_map}by name, id or number."
    # Numbers need no order where some classes have no folder.
    if model.order and not (model.order == "numeric" and are_numbers(order) and (model.outputs or 0) > len(order)):
        return _in_given_order(folders, order, model)
    if model.names is None and not class_map and model.outputs in (None, len(order)):
        _check_order(folders, order, is_of_training=in_training is not None)
        return _in_sorted_order(order, order)
    if model.names is None and model.outputs == NUM_CLASSES and not are_numbers(targets):
        model = model._replace(names=list(imagenet_classes(NUM_CLASSES).values()))
        method += f" Its {NUM_CLASSES} classes are taken to be ImageNet's."
    index, names = _Index(model), None if model.names is None else list(model.names)
    if model.may_differ and in_training and not class_map and index.allows_order(order) and set(folders) <= set(order):
        return _in_sorted_order(order, names)
    wanted, all_wanted = dict(zip(folders, targets, strict=True)), set(targets)
    found = {folder: index.find(name, all_wanted) for folder, name in wanted.items()}
    _check_used(class_map, folders)
    if failed := [folder for folder in folders if len(found[folder]) != 1]:
        raise ValueError(_refusal(failed, wanted, found, index))
    is_guessed = not class_map and are_numbers(folders) and not set(folders) <= set(names or ())
    return Matching({folder: label for folder, (label,) in found.items()}, names, method, is_guessed)


def check_new_names(model: ModelClasses, given: Sequence[str]) -> None:
    """They only rename the labels, so a class would be shown under another's name."""
    if moved := _Index(model).first_moved(given):
        raise ValueError(
            f"--class-names gives {moved}. The names only rename its outputs, so keep to its order, or leave them out: "
            f"{listed(model.names or ())}."
        )


def _targets(folders: Sequence[str], class_map: Mapping[str, str]) -> list[str]:
    loosely = {_key(folder): name for folder, name in class_map.items() if folder not in folders}
    return [class_map.get(folder, loosely.get(_key(folder), folder)) for folder in folders]


def _check_used(class_map: Mapping[str, str], folders: Sequence[str]) -> None:
    """One file may serve several folders. But a mistyped line must not leave its folder to be matched by name."""
    present, mapped = set(map(_key, folders)), set(map(_key, class_map))
    if (unused := [name for name in class_map if _key(name) not in present]) and present - mapped:
        raise ValueError(
            f"The class map names folders that are not there: {listed(unused)}. Correct or remove those lines. The "
            f"folders that it lacks are {listed([folder for folder in folders if _key(folder) not in mapped])}."
        )


def _check_order(folders: Sequence[str], order: list[str], is_of_training: bool) -> None:
    if unknown := sorted(set(folders) - set(order)):
        raise ValueError(f"The training split lacks the classes {unknown}. Name each as one of {listed(order)}.")
    if not is_of_training and has_two_orders(order):
        raise ValueError(
            "The model's classes have no names, so the folders may be its labels by their numbers, or in sorted order "
            f"({listed(order)}) as ImageFolder numbers them. Give --class-order numeric or --class-order sorted, or "
            "give --class-names the folders in the order of its labels."
        )


def has_two_orders(folders: Sequence[str]) -> bool:
    """As 0, 1, 10, 2 have."""
    return are_numbers(folders) and list(folders) != _by_number(folders)


def _by_number(folders: Sequence[str]) -> list[str]:
    return sorted(folders, key=lambda name: int(_key(name)))


def _in_given_order(folders: Sequence[str], order: list[str], model: ModelClasses) -> Matching:
    _check_order(folders, order, is_of_training=True)
    fix = "Leave it out, or give --class-map in its place."
    if model.order == "numeric" and not are_numbers(order):
        raise ValueError(f"--class-order numeric needs folders that are called by numbers, not {listed(order)}. {fix}")
    if model.outputs not in (None, len(order)):
        raise ValueError(f"--class-order needs a folder for each of {model.outputs} classes, not {len(order)}. {fix}")
    order = _by_number(order) if model.order == "numeric" else order
    if moved := _Index(model).first_moved(order):
        raise ValueError(f"--class-order {model.order} gives {moved}. {fix}")
    method = f"The folders are the model's labels in {model.order} order: {listed(order)}."
    return Matching({name: label for label, name in enumerate(order)}, list(model.names or order), method)


def _in_sorted_order(order: list[str], names: list[str] | None) -> Matching:
    """As an image folder is read for training."""
    method = (
        f"The model does not name the folders, so they are taken to be its labels in sorted order: {listed(order)}."
    )
    return Matching({name: label for label, name in enumerate(order)}, names, method, is_guessed=True)


def are_numbers(names: Sequence[str]) -> bool:
    return all(_key(name).isdecimal() for name in names)


def _key(name: str) -> str:
    """Without what differs between ways to write a name. macOS stores accents apart from their letters."""
    plain = re.sub("['\u2019]", "", unicodedata.normalize("NFKC", name).casefold())
    if (digits := plain.strip()).isdecimal():
        return str(int(digits))
    return plain if re.fullmatch(r"-\d+", plain) else re.sub(r"[\s_,-]+", " ", plain).strip()


class _Index:
    def __init__(self, model: ModelClasses) -> None:
        self.model, self._names = model, list(model.names or ())
        self._labels: dict[str, set[int]] = defaultdict(set)
        for label, name in enumerate(self._names):
            for spelling in (name, *name.split(","), *([model.ids[label]] if model.ids else ())):
                self._labels[_key(spelling)].add(label)
        # Among classes called 1, 2 and 3, a folder called 0 is a mistake, and not the first of them.
        self._takes_numbers = all(labels == {int(key)} for key, labels in self._labels.items() if key.isdecimal())

    def find(self, name: str, all_wanted: set[str]) -> list[int]:
        """Every label that it may stand for."""
        if labels := sorted(self._labels.get(_key(name), ())):
            exact = [label for label in labels if self._names[label] == name]
            rivals_are_taken = all(self._names[label] in all_wanted for label in labels)
            return exact if exact and (self.model.are_folders or rivals_are_taken) else labels
        if wordnet := ID.match(name):
            return sorted(self._labels.get(key := wordnet[0].lower(), ())) or self._imagenet_labels.get(key, [])
        number = _key(name)
        is_number = number.isdecimal() and self._takes_numbers
        return [int(number)] if is_number and (self.model.outputs is None or int(number) < self.model.outputs) else []

    def allows_order(self, order: list[str]) -> bool:
        """Whether these are all the classes, some of them under other names, and none that has its name has moved."""
        are_all_named = all(self._labels.get(_key(name)) for name in order)
        return len(order) == self.model.outputs and not are_all_named and not self.first_moved(order)

    def first_moved(self, names: Sequence[str]) -> str | None:
        """In words, the first of these that the model has at another label."""
        for label, name in enumerate(names):
            if (own := self._labels.get(_key(name))) and label not in own:
                return f"label {label} the name {name!r}, which the model has for label {min(own)}"
        return None

    @cached_property
    def _imagenet_labels(self) -> dict[str, list[int]]:
        """An id gives its position in ImageNet, if the model has that class there."""
        spare = int(len(self._names) == NUM_CLASSES + 1)  # for the background, which comes first or last
        classes = imagenet_classes(len(self._names) - spare)
        found = {
            key: [
                label
                for label in range(position, position + spare + 1)
                if any(label in self._labels.get(_key(synonym), ()) for synonym in name.split(","))
            ]
            for position, (key, name) in enumerate(classes.items())
        }
        # Neighbours may share a name, as the two of "maillot" do, so all take the shift that most have.
        shifts = Counter(label - position for position, labels in enumerate(found.values()) for label in labels)
        shift = max(shifts, key=shifts.__getitem__, default=0)
        return {key: [at + shift] for at, (key, labels) in enumerate(found.items()) if at + shift in labels}

    def near(self, name: str) -> list[int]:
        key = _key(name)
        with_word = [other for other in self._labels if f" {key} " in f" {other} "]
        close = difflib.get_close_matches(key, self._labels, cutoff=0.8) + sorted(with_word, key=len)
        close = close or difflib.get_close_matches(key, self._labels)
        return list(dict.fromkeys(label for other in close for label in sorted(self._labels[other])))[:4]

    def written(self, labels: Sequence[int]) -> str:
        return " or ".join(f"{self._names[label]!r} ({label})" for label in labels)


def _refusal(failed: list[str], wanted: dict[str, str], found: dict[str, list[int]], index: _Index) -> str:
    model, lines = index.model, []
    for folder in failed[:_MOST_LINES] if model.names else ():
        name = repr(folder) if wanted[folder] == folder else f"{wanted[folder]!r}, which is given for {folder!r},"
        if found[folder]:
            lines.append(f"{name} may be {index.written(found[folder])}.")
        elif near := index.near(wanted[folder]):
            lines.append(f"{name} is near {index.written(near)}.")
    has = f"{model.outputs} classes" if model.outputs else "classes"
    short = [name.partition(",")[0] for name in model.names or ()]
    known = f"include {listed(short[:10])}" if short else "have no names, which --class-names can give"
    more = f" and {len(failed) - _MOST_LINES} more" if len(failed) > _MOST_LINES else ""
    first = f"These folders do not match one of the model's classes: {failed[:_MOST_LINES]}{more}."
    return " ".join([first, *lines, f"Its {has}, numbered from 0, {known}. Rename the folders, or {_FILE}."])
