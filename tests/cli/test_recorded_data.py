"""A checkpoint records its classes and its data's settings, and an evaluation keeps to them or is refused."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import torchvision
from lightning.pytorch import LightningModule
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_robust.audit import Report, audit
from lightning_robust.audit._settings import OPTIONAL_SECTIONS
from lightning_robust.cli import main
from lightning_robust.data import DigitsDataModule, FashionMNISTDataModule, ImageFolderDataModule, MNISTDataModule
from lightning_robust.modules import Classifier, StandardCNN
from tests.cli.test_cli import QUIET, Patterns
from tests.contracts.matrix import matrix
from tests.data.test_data import images_in, write_idx
from tests.support import make_trainer

pytestmark = pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning", "ignore:Be aware that when")

COLOURS = {"blue": 0, "green": 1, "red": 2}
BRIEF = ["--eps=0.01", f"--skip={list(OPTIONAL_SECTIONS)}", "--progress=false", "--accelerator=cpu"]
OURS = f"--model={__name__}.Ours"


def write_colours(folder, count, names=COLOURS, start=0):
    """Each image has one colour, in a shade of its own."""
    for name in names:
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for index in range(start, start + count):
            colour = tuple(255 - index if other == name else 0 for other in ("red", "green", "blue"))
            Image.new("RGB", (8, 8), colour).save(Path(folder, name, f"{index}.png"))


class ByColour(nn.Module):
    """Right on every image whose label is as in COLOURS. It keeps the images that it was trained on."""

    def __init__(self):
        super().__init__()
        self.scale, self.seen = nn.Parameter(torch.tensor(5.0)), set()

    def forward(self, x):
        if self.training:
            self.seen |= {image.numpy().tobytes() for image in x}
        return self.scale * x.mean(dim=(2, 3)).flip(1)


class Ours(Classifier):
    def __init__(self):
        super().__init__(ByColour())


class Theirs(LightningModule):
    def __init__(self):
        super().__init__()
        self.model = ByColour()

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def test_step(self, batch, batch_idx):
        self.log("test/accuracy", (self.model(batch[0]).argmax(dim=1) == batch[1]).float().mean())

    def validation_step(self, batch, batch_idx):
        self.test_step(batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(module, data, path="run.ckpt", epochs=1, **settings):
    trainer = make_trainer(max_epochs=epochs)
    trainer.fit(module, data, **settings)
    trainer.save_checkpoint(path)
    return module


def colours(root="colours", **settings):
    return ImageFolderDataModule(root, **({"image_size": 8, "seed": 1, "val_fraction": 0.2} | settings))


def fit_colours(kind=Ours):
    write_colours("colours/train", 10)
    write_colours("colours/test", 2, start=100)
    return fit(kind(), colours())


def accuracy(module, data, ckpt_path="run.ckpt"):
    return make_trainer().test(module, data, ckpt_path=ckpt_path, verbose=False, weights_only=True)[0]["test/accuracy"]


def validated_on(module, data):
    trainer = make_trainer()
    trainer.validate(module, data, ckpt_path="run.ckpt", verbose=False, weights_only=True)
    return images_in(trainer.val_dataloaders)


def rename(old, new):
    for split in ("train", "test"):
        Path("colours", split, old).rename(Path("colours", split, new))


def audited(*args):
    assert main(["audit", "run.ckpt", *BRIEF, *args]) == 0
    return Report.load("audit")


def refusal(capsys, command, *args):
    start = ["audit", "run.ckpt", *BRIEF] if command == "audit" else [command, "--ckpt_path=run.ckpt", *QUIET]
    assert main([*start, *args]) == 2
    return capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("kind", [Ours, Theirs])
def test_a_trainer_refuses_another_size_another_split_and_renamed_classes(kind):
    fit_colours(kind)
    with pytest.raises(ValueError, match="Give it image_size=8"):
        accuracy(kind(), colours(image_size=16))
    for other, fix in (({"seed": 0}, "seed=1"), ({"val_fraction": 0.5}, r"val_fraction=0\.2")):
        with pytest.raises(ValueError, match=f"not held out.*Give it {fix},"):
            validated_on(kind(), colours(**other))
    rename("blue", "sky")
    with pytest.raises(ValueError, match=r"\['sky'\].*'blue', 'green', 'red'"):
        accuracy(kind(), colours())


def test_an_audit_in_python_keeps_to_the_record_of_a_loaded_module():
    fit_colours()
    module, brief = Ours.load_from_checkpoint("run.ckpt"), {"skip": OPTIONAL_SECTIONS, "progress": False}
    assert audit(module, colours(), 0.01, **brief).clean_accuracy == 1
    with pytest.raises(ValueError, match="Give it image_size=8"):
        audit(module, colours(image_size=16), 0.01, **brief)
    with pytest.raises(ValueError, match="Give it image_size=8"):
        audit(module, colours(image_size=16).test_dataloader(), 0.01, **brief)
    shutil.copytree("colours/train", "copied/test")
    (doubt,) = audit(module, colours("copied").test_dataloader(), 0.01, **brief).doubts
    assert "trained on" in doubt
    rename("blue", "sky")
    with pytest.raises(ValueError, match="Label 0 is 'green'"):
        audit(module, colours().test_dataloader(), 0.01, **brief)


@pytest.mark.parametrize("kind", [Ours, Theirs])
def test_honest_changes_still_run(kind):
    seen = fit_colours(kind).model.seen
    shutil.move("colours", "moved")
    assert accuracy(kind(), colours("moved", batch_size=2, num_workers=1, seed=7, augment=True)) == 1
    smaller = validated_on(kind(), colours("moved", val_fraction=0.1))
    assert (len(seen), len(smaller), smaller & seen) == (24, 3, set())
    write_colours("other/train", 10, start=50)
    for path in Path("other/train").glob("*/*"):  # the same names as in training, for other images
        path.rename(path.with_stem(path.stem[1:]))
    assert len(validated_on(kind(), colours("other", seed=2))) == 6


@pytest.mark.parametrize("kind", [Ours, Theirs])
def test_a_missing_class_does_not_shift_the_labels(kind):
    fit_colours(kind)
    for split in ("train", "test"):
        write_colours(f"some/{split}", 2, ["green", "red"], start=120)
    assert accuracy(kind(), colours("some")) == 1


@pytest.mark.parametrize("kind", [Ours, Theirs])
def test_validation_keeps_its_samples_when_files_come_and_go(kind):
    seen, held_out = fit_colours(kind).model.seen, images_in(colours().val_dataloader())
    write_colours("colours/train", 2, start=10)
    assert images_in(colours().val_dataloader()) & seen
    assert validated_on(kind(), colours()) == held_out
    resumed = fit(kind(), data := colours(), "later.ckpt", epochs=2, ckpt_path="run.ckpt")
    assert (len(resumed.model.seen), resumed.model.seen & held_out) == (30, set())
    assert images_in(data.val_dataloader()) == held_out


def test_a_resumed_run_keeps_its_split_and_a_new_run_may_have_any():
    module = fit_colours()
    with pytest.raises(ValueError, match="seed=1"):
        fit(Ours(), colours(seed=2), epochs=2, ckpt_path="run.ckpt")
    fit(Ours(), colours(image_size=4), epochs=2, ckpt_path="run.ckpt")
    assert accuracy(Ours(), colours(image_size=4)) == 1
    rename("blue", "sky")
    fit(module, colours(seed=2))
    assert torch.load("run.ckpt")["lightning_robust"]["data"]["classes"] == ["green", "red", "sky"]


def test_a_module_knows_its_training_data_after_loading_and_testing():
    fit_colours()
    write_colours("some/test", 2, ["red"], start=120)
    module, trainer = Ours.load_from_checkpoint("run.ckpt", weights_only=True), make_trainer()
    assert trainer.test(module, colours("some"), verbose=False)[0]["test/accuracy"] == 1
    trainer.save_checkpoint("again.ckpt")
    assert torch.load("again.ckpt")["lightning_robust"] == torch.load("run.ckpt")["lightning_robust"]
    with pytest.raises(ValueError, match="image_size=8"):
        accuracy(module, colours(image_size=4), ckpt_path=None)
    (fresh := Ours()).load_state_dict(module.state_dict())
    assert accuracy(fresh, colours(image_size=4), ckpt_path=None) == 1


def test_a_stream_has_no_classes_to_record():
    class Stream(IterableDataset):
        def __iter__(self):
            yield torch.rand(3, 8, 8), 0

    fit(Ours(), DataLoader(Stream()))
    assert torch.load("run.ckpt")["lightning_robust"]["data"]["classes"] is None


def test_published_sets_are_told_apart_by_their_classes():
    write_idx(Path("data"))
    fit(module := StandardCNN(in_channels=1, depth=4, width=2), DigitsDataModule(batch_size=1024))
    assert 0 <= accuracy(module, MNISTDataModule()) <= 1
    with pytest.raises(ValueError, match=r"Label 0 is 'T-shirt/top' in this data, and was '0'"):
        accuracy(module, FashionMNISTDataModule())


def test_the_classes_of_other_data_are_checked_where_they_are_evidence():
    def loader(**settings):
        to_tensor = torchvision.transforms.ToTensor()
        return DataLoader(torchvision.datasets.ImageFolder("colours/test", to_tensor, **settings), 8)

    fit_colours()
    fit(Ours(), loader(), "plain.ckpt")
    rename("blue", "azure")  # which keeps the order
    assert accuracy(Ours(), loader()) == 1
    with pytest.raises(ValueError, match="Label 0 is 'azure'"):
        accuracy(Ours(), loader(), "plain.ckpt")
    rename("azure", "sky")
    with pytest.raises(ValueError, match="Label 0 is 'green' in this data, and was 'blue'"):
        accuracy(Ours(), loader())
    assert accuracy(Ours(), loader(target_transform=lambda label: (label + 1) % 3)) == 1


@matrix(kind=(["Ours", "Theirs"], ["Theirs"]))
def test_the_commands_use_the_recorded_data(kind, capsys):
    fit_colours(globals()[kind])
    model = f"--model={__name__}.{kind}"
    report = audited(model)
    assert (report.clean_accuracy, report.warnings, report.to_dict()["class_names"]) == (1, [], list(COLOURS))
    shutil.move("colours", "moved")
    for data in (["--data.root=moved"], ["--data=ImageFolderDataModule", "--data.root=moved", "--data.batch_size=2"]):
        assert "image_size=8" in audited(model, *data).to_dict()["details"]["Data"]
        capsys.readouterr()
        assert main(["test", "--ckpt_path=run.ckpt", model, *data, *QUIET]) == 0
        assert re.search(r"test/accuracy\W+1\.0", capsys.readouterr().out)
    shutil.move("moved", "colours")
    for command in ("test", "audit"):
        assert "Give it image_size=8" in refusal(capsys, command, model, "--data.image_size=16")
    rename("blue", "sky")
    for command in ("test", "audit"):
        assert "['sky']" in refusal(capsys, command, model)


@pytest.mark.slow
def test_an_audit_of_the_validation_set_takes_the_split_of_training(capsys):
    tiny = "--model={class_path: StandardCNN, init_args: {in_channels: 1, depth: 4, width: 2}}"
    training = ["--data=DigitsDataModule", "--data.seed=1", "--trainer.max_epochs=1", "--trainer.logger=false"]
    assert main(["fit", tiny, *training, "--data.batch_size=32", "--model.lr=0.02", *QUIET]) == 0
    shutil.move(*Path("checkpoints").iterdir(), "run.ckpt")
    report = audited("--data=DigitsDataModule", "--split=val").to_dict()
    held_out = DigitsDataModule(seed=1).val_dataloader().dataset
    assert [sample["label"] for sample in report["samples"]] == [label for _, label in held_out]
    assert not any("training" in warning for warning in report["warnings"])
    orders = [torch.randperm(1437, generator=torch.Generator().manual_seed(seed))[:144].tolist() for seed in (0, 1)]
    expected = f"{len(set(orders[0]) - set(orders[1]))} of the 144 validation samples"
    assert expected in refusal(capsys, "audit", "--split=val", "--data.seed=0")
    assert expected in refusal(capsys, "validate", "--data.seed=0")


def test_an_audit_doubts_a_test_folder_with_training_images():
    fit_colours()
    shutil.copytree("colours/train", "colours/test", dirs_exist_ok=True)
    assert audited(OURS).warnings == ["The data holds images that the model was trained on. Remove them."]


def test_an_audit_refuses_reordered_classes_of_the_users_data_module(capsys):
    data = Patterns()
    data.classes = ["bee", "ant", "cat", "dog"]
    fit(StandardCNN(4, 1, depth=4, width=2), data)
    for command in ("test", "audit"):
        assert "Label 0 is 'ant' in this data" in refusal(capsys, command, "--data=tests.cli.test_cli.Patterns")
