"""The manual is true to the product: its examples run, its links lead somewhere, and its site builds."""

import importlib
import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
from lightning.pytorch.cli import LightningCLI
from markdown.extensions.toc import slugify

import lightning_robust
from lightning_robust import callbacks
from lightning_robust.data import DigitsDataModule
from lightning_robust.modules import AdvEOAPEnsemble, StandardCNN
from tests.support import ROOT

PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text("utf-8")
    for pattern in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "callbacks/*.md", "docs/**/*.md")
    for page in sorted(ROOT.glob(pattern))
}
RUN_BY_TEST_EXAMPLES = ("README.md", "docs/tutorial.md")
SLOW_PAGES = (
    "callbacks/AdvEOAP.md",
    "callbacks/AdversarialTraining.md",
    "callbacks/AWP.md",
    "callbacks/DVERGE.md",
    "callbacks/FastAdversarialTraining.md",
    "callbacks/GAL.md",
    "callbacks/IGAT.md",
    "callbacks/LOTOS.md",
    "callbacks/PDD.md",
    "callbacks/RobustnessMonitor.md",
    "callbacks/SoftEquivariance.md",
    "callbacks/TRADES.md",
    "callbacks/TRS.md",
    "docs/how-to/check-gradient-masking.md",
    "docs/how-to/train-an-ensemble.md",
    "docs/papers/",
    "docs/reference/attacks.md",
    "docs/reference/models-and-data.md",
    "docs/reference/strong-attacks.md",
)
CATALOGUE = sorted(set(callbacks.__all__) - {"TrainingCallback"})

pytestmark = pytest.mark.filterwarnings("ignore:Predictions have collapsed")


def examples():
    for page, text in PAGES.items():
        if page not in RUN_BY_TEST_EXAMPLES:
            for number, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL), start=1):
                marks = [pytest.mark.slow] if page.startswith(SLOW_PAGES) else []
                yield pytest.param(code, id=f"{page} {number}", marks=marks)


@pytest.mark.parametrize("code", list(examples()))
def test_example_runs(code):
    exec(code, {})


def without_code_blocks(text):
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", without_code_blocks(path.read_text("utf-8")), re.MULTILINE)
    return {slugify(heading, "-") for heading in headings}


def leads_somewhere(page, link):
    target, _, anchor = link.partition("#")
    path = page.parent / target if target else page
    return path.exists() and (not anchor or anchor in anchors(path))


@pytest.mark.parametrize("page", PAGES)
def test_links_and_images_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", without_code_blocks(PAGES[page]))
    links = re.findall(r"\]\((?!https?:)([^)\s]+)", prose)
    assert [link for link in links if not leads_somewhere(ROOT / page, link)] == []


def test_every_callback_has_a_card_and_a_config():
    expected = {f"{name}.{kind}" for name in CATALOGUE for kind in ("md", "yaml")}
    assert {path.name for path in ROOT.glob("callbacks/*")} == expected
    assert [name for name in CATALOGUE if f"/{name}.md)" not in PAGES["docs/reference/callbacks.md"]] == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*gradients are all zero")
@pytest.mark.parametrize(
    ("left_out", "key"), [("FastAdversarialTraining", "adversarial"), ("AdversarialTraining", "fast")]
)
def test_configs_stack_and_train(monkeypatch, left_out, key):
    """Only one callback may replace the batch."""
    names = [name for name in CATALOGUE if name != left_out]
    configs = [f"--config={ROOT}/callbacks/{name}.yaml" for name in names]
    model = ["--model.architecture=cnn4", "--model.in_channels=1", "--model.num_members=2", "--model.lr=0.002"]
    small = ["--data.batch_size=8", "--trainer.fast_dev_run=true", "--trainer.accelerator=cpu"]
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", *configs, *model, *small])
    trainer = LightningCLI(AdvEOAPEnsemble, DigitsDataModule, seed_everything_default=0).trainer
    assert {type(callback).__name__ for callback in trainer.callbacks} >= set(names)
    assert {"train/adveoap/loss", f"train/{key}/loss", "val/robust"} <= trainer.logged_metrics.keys()
    assert {"train/lotos/penalty", "train/spectral/norm_estimate/max"} <= trainer.logged_metrics.keys()


def test_a_config_can_hold_the_geometric_metric(monkeypatch, tmp_path):
    def built(path, **settings):
        return {"class_path": f"lightning_robust.{path}", "init_args": settings}

    parts = [built("geometric.Affine", degrees=5, translate=[0.1, 0]), built("geometric.Brightness", amount=0.1)]
    transform, search = built("geometric.Compose", transforms=parts), built("geometric.HolderSearch", max_queries=3)
    metrics = {"geometry": built("metrics.GeometricRobustness", transform=transform, search=search)}
    settings = {"callbacks": [built("callbacks.RobustnessMonitor", metrics=metrics)], "fast_dev_run": True}
    (tmp_path / "config.yaml").write_text(json.dumps({"trainer": settings, "model": {"in_channels": 1, "depth": 4}}))
    monkeypatch.setattr(sys, "argv", ["train.py", "validate", f"--config={tmp_path}/config.yaml"])
    logged = LightningCLI(StandardCNN, DigitsDataModule, seed_everything_default=0).trainer.callback_metrics
    assert logged["val/geometry/unsafe"] + logged["val/geometry/unknown"] == pytest.approx(1)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    build = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert build.returncode == 0, build.stderr
    return folder


def public_packages():
    inner = [
        f"lightning_robust.{found.name}" for found in pkgutil.iter_modules(lightning_robust.__path__) if found.ispkg
    ]
    return [
        package for package in map(importlib.import_module, ["lightning_robust", *inner]) if hasattr(package, "__all__")
    ]


@pytest.mark.slow
def test_the_site_shows_exactly_the_public_names(site):
    pages = "".join(page.read_text("utf-8") for page in site.glob("reference/api/*.html"))
    expected = {f"{package.__name__}.{name}" for package in public_packages() for name in package.__all__}
    assert set(re.findall(r'<h2 id="([\w.]+)"', pages)) == expected


@pytest.mark.slow
def test_the_site_has_every_page(site):
    expected = {Path(page.removeprefix("docs/")).with_suffix(".html") for page in PAGES if page != "README.md"}
    assert [page for page in expected if not (site / page).exists()] == []


@pytest.mark.slow
def test_the_site_loads_nothing_from_other_hosts(site):
    remote = re.compile(r"""(?:<link[^>]*\bhref=|\bsrc=|url\(|@import )["']?(?:https?:)?//""")
    files = [*site.rglob("*.html"), *site.rglob("*.css")]
    assert files
    assert [path.name for path in files if remote.search(path.read_text("utf-8"))] == []
