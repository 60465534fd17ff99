"""`audit --data FOLDER` in each layout, for checkpoints and for the user's classes."""

import argparse
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from PIL import Image
from torch import nn

from lightning_robust.audit import Report
from lightning_robust.cli import main
from lightning_robust.cli._yaml import read_class_map
from lightning_robust.data import DigitsDataModule, ImageFolderDataModule
from lightning_robust.modules import StandardCNN
from tests.cli.test_cli import QUIET
from tests.cli.test_recorded_data import BRIEF, COLOURS, ByColour, Ours, Theirs, colours, fit, write_colours
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning", "ignore:Be aware that when")

HERE = "tests.cli.test_recorded_data"
PLAIN = ["plain.pt", f"--model={HERE}.ByColour", "--data.image_size=8"]
OURS = ["run.ckpt", f"--model={HERE}.Ours"]


@pytest.fixture(autouse=True)
def _plain_weights(_isolated):
    torch.save(ByColour().state_dict(), "plain.pt")


def audited(*args):
    assert main(["audit", *BRIEF, *args]) == 0
    return Report.load("audit").to_dict()


def refusal(capsys, *args):
    assert main(["audit", *BRIEF, *args]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


def loader_of(*args):
    """What the command would audit, without the time that an audit takes."""
    seen = []

    def stop(model, loader, **settings):
        seen.append((loader.loader, settings | {"labels": loader.labels}))
        raise KeyboardInterrupt

    with mock.patch("lightning_robust.cli._audit.audit", stop):
        assert main(["audit", *BRIEF, *args]) == 130
    return seen[0]


def names_and_labels(loader):
    return {loader.dataset.name(index): loader.dataset[index][1] for index in range(len(loader.dataset))}


@pytest.mark.parametrize(
    ("folder", "data"),
    [
        ("photos", ["--data", "photos/"]),
        ("photos", ["--data=ImageFolderDataModule", "--data.root=photos"]),
        ("photos", ["--data.root=photos"]),
        ("photos/test", ["--data", "photos"]),
        ("photos/Val", ["--data", "photos"]),
        ("2026/12", ["--data", "2026/12"]),
        ("2026", ["-c", "{data: 2026}"]),
    ],
)
def test_each_layout_gives_all_its_images(folder, data):
    write_colours(folder, 1)
    loader, settings = loader_of(*data, *PLAIN)
    assert names_and_labels(loader) == {f"{name}/0.png": label for name, label in COLOURS.items()}
    assert settings["labels"] == "named"
    assert (settings["class_names"], settings["caveats"]) == (list(COLOURS), [])


def test_only_images_give_an_audit_of_stability(capsys):
    write_colours(".", 2, ["red"])
    Path("red/labels").mkdir()
    Path("red/labels/0.txt").write_text("no image")
    Path("red/0.HEIC").write_text("the same picture, and not for Pillow")
    report = audited(*PLAIN, "--data=red", "--fail-under=1")
    assert (report["labels"], [sample["label"] for sample in report["samples"]]) == ("predicted", [2, 2])
    printed = capsys.readouterr().out
    assert "1 with .heic" in printed
    assert "--fail-under tests stability" in printed
    assert main(["audit", *BRIEF, *PLAIN, "--data=red", "--fail-under=1", "--eps=0.9"]) == 1
    assert "Stability 0 is below 1" in capsys.readouterr().err


def test_numbers_and_a_class_map():
    write_colours("photos", 1, ["green", "red"])
    Path("photos/red").rename("photos/2")
    Path("map.yaml").write_text("green: 1")
    loader, _ = loader_of(*PLAIN, "--data=photos", "--class-map=map.yaml")
    assert names_and_labels(loader) == {"green/0.png": 1, "2/0.png": 2}
    loader, _ = loader_of(*PLAIN, "--data=photos", "--class-names=[Blue, Green, Red]")
    assert names_and_labels(loader) == {"green/0.png": 1, "2/0.png": 2}


@pytest.mark.slow
def test_a_module_that_has_only_steps_shows_its_number_of_classes():
    torch.save(Theirs().state_dict(), "steps.pt")
    write_colours("photos", 1, ["2"])
    loader, _ = loader_of("steps.pt", f"--model={HERE}.Theirs", "--data=photos")
    assert names_and_labels(loader) == {"2/0.png": 2}


def test_a_class_map_is_text_as_it_was_written():
    Path("map.yaml").write_text("# mine\r\nno: yes\r\n007: 010\r\ncats/: tabby, tabby cat\r\nnull: 1/2", "utf-16")
    assert read_class_map(Path("map.yaml")) == {"no": "yes", "007": "010", "cats": "tabby, tabby cat", "null": "1/2"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("cat,tabby", "no class map"),
        ("a: b\na: c", "line 2.*twice"),
        ("a: b\nc:", "line 2"),
        ("a: [b, c]", "one class"),
    ],
)
def test_a_mistake_in_a_class_map_is_named(content, message):
    Path("map.yaml").write_text(content)
    with pytest.raises(ValueError, match=message):
        read_class_map(Path("map.yaml"))


