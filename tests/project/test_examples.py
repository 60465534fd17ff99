"""The README, the tutorial, the demo, the examples and the pictures do what the documentation says."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread
from torch import nn

from lightning_robust import InputSpace
from lightning_robust.audit import Report
from lightning_robust.callbacks import RobustnessMonitor, SoftEquivariance
from lightning_robust.cli import main
from lightning_robust.data import DigitsDataModule
from lightning_robust.geometric import BoxSearch, validate
from lightning_robust.metrics import AdversarialAccuracy
from lightning_robust.modules import StandardCNN
from lightning_robust.nets import standard_cnn
from tests.cli.test_pretrained import save_timm, write_photos
from tests.support import ROOT, assert_same, weights

IMAGES = ROOT / "docs/images"
DRAWN = {path.stem for path in IMAGES.glob("*.png")} - {"triage"}  # that one comes from a benchmark
PERCENTAGE = r"([\d.]+)%"
DEMO_ROW = rf"(\w+) +{PERCENTAGE} +{PERCENTAGE} +([\d.]+)"

pytestmark = pytest.mark.filterwarnings("ignore:Predictions have collapsed")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def run_page(page):
    """Run a page's Python blocks as one program, and return its variables."""
    namespace = {}
    exec("\n".join(blocks(page, "python")), namespace)
    return namespace


def test_the_readmes_example_trains_a_robust_model_and_audits_it():
    assert run_page("README.md")["trainer"].callback_metrics["val/robust"] > 0.5
    report = Report.load("audit")
    assert report.robust_accuracy > 0.5
    assert not report.doubts
    assert Path("audit/report.html").exists()


@pytest.mark.slow
def test_the_readmes_commands_run():
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copytree(ROOT / "callbacks", "callbacks")
    commands = re.findall(r"^lightning-robust (.*)", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)
    one_line, fit, audit = (command.partition("#")[0].split() for command in commands)
    save_timm()  # as the folder "net", in place of a download
    write_photos()
    assert main([one_line[0], "net", *one_line[2:], "--out=first"]) == 0
    assert main(fit) == main([*audit, "--max-samples=16"]) == 0
    assert Path("audit/report.html").exists()


@pytest.mark.slow
def test_the_whole_recipe_keeps_the_very_weights_whose_robust_accuracy_was_best(monkeypatch):
    measured, logged, measure = {}, {}, RobustnessMonitor._measure

    def note_weights(monitor, trainer, module, *batch):
        measured[trainer.current_epoch] = weights(module)
        measure(monitor, trainer, module, *batch)

    def note_result(monitor, trainer, module):
        if not trainer.sanity_checking:
            logged[trainer.current_epoch] = {key: value.item() for key, value in trainer.callback_metrics.items()}

    monkeypatch.setattr(RobustnessMonitor, "_measure", note_weights)
    monkeypatch.setattr(RobustnessMonitor, "on_validation_end", note_result)
    shorter = ["--trainer.max_epochs=3", "--trainer.accelerator=cpu"]
    assert main(["fit", f"--config={ROOT}/examples/trades.yaml", *shorter]) == 0
    checkpoint = torch.load("checkpoints/trades.ckpt", weights_only=True)
    saved, best = checkpoint["state_dict"], max(logged, key=lambda epoch: logged[epoch]["val/robust"])
    assert checkpoint["epoch"] == best
    assert {"TRADES", "AWP", "EMAWeightAveraging"} <= checkpoint["callbacks"].keys()
    assert_same(saved, measured[best])
    for kind in ("weight", "running_var"):  # both are averages
        name = next(name for name in saved if name.endswith(kind))
        assert not torch.equal(saved[name], checkpoint["current_model_state"][name])
    module, metric = StandardCNN.load_from_checkpoint("checkpoints/trades.ckpt"), AdversarialAccuracy(eps=0.1)
    for x, y in DigitsDataModule().val_dataloader():
        metric.update(module, x, y)
    assert metric.compute().item() == pytest.approx(logged[best]["val/robust"])
    assert logged[best]["val/robust"] > 0.3


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(capsys):
    program = run_page("docs/tutorial.md")
    printed = capsys.readouterr().out
    shown = [line for block in blocks("docs/tutorial.md", "text") for line in block.splitlines()]
    assert shown
    for line in shown:  # in order, with the same words, and each percentage within a few points
        pieces = re.split(PERCENTAGE, line)
        match = re.search(PERCENTAGE.join(map(re.escape, pieces[::2])), printed)
        assert match, line
        assert list(map(float, match.groups())) == pytest.approx(list(map(float, pieces[1::2])), abs=6), line
        printed = printed[match.end() :]
    before, after = (program[name].to_dict()["robust_accuracy"] for name in ("before", "after"))
    assert before["high"] < after["low"]
    assert Path("audit/robust/report.html").exists()


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The finished process and its folder. In a process of its own, pytest's warning filters hide nothing."""
    folder = tmp_path_factory.mktemp("demo")
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    process = subprocess.run(
        [sys.executable, ROOT / "examples/demo.py"], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process, folder


@pytest.mark.slow
def test_demo_shows_what_each_method_is_for(demo):
    process, folder = demo
    results = {name: [float(value) for value in values] for name, *values in re.findall(DEMO_ROW, process.stdout)}
    assert min(clean for clean, _, _ in results.values()) > 90
    assert results["AdvEOAP"][1] > results["plain"][1] + 30
    assert results["LOTOS"][2] < min(results["plain"][2], results["clipped"][2]) - 0.05
    assert results["soft"][1] > results["free"][1] + 30
    assert results["soft"][2] < results["free"][2] / 4
    assert 100 * Report.load(folder / "audit").robust_accuracy == pytest.approx(results["AdvEOAP"][1], abs=5)
    assert (folder / "audit/report.html").exists()


@pytest.mark.slow
def test_demo_prints_only_its_own_text(demo):
    process, folder = demo
    assert process.stderr == ""
    caption, header = r".+\n.+\n\n", r" +\w+ +\w+ +\w+\n"
    tables = "".join(rf"{caption}{header}({DEMO_ROW}\n){{{rows}}}\n" for rows in (4, 2))
    summary = re.escape(str(Report.load(folder / "audit")))
    assert re.fullmatch(rf"{tables}A quick audit .+\n\n{summary}\nThe report is in .+\n", process.stdout)


def example(name):
    return runpy.run_path(str(ROOT / f"examples/{name}.py"))


def test_the_segmentation_example_runs():
    found = example("segmentation")["run"](SoftEquivariance("C4", softness=0), epochs=2, samples=4, steps=2)
    assert found["attacked"] <= found["mIoU"] == pytest.approx(found["rotated"])
    assert found["error"] < 1e-6


@pytest.mark.parametrize(("name", "error"), [("trajectories", "ADE"), ("o5_regression", "MSE")])
def test_without_softness_the_sweeps_have_the_same_error_under_rotation(name, error):
    found = example(name)["sweep"]([0], [0], epochs=1)[0][0]
    assert found[f"combined {error}"] == pytest.approx(found[error], rel=1e-4)


@pytest.mark.slow
def test_each_method_helps_the_segmenter_against_its_own_threat():
    plain, adversarial, soft = example("segmentation")["compare"]().values()
    assert min(row["mIoU"] for row in (plain, adversarial, soft)) > 0.9
    assert adversarial["attacked"] > plain["attacked"] + 0.1
    assert soft["rotated"] > plain["rotated"] + 0.1
    assert soft["error"] < plain["error"] / 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "error"), [("trajectories", "ADE"), ("o5_regression", "MSE")])
