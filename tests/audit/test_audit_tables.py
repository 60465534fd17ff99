"""Audits with a radius, bounds and a mask for each feature, against the closed forms of linear models."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lightning_robust import Ensemble, InputSpace, RobustnessWarning
from lightning_robust.attacks import PGD
from lightning_robust.audit import Report, audit
from lightning_robust.audit._sections.by_metrics import MetricCurveSection
from lightning_robust.audit._settings import OPTIONAL_SECTIONS
from lightning_robust.geometric import BoxSearch
from tests.audit.test_report import Page

slow = pytest.mark.slow
_generator = torch.Generator().manual_seed(0)
ROWS = torch.rand(30, 4, generator=_generator) * torch.tensor([72, 1, 3000, 4]) + torch.tensor([18, 0, 0, -2])
TARGETS = torch.randn(30, generator=_generator)
WEIGHTS, BIAS = torch.tensor([0.04, -1.5, 0.001, 0.5]), -2.9
EPS, MASK = [2, 0.25, 300, 1], [True, True, True, False]
LOW, HIGH = torch.tensor([18, 0, 0, -math.inf]), torch.tensor([90, 1, math.inf, math.inf])
SPACE = InputSpace((LOW, HIGH), mask=MASK)


def regressor():
    model = nn.Linear(4, 1)
    model.load_state_dict({"weight": WEIGHTS[None], "bias": torch.tensor([BIAS])})
    return model


def extremes(multiple):
    """The least and the largest output in each row's box."""
    radii = multiple * torch.tensor(EPS) * torch.tensor(MASK)
    ends = torch.stack([(ROWS - radii).maximum(LOW), (ROWS + radii).minimum(HIGH)]) * WEIGHTS
    return ends.amin(dim=0).sum(dim=1) + BIAS, ends.amax(dim=0).sum(dim=1) + BIAS


def worst_errors(multiple):
    return (torch.stack(extremes(multiple)) - TARGETS).abs().amax(dim=0)


def run(model, y, eps=EPS, space=SPACE, **settings):
    return audit(model, [(ROWS, y)], eps, space=space, progress=False, **settings)


@pytest.mark.parametrize("preset", ["quick", pytest.param("thorough", marks=slow)])
def test_a_linear_regressor_gets_its_exact_error_at_every_multiple(preset):
    content = run(regressor(), TARGETS, np.array(EPS), preset=preset).to_dict()
    curve = {point["multiple"]: point["metrics"]["mae"]["value"] for point in content["parts"]["curve"]["points"]}
    assert curve == pytest.approx({multiple: worst_errors(multiple).mean().item() for multiple in curve}, rel=1e-4)
    assert (curve.keys() >= {0, 0.5, 1, 2}, content["metrics"]["mae"]["attacked"]["value"]) == (True, curve[1])


@pytest.mark.parametrize(
    ("preset", "skip"),
    [("quick", ["masking"]), pytest.param("quick", [], marks=slow), pytest.param("thorough", [], marks=slow)],
)
@pytest.mark.filterwarnings("ignore:AutoAttack departs")
def test_each_row_of_a_linear_classifier_gets_its_exact_answer(preset, skip):
    y = (extremes(0)[0] > 0).long()
    report = run(regressor(), y, torch.tensor(EPS), preset=preset, skip=skip)
    content = report.to_dict()

    def survives(multiple):
        least, largest = extremes(multiple)
        return (least > 0) | (largest < 0)

    assert [sample["robust"] for sample in content["samples"]] == survives(1).tolist()
    curve = {point["multiple"]: point["accuracy"]["count"] for point in content["parts"]["curve"]["points"]}
    assert curve == {multiple: survives(multiple).sum() for multiple in curve}
    assert (curve[0] > curve[0.5] > curve[1] > curve[2] > 0, report.doubts) == (True, [])
    assert skip or content["parts"]["masking"]["shares"]["unbounded"]["count"] == 0
    assert "its own limit, from 0.25 to 300, in the 75.0% of values that may change (the linf norm)" in str(report)


@slow
@pytest.mark.parametrize("fixing", [{}, {"eps": [*EPS[:3], 0], "space": InputSpace((LOW, HIGH))}])
def test_a_fixed_column_that_is_an_index_never_moves(fixing):
    net, embedding, y = regressor(), nn.Embedding.from_pretrained(torch.zeros(3, 1)), (extremes(0)[0] > 0).long()
    report = run(lambda x: net(x) + embedding(x[:, 3].long() + 1), y, skip="curve", **fixing)
    least, largest = extremes(1)
    assert report.robust_accuracy == pytest.approx(((least > 0) | (largest < 0)).float().mean())
    assert "as indices" in report.skipped["masking"]


