"""An audit with the user's attacks and metrics, and one without labels."""

import functools
import math

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

from lightning_robust import InputSpace, RobustnessWarning, metrics
from lightning_robust.attacks import FGSM, PGD, MinimumNorm, TorchAttack, Transfer, WorstCase
from lightning_robust.audit import audit, compare
from lightning_robust.audit._settings import OPTIONAL_SECTIONS
from lightning_robust.audit.internal import LoaderOfFolder
from lightning_robust.geometric import Affine, BoxSearch, Brightness, GeometricAttack
from lightning_robust.tasks import Regression, Segmentation
from tests.audit.test_audit import attacks_of, stop_in_batch
from tests.audit.test_audit_samples import X, Y, errs_in_a_corner, near_the_corner, run, threshold
from tests.support import CLASSES, Flat, Function, samples, trace_of
from tests.tasks.test_task_of_the_step import WITH_VOID, maps
from tests.tasks.test_task_of_the_step import X as IMAGES

slow = pytest.mark.slow
LINE = [(X[:25], Y[:25]), (X[25:], Y[25:])]


def brighten(model, x, y):
    return (x + 0.25).clamp(max=1)


def test_attacks_replace_the_audits_own_at_every_radius():
    report = run(threshold, LINE, attacks={"one step": FGSM(0.1)}, skip=[]).to_dict()
    assert (attacks_of(report), report["settings"]["attacks"]) == (["one step"], ["one step"])
    assert (report["broken_by"], report["settings"]["own_threat"], report["doubts"]) == ({"one step": 8}, False, [])
    assert [point["accuracy"]["count"] for point in report["parts"]["curve"]["points"]] == [40, 36, 32, 24]


@pytest.mark.parametrize(
    ("attack", "survivors"), [(brighten, 30), (PGD(0.05), 36), (PGD(0.2), 24), (PGD(0.15, norm="l2"), 28)]
)
def test_a_threat_of_their_own_is_not_passed_off_as_the_ball(attack, survivors):
    report = run(threshold, LINE, attacks=[attack], skip=[]).to_dict()
    assert (report["robust_accuracy"]["count"], report["settings"]["own_threat"]) == (survivors, True)
    assert all("threat of their own" in report["skipped"][name] for name in ("curve", "masking"))


def test_what_they_miss_in_the_ball_is_a_doubt():
    with pytest.warns(RobustnessWarning):
        report = run(errs_in_a_corner, near_the_corner(6, 4), attacks=PGD(0.1, 5), skip=["curve"])
    assert report.robust_accuracy == 1
    assert any("broke 6 of 10 samples that your attacks missed" in doubt for doubt in report.doubts)
    assert not any("count against" in doubt for doubt in report.doubts)


def test_they_are_followed_up_as_in_a_metric():
    assert run(lambda x: threshold(Flat.apply(x)), LINE, attacks=[PGD(0.1, random_start=False)]).robust_accuracy == 0.8


def test_they_take_the_audits_space():
    space = InputSpace(mean=0.5, std=0.25)
    report = run(lambda x: threshold(space.to_pixels(x)), [(space.from_pixels(X), Y)], attacks=[PGD(0.1)], space=space)
    assert (report.robust_accuracy, report.to_dict()["settings"]["own_threat"]) == (0.8, False)


@slow
def test_so_do_nested_ones_transforms_and_our_metrics():
    space = InputSpace(mean=0, std=4)  # the batch stays within [0, 1], so the default space would not refuse it
    data = [(X.view(-1, 1, 1, 1).expand(-1, 1, 2, 2) / 4, Y)]

    def audited(**settings):
        return run(lambda x: threshold(4 * x.mean(dim=(2, 3))), data, space=space, **settings)

    series = WorstCase([PGD(0.1), PGD(0.1, norm="l2"), lambda model, x, y: x])
    twin = Function(nn.Linear(1, 1), lambda _, x: threshold(4 * x.mean(dim=(2, 3))))
    for attack in (series, Transfer(series, twin), GeometricAttack(Brightness(0.1))):
        assert audited(attacks=[attack]).robust_accuracy == 0.8
    found = audited(metrics=[metrics.AdversarialAccuracy(eps=0.1), metrics.AdversarialDistance("linf")]).extra_metrics
    assert list(found.values()) == pytest.approx([0.8, 0.2375], rel=0.01)
    with pytest.raises(ValueError, match=r"Give the metric, or its attack, space=InputSpace\("):
        audited(metrics=[metrics.AccuracyCurve(PGD(0.1), [0.1])])


def test_a_threat_of_their_own_is_put_in_words():
    report = run(threshold, LINE, attacks={"both": WorstCase([FGSM(0.05), brighten])})
    assert "both, with changes of up to 0.05 to each input value" in str(report)
    assert "(the linf norm), or no stated limit" in str(report)


