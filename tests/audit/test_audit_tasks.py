"""Audits of segmenters, regressors and multi-label models, against closed forms and torchmetrics."""

import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchmetrics import functional as tm

from lightning_robust import InputSpace, RobustnessWarning
from lightning_robust.attacks import PGD, SEA, Transfer, Triage
from lightning_robust.audit import Report, audit
from lightning_robust.audit._examples import decode
from lightning_robust.audit._scores import RegressionScores, SegmentationScores
from lightning_robust.audit._sections.by_metrics import MetricCurveSection
from lightning_robust.tasks import Classification, MultiLabel, Regression, Segmentation, Task
from tests.audit import two_ranks
from tests.audit.test_report import MARKUP, Page
from tests.audit.test_report_files import contents
from tests.core.test_following_steps import batches, module_with
from tests.support import outcomes_of, run_on_two_ranks, trace_of
from tests.tasks.test_task_of_the_step import LABELS, MASKS, VALUES, WITH_A_LOSS, WITH_VOID, X, built, maps, vectors

slow = pytest.mark.slow
FREE = InputSpace(None)
DUALS = {"linf": 1, "l2": 2, "l1": math.inf}
OTHER_SECTIONS = ["masking", "equivariance", "geometric", "transfer", "diversity"]


def run(model, data, eps=0.05, skip="curve", **settings):
    return audit(model, data, eps, skip=skip, progress=False, **settings)


def by_torchmetrics(task, outputs, y):
    if isinstance(task, Regression):
        pair = outputs.flatten(), y.flatten()
        return {"mae": tm.mean_absolute_error(*pair), "rmse": tm.mean_squared_error(*pair, squared=False)}
    if isinstance(task, MultiLabel):
        arguments = (outputs > 0).long(), y.long(), y.shape[1]
        f1 = {
            f"{kind}_f1": tm.classification.multilabel_f1_score(*arguments, average=kind) for kind in ("micro", "macro")
        }
        return {"exact_match": tm.classification.multilabel_exact_match(*arguments), **f1}
    predicted = outputs.argmax(dim=1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0).long()
    arguments = predicted, y.reshape(predicted.shape).long(), max(outputs.shape[1], 2)
    return {
        "miou": tm.classification.multiclass_jaccard_index(*arguments, ignore_index=task.ignore_index),
        "pixel_accuracy": tm.classification.multiclass_accuracy(*arguments, "micro", ignore_index=task.ignore_index),
    }


def assert_metrics(found, expected):
    assert found == pytest.approx({name: value.item() for name, value in expected.items()}, rel=1e-4)


def side(report, name):
    return {metric: sides[name] for metric, sides in report.metrics.items()}


def curve_of(report):
    points = report.to_dict()["parts"]["curve"]["points"]
    return {point["eps"]: {name: found["value"] for name, found in point["metrics"].items()} for point in points}


