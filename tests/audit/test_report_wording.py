"""The page and the summary claim no more than the audit measured."""

import re
from pathlib import Path

import pytest

from lightning_robust.attacks import FGSM, PGD
from lightning_robust.audit import Report, audit
from lightning_robust.audit._intervals import share
from lightning_robust.audit._report import page
from lightning_robust.audit._report.wording import changes_within, parameter
from lightning_robust.audit.internal import LoaderOfFolder
from lightning_robust.metrics import AdversarialDistance
from tests.audit.reports import content, with_attacks
from tests.audit.test_report import Page
from tests.support import Plain, fitted, loader


@pytest.fixture(autouse=True)
def _without_plots(monkeypatch):
    """They take most of a page's time, and have no words to check."""
    monkeypatch.setattr(page, "plot", lambda *_: "")


def texts_of(made):
    """The summary, the page's first screen, and all of the page."""
    report = Report(made)
    Path("page.html").write_text(page.render_page(report._content), "utf-8")
    text = " ".join(Page(Path("page.html")).text.partition("Robustness audit:")[2].split())
    return str(report), text.partition("Which attacks")[0], text


def test_without_labels_nothing_is_called_accurate_or_right():
    summary, first_screen, text = texts_of(content(labels="predicted"))
    assert all(
        "stability, not accuracy" in each and "Stability under attack" in each for each in (summary, first_screen)
    )
    for each in (summary, text):
        rest = re.sub(r"stability, not accuracy|How accurate\?|right or wrong", "", each)
        assert re.findall(r"(?i)accura\w+|\bright\b|\bwrong\b|\bcorrect\b|safe\b", rest) == []


def test_own_attacks_are_named_and_their_own_threat_is_not_called_robustness_within_eps():
    summary, first_screen, text = texts_of(with_attacks(content(), own={"FGSM": FGSM(0.1)}))
    for each in (summary, first_screen):
        assert ("Only your own attacks were tried: FGSM" in each, "up to 0.1" in each) == (True, True)
    assert ("does not count against" in text, "already count" in text) == (True, False)
    made = with_attacks(content(), own={"PGD": PGD(0.5, norm="l2")}, own_threat=True)
    del made["parts"]["curve"], made["parts"]["masking"]
    for each in texts_of(made):
        assert "were tried: PGD, with changes to an input with a Euclidean length of up to 0.5" in each
        assert re.findall(r"up to 0\.1|linf|obust accuracy", each) == []


def test_extra_metrics_saved_inputs_and_file_names_are_shown():
    metrics = [
        {"name": "distance", "settings": "Its settings", "values": {"median": 0.25, "eps_0.03": None}},
        {"name": "score", "settings": "", "values": {"": 0.75}},
        {"name": "recall", "settings": "", "values": {f"clean/{label}": 0.5 for label in range(1000)}},
        {"name": "matrix", "settings": "", "values": {f"cell/{number}": 0 for number in range(3000)}},
    ]
    made = content(extra_metrics=metrics, adversarial={"count": 7, "files": ["adversarial/a.st", "adversarial/b.st"]})
    made["class_names"], example = ["ant", "bee", "cat", "dog"], made["examples"]["attacks"][0]
    example |= {"name": "cat/tom.png", "label": 2, "prediction": 0}
    summary, _, text = texts_of(made)
    assert (
        "distance, without an interval: median 0.25, eps_0.03 undefined\n  score, without an interval: 0.75" in summary
    )
    assert ("and 988 more" in summary, "7 adversarial inputs" in summary) == (True, True)
    for words in ("distance: median0.25", "score0.75", "clean/999", "Its settings", "adversarial/a.st and 1 more file"):
        assert words in text
    assert ("2,000 more values" in text, "cell/1001" in text) == (True, False)
    assert re.search(r"OriginalAnswer: cat Perturbation[^.]* ResultAnswer: ant Sample \d+, cat/tom.png", text)


def test_a_geometric_result_of_some_samples_says_of_how_many():
    made = content()
    made["parts"]["geometric"]["safe"] = share([True] * 5)
    assert all("of 5 samples" in each for each in texts_of(made))
    assert "of 12 samples" not in str(Report(content())).partition("Safe under")[2]


def test_the_masking_checks_are_not_said_to_count_for_a_random_model():
    made = content()
    made["parts"]["masking"]["shares"]["random_outputs"] = share([True])
    assert "already count" not in texts_of(made)[2]


def test_threats_and_transforms_are_put_in_words():
    space = {"bounds": [0, 255], "mask": [True, False]}
    assert changes_within({"eps": 3.0, "norm": "l1", "space": space}) == (
        "changes to an input's values that add up to at most 3, on a scale of 0 to 255, in the 50.0% of values that "
        "may change (the l1 norm)"
    )
    assert [parameter("degrees", -10, 10), parameter("translate_x", 0.05), parameter("brightness", 0.1)] == [
        "rotation from -10° to 10°",
        "horizontal shift 5%",
        "brightness 0.1",
    ]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")
def test_a_real_audit_with_all_of_these_gets_the_same_words():
    settings = {"attacks": [PGD(0.5, norm="l2")], "metrics": {"distance": AdversarialDistance()}, "progress": False}
    report = audit(
        fitted(Plain()), LoaderOfFolder(loader(8), "predicted"), 0.1, keep_adversarial=True, folder=".", **settings
    )
    summary, first_screen, text = texts_of(report.to_dict())
    for each in (summary, first_screen):
        assert all(words in each for words in ("Stability under your attacks", "tried: PGD, with changes to an input"))
    assert f"distance: median{report.extra_metrics['distance/median']:.4g}" in text
    assert Path(re.search(r"adversarial/\S+safetensors", text)[0]).exists()
