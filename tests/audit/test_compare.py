"""`compare` and its command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import scipy.stats
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from lightning_robust import InputSpace, RobustnessWarning
from lightning_robust.attacks import MORA, PGD
from lightning_robust.audit import Report, audit, compare
from lightning_robust.cli import main
from tests.audit.reports import content, report_of, with_attacks
from tests.audit.test_report import Page
from tests.support import ROOT

slow = pytest.mark.slow
RELEASED = ROOT / "tests/released"
ONLY_ATTACKS = {"skip": ["curve", "masking", "equivariance", "geometric"], "progress": False}


def compared(a, b):
    return compare(Report(a), Report(b))


def stored(folder, made):
    Path(folder).mkdir()
    Path(folder, "report.json").write_text(json.dumps(made))
    return folder


def test_it_finds_a_difference_that_overlapping_intervals_hide():
    """A sample is robust where its value is further than eps above the model's threshold."""
    x, y = torch.linspace(0.305, 0.895, 60)[:, None], torch.ones(60, dtype=torch.long)
    a, b = (
        audit(lambda x, at=at: torch.cat([at - x, x - at], 1), [(x, y)], 0.1, **ONLY_ATTACKS) for at in (0.45, 0.36)
    )
    assert a.to_dict()["robust_accuracy"]["high"] > b.to_dict()["robust_accuracy"]["low"]
    found, back = compare(a, b), compare(b, a)
    assert (found.difference, found.p_value) == pytest.approx((9 / 60, scipy.stats.binomtest(9, 9).pvalue))
    assert 0 < found.low < found.difference < found.high
    assert (back.difference, back.low, back.high) == (-found.difference, -found.high, -found.low)
    assert [sample["a"]["index"] for sample in found.to_dict()["changed"]] == [*range(6, 15), *range(16, 25)]
    assert (found.failures, len(back.failures)) == ([], 2)
    interval = f"{100 * found.low:+.1f} to {100 * found.high:+.1f}"
    assert f"Robust accuracy: A 58.3%, B 73.3%. B is higher: +15.0 points ({interval}), p = 0.0039" in str(found)


def test_clean_accuracy_and_the_classes_have_their_own_figures():
    found = compare(report_of("RRRFFW", class_names=["cat", "dog"]), report_of("FRWFRF"))
    assert (found.difference, found.clean.difference, found.clean.p_value) == (-1 / 6, 0, 1)
    cat, dog = found.to_dict()["classes"]
    assert (cat["robust"], cat["clean"]["lost"]) == ({"a": 2, "b": 1, "gained": 1, "lost": 2}, 1)
    assert (dog["robust"]["b"], dog["clean"]["gained"]) == (1, 1)
    assert "fell most: cat (2 to 1 of 3)" in str(found)
    assert "rose most" not in str(found)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"outcomes": "RRR"}, "A has 4 samples, and B has 3"),
        ({"classes": 3}, "other labels: sample 2 is 0 in A and 2 in B"),
        ({"settings": {"eps": 8 / 255}}, "A has eps 0.1, and B has 8/255"),
        ({"settings": {"eps": 0.09999}}, "A has eps 0.1, and B has 0.09999"),
        ({"settings": {"eps": [0.1, 0]}}, "same eps"),
        ({"settings": {"norm": "l2"}}, "same norm"),
        ({"space": {"bounds": [0, 255]}}, "same bounds"),
        ({"space": {"bounds": None}}, "same bounds"),
        ({"space": {"mask": [True, False]}}, "same mask"),
        ({"settings": {"preset": "thorough"}}, "would flatter A. Audit both with the same preset"),
        ({"labels": "predicted"}, "B had no labels"),
        ({"task": "regression"}, "B is an audit of regression"),
    ],
)
def test_another_question_is_refused(changes, reason):
    one, other = report_of("RRFF"), report_of(**{"outcomes": "RRFF"} | changes)
    with pytest.raises(ValueError, match=reason):
        compare(one, other)
    with pytest.raises(ValueError, match=r"Audit both|only classifiers"):
        compare(other, one)


