"""An audit gives the CPU's report on a device, from Python and from the command line."""

import copy
import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch import nn

from lightning_robust import Ensemble
from lightning_robust.audit import Report, audit
from lightning_robust.audit._sections.symmetry import GeometricSection
from lightning_robust.audit._settings import OPTIONAL_SECTIONS, PRESETS
from lightning_robust.core.precision import without_tf32
from lightning_robust.geometric import Affine, BoxSearch
from tests.devices import conditions
from tests.devices.determinism import deterministic
from tests.support import fitted, loader, outcomes_of, samples

pytestmark = pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")

condition = conditions.condition

BRIEF = PRESETS["quick"]._replace(
    pgd_steps=2, steps=2, masking_queries=2, radii=(0, 1), transform=Affine(degrees=40), search=BoxSearch(20)
)


class Linear(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(16, 4))


class Patterns(LightningDataModule):
    def test_dataloader(self):
        return loader(4, 4)


@pytest.fixture(autouse=True)
def _brief_and_in_float32(monkeypatch):
    monkeypatch.setitem(PRESETS, "quick", BRIEF)
    with without_tf32():
        yield


@pytest.fixture(scope="module")
def ensemble():
    torch.manual_seed(0)
    return Ensemble([fitted(Linear()), fitted(Linear())]).eval()


def audited_on_both(condition, model, data, eps, **settings):
    expected, moved = audit(model, data, eps, progress=False, **settings), copy.deepcopy(model).to(condition.device)
    with condition.holding():
        found = audit(moved, data, eps, progress=False, **settings)
    assert found.to_dict()["run"]["device"] == condition.device.type
    assert outcomes_of(found.to_dict()) == outcomes_of(expected.to_dict())
    return found


@pytest.mark.parametrize("eps", [0.5, pytest.param(0.12, marks=pytest.mark.slow)])
def test_every_section_gives_the_results_of_the_cpu(condition, ensemble, eps):
    """Samples that survive cost most of the time, and the larger radius leaves none."""
    report = audited_on_both(condition, ensemble, loader(8, 8), eps, max_samples=4)
    assert not report.to_dict()["skipped"]
    assert report.robust_accuracy < report.clean_accuracy
    assert (report.robust_accuracy > 0) == (eps < 0.5)


@pytest.mark.slow
def test_under_deterministic_algorithms(device, ensemble):
    with deterministic(device):
        audited_on_both(conditions.Condition(device), ensemble, loader(4, 4), 0.5)


@pytest.mark.slow
def test_a_curve_from_distances_on_a_part_of_a_stream(condition, ensemble, monkeypatch):
    monkeypatch.setitem(PRESETS, "quick", BRIEF._replace(radii=PRESETS["thorough"].radii))
    monkeypatch.setattr("lightning_robust.audit._sections.curve._STEPS", 10)
    skip = set(OPTIONAL_SECTIONS) - {"curve"}
    audited_on_both(condition, ensemble.members[0], [samples(6)], 0.4, norm="l2", skip=skip, max_samples=3)


@pytest.mark.slow
def test_an_audit_that_began_on_the_cpu_resumes_on_the_device(condition, ensemble, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, settings = ensemble.members[0], {"eps": 0.12, "progress": False, "skip": ["masking", "curve"]}
    expected = audit(model, loader(4, 4), **settings)
    with monkeypatch.context() as patch:
        patch.setattr(GeometricSection, "measure", interrupt)
        with pytest.raises(KeyboardInterrupt):
            audit(model, loader(4, 4), folder="out", **settings)
    moved, data = copy.deepcopy(model).to(condition.device), loader(4, 4)
    with condition.holding():
        audit(moved, data, folder="out", **settings)
    saved = Report.load("out").to_dict()
    assert saved["run"]["resumed_outcomes"] == 4 * 2
    assert outcomes_of(saved) == outcomes_of(expected.to_dict())
    assert "data:image" in Path("out/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_command(condition, ensemble, on_device, monkeypatch):
    from lightning_robust.cli import _audit, main  # a GPU machine may lack jsonargparse

    if condition.default is not None:
        pytest.skip("a command has no default device")
    torch.save(ensemble.members[0].state_dict(), "weights.pt")
    words = ["audit", "weights.pt", f"--model={__name__}.Linear", f"--data={__name__}.Patterns", "--eps=0.12"]
    assert main([*words, "--accelerator=cpu", "--out=cpu", "--progress=false"]) == 0
    settings = _audit.trainer_settings
    monkeypatch.setattr(_audit, "trainer_settings", lambda *given: settings(*given) | on_device())
    with condition.holding():
        assert main([*words, "--out=device", "--progress=false"]) == 0
    expected, found = (json.loads(Path(name, "report.json").read_bytes()) for name in ("cpu", "device"))
    assert found["run"]["device"] == condition.device.type
    assert outcomes_of(found) == outcomes_of(expected)