@slow
def test_a_gradient_that_only_fixed_features_have_is_a_doubt():
    with pytest.warns(RobustnessWarning, match="For 30 of 30 samples the gradient is zero"):
        run(lambda x: x[:, 3] + (x[:, 1] - 1.5).relu(), TARGETS, skip="curve")


@slow
def test_radii_with_an_axis_for_the_batch_are_listed_too():
    run(regressor(), TARGETS, [EPS], folder=".", skip="curve")
    assert "23000Nobound" in "".join(Page(Path("report.html")).text.split())


@slow
def test_the_files_say_what_could_change():
    run(regressor(), TARGETS, folder=".")
    settings, text = Report.load(".").to_dict()["settings"], "".join(Page(Path("report.html")).text.split())
    assert (settings["eps"], settings["space"]["mask"]) == (EPS, MASK)
    assert settings["space"]["bounds"] == [[18, 0, 0, None], [90, 1, None, None]]
    assert all(row in text for row in ("021890", "23000Nobound", "3FixedNoboundNobound", "0.5timeseps"))


@slow
@pytest.mark.parametrize(
    ("change", "resumed"),
    [
        ({}, 30),
        ({"eps": [2, 0.3, 300, 1]}, 0),
        ({"space": InputSpace((LOW, HIGH), mask=[True, False, True, True])}, 0),
        ({"space": InputSpace((LOW - 1, HIGH), mask=MASK)}, 0),
    ],
)
def test_only_the_same_threat_is_resumed(change, resumed, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(MetricCurveSection, "measure", lambda *_: 1 / 0)
        run(regressor(), TARGETS, folder="out")
    assert run(regressor(), TARGETS, folder="out", **change).to_dict()["run"]["resumed_outcomes"] == resumed


@slow
def test_a_patch_of_an_image_limits_the_attacks_and_not_the_transforms():
    x, patch = torch.rand(12, 1, 4, 4) / 2 + 0.25, torch.arange(16).view(4, 4) < 6
    model = Ensemble(nn.Sequential(nn.Flatten(), nn.Linear(16, 2)) for _ in range(2))
    gradient = torch.autograd.functional.jacobian(lambda x: model(x).diff()[0, 0], x[:1])[0, 0]
    margins = model(x).diff().abs()[:, 0]
    eps = (margins.quantile(0.5) / gradient[patch].abs().sum()).item()
    worst = (x - model(x).diff().sign()[..., None, None] * eps * gradient.sign() * patch).clamp(0, 1)
    data, settings = [(x, model(x).argmax(dim=1))], {"search": BoxSearch(20), "skip": "masking", "progress": False}
    masked = audit(model, data, eps, space=InputSpace(mask=patch), folder="out", **settings).to_dict()
    assert [sample["robust"] for sample in masked["samples"]] == (model(worst).argmax(dim=1) == data[0][1]).tolist()
    assert 0 < masked["robust_accuracy"]["count"] < 12
    whole = audit(model, data, eps, **settings).to_dict()
    assert all(masked["parts"][name] == whole["parts"][name] for name in ("equivariance", "geometric"))
    assert (list(masked["skipped"]), list(whole["skipped"])) == (["masking", "diversity"], ["masking"])
    bounded = audit(model, data, eps, space=InputSpace((0, 1 + patch)), folder="other", **settings)
    assert "bounds differ between features" in bounded.skipped["geometric"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eps": [1, 2, 3]}, r"eps has shape \(3,\)"),
        ({"space": InputSpace(None, mask=[True, False])}, r"mask has shape \(2,\)"),
        ({"space": InputSpace(([0] * 5, 1e4))}, r"bounds has shape \(5,\)"),
        ({"space": None}, "give the audit space="),
        ({"norm": "l2"}, 'needs norm="linf"'),
        ({"eps": [0] * 4}, "above 0"),
        ({"extra_attacks": [PGD([2, 0.5, 300, 1], space=SPACE)]}, "leaves the audit's ball"),
        ({"extra_attacks": [PGD(EPS, space=InputSpace((LOW, HIGH)))]}, "leaves the audit's ball"),
        ({"extra_attacks": [lambda model, x, y: x + torch.tensor([0, 0, 0, 0.5])]}, "moved a fixed entry"),
        ({"extra_attacks": [lambda model, x, y: x + torch.tensor([0, 0, 301, 0])]}, "past its own radius"),
    ],
)
def test_mistakes_name_their_setting(settings, message):
    with pytest.raises(ValueError, match=message):
        run(regressor(), TARGETS, skip=OPTIONAL_SECTIONS, **settings)
