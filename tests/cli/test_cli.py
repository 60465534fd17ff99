"""The command line, as people use it and misuse it."""

import json
import re
import signal
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from torch import nn

from lightning_robust import callbacks, modules
from lightning_robust.attacks import PGD
from lightning_robust.audit import Report, audit
from lightning_robust.audit._settings import OPTIONAL_SECTIONS
from lightning_robust.cli import main
from lightning_robust.modules import StandardCNN
from tests.support import ROOT, assert_same, largest_gap, make_trainer, outcomes_of, samples, small_cnn

pytestmark = pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning", "ignore:Checkpoint directory")

QUIET = ["--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false", "--trainer.accelerator=cpu"]
DATA = ["--data", "tests.cli.test_cli.Patterns"]
BRIEF = [*DATA, "--eps=10/255", f"--skip={list(OPTIONAL_SECTIONS)}", "--progress=false", "--accelerator=cpu"]
CONFIG = """\
seed_everything: 0  # für alle
model:
  class_path: StandardCNN
  init_args:
    {num_classes: 4, in_channels: 1, depth: 4, width: 2, lr: 0.001}
data: tests.cli.test_cli.Patterns
trainer:
  max_steps: 10
  callbacks:
    - class_path: AdversarialTraining
      init_args:
        attack:
          class_path: PGD
          init_args:
            eps: 0.03137254901960784
            steps: 1
"""


class Patterns(LightningDataModule):
    def __init__(self, count: int = 24, fatal: int = -1):
        super().__init__()
        self.count, self.fatal, self.classes = count, fatal, ["ant", "bee", "cat", "dog"]

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index == self.fatal:
            signal.raise_signal(signal.SIGKILL)
        x, y = samples(self.count)
        return x[index].repeat(1, 2, 2), y[index]

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.utils.data.Subset(self, range(self.count)), 8)

    val_dataloader = test_dataloader = train_dataloader


class Own(LightningModule):
    def __init__(self, width: int, activation: nn.Module | None = None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(64, width), activation or nn.ReLU(), nn.Linear(width, 4))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class Bare(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(64, 4))