def test_what_leaves_the_threat_alone_may_differ():
    space = {"mean": [0.5], "std": [0.2], "mask": [True, True]}
    other = report_of("RF", space=space, settings={"eps": torch.tensor(0.1).item(), "seed": 3, "skip": ["geometric"]})
    assert compare(report_of("FF"), other).difference == 0.5


def test_samples_are_matched_by_their_hashes_in_any_order():
    a, b = content("RRFF"), content("RRFF")
    for sample in b["samples"]:
        sample["index"] = 3 - sample["index"]
    b["samples"].reverse()
    assert compared(a, b).to_dict()["changed"] == []
    a["samples"][1]["name"], b["samples"][2]["input_hash"] = "dog/1.png", "another"
    with pytest.raises(ValueError, match=r"1 of A's 4 have an input that B lacks, such as sample 1 \(dog/1.png\)"):
        compared(a, b)


@pytest.mark.parametrize(("norm", "failures"), [("linf", 0), ("l2", 1)])
def test_one_file_may_be_prepared_in_two_ways(norm, failures):
    a, b = (content("RF", settings={"norm": norm}) for _ in "ab")
    for one, other in zip(a["samples"], b["samples"], strict=True):
        one["file_hash"] = other["file_hash"] = one["input_hash"]
    b["samples"][0]["input_hash"] = "resized"
    assert "files are the same, but 1 were prepared differently" in str(found := compared(a, b))
    assert len(found.failures) == failures
    b["samples"][1]["file_hash"] = "another"
    with pytest.raises(ValueError, match="have a file that B lacks"):
        compared(a, b)


def test_classes_may_have_other_numbers_or_spellings_but_not_other_meanings():
    a, renumbered = content("RF", class_names=["cat", "dog"]), content("RF", class_names=["dog", "cat"])
    assert compared(a, content("RR", class_names=["tabby cat", "dog"])).difference == 0.5
    with pytest.raises(ValueError, match="'cat' in A and 'dog' in B"):
        compared(a, renumbered)
    for sample in renumbered["samples"]:
        sample["label"] = 1 - sample["label"]
    assert compared(a, renumbered).difference == 0


def test_own_attacks_have_to_be_the_same():
    def under(attack, name="Mine"):
        return with_attacks(content("RF"), own={name: attack})

    normalised = PGD(0.1, space=InputSpace(mean=[0.4, 0.5, 0.6], std=0.2), seed=5)
    assert "Only your own attacks were tried: Mine" in str(compared(under(PGD(0.1)), under(normalised, "Other")))
    function = "_FunctionAttack(function=<function <lambda>>)"
    assert "known only by its name" in str(compared(under(function), under(function)))
    for a, b in [
        (under(PGD(0.1)), under(PGD(0.1, steps=2))),
        (under(PGD(0.1)), under(PGD(0.1, space=InputSpace(mask=[True, False])))),
        (under("Noise(std=0.1)"), under("Noise(std=0.01)")),
        (under(function, "Blur"), under(function, "Fog")),
        (content("RF"), under(PGD(0.1))),
    ]:
        with pytest.raises(ValueError, match="Give both the same attacks="):
            compared(a, b)


def test_b_may_face_more_extra_attacks_but_not_fewer():
    plain, with_mora = content("RF"), with_attacks(content("RF"), extra={"MORA": MORA(0.1)})
    found = compared(plain, with_mora)
    assert (found.failures, ["may favour A" in doubt for doubt in found.doubts]) == ([], [True])
    for weaker in (plain, with_attacks(content("RF"), extra={"MORA": MORA(0.1, steps=1)})):
        with pytest.raises(ValueError, match="Only A faced the extra attack MORA"):
            compared(with_mora, weaker)


def test_an_ensemble_whose_members_only_one_audit_attacked_is_in_doubt():
    named, other = content("RF", settings={"members": "nets"}), content("RF")
    named["parts"]["attacks"]["turns"].append({"name": "MORA", "settings": str(MORA(0.1))})
    assert compared(named, other).failures == []
    other["parts"]["transfer"] = {}
    assert ["only A's were attacked by MORA" in failure for failure in compared(named, other).failures] == [True]


