"""The package as users get it: from a wheel or a git URL, in an environment outside the checkout.

That environment borrows this one's dependencies, unless FRESH_INSTALL is set, as by `make test-install`.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest

from lightning_robust.audit import Report
from tests.support import ROOT

IS_FRESH = bool(os.environ.get("FRESH_INSTALL"))
EXTRAS = ("torchvision", "torchattacks", "sklearn", "matplotlib", "jsonargparse")
IMPORT_EVERYTHING = f"""
import importlib, importlib.util, pkgutil, sys
assert not any(map(importlib.util.find_spec, {EXTRAS}))
import lightning_robust
for found in pkgutil.iter_modules(lightning_robust.__path__, "lightning_robust."):
    importlib.import_module(found.name)
assert lightning_robust.__file__.startswith(sys.prefix)
"""


def run(*command, status=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=1800)
    assert result.returncode == status, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(
        ROOT / "lightning_robust", folder / "lightning_robust", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        run("git", "-C", folder, *command)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    isolation = [] if IS_FRESH else ["--no-build-isolation"]
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", *isolation, "-w", repository / "dist", repository)
    return next(repository.glob("dist/*.whl"))


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    yield folder / "bin"
    shutil.rmtree(folder)


def pip(scripts, *arguments):
    return run(sys.executable, "-m", "pip", "--python", scripts / "python", *arguments)


def borrow_dependencies(scripts, without):
    folder = Path(tempfile.mkdtemp(dir=scripts.parent))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("lightning_robust", *without)):
            (folder / entry.name).symlink_to(entry)
    (next(scripts.parent.glob("lib/*/site-packages")) / "borrowed.pth").write_text(str(folder))


def install(scripts, requirement, without=()):
    if not IS_FRESH:
        borrow_dependencies(scripts, without)
    pip(scripts, "uninstall", "-y", "lightning-robust")
    pip(scripts, "install", *([] if IS_FRESH else ["--no-deps", "--no-build-isolation", "-I"]), requirement)


def test_the_wheel_has_every_file_of_the_package(repository, wheel):
    files = {path.relative_to(repository) for path in (repository / "lightning_robust").rglob("*") if path.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        assert {Path(name) for name in archive.namelist() if ".dist-info/" not in name} == files


@pytest.mark.slow
def test_without_extras_it_imports_and_leaves_requests_alone(wheel, scripts):
    (folder,) = (path for path in zipfile.Path(wheel).iterdir() if path.name.endswith(".dist-info"))
    required = {re.match(r"[\w-]+", line)[0] for line in PathDistribution(folder).requires if "extra" not in line}
    assert required == {"e2cnn", "lightning", "numpy", "safetensors", "scipy", "torch", "torchmetrics", "tqdm"}
    if IS_FRESH:
        pip(scripts, "install", "requests")
        before = pip(scripts, "show", "requests").splitlines()[1]
    install(scripts, wheel, without=(*EXTRAS, "scikit_learn"))
    run(scripts / "python", "-c", IMPORT_EVERYTHING)
    if IS_FRESH:
        assert pip(scripts, "show", "requests").splitlines()[1] == before


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_first_example_and_the_command_line_run(source, repository, wheel, scripts, tmp_path):
    address = wheel.as_uri() if source == "wheel" else f"git+file://localhost{repository}"
    install(scripts, f"lightning-robust[cli,examples] @ {address}")
    run(scripts / "lightning-robust", "fit", "--config", ROOT / "examples/digits.yaml")
    checkpoint = tmp_path / "checkpoints/digits.ckpt"
    ranks = 2 if source == "wheel" else 1
    options = f"--data DigitsDataModule --eps 8/255 --max-samples 4 --accelerator cpu --devices {ranks} --fail-under 0"
    assert run(scripts / "lightning-robust", "audit", checkpoint, *options.split()).count("Robust accuracy") == 1
    assert Report.load("audit").to_dict()["run"]["ranks"] == ranks
    assert (tmp_path / "audit/report.html").exists()
    shutil.rmtree("audit")
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    run(scripts / "python", "-c", f"{example}\nassert trainer.callback_metrics['val/robust'] > 0.5")