class Kill(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 5:
            signal.raise_signal(signal.SIGKILL)


def trained(module, path):
    trainer = make_trainer(max_epochs=15, limit_val_batches=0)
    trainer.fit(module, Patterns().train_dataloader())
    trainer.save_checkpoint(path)
    return module


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("saved") / "cnn.ckpt"
    return trained(StandardCNN(4, 1, depth=4, width=4, lr=0.02), path), str(path)


def expected_outcomes(module, **settings):
    return audit(module, Patterns().test_dataloader(), 10 / 255, skip=OPTIONAL_SECTIONS, progress=False, **settings)


def last_weights(folder="."):
    path = max(Path(folder).glob("**/*.ckpt"))
    return torch.load(path, weights_only=True)["state_dict"]


def audited_module(monkeypatch, *args):
    """What the command would audit."""
    seen = []
    monkeypatch.setattr("lightning_robust.audit._audit._whole_model", lambda module, _: seen.append(module) or Bare())
    assert main(["audit", *args]) == 0
    return seen[0]


def killed(*args):
    program = f"import sys; sys.path.append({str(ROOT)!r}); from lightning_robust.cli import main; main()"
    run = subprocess.run([sys.executable, "-c", program, *args], capture_output=True, text=True, timeout=300)
    assert run.returncode == -signal.SIGKILL, run.stderr


def test_fit_validate_and_test_with_stacked_files(capsys):
    Path("config.yaml").write_text(CONFIG, "utf-8")
    files = [f"--config={ROOT}/callbacks/{name}.yaml" for name in ("SpectralClip", "RobustnessMonitor")]
    assert main(["fit", *files, "-c", "config.yaml", "--trainer.logger=false", *QUIET]) == 0
    assert Path("config.yaml").read_text("utf-8") == CONFIG
    used = yaml.safe_load(Path("config-1.yaml").read_text())["trainer"]["callbacks"]
    assert [entry["class_path"].split(".")[-1] for entry in used] == [
        "SpectralClip",
        "RobustnessMonitor",
        "AdversarialTraining",
    ]
    (path,) = Path().glob("checkpoints/*.ckpt")
    for command, key in (("validate", "val/robust"), ("test", "test/robust")):
        capsys.readouterr()
        assert main([command, "--ckpt_path", str(path), *DATA, files[1], *QUIET]) == 0
        assert key in capsys.readouterr().out


def test_every_file_of_the_catalogue_stacks(capsys):
    names = [name for name in callbacks.__all__ if name != "TrainingCallback"]  # the base has no card
    files = [f"--config={ROOT}/callbacks/{name}.yaml" for name in names[:-1]]
    files += ["--trainer.callbacks", f"{{class_path: {names[-1]}}}"]
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--model=LOTOSEnsemble", *files, "--print_config"])
    used = yaml.safe_load(capsys.readouterr().out)["trainer"]["callbacks"]
    assert [entry["class_path"].split(".")[-1] for entry in used] == names


@pytest.mark.slow
def test_a_file_as_people_save_it_gives_the_same_run():
    typed = CONFIG.replace("0.03137254901960784", "8/255").replace("0.001", "1e-3").replace("steps: 10", "steps: 010")
    files = {
        "plain": CONFIG.encode(),
        "notepad": typed.replace("\n", "\r\n").encode("utf-8-sig"),
        "quoted": typed.replace("8/255", '"8/255"').replace("1e-3", "'1/1000'").encode(),
        "powershell": typed.replace("8/255", "8.0 / 255").replace("1e-3", "1E-3").encode("utf-16"),
    }
    for name, content in files.items():
        Path(f"{name}.yaml").write_bytes(content)
        assert main(["fit", f"--config={name}.yaml", "--trainer.default_root_dir", f"{name}", *QUIET]) == 0
        assert_same(last_weights(name), last_weights("plain"))
    flags = ["--trainer.default_root_dir", "2026/12", "--trainer.callbacks.attack.eps", "16/255"]
    assert main(["fit", "--config=plain.yaml", *flags, *QUIET]) == 0
    (config,) = Path("2026/12").glob("**/config.yaml")
    assert f"eps: {16 / 255}" in config.read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  max_steps", "\tmax_steps", "line 8.*spaces"),
        ("  max_steps: 10", "  max_steps: 10\n  max_steps: 2", "line 9: the key 'max_steps' is there twice"),
        ("0.03137254901960784", "8/0", "line 15: 8/0 divides by zero"),
        ("0.03137254901960784", "0,03", '"eps"'),
        ("0.03137254901960784", "8", "8/255"),
        ("class_path: StandardCNN", "class_path:", "line 3: class_path is empty"),
        ("StandardCNN", "STANDARDCNN", "STANDARDCNN"),
        ("max_steps", "max_stepz", "max_stepz"),
        ("für", "f\udcfcr", "line 1: .*UTF-8"),
        (CONFIG, "", "holds no settings"),
    ],
)
def test_a_mistake_in_a_file_names_its_line_or_key(capsys, old, new, message):
    Path("run.yaml").write_text(CONFIG.replace(old, new), "utf-8", "surrogateescape")
    assert main(["fit", "--config=run.yaml", *QUIET]) == 2
    error = capsys.readouterr().err.splitlines()[-1]
    assert error.startswith("error: ")
    assert re.search(message, error)


@pytest.mark.parametrize("place", ["callback", "metric", "module"])
def test_a_class_that_refuses_a_setting_is_quoted_alone(capsys, place):
    with pytest.raises(ValueError, match="8/255") as refusal:
        PGD(8)
    attack = "{class_path: PGD, init_args: {eps: 8}}"
    metrics = f"{{pgd: {{class_path: AdversarialAccuracy, init_args: {{attack: {attack}}}}}}}"
    wrong = {
        "callback": f"--trainer.callbacks={{class_path: AdversarialTraining, init_args: {{attack: {attack}}}}}",
        "metric": f"--trainer.callbacks={{class_path: RobustnessMonitor, init_args: {{metrics: {metrics}}}}}",
        "module": "--model={class_path: AdvEOAPEnsemble, init_args: {eps: 8, architecture: cnn4}}",
    }
    assert main(["fit", "--model=StandardCNN", wrong[place], *DATA, *QUIET]) == 2
    assert capsys.readouterr().err.splitlines()[-1] == f"error: {refusal.value}"