def segmenter():
    """With masks that it gets nearly right, and ignored pixels."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.InstanceNorm2d(2), maps(5), nn.Tanh(), nn.Conv2d(5, 4, 1, bias=False))
    return net, net(X).argmax(dim=1).where(WITH_VOID != 255, 255).where(MASKS + WITH_VOID != 4, 0)


@pytest.fixture(scope="module")
def segmented():
    net, masks = segmenter()
    names = [f"Class {number} {MARKUP}" for number in range(4)]
    return run(net, [(X, masks)], skip=(), task=Segmentation(255), examples=2, class_names=names)


@pytest.mark.parametrize("norm", ["linf", pytest.param("l2", marks=slow), pytest.param("l1", marks=slow)])
@pytest.mark.parametrize("preset", ["quick", pytest.param("thorough", marks=slow)])
def test_a_linear_regressor_gets_its_exact_errors_at_every_radius(preset, norm):
    model, x, y = nn.Linear(6, 1), torch.randn(30, 6), torch.randn(30)
    report = run(model, [(x, y)], 0.3, (), space=FREE, norm=norm, preset=preset)
    curve = curve_of(report)
    for radius, found in curve.items():
        worst = (model(x)[:, 0] - y).abs() + radius * model.weight[0].norm(DUALS[norm])
        assert_metrics(found, by_torchmetrics(Regression(), worst, 0 * y))
    assert (report.task, curve[0], curve[0.3]) == ("regression", side(report, "clean"), side(report, "attacked"))
    assert len(curve) >= 4


def test_with_several_outputs_each_error_has_its_own_worst_case():
    model, x, y = nn.Linear(4, 3), torch.randn(40, 4), torch.randn(40, 3)
    corners = 0.3 * torch.tensor([*itertools.product([-1.0, 1.0], repeat=4)])
    errors = model(x[:, None] + corners) - y[:, None]  # both are convex, and so largest in a corner
    mae, mse = errors.abs().mean(dim=2).amax(dim=1).mean().item(), errors.square().mean(dim=2).amax(dim=1).mean().item()
    found = side(run(model, [(x, y)], 0.3, space=FREE), "attacked")
    assert found == pytest.approx({"mae": mae, "rmse": mse**0.5}, rel=3e-3)
    assert found["mae"] <= mae + 1e-6


def test_a_map_of_linear_pixels_gets_its_exact_masks():
    model, x = nn.Conv2d(2, 1, 1, bias=False), torch.randn(6, 2, 4, 4)
    y = ((model(x) > 0) ^ (torch.rand(6, 1, 4, 4) < 0.1)).float()
    for radius, found in curve_of(run(model, [(x, y)], 0.2, (), space=FREE)).items():
        worst = model(x) - (2 * y - 1) * radius * model.weight.abs().sum()
        assert_metrics(found, by_torchmetrics(Segmentation(), worst, y))


@slow
def test_labels_with_features_of_their_own_get_their_exact_answers():
    weights, x = torch.randn(4, 2), torch.randn(30, 4, 2)
    model = lambda x: (x * weights).sum(dim=2)  # noqa: E731
    y = ((model(x) > 0) ^ (torch.rand(30, 4) < 0.05)).long()
    report = run(model, [(x, y)], 0.2, space=FREE)
    worst = model(x) - (2 * y - 1) * 0.2 * weights.abs().sum(dim=1)
    assert_metrics(side(report, "clean"), by_torchmetrics(MultiLabel(), model(x), y))
    assert_metrics(side(report, "attacked"), by_torchmetrics(MultiLabel(), worst, y))
    by_label = [entry["attacked"]["value"] for entry in report.to_dict()["classes"]]
    assert by_label == pytest.approx(tm.f1_score((worst > 0).long(), y, "multilabel", num_labels=4, average=None))
    assert 0 < report.metrics["exact_match"]["attacked"] < report.metrics["exact_match"]["clean"]


@pytest.mark.parametrize(
    "name", [name if name in ("absolute",) else pytest.param(name, marks=slow) for name in WITH_A_LOSS]
)
def test_the_task_comes_from_the_step(name):
    module, loader, model, targets, task = built(name)
    before, report = trace_of(module, X), run(module, loader)
    assert report.to_dict()["settings"]["task"] == repr(task)
    assert_metrics(side(report, "clean"), by_torchmetrics(task, model(X), targets))
    assert side(report, "attacked") == pytest.approx(side(run(model, [(X, targets)], task=task), "attacked"), rel=1e-4)
    assert (side(report, "attacked") != side(report, "clean"), report.warnings) == (True, [])
    assert trace_of(module, X) == before


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 12))])
def test_classes_that_are_absent_or_ignored_count_as_in_torchmetrics(seed):
    torch.manual_seed(seed)
    outputs, y = torch.randn(3, 9, 2, 2), torch.randint(6, (3, 2, 2))
    task = Segmentation(int(y[0, 0, 0]))
    scores = SegmentationScores(task, outputs.shape[1:], y)
    found = scores.metrics(scores.statistics(outputs, y))
    assert_metrics({name: found[name]["value"] for name in found}, by_torchmetrics(task, outputs, y))


@slow
def test_a_thorough_audit_of_a_segmenter_runs_sea():
    (net, masks), task = segmenter(), Segmentation(255)
    report = run(net, [(X, masks)], task=task, preset="thorough")
    attacks = PGD(0.05, 50, random_start=False, task=task), SEA(0.05, task=task)
    candidates = torch.stack([net(attack(net, X, masks)) for attack in attacks])
    worst = candidates[(candidates.argmax(dim=2) == masks).sum(dim=(2, 3)).argmin(dim=0), range(len(X))]
    assert_metrics(side(report, "attacked"), by_torchmetrics(task, worst, masks))
    assert "worst of PGD-50, SEA-300" in str(report)
    assert "cuts SEA short" not in str(report)


def test_the_report_says_what_it_did_not_do(segmented):
    segmented.save(".")
    texts = str(segmented), Page(Path("report.html")).text, Path("report.json").read_text()
    assert list(segmented.skipped) == OTHER_SECTIONS
    assert all(reason in text and "segmentation" in reason for reason in segmented.skipped.values() for text in texts)
    assert all("cuts SEA short" in text and "obust accuracy" not in text for text in texts[:2])
    assert "robust_accuracy" not in json.loads(texts[2])
    for name in ("clean_accuracy", "robust_accuracy"):
        with pytest.raises(ValueError, match=r"segmentation has no accuracy.*report.metrics.*'miou'"):
            getattr(segmented, name)
    assert Report.load(".").to_dict() == segmented.to_dict()


def test_the_page_shows_the_masks_that_were_counted(segmented):
    (net, masks), content = segmenter(), segmented.to_dict()
    segmented.save(".")
    page = Page(Path("report.html"))
    assert f"Class 3 {MARKUP}" in page.text
    assert [example["index"] for example in content["examples"]["masks"]] == [0, 1]
    for i, example in enumerate(content["examples"]["masks"]):
        truth, clean, attacked = (decode(example[key]) for key in ("truth", "prediction", "attacked_prediction"))
        assert truth.tolist() == masks[i].where(masks[i] != 255, -1).tolist()
        assert clean.tolist() == net(X).argmax(dim=1)[i].tolist()
        counts = content["samples"][i]["attacks"]["statistics"]["counts"]
        assert sum(right for _, right, *_ in counts) == (attacked == truth).sum() < (clean == truth).sum()
        for title, mask in {"Prediction": clean, "Attacked prediction": attacked}.items():
            assert ((page.pictures(title)[i] == page.pictures("True mask")[i]).all(axis=2) == (mask == truth)).all()
        assert 0.03 < np.abs(page.pictures("Attacked image")[i] - page.pictures("Image")[i]).max() < 0.05 + 1 / 255


@slow
def test_a_volume_is_shown_by_its_middle_slice_and_a_sequence_by_nothing():
    x, y = torch.rand(2, 4, 3, 5, 6), torch.randint(3, (2, 3, 5, 6))
    example, _ = run(nn.Conv3d(4, 3, 1), [(x, y)]).to_dict()["examples"]["masks"]
    assert decode(example["truth"]).tolist() == y[0, 1].tolist()
    np.testing.assert_allclose(decode(example["before"]) / 255, x[0, :, 1].mean(dim=0), atol=1 / 255)
    assert run(nn.Conv1d(4, 3, 1), [(x[:, :, 0, 0], y[:, 0, 0])], folder="out").to_dict()["examples"] == {"masks": []}


@slow
def test_batches_and_a_stop_change_nothing(segmented, monkeypatch):
    (net, masks), measure, calls = segmenter(), MetricCurveSection.measure, itertools.count()
    settings = {"task": Segmentation(255), "examples": 2, "class_names": segmented.to_dict()["class_names"]}

    def stopping(*arguments):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return measure(*arguments)

    monkeypatch.setattr(MetricCurveSection, "measure", stopping)
    with pytest.raises(KeyboardInterrupt):
        run(net, batches(X, masks, size=5), skip=(), folder="out", **settings)
    resumed = run(net, batches(X, masks, size=3), skip=(), folder="out", **settings).to_dict()
    assert resumed["run"]["resumed_outcomes"] == 10 + 5
    assert outcomes_of(resumed) == outcomes_of(segmented.to_dict())


@slow
def test_two_ranks_give_the_reports_of_one(tmp_path):
    (first, shared, _), (second, on_second, alone) = run_on_two_ranks("tests.audit.two_ranks", tmp_path)
    assert outcomes_of(shared) == outcomes_of(on_second) == outcomes_of(two_ranks.with_evidence(Path("one")))
    assert contents("0/adversarial") == contents("one/0/adversarial") != {}
    assert alone == pytest.approx(two_ranks.alone(), nan_ok=True)
    assert outcomes_of(first) == outcomes_of(second) == outcomes_of(two_ranks.reports())
    assert [(report["run"]["ranks"], len(report["samples"])) for report in first] == [(2, 11)] * 3
    assert len({report["task"] for report in first}) == 3


def test_intervals_are_as_wide_as_the_samples_spread():
    errors, scores = torch.randn(400, 1), RegressionScores()
    mae = scores.metrics(scores.statistics(errors, 0 * errors))["mae"]
    assert mae["high"] - mae["low"] == pytest.approx(2 * 1.96 * errors.abs().std().item() / 20, rel=0.1)
    assert scores.metrics(scores.statistics(errors[:1], 0 * errors[:1]))["mae"]["low"] is None
    one_miss = torch.eye(30)[:, :1]  # in 1.7% of the draws it comes over three times, and in 7.7% over twice
    assert scores.metrics(scores.statistics(one_miss, 0 * one_miss))["mae"]["high"] == pytest.approx(3 / 30)


@slow
def test_the_interval_of_the_miou_covers_it_when_an_images_pixels_err_together():
    y, covered = torch.tensor([[0, 0, 1, 1]]).expand(80, 4), 0
    scores = SegmentationScores(Segmentation(), torch.Size([1, 4]), y)
    for _ in range(150):
        signs = torch.where(torch.rand(80, 1) < 0.7, 1.0, -1.0)
        miou = scores.metrics(scores.statistics((signs * (2 * y - 1))[:, None], y))["miou"]
        covered += miou["low"] <= 0.7 / 1.3 <= miou["high"]
    assert 0.89 < covered / 150 < 0.99


@slow
def test_the_intervals_of_errors_with_a_long_tail_seldom_end_below_the_truth():
    scores, errors = RegressionScores(), torch.empty(400, 30, 1).exponential_()
    found = [scores.metrics(scores.statistics(drawn, 0 * drawn)) for drawn in errors]
    for name, truth, most in (("mae", 1, 0.055), ("rmse", 2**0.5, 0.11)):
        assert np.mean([each[name]["high"] < truth for each in found]) < most
        assert np.mean([each[name]["low"] > truth for each in found]) < 0.05


def test_a_rare_class_widens_the_interval_of_the_miou_at_both_ends():
    scores = SegmentationScores(Segmentation(), torch.Size([4, 2]), torch.zeros(1, 2))
    rows = [{"counts": [[0, 9, 0, 0]]}] * 19 + [{"counts": [[0, 9, 0, 0], [2, 1, 1, 3]]}]
    assert scores.metrics(rows)["miou"] == pytest.approx({"value": (1 + 0.2) / 2, "low": 0.5, "high": 1})


def test_an_extra_attack_joins_the_worst_case_and_the_curve():
    x, y = torch.full((4, 3), 0.5), torch.full((4,), 1.25)
    model = lambda x: x.sum(dim=1) + 9 * ((x - 0.51).abs() < 1e-5).all(dim=1)  # noqa: E731
    extras = {"Spike": lambda model, x, y: x + 0.01, "Kind": lambda model, x, y: x - 0.05}
    content = run(model, [(x, y)], task=Regression(), extra_attacks=extras, skip=()).to_dict()
    assert content["worst_by"] == {"Extra: Spike": 4}
    maes = [point["metrics"]["mae"]["value"] for point in content["parts"]["curve"]["points"]]
    assert maes == pytest.approx([0.25, 0.325, 9.28, 9.28])


@slow
def test_what_the_curve_finds_at_a_smaller_radius_counts():
    spiked = lambda x: x + 9 * ((x - 0.51875).abs() < 1e-5)  # noqa: E731  # on PGD's way at eps / 2, and not at eps
    data = [(torch.tensor([[0.5]]), torch.tensor([-0.5]))]
    without, with_curve = (run(spiked, data, skip=skip) for skip in ("curve", ()))
    assert [report.metrics["mae"]["attacked"] for report in (without, with_curve)] == pytest.approx([1.05, 10.01875])
    assert with_curve.to_dict()["worst_by"] == {"The curve's attack": 1}


@slow
def test_without_a_gradient_a_black_box_search_takes_over_and_is_a_doubt():
    net, x, y = nn.Linear(3, 1), torch.randn(8, 3), torch.randn(8)
    hidden = lambda x: torch.from_numpy(net(x).detach().numpy())  # noqa: E731
    with pytest.warns(RobustnessWarning, match="For 8 of 8 samples the gradient is zero"):
        report = run(hidden, [(x, y)], space=FREE)
    exact = (net(x)[:, 0] - y).abs().mean() + 0.05 * net.weight.abs().sum()
    assert (report.metrics["mae"]["attacked"], len(report.doubts)) == (pytest.approx(exact.item(), rel=1e-4), 1)
    with pytest.warns(RobustnessWarning, match="was answered"):
        assert not run(hidden, [(x, y)], space=FREE, extra_attacks=[Transfer(PGD(0.05, space=FREE), net)]).doubts


@slow
@pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")
def test_an_output_that_is_nan_never_looks_good():
    x = torch.full((2, 2, 2, 2), 0.01)
    report = run(
        lambda x: x.log().mean(dim=(1, 2, 3)), [(x, torch.tensor([-4.5, -4.5]))], 0.1, (), space=FREE, folder="."
    )
    assert math.isnan(report.metrics["mae"]["attacked"])
    assert "NaN or infinity for 2 of 2" in report.doubts[0]
    offset = torch.tensor([99.0, 0.0]).view(2, 1, 1)
    report = run(lambda x: x.sqrt() + offset, [(x, torch.zeros(2, 2, 2).long())], 0.1, space=FREE)
    assert report.metrics["pixel_accuracy"] == {"clean": 1, "attacked": 0}


@slow
def test_noise_in_the_model_does_not_hide_its_worst_case():
    net, x = nn.Linear(4, 1), torch.randn(200, 4)
    report = run(lambda x: net(x) + 0.05 * torch.randn(len(x), 1), [(x, net(x).detach())], 1.0, space=FREE)
    assert report.metrics["rmse"] == pytest.approx({"clean": 0.05, "attacked": net.weight.abs().sum().item()}, rel=0.15)


@slow
def test_a_step_in_doubt_is_refused_until_it_gets_a_task():
    net = maps()
    module = module_with(lambda m, x, y: F.cross_entropy(m.net(x).movedim(1, -1)[y < 3], y[y < 3]), net=net)
    with pytest.raises(ValueError, match=r"its task is not known. Give the audit task="):
        run(module, batches(X, WITH_VOID))
    report = run(module, batches(X, WITH_VOID), task=Segmentation(255))
    assert_metrics(side(report, "clean"), by_torchmetrics(Segmentation(255), net(X), WITH_VOID))


@slow
@pytest.mark.parametrize("has_step", [False, True])
def test_first_batches_with_one_label_for_each_sample_do_not_make_it_a_classifier(has_step):
    net, y = vectors(), torch.cat([torch.eye(3).long()[[0, 1, 2, 0]], LABELS[4:]])
    module = module_with(lambda m, x, y: F.binary_cross_entropy_with_logits(m.net(x), y.float()), net=net)
    with pytest.raises(ValueError, match=r"looked like classification.*task=MultiLabel\(\)"):
        run(module if has_step else net, batches(X, y, size=4), skip=["curve", *OTHER_SECTIONS])
    report = run(module if has_step else net, batches(X, y, size=4), task=MultiLabel())
    assert_metrics(side(report, "clean"), by_torchmetrics(MultiLabel(), net(X), y))


@slow
def test_a_given_classification_leaves_out_what_it_ignores():
    y = torch.arange(12) % 4
    report = run(vectors(), [(X, y)], skip=["curve", *OTHER_SECTIONS], task=Classification(ignore_index=3))
    assert [sample["label"] for sample in report.to_dict()["samples"]] == [0, 1, 2] * 3
    assert report.metrics == {"accuracy": {"clean": report.clean_accuracy, "attacked": report.robust_accuracy}}


class Own(Task):
    def loss(self, outputs, y):
        return outputs.sum(dim=1)


IMAGES = [([torch.rand(3, 4, size) for size in (4, 5)], [{"boxes": torch.zeros(1, 4)}] * 2)]


@pytest.mark.parametrize(
    ("model", "data", "settings", "message"),
    [
        (maps(), [(X, WITH_VOID)], {}, r"give the audit task=Segmentation\(ignore_index=255\)"),
        (maps(stride=2), [(X, MASKS)], {}, "upsample its logits"),
        (maps(1), [(X, 255.0 * (MASKS == 0))], {}, r"from 0 to 255, may be real numbers.*task=Regression\(\)"),
        (vectors(1), [(X, 2.0 * LABELS[:, 0] - 1)], {}, "from -1 to 1, may be real numbers"),
        (vectors(1), [(X, torch.arange(12))], {}, r"predicts a number, give the audit task=Regression\(\)"),
        (vectors(), [(X, VALUES.sigmoid())], {}, "may be real numbers to predict or may be labels"),
        (maps(2), [(X, F.one_hot(MASKS)[..., 1:].movedim(3, 1))], {}, "one-hot with ignored pixels, or"),
        (
            vectors(),
            [(X[:1], torch.tensor([[1, 1, 0]])), (X, VALUES.sigmoid())],
            {"eps": 1e-4},
            "a later one looks like regression",
        ),
        (vectors(), [(X, VALUES)], {"task": Own()}, "none for Own.*UnderAttack"),
        (vectors(), [(X, VALUES)], {"task": "regression"}, "instance of a Task"),
        (vectors(), [(X, VALUES)], {"extra_attacks": [Triage(0.05)]}, "Triage needs classes"),
        (maps(), [(X, MASKS)], {"extra_attacks": [PGD(0.05, task=Regression())]}, "Leave out the attack's task="),
        (maps(), [(X, MASKS)], {"extra_attacks": [lambda model, x, y: 1 - x]}, "moved an input by"),
        (maps(), [(X, MASKS)], {"class_names": ["one"]}, "1 class names for a model with 3"),
        (maps(), IMAGES, {}, "as a detector's are.*stack the samples"),
        (maps(), torch.utils.data.DataLoader([0, 1], 2, collate_fn=lambda _: IMAGES[0]), {}, "as a detector's are"),
    ],
)
def test_what_is_in_doubt_is_refused_with_the_fix(model, data, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(model, data, **settings)
