"""The audit's results, against known answers and the metrics, for any loader, and after a stop."""

import json
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler, TensorDataset

from lightning_robust import Ensemble, InputSpace, RobustnessWarning, metrics
from lightning_robust.attacks import PGD, Transfer
from lightning_robust.audit import audit
from lightning_robust.audit._intervals import mean, mean_of_rates, share
from lightning_robust.audit._sections.masking import MaskingSection
from lightning_robust.audit._settings import OPTIONAL_SECTIONS, PRESETS
from lightning_robust.geometric import Affine, BoxSearch
from tests.audit.test_audit_samples import errs_in_a_corner, near_the_corner, threshold
from tests.contracts.matrix import matrix
from tests.support import Function, Plain, fitted, flat, loader, outcomes_of, samples, small_cnn, trace_of

pytestmark = pytest.mark.filterwarnings("ignore:Masking check")

EPS = 0.15
DUALS = {"linf": 1, "l2": 2, "l1": torch.inf}


def run(model, data, only=OPTIONAL_SECTIONS, eps=EPS, **settings):
    skip = [section for section in OPTIONAL_SECTIONS if section not in only]
    return audit(model, data, eps, skip=skip, progress=False, **settings).to_dict()


def attacks_of(report):
    return [attack["name"] for attack in report["parts"]["attacks"]["turns"]]


@pytest.fixture(scope="module")
def ensemble():
    return fitted(Plain())


@pytest.fixture(scope="module")
def whole(ensemble):
    return run(ensemble, loader(40, 40, seed=2))


@matrix(preset=(PRESETS, ["quick"]), norm=(DUALS, []))
@pytest.mark.filterwarnings("ignore:AutoAttack departs")
def test_each_sample_of_a_linear_model_gets_its_exact_answer(preset, norm):
    model, x = nn.Linear(6, 1), torch.randn(60, 6)
    y = (model(x).squeeze(1) > 0).long() ^ (torch.arange(60) < 5)
    distance = model(x).squeeze(1) * (2 * y - 1) / model.weight[0].norm(DUALS[norm])
    report = run(model, [(x, y)], ["curve"], 0.3, norm=norm, preset=preset, space=InputSpace(None))
    assert [sample["robust"] for sample in report["samples"]] == (distance > 0.3).tolist()
    assert [sample["broken_by"] == "clean" for sample in report["samples"]] == (distance < 0).tolist()
    curve = {point["eps"]: point["accuracy"]["count"] for point in report["parts"]["curve"]["points"]}
    assert curve == {radius: (distance > radius).sum() for radius in curve}
    assert 0 < report["robust_accuracy"]["count"] < report["clean_accuracy"]["count"] == 55
    parts = [f"AutoAttack's {name}" for name in ("APGD-CE", "APGD-T (margin)", "FAB-T", "Square (reshaped)")]
    assert attacks_of(report) == ["Triage", *(parts if preset == "thorough" else [])]


def test_the_sections_give_the_results_of_the_metrics(ensemble, whole):
    x, y = samples(40, seed=2)
    sections, pgd = whole["parts"], PGD(EPS)
    assert whole["skipped"] == {}
    assert whole["clean_accuracy"]["value"] == pytest.approx(metrics.CleanAccuracy()(ensemble, x, y))
    first = sections["attacks"]["turns"][0]["accuracy"]["value"]
    assert first == pytest.approx(metrics.AdversarialAccuracy(eps=EPS)(ensemble, x, y))
    error = metrics.EquivarianceError("C4", "relative")(ensemble, x, y)
    assert sections["equivariance"]["error"]["value"] == pytest.approx(error)
    peers = {
        "diversity": metrics.DiversityDecomposition(EPS),
        "geometric": metrics.GeometricRobustness(Affine(degrees=10), BoxSearch(1000)),
    }
    for name, peer in peers.items():
        for key, value in peer(ensemble, x, y).items():
            assert sections[name][key]["value"] == pytest.approx(value.item()), key
    rotated = flat("", metrics.TransformedAccuracy("C4")(ensemble, x, y))
    assert [sections["equivariance"][key]["value"] for key in ("mean", "worst")] == pytest.approx(
        [rotated["/mean"], rotated["/worst"]]
    )
    (transfer := metrics.TransferRate(pgd)).update(ensemble, x, y)
    assert sections["transfer"]["mean"]["value"] == pytest.approx(transfer.compute())
    rates = np.array([[rate["value"] for rate in row] for row in sections["transfer"]["matrix"]], dtype=float)
    np.testing.assert_allclose(rates, transfer.matrix(), rtol=1e-6)
    assert attacks_of(whole) == ["Triage"]
    checks, shares = metrics.MaskingChecks(pgd, queries=100)(ensemble, x, y), sections["masking"]["shares"]
    for key in shares.keys() - {"one_step", "black_box", "members"}:  # which get only the samples that survive PGD
        assert shares[key]["value"] == pytest.approx(checks[key]), key


