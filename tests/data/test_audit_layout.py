"""Which folders are splits, and which are classes."""

import re
from pathlib import Path

import pytest
from PIL import Image

from lightning_robust.data.internal import AuditedFolder, ModelClasses


def matched(folders, outputs=2, names=None, split="test"):
    for folder in folders.split():
        Path("k", folder).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2)).save(Path("k", folder, "0.png"))
    data = AuditedFolder("k")
    data.choose_split(split, may_split_training_set=True)
    data.match_classes(ModelClasses(outputs, names), {})
    return data


@pytest.mark.parametrize("beside", ["annotations", "annotations/masks", "training_set/cats", "unlabelled"])
def test_val_is_a_split_without_train(beside):
    data = matched(f"val/cats val/dogs {beside}")
    assert (data.classes, len(data.test_dataloader().dataset)) == (["cats", "dogs"], 2)


@pytest.mark.parametrize(
    ("folders", "advice"),
    [
        ("training_set/cats training_set/dogs test_set/cats test_set/dogs", "test_set"),
        ("train test1", "test1"),
        ("SegTrain SegTest", "SegTest"),
        ("train test annotations", "test"),
        ("a/cats a/dogs b/cats b/dogs", "a"),
        ("0/cats 1/cats", "0"),
        ("train/cats train/dogs test_set/cats test_set/dogs", "test_set"),
        ("control/patient1 test/patient2 test/patient3", "test"),
    ],
)
def test_splits_of_other_names_are_never_classes(folders, advice):
    with pytest.raises(ValueError, match=re.escape(f"ive --data {Path('k', advice)}.")):
        matched(folders)


@pytest.mark.parametrize(
    ("folders", "names"),
    [
        ("bullet_train test_tube", ["bullet train", "test tube"]),
        ("cats/day dogs/day", ["cats", "dogs"]),
        ("cats/images dogs/images", None),
        ("contest oval", None),
    ],
)
def test_classes_may_look_a_little_like_splits(folders, names):
    assert [label for _, label in matched(folders, names=names).test_dataloader().dataset] == [0, 1]


def test_numbers_in_a_lone_test_folder_are_not_sorted_unasked():
    folders = " ".join(f"test/{number}" for number in range(12))
    with pytest.raises(ValueError, match="--class-order numeric"):
        matched(folders, 12)
    images = matched(folders, 12, list("abcdefghijkl")).test_dataloader().dataset
    assert all(Path(path).parent.name == str(label) for path, label in images.samples)


def test_a_test_set_without_labels_points_to_val():
    with pytest.raises(ValueError, match="--split val"):
        matched("test/unknown val/cats val/dogs")
    assert matched("", split="val").classes == ["cats", "dogs"]


def test_a_class_without_images_and_unread_images_are_doubts():
    Path("k/birds").mkdir(parents=True)
    data = matched("cats dogs", 3)
    Path("k/cats/notes.txt").touch()
    (doubt,) = data.doubts_about_files()
    assert "'birds'" in doubt
    Path("k/birds/1.CR2").touch()
    assert ["1.CR2" in doubt for doubt in data.doubts_about_files()] == [False, True]
