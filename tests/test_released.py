"""What earlier releases wrote still opens. Files in tests/released/ are never changed: a new format adds a folder.

Each checkpoint came from `lightning-robust fit` with the config of its name, less ModelCheckpoint's paths.
"""

import json
from pathlib import Path

import pytest
import torch

from lightning_robust import modules, nets
from lightning_robust.audit import Report
from lightning_robust.cli import main
from lightning_robust.data import DigitsDataModule
from tests.support import ROOT, largest_gap

pytestmark = pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning", "ignore:The loaded checkpoint")

RELEASE = ROOT / "tests/released/0.1.0"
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


def test_a_checkpoint_that_does_not_name_its_class_needs_only_that():
    checkpoint = torch.load(RELEASE / "single.ckpt", weights_only=True)
    del checkpoint["lightning_robust"]
    torch.save(checkpoint, "older.ckpt")
    assert main(["test", "--ckpt_path=older.ckpt", "--model=StandardCNN", "--data=DigitsDataModule"]) == 0