@pytest.mark.parametrize("given", [["-c", "names.yaml"], ["--class-names", "[0, 010, 2.50, no]", "--name=2024"]])
def test_names_that_look_like_numbers_keep_their_spelling(saved, given):
    Path("names.yaml").write_text("class_names: [0, 010, 2.50, no]\nname: 2024")
    assert main(["audit", saved[1], *BRIEF, *given, "-c", '{eps: "3/255"}']) == 0
    report = Report.load("audit").to_dict()
    assert (report["class_names"], report["name"]) == (["0", "010", "2.50", "no"], "2024")
    assert report["settings"]["eps"] == 3 / 255


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights_with_three_callbacks():
    Path("run.yaml").write_text(CONFIG, "utf-8")
    model = "{class_path: AdvEOAPEnsemble, init_args: {num_classes: 4, in_channels: 1, architecture: cnn4, steps: 1}}"
    others = "{trainer: {callbacks: [{class_path: LOTOS, init_args: {mal: 0.1, every_n_steps: 2}}]}}"
    command = [
        "fit",
        "-c",
        "run.yaml",
        "-c",
        others,
        "--model",
        model,
        "--model.num_members=2",
        "--model.task_weight=1",
    ]
    command += ["--model.scheduler=cosine", "--trainer.max_steps=9", "--trainer.logger=false", *QUIET]
    killed(*command, "--trainer.callbacks+=tests.cli.test_cli.Kill")
    (last,) = Path("checkpoints").iterdir()
    checkpoint = torch.load(last, weights_only=True)
    assert checkpoint["global_step"] == 3
    assert {"AdversarialTraining", "LOTOS", "AdvEOAP"} <= checkpoint["callbacks"].keys()
    assert main([*command, f"--ckpt_path={last}"]) == 0
    assert main([*command, "--trainer.default_root_dir=unbroken"]) == 0
    assert_same(last_weights("checkpoints"), last_weights("unbroken"))
    assert largest_gap(last_weights("checkpoints"), checkpoint["state_dict"]) > 1e-3


@pytest.mark.slow
def test_an_audit_rebuilds_our_module_and_resumes_after_a_kill(saved, capsys):
    module, path = saved
    killed("audit", path, *BRIEF, "--data.fatal=20")
    assert not Path("audit/report.json").exists()
    assert main(["audit", path, *BRIEF]) == 0
    report = Report.load("audit")
    assert report.to_dict()["run"]["resumed_outcomes"] == 16
    expected = expected_outcomes(
        module, name="cnn.ckpt", class_names=Patterns().classes, details=report.to_dict()["details"]
    )
    assert outcomes_of(report.to_dict()) == outcomes_of(expected.to_dict())
    assert capsys.readouterr().out.startswith("\n".join([*str(expected).splitlines()[:4], "  It resumed"]))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in modules.__all__ if "Classifier" not in name])
def test_every_named_module_is_rebuilt_from_its_checkpoint_alone(name, monkeypatch):
    small = {"architecture": "cnn4"} if "Ensemble" in name else {"depth": 4, "width": 4}
    small = {"ResNet": {"depth": 20}, "GroupResNet": {"width": 4}}.get(name, small)
    trainer = make_trainer()
    trainer.strategy.connect(module := getattr(modules, name)(4, 1, mean=0.5, std=0.2, lr=0.3, **small))
    trainer.save_checkpoint("saved.ckpt", weights_only=True)
    audited = audited_module(monkeypatch, "saved.ckpt", *BRIEF)
    assert (type(audited), audited.hparams) == (type(module), module.hparams)
    assert_same(audited.state_dict(), module.state_dict())


def test_fail_under_sets_the_exit_status(saved):
    accuracy = expected_outcomes(saved[0]).robust_accuracy
    assert 0 < accuracy < 1
    assert main(["audit", saved[1], *BRIEF, "--fail-under", str(accuracy), "--out=passed"]) == 0
    assert main(["audit", saved[1], *BRIEF, "--fail-under", str(accuracy + 0.001), "--out=failed"]) == 1
    assert Path("failed/report.html").exists()