LOADERS = {
    "shuffled, dropping the last": lambda data: DataLoader(data, 17, shuffle=True, drop_last=True),
    "with the sampler of one rank": lambda data: DataLoader(data, 25, sampler=DistributedSampler(data, 3, 1)),
    "a generator of dicts": lambda data: ({"image": x, "label": y} for x, y in DataLoader(data, 23)),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOADERS)
def test_any_loader_gives_the_same_report_and_leaves_no_trace(ensemble, whole, kind):
    data = TensorDataset(*samples(40, seed=2))
    batches = LOADERS[kind](data)
    before = trace_of(ensemble, *data.tensors)
    with torch.inference_mode():
        report = run(ensemble, batches)
    assert outcomes_of(report) == outcomes_of(whole)
    assert trace_of(ensemble, *data.tensors) == before


def test_a_limit_draws_from_the_whole_set_and_a_subset_stays_one(model):
    data = TensorDataset(*samples(200))
    limited = run(model, DataLoader(data, 8), [], max_samples=10)
    indices = [sample["index"] for sample in limited["samples"]]
    assert (len(indices), limited["settings"]["selection"]) == (10, "random")
    assert max(indices) > 100
    assert [sample["label"] for sample in limited["samples"]] == data.tensors[1][indices].tolist()
    subset = run(model, DataLoader(data, 8, sampler=SubsetRandomSampler([9, 150, 3])), [])
    assert [sample["index"] for sample in subset["samples"]] == [3, 9, 150]
    listed = run(model, list(DataLoader(data, 7)), [], max_samples=10)
    assert outcomes_of(listed) == outcomes_of(limited)
    stream = run(model, iter(DataLoader(data, 8)), [], max_samples=16)
    assert (len(stream["samples"]), stream["settings"]["selection"]) == (16, "first")


def test_the_thorough_preset_runs_every_section_and_is_no_kinder(ensemble, whole):
    report = run(ensemble, loader(40, 40, seed=2, sampler=SubsetRandomSampler(range(6))), preset="thorough")
    assert (report["skipped"], len(report["parts"]["geometric"]["ranges"])) == ({}, 4)
    parts = [f"AutoAttack's {name}" for name in ("APGD-CE", "APGD-T", "FAB-T", "Square")]
    assert attacks_of(report) == ["Triage", *parts[:3], "MORA", parts[3]]
    assert all(
        mine["robust"] <= quick["robust"] for mine, quick in zip(report["samples"], whole["samples"][:6], strict=True)
    )


def test_an_error_that_only_the_masking_checks_find_counts_against_the_result():
    with pytest.warns(RobustnessWarning) as caught:
        report = run(errs_in_a_corner, near_the_corner(6, 4), ["masking", "curve"], 0.1)
    assert report["broken_by"] == {"The masking checks' Square": 6}
    assert report["robust_accuracy"]["count"] == sum(
        s["masking"]["black_box"] and s["robust"] for s in report["samples"]
    )
    assert report["parts"]["curve"]["points"][2]["accuracy"] == report["robust_accuracy"]
    assert "only_black_box" in report["parts"]["masking"]["findings"]
    assert [str(warning.message) for warning in caught] == report["warnings"]


@pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")
def test_rounding_and_noise_get_the_attack_that_they_call_for(model):
    rounded = run(Function(model, lambda net, x: net((255 * x).round() / 255)), loader(40, 40), [])
    honest = run(model, loader(40, 40), [])["robust_accuracy"]["count"]
    assert rounded["broken_by"]["Triage"] > 5
    assert abs(rounded["robust_accuracy"]["count"] - honest) <= 2
    noisy = run(Function(model, lambda net, x: net(x + 0.05 * torch.randn_like(x))), loader(8, 8), [])
    assert attacks_of(noisy) == ["Triage", "APGD-CE", "APGD-DLR"]
    assert noisy["doubts"] == []


def test_nan_counts_as_wrong_and_the_report_is_still_json(model):
    with pytest.warns(RobustnessWarning):
        report = run(Ensemble([model, Function(small_cnn(), lambda net, x: net(x) * torch.nan)]), loader(6))
    assert report["clean_accuracy"]["count"] == report["robust_accuracy"]["count"] == 0
    assert report["parts"]["geometric"]["safe"]["count"] == 0
    assert report["parts"]["equivariance"]["error"]["value"] is None
    assert json.loads(json.dumps(report, allow_nan=False)) == report


