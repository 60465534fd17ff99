"""The audit command beyond classifiers of images."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch import nn

from lightning_robust.audit import Report, audit
from lightning_robust.cli import main
from lightning_robust.tasks import Segmentation
from tests.audit.test_audit_tables import EPS, ROWS, TARGETS, regressor, worst_errors
from tests.core.test_following_steps import batches
from tests.tasks.test_task_of_the_step import VALUES, WITH_VOID, X

BRIEF = ["audit", "net.pt", "--eps=0.05", "--skip=[curve]", "--progress=false", "--accelerator=cpu"]
SEGMENTER = [*BRIEF, f"--model={__name__}.Segmenter", f"--data={__name__}.Masks"]


class Segmenter(nn.Conv2d):
    def __init__(self):
        super().__init__(2, 3, 3, padding=1)


class Regressor(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(48, 1))


class Masks(LightningDataModule):
    def test_dataloader(self):
        return batches(X, WITH_VOID)


class Values(LightningDataModule):
    def test_dataloader(self):
        return batches(X, VALUES[:, 0])


class Table(LightningDataModule):
    def test_dataloader(self):
        return batches(ROWS, TARGETS, size=30)


def saved(net):
    torch.save(net.state_dict(), "net.pt")
    return net


@pytest.mark.slow
def test_the_task_is_an_option_and_the_gate_tests_the_attacked_miou(capsys):
    settings = {"task": Segmentation(255), "skip": "curve", "progress": False}
    expected = audit(saved(Segmenter()), Masks(), 0.05, **settings).metrics
    assert main(SEGMENTER) == 2
    assert "--task Segmentation --task.ignore_index 255" in capsys.readouterr().err
    above = expected["miou"]["attacked"] + 1e-3
    assert above < min(expected["miou"]["clean"], expected["pixel_accuracy"]["attacked"])
    assert main([*SEGMENTER, "--task", "Segmentation", "--task.ignore_index", "255", f"--fail-under={above}"]) == 1
    assert "Attacked miou" in capsys.readouterr().err
    assert Report.load("audit").metrics == expected


@pytest.mark.slow
def test_so_it_is_in_a_config_and_a_gate_that_passes_says_what_it_tested(capsys):
    saved(Segmenter())
    Path("audit.yaml").write_text(
        "task:\n  class_path: Segmentation\n  init_args: {ignore_index: 255}\nfail_under: 0.01"
    )
    assert main([*SEGMENTER, "--config=audit.yaml"]) == 0
    assert "--fail-under tests the attacked miou" in capsys.readouterr().out


@pytest.mark.parametrize("in_a_file", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_tables_radii_bounds_and_mask_are_lists(in_a_file):
    torch.save(regressor().state_dict(), "net.pt")
    texts = {
        "eps": "[2, 1/4, 3e+2, 1]",
        "bounds": "[[18, 0, 0, -.inf], [90, 1, .inf, .inf]]",
        "mask": "[1, true, 1, 0]",
    }
    Path("table.yaml").write_text("".join(f"{key}: {text}\n" for key, text in texts.items()))
    options = ["--config=table.yaml"] if in_a_file else [f"--{key}={text}" for key, text in texts.items()]
    model = ["--model=torch.nn.Linear", "--model.in_features=4", "--model.out_features=1"]
    assert main([*BRIEF, *model, f"--data={__name__}.Table", *options]) == 0
    report = Report.load("audit")
    assert report.to_dict()["settings"]["eps"] == EPS
    assert report.metrics["mae"]["attacked"] == pytest.approx(worst_errors(1).mean().item(), rel=1e-4)


@pytest.mark.parametrize(
    ("option", "fix"),
    [("--bounds=[0,inf]", "-.inf or .inf"), ("--eps=1,2", "in brackets"), ("--task=regression", "--task Regression")],
)
def test_an_option_that_cannot_be_read_says_how_to_write_it(option, fix, capsys):
    assert main([*SEGMENTER, option]) == 2
    assert fix in capsys.readouterr().err


def test_the_gate_never_passes_a_regressor(capsys):
    saved(Regressor())
    assert main([*BRIEF, f"--model={__name__}.Regressor", f"--data={__name__}.Values", "--fail-under=0"]) == 2
    assert "results of a regression are errors" in capsys.readouterr().err
    assert Report.load("audit").task == "regression"