def test_mistakes_in_the_folder_give_one_clear_line(capsys):
    write_colours("photos", 1, ["green", "red"])
    Path("empty").mkdir()
    assert "There is no folder fotos" in refusal(capsys, *PLAIN, "--data=fotos/")
    assert "no folder of that name" in refusal(capsys, *PLAIN, "--data=fotos")
    assert "Found no images in empty" in refusal(capsys, *PLAIN, "--data=empty")
    assert "Its 3 classes, numbered from 0, have no names" in refusal(capsys, *PLAIN, "--data=photos")
    assert "no val/ folder" in refusal(capsys, *PLAIN, "--data=photos/red", "--split=val")
    shutil.copy("photos/red/0.png", "photos/stray.png")
    assert "beside them: 'stray.png'" in refusal(capsys, *PLAIN, "--data=photos")


def test_a_folder_that_was_trained_on_gives_only_its_held_out_images():
    write_colours("colours", 10)
    seen = fit(Ours(), colours()).model.seen
    shutil.copytree("colours", "copied")
    for data in ([], ["--data=copied", "--data.seed=5"]):
        loader, settings = loader_of(*OURS, *data)
        images = {image.numpy().tobytes() for image, _ in loader.dataset}
        assert (len(images), images & seen, settings["caveats"]) == (6, set(), [])
        assert "held out" in settings["details"]["Images"]
    Path("copied/red").rename("copied/Red")
    for name in ("blue", "green"):
        shutil.rmtree(f"copied/{name}")
    for folder in ("copied", "copied/Red"):
        (doubt,) = loader_of(*OURS, "--data", folder)[1]["caveats"]
        assert "trained on" in doubt
    for path in Path("colours").glob("*/*"):  # other bytes, of the same pictures
        Image.open(path).resize((9, 9)).save(path)
    assert "may have been trained on" in loader_of(*OURS)[1]["caveats"][0]
    write_colours("new", 2, ["red"], start=100)
    report = audited(*OURS, "--data=new")
    assert (report["clean_accuracy"]["value"], report["doubts"], report["class_names"]) == (1, [], list(COLOURS))


@pytest.mark.slow
def test_without_a_record_the_signs_of_a_training_folder_are_doubts():
    write_colours("pets/train", 1)
    write_colours("photos", 1)
    Path("run.yaml").write_text("trainer: {max_epochs: 1}\ndata: photos")
    for data in ("--data=pets", "--data=pets/train", "--config=run.yaml"):
        (doubt,) = loader_of(data, *PLAIN)[1]["caveats"]
        assert "may have been trained on" in doubt
    for settings in ({"args": argparse.Namespace(root=Path("photos"))}, {"data_dir": "photos"}):
        saved = {"hyper_parameters": settings, "pytorch-lightning_version": "2.6.0"}
        torch.save({"state_dict": ByColour().state_dict(), **saved}, "plain.pt")
        assert loader_of("--data=photos", *PLAIN)[1]["caveats"]
    write_colours("others", 1)
    assert not loader_of("--data=others", *PLAIN)[1]["caveats"]


