"""Telling splits from classes in a folder that someone else arranged, which training never has to do."""

import re
from collections import Counter
from pathlib import Path

from lightning_robust.data._folder import folders_of_parts, named_parts, subfolders
from lightning_robust.data._record import listed

# In the order in which they are offered for an audit.
_SPLIT_WORDS = ("test(ing)?", "val(id|idation)?|eval(uation)?|dev|holdout", "train(ing)?(val)?")
_MOST_SPLITS = 10  # among more folders, "train" is a vehicle


def audited_parts(root: Path) -> dict[str, Path]:
    """As for training, but a `val/` or `test/` of class folders is a split without a `train/` too."""
    if not (names := subfolders(root)):
        return {"train": root}
    if (parts := folders_of_parts(root)) != {"train": root}:
        return parts
    inside = {name: set(subfolders(root / name)) for name in names}
    held_out = named_parts(root, [name for name in names if inside[name]])
    classes = {name for folder in held_out.values() for name in subfolders(folder)}
    # Beside folders with other subfolders, it may be a class whose images lie deeper.
    others = (inside[name] for name in names if _rank(name) is None and not name.lower().startswith(("annot", "label")))
    return held_out if held_out and all(not own or own & classes for own in others) else parts


def sign_of_splits(folder: Path) -> str | None:
    """Why the folders in it may be splits and not classes, and what to audit then."""
    names = subfolders(folder)
    inside = {name: set(subfolders(folder / name)) - {"images"} for name in names}  # Tiny ImageNet's classes have that
    counts = Counter(name for own in inside.values() for name in own)
    shared = sorted(name for name, count in counts.items() if count > 1)
    by_name = [name for name in names if _rank(name) is not None and (inside[name] or len(names) <= _MOST_SPLITS)]
    if not shared and not by_name:
        return None
    reason = f"several hold folders of the same names ({listed(shared)})" if shared else "of their names"
    best = min(by_name, key=lambda name: _rank(name) or 0) if by_name else next(filter(inside.get, names))
    return (
        f"The folders in {folder} look like splits and not like classes, because {reason}: {listed(names)}. To audit "
        f"one of them, give --data {folder / best}."
    )


def held_out_beside(training: Path) -> Path | None:
    """A split under a name of its own, such as `test_set/`."""
    names = [name for name in subfolders(training.parent) if _rank(name) in (0, 1)]
    return training.parent / min(names, key=lambda name: _rank(name) or 0) if names else None


def _rank(name: str) -> int | None:
    """Which of `_SPLIT_WORDS` it holds, as `seg_test`, `TestSet` and `test1` do."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    patterns = (f"({pattern})(s|set|data|images)?" for pattern in _SPLIT_WORDS)
    return next((rank for rank, known in enumerate(patterns) if any(re.fullmatch(known, word) for word in words)), None)