@pytest.mark.parametrize("section", ["curve", "masking"])
def test_a_section_that_attacks_cannot_be_left_out_of_one_audit_unnoticed(section):
    whole, without = content("RF"), content("RF", skipped={section: "It does not apply."})
    del without["parts"][section]
    assert [section in failure for failure in compared(whole, without).failures] == [True]
    without["settings"]["skip"] = [section]
    for side, pair in {"B": (whole, without), "A": (without, whole)}.items():
        with pytest.raises(ValueError, match=f"Only {side} skipped the section '{section}'"):
            compared(*pair)


def test_stability_is_compared_as_such_and_a_constant_model_does_not_pass():
    varied, constant = report_of("RFFF", labels="predicted"), report_of("RRRR", classes=1, labels="predicted")
    found = compare(varied, constant)
    assert (found.difference, found.clean) == (0.75, None)
    assert "ccuracy" not in str(found).replace("stability, not accuracy", "")
    assert "different answers on 2 samples" in str(found)
    assert ["same answer" in failure for failure in found.failures] == [True]
    nearly = content("RRRRRRRR", classes=1, labels="predicted")
    nearly["samples"][0]["label"] = 1
    assert any(
        "87.5% of the samples" in text for text in compared(content("F" * 8, labels="predicted"), nearly).failures
    )


def test_reports_of_the_first_release_are_matched_by_index_label_and_picture():
    old = json.loads((RELEASED / "0.1.0/report.json").read_text())
    found = compare(RELEASED / "0.1.0", str(RELEASED / "0.1.0/report.json"))
    assert (found.difference, found.p_value) == (0, 1)
    assert all(words in str(found) for words in ("no hashes", "Both audits ran the weaker attacks"))

    def changed(path, value):
        other = place = json.loads(json.dumps(old))
        for key in path[:-1]:
            place = place[key]
        place[path[-1]] = value
        return other

    for reason, other in {
        "an index that B lacks": changed(("samples", 0, "index"), 21),
        "other labels": changed(("samples", 0, "label"), 6),
        "pictures of sample 20": changed(("examples", "attacks", 0, "before"), old["examples"]["attacks"][0]["after"]),
    }.items():
        with pytest.raises(ValueError, match=reason):
            compared(old, other)


@slow
def test_a_report_of_the_first_release_meets_a_new_audit_and_cannot_pass_for_better():
    old = RELEASED / "0.1.0"
    options = [f"--config={old}/ensemble.yaml", "--eps=16/255", "--max-samples=12"]
    assert main(["audit", f"{old}/ensemble.ckpt", *options]) == 0
    found = compare(old, "audit")
    assert found.difference == pytest.approx(Report.load("audit").robust_accuracy - 0.5)
    assert found.clean.difference == 0
    assert any("Only A faced the weaker attacks" in doubt for doubt in found.doubts)
    assert not any("weaker attacks" in failure for failure in found.failures)
    assert any("Only B faced the weaker attacks" in failure for failure in compare("audit", old).failures)
    found.save(".")
    assert 'id="curve"' in Path("comparison.html").read_text("utf-8")


@slow
@pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")
def test_real_audits_of_one_folder_pair_up_under_another_normalisation_and_size():
    for number, grey in enumerate((20, 110, 140, 240)):
        (folder := Path("photos", "dark" if grey < 128 else "light")).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (grey,) * 3).save(folder / f"{number}.png")

    def run(threshold, size, mean):
        steps = [transforms.Resize(size), transforms.ToTensor(), transforms.Normalize(mean, 0.5)]
        data = DataLoader(datasets.ImageFolder("photos", transforms.Compose(steps)), 4)

        def model(x):
            return (x.mean(dim=(1, 2, 3)) * 0.5 + mean - threshold)[:, None] * torch.tensor([-1, 1])

        return audit(model, data, 0.02, space=InputSpace(mean=mean, std=0.5), **ONLY_ATTACKS)

    a = run(0.5, 8, 0.5)
    assert compare(a, run(0.5, 8, 0.3)).to_dict()["notes"] == []
    found = compare(a, run(0.54, 4, 0.3))
    assert [sample["name"] for sample in found.to_dict()["changed"]] == ["light/2.png"]
    assert "4 were prepared differently" in str(found)