def test_sections_that_do_not_apply_are_listed_with_the_reason(ensemble):
    vectors = audit(nn.Linear(5, 3), [(torch.rand(4, 5), torch.zeros(4))], 0.1, norm="l1", skip="curve").to_dict()
    reasons = {"curve": "on request", "equivariance": "(5,)", "geometric": "(5,)"}
    reasons |= {"transfer": "no ensemble", "diversity": "no ensemble"}
    assert vectors["skipped"].keys() == reasons.keys()
    assert all(reasons[section] in reason for section, reason in vectors["skipped"].items())
    assert (list(vectors["parts"]), vectors["examples"]["attacks"]) == (["attacks", "masking"], [])
    vote = run(Ensemble(ensemble.nets, "vote"), loader(4), ["transfer", "diversity"])
    assert "mean of the members' logits" in vote["skipped"]["diversity"]
    assert "transfer" in vote["parts"]


def test_normalised_batches_give_the_results_of_pixels(model):
    space, (x, y) = InputSpace(mean=0.5, std=0.25), samples(20)
    wrapped, only = Function(model, lambda net, x: net(space.to_pixels(x))), ["curve", "geometric", "equivariance"]
    pixels, normalised = run(model, [(x, y)], only), run(wrapped, [(space.from_pixels(x), y)], only, space=space)
    assert normalised["robust_accuracy"] == pixels["robust_accuracy"]
    assert normalised["parts"]["geometric"]["safe"] == pixels["parts"]["geometric"]["safe"]
    assert normalised["parts"]["equivariance"]["error"] == pytest.approx(pixels["parts"]["equivariance"]["error"], 1e-4)


def test_an_extra_attack_joins_the_worst_case():
    twin = Function(nn.Linear(1, 1), lambda _, x: threshold(x.mean(dim=1, keepdim=True) - 0.05))
    report = run(errs_in_a_corner, near_the_corner(6, 4), [], 0.1, extra_attacks={"twin": Transfer(PGD(0.1), twin)})
    assert report["broken_by"] == {"Extra: twin": 6}


class VotesInside(nn.Module):
    """The class is whether the mean is above 0.5, by a vote that Triage does not find beside another ensemble."""

    def __init__(self):
        super().__init__()
        self.other = Ensemble([nn.Linear(64, 2), nn.Linear(64, 2)])
        self.voters = nn.ModuleList(
            Function(nn.Linear(1, 1), lambda _, x: threshold(x.mean(dim=1, keepdim=True))) for _ in range(3)
        )

    def forward(self, x):
        votes = sum((z > z.flip(1)).float() for z in (voter(x) for voter in self.voters))
        return votes + 0.1 * (x[:, :2] - x[:, 2:4])


@pytest.mark.parametrize(("norm", "eps", "attack"), [("l2", 0.8, "MORA"), ("l1", 6.4, "SummedLogits")])
def test_members_that_are_named_get_an_attack_of_their_own(norm, eps, attack):
    x, y = torch.tensor([[0.3], [0.41], [0.59], [0.7]]).expand(4, 64), torch.tensor([0, 0, 1, 1])
    report = run(VotesInside(), [(x, y)], [], eps, norm=norm, members="voters")
    assert attacks_of(report) == ["Triage", attack]
    assert [sample["robust"] for sample in report["samples"]] == [True, False, False, True]


def stop_in_batch(monkeypatch, number):
    measure, calls = MaskingSection.measure, []

    def counted(self, model, x, classes):
        calls.append(len(x))
        if len(calls) == number:
            raise KeyboardInterrupt
        return measure(self, model, x, classes)

    monkeypatch.setattr(MaskingSection, "measure", counted)
    return calls


