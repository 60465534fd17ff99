"""The help of `audit`, and the options that take the user's attacks and metrics."""

import importlib
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

from lightning_robust.attacks import FGSM, PGD
from lightning_robust.audit import Report
from lightning_robust.cli import main
from lightning_robust.cli._audit_options import make_parser, parse_options
from lightning_robust.metrics import AdversarialDistance, CleanAccuracy
from tests.cli.test_cli import BRIEF, Bare

pytestmark = pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")

F1 = "{class_path: torchmetrics.classification.MulticlassF1Score, init_args: {num_classes: 4}}"
CONFIG = f"""\
keep-adversarial: true
attacks:
  one step: {{class_path: FGSM, init_args: {{eps: 0.5}}}}
metrics:
  f1: {F1}
  mine: {__name__}.Mine
"""


class Mine(CleanAccuracy):
    pass


def parsed(*words):
    return parse_options(["--eps=0.1", *words])[0]


def test_the_help_lists_exactly_the_parsers_options(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["audit", "net.ckpt", "-h"])
    listed = re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE)
    options = {name for action in make_parser()._actions for name in action.option_strings}
    plain = {name for name in options if re.fullmatch(r"--\w+", name)} - {"--print_shtab", "--print_completion"}
    assert sorted(f"--{name[2:].replace('-', '_')}" for name in listed) == sorted(plain)


def test_lists_of_attacks_and_metrics():
    attacks = "[{class_path: PGD, init_args: {eps: 4/255, steps: 3}}, {class_path: FGSM, init_args: {eps: 0.1}}]"
    accuracy = "{class_path: torchmetrics.Accuracy, init_args: {task: multiclass, num_classes: 4}}"
    options = parsed("--attacks", attacks, "--metrics", f"[AdversarialDistance, {F1}, {accuracy}, {__name__}.Mine]")
    assert (list(map(type, options.attacks)), options.attacks[0].eps) == ([PGD, FGSM], 4 / 255)
    assert list(map(type, options.metrics)) == [AdversarialDistance, MulticlassF1Score, MulticlassAccuracy, Mine]


def test_one_class_needs_no_list():
    options = parsed("--attacks", "PGD", "--attacks.eps", "4/255", "--metrics", "CleanAccuracy")
    assert ([attack.eps for attack in options.attacks], list(map(type, options.metrics))) == (
        [4 / 255],
        [CleanAccuracy],
    )


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["net.ckpt"], False),
        (["net.ckpt", "--keep-adversarial"], True),
        (["--keep-adversarial", "net.ckpt"], True),
        (["--keep_adversarial", "false", "net.ckpt"], False),
    ],
)
def test_keep_adversarial_is_a_flag(words, expected):
    options = parsed(*words)
    assert (options.keep_adversarial, options.checkpoint) == (expected, "net.ckpt")


def test_a_config_with_attacks_and_metrics_reaches_the_report():
    torch.save(Bare().state_dict(), "bare.pt")
    Path("audit.yaml").write_text(CONFIG)
    assert main(["audit", "bare.pt", "--model=tests.cli.test_cli.Bare", *BRIEF, "--eps=0.5", "-c=audit.yaml"]) == 0
    page = Path("audit/report.html").read_text("utf-8")
    assert [name for name in ("one step", "f1", "mine") if name not in page] == []
    assert "one step" in Report.load("audit").to_dict()["broken_by"]
    assert list(Path("audit").rglob("*.safetensors"))


@pytest.mark.parametrize("command", [[], ["audit"], ["compare"]])
def test_help_imports_neither_torch_nor_lightning(command):
    """Importing the command again is enough, and far quicker than a new process."""
    heavy = ("jsonargparse", "lightning", "pytorch_lightning", "timm", "torch", "torchmetrics", "transformers")
    with mock.patch.dict(sys.modules):
        for name in list(sys.modules):
            if name.partition(".")[0] == "lightning_robust":
                del sys.modules[name]
            elif name.partition(".")[0] in heavy:
                sys.modules[name] = None
        sys.modules.update(dict.fromkeys(heavy))
        with pytest.raises(SystemExit, match="0"):
            importlib.import_module("lightning_robust.cli").main([*command, "--help"])