def test_the_best_softness_grows_as_the_data_break_the_symmetry(name, error):
    rows = example(name)["sweep"]().values()
    exact, slightly, broken = ({softness: cell[error] for softness, cell in row.items()} for row in rows)
    assert exact[0] < 0.9 * exact[1]
    assert slightly[0.4] < 0.9 * min(slightly[0], slightly[1])
    assert broken[1] < broken[0] / 2


def test_the_fine_tuning_example_on_a_small_model():
    finetune = runpy.run_path(str(ROOT / "examples/finetune_pretrained.py"))["finetune"]
    results = finetune(standard_cnn(depth=4), 8, 3e-3, DigitsDataModule(), {"softness": 0}, 1200, 100)
    assert results["test/quarter_turns/mean"] == results["test/quarter_turns/clean"] > 0.5
    assert results["test/kl"] < 1e-6


def test_the_validation_example_on_a_video_and_on_photos(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["example", "--model=video", "--inputs=3", f"--plot={tmp_path}/worst.png"])
    program = runpy.run_path(str(ROOT / "examples/validate_pretrained.py"), run_name="__main__")
    assert re.match(r"[123] safe \(validated, not proved\)", capsys.readouterr().out)
    assert (tmp_path / "worst.png").read_bytes().startswith(b"\x89PNG")
    net = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 5))
    model, x, y, transform = program["on_photos"](net, InputSpace(mean=0.5, std=0.2), 3)
    assert x.shape == (3, 3, 224, 224)
    assert validate(model, x, y, transform, BoxSearch(1)).verdicts == ["unknown"] * 3


def test_the_script_has_a_function_for_every_picture():
    assert runpy.run_path(str(IMAGES / "draw.py"))["PICTURES"].keys() == DRAWN


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(DRAWN))
def test_the_script_draws_the_picture(name, monkeypatch):
    if name == "report" and shutil.which("chromium") is None:
        pytest.skip("The screenshot needs chromium.")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(sys, "argv", ["draw.py", name, "--out=drawn"])
    runpy.run_path(str(IMAGES / "draw.py"), run_name="__main__")
    drawn, committed = imread(f"drawn/{name}.png")[..., :3], imread(IMAGES / f"{name}.png")[..., :3]
    assert drawn.shape == committed.shape
    # Fonts and trained weights differ between machines, so only the amount of ink is compared.
    assert 1 - drawn.mean() == pytest.approx(1 - committed.mean(), rel=0.5)
