"""The audit command runs under a real Trainer: its hooks, its precision and its ranks."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, default_collate

from lightning_robust.audit import Report
from lightning_robust.audit._settings import OPTIONAL_SECTIONS
from lightning_robust.cli import main
from tests.contracts.matrix import matrix
from tests.core.test_following_steps import BYTES, Net, Y, centred
from tests.support import ROOT

BRIEF = [
    f"--model={__name__}.Stranger",
    "--eps=0.1",
    f"--skip={list(OPTIONAL_SECTIONS)}",
    "--progress=false",
    "--accelerator=cpu",
]
EVENTS = []


class Stranger(LightningModule):
    def setup(self, stage):
        self.net, self.classes = Net(), self.trainer.datamodule.count_classes()

    def on_test_start(self):
        self.prepare = lambda x: centred(x)  # which no launcher could pickle

    def test_step(self, batch, batch_idx):
        EVENTS.append(batch[0].dtype)
        return F.cross_entropy(self.net(self.prepare(batch[0]))[:, : self.classes], batch[1])

    def validation_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(-centred(batch[0])), batch[1])

    def on_test_epoch_end(self):
        Path("predictions.csv").write_text("Of a whole test")

    def teardown(self, stage):
        EVENTS.append("teardown")


class Bytes(LightningDataModule, Dataset):
    def __init__(self, failing_rank: int = -1, failure: str = "raise", seconds: float = 0.0, workers: int = 0):
        super().__init__()
        self.failing_rank, self.failure, self.seconds = failing_rank, failure, seconds
        self.count_classes, self.workers = lambda: 2, workers

    def setup(self, stage):
        self.rank = self.trainer.global_rank
        Path(f"{os.getpid()}.pid").touch()

    def __len__(self):
        return len(Y)

    def __getitem__(self, index):
        if index >= 16 and self.rank == self.failing_rank:
            if self.failure == "raise":
                raise FileNotFoundError(f"Sample {index} is missing.")
            signal.raise_signal(getattr(signal, self.failure))
        time.sleep(self.seconds * (index >= 16))
        return BYTES[index], Y[index]

    def test_dataloader(self):
        return DataLoader(self, 8, num_workers=self.workers, collate_fn=lambda samples: default_collate(samples))

    val_dataloader = test_dataloader

    def on_after_batch_transfer(self, batch, dataloader_idx):
        assert not self.trainer.training
        return batch[0].to(self.trainer.lightning_module.dtype) / 240, batch[1]


def accuracies(*args):
    assert main(["audit", *BRIEF, f"--data={__name__}.Bytes", *args]) == 0
    report = Report.load("audit")
    return report.clean_accuracy, report.robust_accuracy


def test_setup_hooks_and_the_step_are_the_trainers():
    EVENTS.clear()
    assert accuracies() == (1.0, 0.8)
    assert set(EVENTS) == {torch.float32, "teardown"}
    assert not Path("predictions.csv").exists()
    assert accuracies("--split=val") == (0, 0)


@matrix(args=(["--precision=64-true", "--config={trainer: {precision: 64, max_epochs: 3}}"], ["--precision=64-true"]))
def test_so_is_the_precision(args):
    EVENTS.clear()
    assert accuracies(args) == (1.0, 0.8)
    assert set(EVENTS) == {torch.float64, "teardown"}


def test_a_submodule_gets_what_the_hooks_and_the_step_give_it():
    assert accuracies("--submodule=net") == (1.0, 0.8)


def test_ctrl_c_has_its_own_status(capsys):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    assert main(["audit", *BRIEF, f"--data={__name__}.Bytes", "--data.failing_rank=0", "--data.failure=SIGINT"]) == 130
    assert "Run the same command" in capsys.readouterr().err
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers


def on_two_ranks(*args):
    command = [
        sys.executable,
        "-m",
        "lightning_robust",
        "audit",
        *BRIEF,
        f"--data={__name__}.Bytes",
        "--devices=2",
        *args,
    ]
    run = subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    ranks = [int(path.stem) for path in Path().glob("*.pid")]
    assert len(ranks) == 2
    for pid in ranks:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
    return run


@pytest.mark.slow
def test_two_ranks_share_the_work_and_the_first_sets_the_status():
    assert on_two_ranks("--fail-under=0.9", "--data.workers=1").returncode == 1
    report = Report.load("audit")
    assert (report.robust_accuracy, report.to_dict()["run"]["ranks"]) == (0.8, 2)


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "failure", "message"), [(0, "raise", "is missing"), (1, "SIGKILL", "SIGKILL")])
def test_when_one_rank_fails_the_status_is_2_and_no_process_is_left(rank, failure, message):
    run = on_two_ranks(f"--data.failing_rank={rank}", f"--data.failure={failure}", "--data.seconds=0.2")
    assert run.returncode == 2
    assert message in run.stderr
    assert "Traceback" not in run.stderr
    assert not Path("audit/report.json").exists()