def test_an_audit_of_a_users_own_class(capsys):
    def same_as(module, *args):
        assert main(["audit", *args, *BRIEF]) == 0
        return Report.load("audit").to_dict()["samples"] == expected_outcomes(module).to_dict()["samples"]

    assert same_as(trained(Own(7), "own.ckpt"), "own.ckpt", "--model", "tests.cli.test_cli.Own")
    torch.save((bare := Bare()).state_dict(), "bare.pt")
    assert same_as(bare, "bare.pt", "--model", "tests.cli.test_cli.Bare")
    checkpoint = torch.load("own.ckpt", weights_only=True)
    checkpoint["hyper_parameters"]["activation"] = {"class_path": "torch.nn.Tanh"}
    torch.save(checkpoint, "tanh.ckpt")
    assert main(["audit", "tanh.ckpt", "--model=tests.cli.test_cli.Own", *BRIEF]) == 2
    assert "['activation'] are objects" in capsys.readouterr().err
    (tanh := Own(7, nn.Tanh())).load_state_dict(checkpoint["state_dict"])
    training = {"model": {"class_path": "tests.cli.test_cli.Own", "init_args": {"activation": "torch.nn.Tanh"}}}
    Path("run.yaml").write_text(json.dumps(training | {"trainer": {"max_epochs": 3}, "seed_everything": 1}))
    assert same_as(tanh, "tanh.ckpt", "--config=run.yaml")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("audit missing.ckpt", "There is no checkpoint missing.ckpt"),
        ("audit cut.ckpt", "cut.ckpt is damaged"),
        ("audit empty.ckpt", "empty.ckpt is damaged"),
        ("audit pickled.ckpt", "holds a fractions.Fraction"),
        ("audit .", "is a folder"),
        ("audit bare.pt", "Name the class"),
        ("audit bare.pt --model=nowhere.Net", "Cannot import the model 'nowhere.Net'"),
        ("audit bare.pt --model=StandardCNN", "do not fit this StandardCNN"),
        ("audit good.ckpt --data.count=0", "data set is empty"),
        ("audit good.ckpt --fail-under=50", "Did you mean 0.5?"),
        ("audit good.ckpt --eps=8", "Did you mean 8/255?"),
        ("audit good.ckpt --config=missing.yaml", "There is no config file missing.yaml"),
        ("test --ckpt_path=cut.ckpt", "cut.ckpt is damaged"),
        ("test --ckpt_path=good.ckpt --data.count=0", "test set is empty"),
        ("fit --model=StandardCNN --data.count=0 --trainer.max_epochs=1", "training set is empty"),
    ],
)
@pytest.mark.filterwarnings("ignore:Total length of")
def test_bad_input_gives_one_clear_line(saved, capsys, args, message):
    content = Path(saved[1]).read_bytes()
    for name, part in (("good", content), ("cut", content[:-900]), ("empty", b"")):
        Path(f"{name}.ckpt").write_bytes(part)
    torch.save({"state_dict": {}, "other": Fraction(1, 3)}, "pickled.ckpt")
    torch.save(small_cnn().state_dict(), "bare.pt")
    command, *own = args.split()
    assert main([command, *(BRIEF if command == "audit" else DATA + QUIET), *own]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line


def test_an_error_in_the_users_code_keeps_its_traceback(saved, capsys, monkeypatch):
    monkeypatch.setattr(Patterns, "__getitem__", lambda *_: int("x"))
    assert main(["audit", saved[1], *BRIEF]) == 2
    assert "Traceback" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["", "fit", "audit"])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert {"": "audit", "fit": "--trainer.max_epochs", "audit": "--fail-under"}[command] in capsys.readouterr().out


def test_without_the_extra_it_names_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "jsonargparse", None)
    assert main(["fit"]) == 2
    assert 'pip install ".[cli]"' in capsys.readouterr().err


def tiny_vit(num_classes: int = 4) -> nn.Module:
    from torchvision.models import VisionTransformer

    return VisionTransformer(8, 2, num_layers=1, num_heads=1, hidden_dim=8, mlp_dim=8, num_classes=num_classes)


COLOUR = "--model.model=tests.cli.test_cli.tiny_vit"
RECIPES = {
    "digits": "fit",
    "trades": "fit",
    "adveoap": "fit --model.in_channels=1 --model.architecture=cnn4 --model.num_members=2 --model.steps=1",
    "lotos": "fit --model.in_channels=1 --model.architecture=resnet20 --model.num_members=2",
    "equivariant": "fit --model.in_channels=1 --model.depth=4 --model.width=4",
    "soft_equivariance": f"fit {COLOUR}",
    "holder": f"test {COLOUR}",
}


class Colours(Patterns):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x.expand(3, -1, -1), y


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("examples/*.yaml")))
@pytest.mark.filterwarnings("ignore:.*configure_optimizers. will be overridden")
def test_each_recipe_parses_as_it_is_and_runs_on_a_small_scale(name, capsys):
    command, *smaller = RECIPES[name].split()
    config = f"--config={ROOT}/examples/{name}.yaml"
    with pytest.raises(SystemExit, match="0"):
        main([command, config, "--print_config"])
    assert yaml.safe_load(capsys.readouterr().out)["data"]["class_path"].startswith("lightning_robust.data.")
    data = f"--data=tests.cli.test_cli.{'Colours' if COLOUR in smaller else 'Patterns'}"
    small = [*smaller, data, "--data.count=2", "--trainer.fast_dev_run=true", *QUIET]
    assert main([command, config, *small]) == 0