def test_a_stopped_audit_goes_on_with_another_batch_size_and_a_torn_line(ensemble, whole, monkeypatch, tmp_path):
    calls = stop_in_batch(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        run(ensemble, loader(40, 25, seed=2), folder="out")
    (resume_log,) = tmp_path.glob("out/progress/*")
    resume_log.write_bytes(resume_log.read_bytes()[:-20])
    resumed = run(ensemble, loader(40, 40, seed=2), folder="out")
    assert calls == [25, 15, 15]
    assert resumed["run"]["resumed_outcomes"] == 7 * 25 + 15
    assert outcomes_of(resumed) == outcomes_of(whole)
    assert {path.name for path in tmp_path.glob("out/*")} == {"report.json", "report.html"}


CHANGES = {
    "nothing": (lambda model: {}, 12),
    "weights": (lambda model: {"model": fitted(small_cnn(), 1)}, 0),
    "code": (lambda model: {"model": Function(model.inner, lambda net, x: net(1 - x))}, 0),
    "gradient": (lambda model: {"model": Function(model.inner, lambda net, x: net(x / 2 + (x / 2).data))}, 0),
    "data": (lambda model: {"data": loader(8, 4, seed=5)}, 0),
    "eps": (lambda model: {"eps": 0.2}, 0),
    "attacks": (lambda model: {"extra_attacks": PGD(EPS, steps=2)}, 0),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.filterwarnings("ignore:Part of the model")
def test_progress_is_used_again_only_if_nothing_changed(model, monkeypatch, change):
    monkeypatch.setattr("lightning_robust.audit.Report.save", lambda *_: None)
    model = Function(model, lambda net, x: net(x))
    arguments = {"model": model, "data": loader(8, 4), "only": ["masking"], "folder": "out"}
    stop_in_batch(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        run(**arguments)
    changed, expected = CHANGES[change]
    assert run(**arguments | changed(model))["run"]["resumed_outcomes"] == expected


def test_progress_is_not_used_again_once_the_preset_stands_for_something_else(model, monkeypatch):
    """As after an update of the library, whose version need not have changed."""
    monkeypatch.setattr("lightning_robust.audit.Report.save", lambda *_: None)
    stop_in_batch(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        run(model, loader(4), ["masking"], folder="out")
    monkeypatch.setitem(PRESETS, "quick", PRESETS["quick"]._replace(pgd_steps=10))
    assert run(model, loader(4), ["masking"], folder="out")["run"]["resumed_outcomes"] == 0


def test_the_warnings_of_the_first_run_reach_the_resumed_report(model, monkeypatch):
    calls, counted = stop_in_batch(monkeypatch, 2), MaskingSection.measure

    def warns_once(*arguments):
        if not calls:
            warnings.warn("Only in the first run", RobustnessWarning, stacklevel=1)
        return counted(*arguments)

    monkeypatch.setattr(MaskingSection, "measure", warns_once)
    with pytest.raises(KeyboardInterrupt):
        run(model, loader(8, 4), ["masking"], folder="out")
    with pytest.warns(RobustnessWarning, match="Only in the first run"):
        run(model, loader(8, 4), ["masking"], folder="out")


@pytest.mark.parametrize("data", [loader(6, 3), list(loader(6, 3))])
def test_it_shows_progress(model, data, capsys):
    audit(model, data, EPS, skip=OPTIONAL_SECTIONS)
    assert ("100%" if isinstance(data, DataLoader) else "6 samples") in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loader": []}, "data set is empty"),
        ({"loader": loader(0)}, "data set is empty"),
        ({"loader": TensorDataset(*samples(4))}, "Pass a DataLoader"),
        ({"loader": [(5 * samples(4)[0], samples(4)[1])]}, "outside the bounds"),
        ({"loader": [samples(4), (5 * samples(4)[0], samples(4)[1])]}, "outside the bounds"),
        ({"loader": [(samples(4)[0], torch.full((4,), 7))]}, "out of range"),
        ({"loader": loader(8, collate_fn=lambda _: samples(3))}, "made 3 inputs of 8 samples"),
        ({"eps": 8}, "8/255"),
        ({"eps": 0}, "above 0"),
        ({"preset": "full"}, "'quick', 'thorough'"),
        ({"skip": ["attacks"]}, "'curve', 'masking'"),
        ({"class_names": ["one"]}, "1 class names for a model with 4"),
        ({"extra_attacks": [PGD(0.5)]}, "leaves the audit's ball"),
        ({"extra_attacks": [PGD(EPS, targeted=True)]}, "targeted=False"),
        ({"members": "nets"}, "not a submodule"),
    ],
)
def test_mistakes_name_their_fix(model, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        audit(model, **{"loader": loader(4), "eps": EPS, "skip": OPTIONAL_SECTIONS, "progress": False} | settings)


def test_intervals_match_published_values():
    assert [share([1] * 3 + [0] * 7)[end] for end in ("low", "high")] == pytest.approx([0.06674, 0.65245], abs=1e-5)
    assert share([1] * 20)["low"] == pytest.approx(0.025 ** (1 / 20))
    assert mean([1, 2, 3])["high"] == pytest.approx(2 + 4.3027 / 3**0.5, abs=1e-4)
    assert mean([1]) == {"value": 1, "low": None, "high": None}


def test_the_interval_of_the_mean_rate_covers_it_when_the_rates_move_together():
    random, covered = np.random.default_rng(0), 0
    for _ in range(300):
        chances = random.random((300, 1)) < [0.3, 0.5, 0.7]
        estimate = mean_of_rates(chances & (random.random((300, 1)) < [0.2, 0.4, 0.6]), chances)
        covered += estimate["low"] <= 0.4 <= estimate["high"]
    assert 0.91 < covered / 300 < 0.98