class Shift(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, model, x, y):
        return (x + self.size).clamp(0, 1)


def with_settings(size, targeted=False):
    settings = {"size": size}
    if targeted:
        sign = -1
    return lambda model, x, y: (x + settings["size"] * (sign if targeted else 1)).clamp(0, 1)


def with_surrogate(size):
    surrogate = nn.Linear(1, 2)
    surrogate.load_state_dict({"weight": torch.tensor([[-size], [size]]), "bias": torch.tensor([size, -size]) / 2})
    return Transfer(FGSM(0.1), surrogate)


@pytest.mark.parametrize(
    "make",
    [
        Shift,
        pytest.param(lambda size: lambda model, x, y: (x + size).clamp(0, 1), marks=slow),
        pytest.param(lambda size: functools.partial(Shift(size).forward), marks=slow),
        pytest.param(lambda size: TorchAttack(lambda model, x, y: (x + size).clamp(0, 1), eps=0.1), marks=slow),
        pytest.param(with_surrogate, marks=slow),
        pytest.param(lambda size: Shift(nn.Parameter(torch.tensor(size))), marks=slow),
        pytest.param(lambda size: Shift(np.float32(size)), marks=slow),
        with_settings,
    ],
)
def test_a_comparison_sees_the_settings_that_an_attack_does_not_show(make):
    strong, again, weak = (run(threshold, LINE, attacks={"mine": make(size)}) for size in (0.1, 0.1, 0.01))
    assert compare(strong, again).failures == []
    assert ["'mine' held other numbers" in failure for failure in compare(strong, weak).failures] == [True]


@slow
def test_an_extra_attack_with_other_settings_is_a_doubt_about_b():
    strong, weak = (run(threshold, LINE, extra_attacks=[Shift(size)]) for size in (0.1, 0.01))
    assert ["may be weaker" in failure for failure in compare(strong, weak).failures] == [True]


def test_a_built_attack_of_torchattacks_is_refused_with_the_way_to_name_it(torchattacks):
    with pytest.raises(TypeError, match=r'TorchAttack\("PGD"'):
        run(threshold, LINE, attacks=[torchattacks.PGD(nn.Linear(1, 2))])


def test_a_transform_is_a_threat_and_what_it_leaves_undecided_is_not_robust():
    def robust(search):
        images, attack = X.view(-1, 1, 1, 1).expand(-1, 1, 2, 2), GeometricAttack(Brightness(0.1), search)
        return run(lambda x: threshold(x.mean(dim=(2, 3))), [(images, Y)], attacks=[attack]).to_dict()

    assert robust(BoxSearch())["robust_accuracy"]["count"] == 32
    short = robust(BoxSearch(5))
    assert short["robust_accuracy"]["count"] == short["parts"]["attacks"]["turns"][-1]["accuracy"]["count"] == 0
    assert short["broken_by"]["Undecided, and not counted as robust"] >= 32


def test_attacks_replace_those_on_a_regressor():
    model, data = lambda x: 2 * x, [(X[8:32], 2 * X[8:32] + 3)]
    report = run(model, data, attacks=[PGD(0.1, 3)], extra_attacks=[FGSM(0.1)], skip=[]).to_dict()
    assert attacks_of(report) == ["PGD", "Extra: FGSM"]
    errors = [point["metrics"]["mae"]["value"] for point in report["parts"]["curve"]["points"]]
    assert errors == pytest.approx([3, 3.1, 3.2, 3.4])
    assert run(model, data, attacks=[PGD(0.2)]).metrics["mae"]["attacked"] == pytest.approx(3.4)


class Margin(metrics.RobustnessMetric):
    def measure(self, model, x, y):
        return model(x).diff(dim=1).abs().flatten()


class Spoiler(torchmetrics.Metric):
    """As a stranger writes one: it counts the samples, and works in place."""

    def __init__(self):
        super().__init__()
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, model, x, y):
        self.count += len(x.zero_())

    def compute(self):
        return [self.count, math.inf]


def some_metrics():
    distance, recall = metrics.AdversarialDistance("linf"), torchmetrics.Recall("binary")
    return {"spoiler": Spoiler(), "margin": Margin(), "distance": distance, "recall": recall}


KNOWN = {"spoiler/0": 40, "spoiler/1": math.nan, "margin": 2.5, "distance/median": 0.2375}
KNOWN |= {"recall/clean": 1, "recall/attacked": 0.8}


def test_metrics_of_ours_and_theirs_give_their_known_answers():
    given = some_metrics()
    report = run(threshold, LINE, metrics=given)
    assert report.extra_metrics == pytest.approx(KNOWN, rel=0.01, nan_ok=True)
    assert (report.robust_accuracy, given["spoiler"].count, given["margin"].total) == (0.8, 0, 0)
    assert list(run(threshold, LINE, metrics=[Margin(), Margin()]).extra_metrics) == ["Margin", "Margin 2"]


