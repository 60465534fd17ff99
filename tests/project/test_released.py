"""What earlier releases wrote still opens. Files in tests/released/ are never changed: a new format adds a folder.

Each checkpoint of 0.1.0 came from `lightning-robust fit` with the config of its name, less ModelCheckpoint's paths.
That of 0.2.0 is of a StandardCNN on `ImageFolderDataModule("shades", image_size=4, val_fraction=0.25, seed=1)`.
That of 0.3.0 is of `two_members()` under `LOTOS()`, after an epoch of two batches of the digits.
The reports of 0.4.0 are those of the segmenter and of the table's regressor in tests/audit/.
That of 0.5.0 is of `threshold` there on its line of 40 samples, under FGSM, with a recall and the adversarial inputs.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lightning_robust import modules, nets
from lightning_robust.attacks import FGSM
from lightning_robust.audit import Report, compare
from lightning_robust.callbacks import LOTOS
from lightning_robust.cli import main
from lightning_robust.data import DigitsDataModule, ImageFolderDataModule
from lightning_robust.data._record import read_entry
from tests.audit.test_audit_samples import X, Y, run, threshold
from tests.support import ROOT, largest_gap, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning", "ignore:The loaded checkpoint")

RELEASE = ROOT / "tests/released/0.1.0"
SECOND = ROOT / "tests/released/0.2.0"
THIRD = ROOT / "tests/released/0.3.0"
FOURTH = ROOT / "tests/released/0.4.0"
FIFTH = ROOT / "tests/released/0.5.0"
BRIEF = ["--eps=0.01", "--skip=[curve,masking,equivariance,geometric]", "--max-samples=12", "--progress=false"]
CLASSES = {"single": "StandardCNN", "ensemble": "EnsembleClassifier", "equivariant": "EquivariantCNN"}


@pytest.mark.parametrize("name", CLASSES)
def test_a_checkpoint_gives_the_logits_that_it_gave(name):
    given = (
        {"members": [nets.standard_cnn(in_channels=1, depth=4, width=2) for _ in range(2)]}
        if name == "ensemble"
        else {}
    )
    module = getattr(modules, CLASSES[name]).load_from_checkpoint(RELEASE / f"{name}.ckpt", weights_only=True, **given)
    x, _ = next(iter(DigitsDataModule(batch_size=2).test_dataloader()))
    expected = torch.tensor(json.loads((RELEASE / "logits.json").read_text())[name])
    torch.testing.assert_close(module.cpu().eval()(x), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("config", [*CLASSES, "single-as-saved"])
def test_training_goes_on_from_a_checkpoint_and_its_config(config):
    path = RELEASE / f"{config.removesuffix('-as-saved')}.ckpt"
    before = torch.load(path, weights_only=True)
    longer = [f"--trainer.max_epochs={before['epoch'] + 2}", "--trainer.limit_train_batches=2"]
    assert main(["fit", f"--config={RELEASE}/{config}.yaml", f"--ckpt_path={path}", *longer]) == 0
    after = torch.load(next(Path().glob("**/*.ckpt")), weights_only=True)
    assert after["global_step"] == before["global_step"] + 2
    assert largest_gap(before["state_dict"], after["state_dict"]) > 0
    for key, state in before["callbacks"].items():
        assert after["callbacks"][key].get("optimizer_steps", 2) == state.get("optimizer_steps", 0) + 2


def test_a_report_opens_whole_and_its_audit_can_be_repeated():
    report = Report.load(RELEASE)
    assert report.to_dict() == json.loads((RELEASE / "report.json").read_text())
    report.save("again")
    assert f"{report.robust_accuracy:.1%}" in Path("again/report.html").read_text("utf-8")
    options = [f"--config={RELEASE}/ensemble.yaml", "--eps=16/255", "--max-samples=12", "--skip=[geometric]"]
    assert main(["audit", f"{RELEASE}/ensemble.ckpt", *options]) == 0
    assert Report.load("audit").clean_accuracy == report.clean_accuracy
    assert Report.load("audit").robust_accuracy <= report.robust_accuracy


@pytest.mark.parametrize("folder", [RELEASE, SECOND])
def test_a_report_from_before_there_were_tasks_is_a_classifiers(folder):
    report, stored = Report.load(folder), json.loads((folder / "report.json").read_text())
    accuracy = {"clean": stored["clean_accuracy"]["value"], "attacked": stored["robust_accuracy"]["value"]}
    assert (report.task, report.metrics) == ("classification", {"accuracy": accuracy})


@pytest.mark.parametrize(
    ("name", "metric", "shown"),
    [("segmenter", "miou", 'alt="True mask"'), pytest.param("table", "mae", 'id="features"', marks=pytest.mark.slow)],
)
def test_a_report_of_format_3_opens_whole(name, metric, shown):
    report, stored = Report.load(FOURTH / name), json.loads((FOURTH / name / "report.json").read_text())
    assert (stored["format_version"], report.to_dict()) == (3, stored)
    assert report.metrics[metric]["attacked"] == stored["metrics"][metric]["attacked"]["value"]
    report.save(".")
    assert shown in Path("report.html").read_text("utf-8")


def test_a_report_of_format_4_opens_whole_with_its_adversarial_inputs():
    report, stored = Report.load(FIFTH), json.loads((FIFTH / "report.json").read_text())
    assert (stored["format_version"], report.to_dict()) == (4, stored)
    assert report.extra_metrics == pytest.approx({"recall/clean": 1, "recall/attacked": 0.8})
    report.save(".")
    kept = load_file(*stored["adversarial"]["files"])
    assert (kept["index"].tolist(), threshold(kept["inputs"]).argmax(dim=1).tolist()) == (
        list(range(16, 24)),
        [1] * 4 + [0] * 4,
    )
    again = run(threshold, [(X, Y)], attacks=[FGSM(0.1)])
    assert compare(report, again).to_dict()["paired_by"] == "input_hash"


def test_a_checkpoint_that_does_not_name_its_class_needs_only_that():
    checkpoint = torch.load(RELEASE / "single.ckpt", weights_only=True)
    del checkpoint["lightning_robust"]
    torch.save(checkpoint, "older.ckpt")
    assert main(["test", "--ckpt_path=older.ckpt", "--model=StandardCNN", "--data=DigitsDataModule"]) == 0


def test_a_checkpoint_of_version_1_is_migrated_and_gains_its_record_in_training():
    path = RELEASE / "equivariant.ckpt"
    assert read_entry(torch.load(path, weights_only=True)) == {"version": 2, "module": "EquivariantCNN", "data": None}
    trainer = make_trainer(max_epochs=2, limit_train_batches=1)
    trainer.fit(modules.EquivariantCNN.load_from_checkpoint(path), DigitsDataModule(), ckpt_path=path)
    trainer.save_checkpoint("later.ckpt")
    entry = torch.load("later.ckpt", weights_only=True)["lightning_robust"]
    assert (entry["version"], entry["data"]["classes"], len(entry["data"]["held_out"])) == (2, list("0123456789"), 144)


def test_the_split_of_version_1_is_doubted_until_it_is_given():
    def is_doubted(*args):
        assert main(["audit", f"{RELEASE}/single.ckpt", "--data=DigitsDataModule", *BRIEF, *args]) == 0
        return any("does not record its validation split" in warning for warning in Report.load("audit").warnings)

    assert [is_doubted("--split=val"), is_doubted("--split=val", "--data.seed=0"), is_doubted()] == [True, False, False]


def test_a_checkpoint_of_version_2_brings_its_data_and_knows_its_samples():
    shutil.copytree(SECOND / "shades", "shades")
    held_out = ImageFolderDataModule("shades", val_fraction=0.25, seed=1).val_dataloader().dataset
    shutil.copy("shades/train/dark/0.pgm", "shades/train/dark/00.pgm")
    assert main(["audit", f"{SECOND}/shades.ckpt", "--split=val", *BRIEF]) == 0
    report = Report.load("audit").to_dict()
    assert (report["class_names"], report["clean_accuracy"]["value"]) == (["dark", "light"], 1)
    assert [sample["label"] for sample in report["samples"]] == [label for _, label in held_out]
    assert main(["audit", f"{SECOND}/shades.ckpt", "--split=val", "--data.seed=0", *BRIEF]) == 2


def two_members():
    return modules.EnsembleClassifier([nets.standard_cnn(in_channels=1, depth=4, width=2) for _ in range(2)])


@pytest.mark.slow
@pytest.mark.parametrize("path", [RELEASE / "ensemble.ckpt", THIRD / "lotos.ckpt"])
def test_lotos_goes_on_with_the_limits_of_its_run(path):
    checkpoint, lotos = torch.load(path, weights_only=True), LOTOS()
    state = checkpoint["callbacks"][lotos.state_key]
    trainer = make_trainer(lotos, max_epochs=checkpoint["epoch"] + 2, limit_train_batches=1, limit_val_batches=0)
    trainer.fit(two_members(), DigitsDataModule(), ckpt_path=path)
    assert lotos.optimizer_steps > state["optimizer_steps"]
    assert lotos.limits == (dict.fromkeys(state["estimates"], 1.0) if state["version"] == 1 else state["limits"])


def test_a_later_version_asks_for_an_upgrade():
    checkpoint = torch.load(SECOND / "shades.ckpt", weights_only=True)
    checkpoint["lightning_robust"]["version"] = 3
    torch.save(checkpoint, "future.ckpt")
    with pytest.raises(ValueError, match=r"version 3.*Upgrade"):
        modules.StandardCNN.load_from_checkpoint("future.ckpt")
