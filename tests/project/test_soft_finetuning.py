"""That the study runs and reports, with a small net on digits, and that the shipped configs hold what it measured."""

import pytest
import torch
import yaml

from benchmarks import soft_finetuning as study
from lightning_robust.cli import main
from lightning_robust.data import DigitsDataModule
from lightning_robust.metrics import TransformedAccuracy
from lightning_robust.modules import StandardCNN
from tests.contracts.defaults.ordinary import digits
from tests.support import ROOT


@pytest.mark.parametrize("config", ["callbacks/SoftEquivariance.yaml", "examples/soft_equivariance.yaml"])
def test_the_configs_hold_the_measured_setting(config):
    shipped = yaml.safe_load((ROOT / config).read_text())["trainer"]["callbacks+"][0]["init_args"]
    assert shipped | {"softness": {"*": shipped["softness"]}} == study.soft_settings(study.SETTINGS["resnet18"][0])


def test_rotations_fill_the_range_of_angles():
    x = torch.zeros(200, 1, 41, 41)
    x[:, :, 20, 35] = 1
    moved, steps = study.rotated(x, torch.Generator().manual_seed(0))[:, 0], torch.arange(41.0) - 20
    angles = torch.atan2(moved.sum(dim=2) @ steps, moved.sum(dim=1) @ steps).rad2deg()
    assert (angles.min().item(), angles.max().item()) == pytest.approx((-30, 30), abs=1)


@pytest.mark.slow
@pytest.mark.parametrize("row", [*study.BASELINES, "C4,softness=0", "augmentation+C18,cutoff=1,features.0:2,hard"])
def test_only_the_invariant_rows_keep_their_accuracy_under_quarter_turns(row, monkeypatch, tmp_path):
    monkeypatch.setattr(study, "fashion", lambda split, *_: digits()[split != "train"])
    monkeypatch.setattr(study, "CACHE", tmp_path)
    result = study.run(study.completed(study.Study("scratch", size=8, precision="32-true")), (row, 0))
    assert result["upright"] > 0.5
    assert result["combined"] ** 2 == pytest.approx(result["upright"] * result["rotated"])
    is_invariant = row in ("averaging", "canonicalisation", "C4,softness=0")
    assert (abs(result["upright"] - result["quarter_turns"]) < 0.005) == is_invariant


@pytest.mark.slow
def test_the_shipped_config_helps_the_digits_example():
    def accuracies(*configs):
        options = [f"--config={ROOT}/{config}" for config in ("examples/digits.yaml", *configs)]
        assert main(["fit", *options, "--trainer.accelerator=cpu"]) == 0
        module = StandardCNN.load_from_checkpoint("checkpoints/digits.ckpt")
        return TransformedAccuracy("C4")(module, *next(iter(DigitsDataModule().test_dataloader())))

    plain, soft = accuracies(), accuracies("callbacks/SoftEquivariance.yaml")
    assert soft["worst"] == soft["clean"] > plain["clean"] - 0.15
    assert soft["mean"] > plain["mean"] + 0.5