def test_arrays_and_collections_are_taken_and_text_does_not_cost_the_report():
    class Wordy(Spoiler):
        def compute(self):
            return {"by class": np.array([0.25, 0.5]), "verdict": "good"}

    with pytest.warns(RobustnessWarning, match="'all/Wordy' gave a str"):
        report = run(threshold, LINE, metrics={"all": torchmetrics.MetricCollection([Wordy()])})
    assert report.extra_metrics == {"all/Wordy/by class/0": 0.25, "all/Wordy/by class/1": 0.5}


@slow
def test_the_attack_is_aimed_at_a_metric_of_predictions(model):
    (x, y), top_2 = samples(40), torchmetrics.Accuracy("multiclass", num_classes=CLASSES, top_k=2)
    before = trace_of(model, x, y)
    report = run(model, [(x, y)], 0.25, metrics=torchmetrics.MetricCollection({"top 2": top_2}))
    assert trace_of(model, x, y) == before
    assert report.extra_metrics["top 2/clean"] == pytest.approx(top_2(model(x), y))
    assert report.extra_metrics["top 2/attacked"] <= metrics.UnderAttack(top_2, PGD(0.25))(model, x, y) < 0.9


@slow
def test_metrics_beyond_classes():
    iou = torchmetrics.JaccardIndex("multiclass", num_classes=maps()(IMAGES).shape[1])
    report = run(maps(), [(IMAGES, WITH_VOID)], 0.02, task=Segmentation(255), metrics={"iou": iou})
    assert report.extra_metrics["iou/clean"] == pytest.approx(report.metrics["miou"]["clean"])
    assert report.extra_metrics["iou/attacked"] == pytest.approx(report.metrics["miou"]["attacked"], abs=0.02)
    data = [(X[8:32].repeat(1, 2), X[8:32].repeat(1, 2) + 3)]
    found = run(nn.Identity(), data, metrics=[torchmetrics.MeanSquaredError()]).extra_metrics
    assert list(found.values()) == pytest.approx([9, 3.1**2])


def test_a_resumed_audit_measures_its_metrics_on_all_samples(monkeypatch):
    monkeypatch.setattr("lightning_robust.audit.Report.save", lambda *_: None)
    settings = {"metrics": {"margin": Margin()}, "skip": ["curve"], "folder": "out"}
    stop_in_batch(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        run(threshold, LINE, **settings)
    report = run(threshold, LINE, **settings)
    assert (report.to_dict()["run"]["resumed_outcomes"], report.extra_metrics) == (65, pytest.approx({"margin": 2.5}))


def test_without_labels_the_models_own_answers_serve():
    report = run(threshold, LoaderOfFolder([(X, 0 * Y)], "predicted"), metrics=[metrics.CleanAccuracy()])
    content = report.to_dict()
    assert (content["labels"], [sample["label"] for sample in content["samples"]]) == ("predicted", Y.tolist())
    assert (report.robust_accuracy, report.extra_metrics) == (0.8, {"CleanAccuracy": 1})
    assert run(threshold, LINE).to_dict()["labels"] == "given"


def test_labels_that_were_matched_by_name_are_never_refused_as_misnumbered():
    def prefers_other_classes(x):
        return torch.cat([threshold(x) - 1, threshold(x)], dim=1)

    with pytest.warns(RobustnessWarning, match="other classes for these images"):
        assert run(prefers_other_classes, LoaderOfFolder(LINE, "named")).clean_accuracy == 0
    with pytest.raises(ValueError, match="cannot be this model's"):
        run(prefers_other_classes, LINE)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attacks": []}, "attacks is empty"),
        ({"attacks": [PGD]}, "needs an attack such as"),
        ({"attacks": "PGD"}, "needs an attack such as"),
        ({"attacks": [MinimumNorm()]}, "needs an attack with a radius"),
        ({"attacks": [PGD(0.1, targeted=True)]}, "targeted=False"),
        ({"attacks": [PGD(0.1, task=Regression())]}, "counts misclassified samples"),
        ({"metrics": [brighten]}, "subclass RobustnessMetric"),
        ({"metrics": [Margin]}, "instances of torchmetrics.Metric"),
        ({"metrics": [metrics.GeometricRobustness(Affine(5))]}, "shape"),
        ({"keep_adversarial": True}, "Give the audit a folder"),
        ({"loader": LoaderOfFolder(LINE, "predicted"), "task": Regression()}, "without labels"),
    ],
)
def test_mistakes_name_their_fix(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        audit(threshold, **{"loader": LINE, "eps": 0.1, "skip": OPTIONAL_SECTIONS, "progress": False} | settings)