@pytest.mark.slow
def test_the_default_batch_is_modest_and_options_still_apply():
    write_colours("photos", 1)
    loader, _ = loader_of(*PLAIN, "--data=photos", "--data.image_size=512")
    assert (loader.batch_size, loader.dataset[0][0].shape) == (10, (3, 512, 512))
    loader, _ = loader_of(*PLAIN, "--data=photos", "--data.batch_size=200", "--data.num_workers=1")
    assert (loader.batch_size, loader.num_workers) == (200, 1)


class Normalising(Theirs):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return (batch[0] - 0.5) / 0.25, batch[1]


@pytest.mark.slow
def test_mean_and_std_are_applied_once():
    write_colours("photos", 1)
    torch.save(Normalising().state_dict(), "hook.pt")
    given = ["--data=photos", "--data.image_size=8", "--mean=0.5", "--std=0.25"]
    blue = torch.tensor([0.0, 0.0, 1.0])
    assert_same(loader_of(*PLAIN, *given)[0].dataset[0][0][:, 0, 0], (blue - 0.5) / 0.25)
    loader, _ = loader_of("hook.pt", f"--model={__name__}.Normalising", *given)
    assert_same(loader.dataset[0][0][:, 0, 0], blue)


@pytest.mark.slow
def test_a_model_of_grey_digits_takes_a_folder_of_them():
    data = DigitsDataModule()
    module = fit(StandardCNN(10, 1, depth=4, width=4, lr=0.02), data, epochs=3).eval()
    images = (torch.stack([data.test_dataloader().dataset[index][0] for index in range(6)]) * 255).byte()
    predictions = module(images / 255).argmax(dim=1)
    for index, (image, label) in enumerate(zip(images, predictions.tolist(), strict=True)):
        Path(f"digits/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0].numpy()).save(f"digits/{label}/{index}.png")
    assert audited("run.ckpt", "--data=digits")["clean_accuracy"]["count"] == 6


def test_training_warns_of_images_beside_the_class_folders():
    write_colours("photos", 2)
    shutil.copy("photos/red/0.png", "photos/stray.png")
    with pytest.warns(UserWarning, match="left out: 'stray.png'"):
        ImageFolderDataModule("photos").train_dataloader()


@pytest.mark.slow
def test_fit_takes_a_folder_too():
    write_colours("photos", 4)
    model = "--model={class_path: StandardCNN, init_args: {num_classes: 3, depth: 4, width: 2}}"
    training = ["--data=photos", "--data.image_size=8", "--trainer.max_epochs=1", "--trainer.logger=false"]
    assert main(["fit", model, *training, *QUIET]) == 0
    assert len(audited(*map(str, Path("checkpoints").iterdir()))["samples"]) == 1


def resize_all(size, pattern="*/*"):
    for path in Path("photos").glob(pattern):
        Image.open(path).resize(size).save(path)


def test_a_model_without_a_size_gets_that_of_the_files(capsys):
    write_colours("photos", 1)
    loader, settings = loader_of(*PLAIN[:2], "--data=photos")
    said = settings["details"]["Preprocessing"]
    assert (loader.dataset[0][0].shape, said in capsys.readouterr().out) == ((3, 8, 8), True)
    assert re.search("8 by 8 RGB.*centre square.*not normalised.*of the files.*--data.image_size", said)
    resize_all((9, 9), "red/*")
    assert "Give the size of training" in refusal(capsys, *PLAIN[:2], "--data=photos")


@pytest.mark.slow
def test_other_sources_of_the_size(capsys):
    def shape(*args):
        return loader_of(*args)[0].dataset[0][0].shape[1:]

    write_colours("photos", 1)
    assert shape(*PLAIN[:2], "--data=ImageFolderDataModule", "--data.root=photos") == (224, 224)
    resize_all((12, 8))
    assert shape(*PLAIN[:2], "--data=photos") == (8, 12)
    assert audited(*PLAIN[:2], "--data=photos", "--skip=[]")["clean_accuracy"]["value"] == 1
    resize_all((256, 256))
    capsys.readouterr()
    assert "Give the size of training" in refusal(capsys, *PLAIN[:2], "--data=photos")
    classes = ["--data=photos", "--model.num_classes=3"]
    assert shape("--model=torchvision.models.squeezenet1_1", *classes) == (224, 224)
    assert shape("--model=timm.create_model", "--model.model_name=test_resnet", *classes) == (160, 160)


@pytest.mark.parametrize("bounds", ["[0,255]", "[-1,1]", "[[[[0]], [[0]], [[0]]], 255]"])
def test_bounds_beyond_the_pixels_are_refused(capsys, bounds):
    write_colours("photos", 1)
    assert re.search("--eps 4/255.*--mean", refusal(capsys, *PLAIN, "--data=photos", f"--bounds={bounds}"))


@pytest.mark.slow
def test_a_hook_may_change_the_bounds():
    write_colours("photos", 1)
    torch.save(Normalising().state_dict(), "hook.pt")
    assert audited("hook.pt", f"--model={__name__}.Normalising", "--data=photos", "--bounds=[-2,2]")["samples"]


def grey_net():
    return nn.Sequential(nn.Conv2d(1, 1, 1), nn.Flatten(), nn.Linear(64, 3))


class Rows(nn.Linear):
    def __init__(self):
        super().__init__(64, 3)

    def forward(self, x):
        return super().forward(x.view(-1, 64))


class InAStep(Theirs):
    def __init__(self):
        super().__init__()
        self.model = grey_net()


@pytest.mark.parametrize("net", [grey_net, *(pytest.param(net, marks=pytest.mark.slow) for net in (Rows, InAStep))])
def test_a_grey_net_of_fixed_size(capsys, net):
    write_colours("photos", 1)
    torch.save(net().state_dict(), "net.pt")
    given = ["net.pt", f"--model={__name__}.{net.__name__}", "--data=photos"]
    assert re.search(r"shape \(., 16, 16\).*--data.image_size", refusal(capsys, *given, "--data.image_size=16"))
    assert loader_of(*given)[0].dataset[0][0].shape == (1, 8, 8)


@pytest.mark.slow
def test_unread_images_and_empty_classes_fail_the_gate(capsys):
    write_colours("photos", 1)
    Path("photos/red/0.png").rename("photos/red/0.CR3")
    assert main(["audit", *BRIEF, *PLAIN, "--data=photos", "--fail-under=0.5"]) == 1
    assert re.search(r"give no image.*'red'.*\n.*0\.CR3", capsys.readouterr().err)


@pytest.mark.slow
def test_the_options_for_classes(capsys):
    write_colours("photos", 1)
    assert '"[dogs, cats]"' in refusal(capsys, *PLAIN, "--data=photos", "--class-names=dogs,cats")
    for name, number in (("blue", 1), ("green", 2), ("red", 10)):
        Path("photos", name).rename(f"photos/{number}")
    assert "--class-order" in refusal(capsys, *PLAIN, "--data=photos")
    assert audited(*PLAIN, "--data=photos", "--class-order=numeric")["clean_accuracy"]["value"] == 1


@pytest.mark.slow
def test_a_size_that_training_or_the_net_fixes_comes_before_that_of_the_files():
    write_colours("photos", 1)
    saved = {"datamodule_hyper_parameters": {"img_size": 12}, "pytorch-lightning_version": "2.6.0"}
    torch.save({"state_dict": ByColour().state_dict(), **saved}, "run.ckpt")
    torch.save(small_vit().state_dict(), "vit.pt")
    for words, size in (
        (["run.ckpt", f"--model={HERE}.ByColour"], 12),
        (["vit.pt", f"--model={__name__}.small_vit"], 32),
    ):
        assert loader_of(*words, "--data=photos")[0].dataset[0][0].shape == (3, size, size)


def small_vit():
    return pytest.importorskip("torchvision").models.VisionTransformer(32, 16, 1, 1, 4, 4, num_classes=3)