@pytest.mark.parametrize(
    ("a", "b", "doubted", "status", "said"),
    [
        ("RRRRRR", "FFFFFF", "", 1, "Robust accuracy is significantly lower"),
        ("FFFFFF", "WWWWWW", "", 1, "Clean accuracy is significantly lower"),
        ("RRRRRR", "FFFFFR", "", 0, ""),
        ("FFFFFF", "RRRRRR", "b", 1, "B is in doubt. B's audit: Untrained."),
        ("FFFFFF", "RRRRRR", "a", 0, ""),
        ("RRRRRR", "RRR", "", 2, "error: A has 6 samples, and B has 3."),
    ],
)
def test_the_gate(a, b, doubted, status, said, capsys):
    for side, outcomes in {"a": a, "b": b}.items():
        stored(side, content(outcomes, doubts=["Untrained."] * (side == doubted)))
    assert main(["compare", "a", "b/report.json", "--fail-if-worse"]) == status
    printed = capsys.readouterr()
    assert said in printed.err if status else not printed.err
    assert ("Untrained." in printed.out) == bool(doubted)
    assert main(["compare", "a", "b"]) == (2 if status == 2 else 0)
    assert sorted(os.listdir()) == ["a", "b"]


def test_what_is_no_report_is_named(capsys):
    with pytest.raises(TypeError, match="got dict"):
        compare(content(), "b")
    Path("comparison.json").write_text(json.dumps(compare(report_of("R"), report_of("R")).to_dict()))
    assert [main(["compare", path, path]) for path in ("missing", "comparison.json")] == [2, 2]
    missing, another = capsys.readouterr().err.splitlines()
    assert ("'missing'" in missing, "no audit report" in another) == (True, True)


@slow
def test_saving_loses_neither_a_report_nor_another_comparison(monkeypatch):
    def files():
        return {path: path.read_bytes() for path in Path("b").rglob("*") if path.is_file()}

    report_of("RF").save("b")
    before, first = files(), compare(stored("a", content("FF")), "b")
    for _ in range(2):
        assert main(["compare", "a", "b", "--out", "b"]) == 0
    saved = files()
    assert {path.name for path in saved.keys() - before.keys()} == {"comparison.html", "comparison.json"}
    assert json.loads(saved[Path("b/comparison.json")]) == first.to_dict()
    assert (first.to_dict()["format_version"], first.to_dict()["robust"]["difference"]) == (1, 0.5)

    def fails_at_the_last_move(source, target):
        if Path(target) == Path("b/comparison.html") and ".unfinished" in str(source):
            raise OSError("No space left on device")
        return os.rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fails_at_the_last_move)
        with pytest.raises(OSError, match="No space"):
            compare("b", "a").save("b")
    assert files() == saved
    with pytest.warns(RobustnessWarning, match="another comparison, which is now in b.earlier-"):
        compare("b", "a").save("b")
    assert set(saved.values()) < set(files().values())
    assert before.items() <= files().items()


@slow
def test_the_page_of_a_large_comparison_is_small_and_starts_with_the_largest_changes():
    names = [f"Class {label}, " + "with a long name " * 5 for label in range(1000)]
    outcomes = "".join("R" if index % 1000 == 777 or index < 20000 else "F" for index in range(50000))
    a = content(outcomes, classes=1000, class_names=names)
    found = compared(a, content("F" * 20000 + "W" * 30000, classes=1000))
    found.save(".")
    text = " ".join(Page(Path("comparison.html")).text.split())
    assert Path("comparison.html").stat().st_size < 100_000
    assert text.partition("Less robust in B")[2].partition("Class 777,")[0].count("long name") == 0
    assert all(words in text for words in ("first 15 of 1,000 classes", "first 50 of 50,000 samples", "50 → 0"))
    assert len(found.to_dict()["changed"]) == 50000


@slow
def test_the_help_imports_neither_the_audit_nor_lightning():
    command = [sys.executable, "-X", "importtime", "-m", "lightning_robust", "compare", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "--fail-if-worse" in run.stdout
    assert imported & {"argparse", "torch", "lightning_robust.audit", "lightning", "scipy"} == {"argparse"}
