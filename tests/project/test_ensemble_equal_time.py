"""The arithmetic of the comparison at equal time, and that it runs, on a few digits."""

import dataclasses
import json
import math
import sys

import pytest
import torch
from scipy import stats

from benchmarks import ensemble_equal_time as study
from lightning_robust.metrics import AdversarialAccuracy
from tests.contracts.defaults.ordinary import digits


def test_the_interval_is_the_paired_t_test_of_whichever_varies():
    gaps = [1, 0, 1, -1, 1, 0]
    interval = stats.ttest_1samp(gaps, 0).confidence_interval()
    by_image, by_seed = torch.tensor([gaps] * 3), torch.tensor([gaps] * 3).T
    for ours in (by_image, by_seed):
        gap, half = study.paired_difference(ours.tolist(), torch.zeros_like(ours).tolist())
        assert (gap - half, gap + half) == pytest.approx(tuple(interval))
    assert study.paired_difference([gaps], [gaps]) == (0, math.inf)


def test_each_method_gets_its_own_best_settings_without_the_test_images():
    def results(runs):
        assert {(run.split, run.seed) for run in runs} == {("val", study.TUNING_SEED)}
        return {study.label(run): {"robust": [score(run)]} for run in runs}

    def score(run):
        return 10 * (run.lr == (0.005 if run.method == "adversarial" else 0.02)) + (run.method == "weak")

    assert [run[:3] for run in study.tuned(8, results)] == [(8, "adversarial", 0.005), (8, "weak", 0.02)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")
def test_the_command_shares_out_the_time_and_measures_under_triage(monkeypatch, capsys, tmp_path):
    (x, y), held_out = digits()
    monkeypatch.setattr(study, "fashion", lambda split, count, _: (x, y) if split == "train" else few(held_out, count))
    monkeypatch.setattr(study, "Training", DigitsTraining)
    monkeypatch.setattr(study, "CACHE", tmp_path)
    monkeypatch.setattr(study, "WEIGHTS", {name: study.WEIGHTS[name] for name in ("paper", "default")})
    monkeypatch.setattr(study, "LEARNING_RATES", (0.02,))
    timed = study.step_seconds(study.Study(timed_steps=1, timed_rounds=1), 2)
    assert all(seconds > 0 for (seconds,) in timed.values())
    monkeypatch.setattr(study, "step_seconds", lambda *_: {"adversarial": [2, 4, 2], "default": [3, 6, 9]})
    options = "--members 2 --steps 15 --val-images 8 --test-images 30 --seeds 0 1 --workers 1"
    monkeypatch.setattr(sys, "argv", ["equal_time", *options.split()])
    study.main()
    assert "AdvEOAP less adversarial: " in capsys.readouterr().out
    kept = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*/*/*-test.json")}
    theirs = kept["2-adversarial-0.02-1-test"]
    assert sorted(result["steps"] for result in kept.values()) == [10, 10, 15, 15]
    assert theirs["steps"] == 15
    module, _ = study.trained(study.Study(), study.Run(2, "adversarial", 0.02, seed=1), 15)
    assert theirs["robust"] == pytest.approx(AdversarialAccuracy(eps=0.05)(module, *few(held_out, 30)).item())
    assert 0 < theirs["robust"] < theirs["clean"]


@dataclasses.dataclass(frozen=True)
class DigitsTraining(study.Training):
    data: str = "digits"
    attack_steps: int = 1


def few(data, count):
    return data[0][:count], data[1][:count]
