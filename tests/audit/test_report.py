"""The report's two files, and the metrics' plots."""

import base64
import io
import json
import os
import sys
from html.parser import HTMLParser

import matplotlib.image
import numpy as np
import pytest
import torch
from matplotlib import pyplot
from torchmetrics import MetricCollection

from lightning_robust.audit import Report, audit
from lightning_robust.audit._report.formatting import percent, radius
from tests.contracts.rows import METRICS
from tests.support import Plain, fitted, loader, samples

pytestmark = pytest.mark.filterwarnings("ignore:Masking check")

MARKUP = "</title><script>alert('{{ 7 * 7 }}')</script> & \"$x_$\" 猫"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def pictures(self, alt):
        addresses = [attributes["src"] for tag, attributes in self.tags if attributes.get("alt") == alt]
        return [matplotlib.image.imread(io.BytesIO(base64.b64decode(src.partition(",")[2]))) for src in addresses]


@pytest.fixture(scope="module")
def report():
    names = {"name": f"Model {MARKUP}", "class_names": [f"Class {number} {MARKUP}" for number in range(4)]}
    extra = {f"Attack {MARKUP}": lambda model, x, y: x}
    return audit(fitted(Plain()), loader(24, 24), 0.15, extra_attacks=extra, examples=2, progress=False, **names)


def test_the_json_holds_everything_and_gives_the_same_report_again(report, tmp_path):
    report.save("deep/folder")
    content = json.loads((tmp_path / "deep/folder/report.json").read_text())
    assert content == report.to_dict() == Report.load("deep/folder").to_dict()
    assert (content["format_version"], content["settings"]["eps"], len(content["samples"])) == (4, 0.15, 24)
    assert content["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert content["robust_accuracy"]["low"] < report.robust_accuracy < content["robust_accuracy"]["high"]
    report.to_dict()["samples"].clear()
    assert report.to_dict() == content


def test_the_page_is_self_contained_and_names_stay_text(report, tmp_path):
    report.save(".")
    page = Page(tmp_path / "report.html")
    assert not {tag for tag, _ in page.tags} & {"script", "link", "iframe"}
    assert all(attributes["src"].startswith("data:image/") for _, attributes in page.tags if "src" in attributes)
    assert all(f"{kind} {MARKUP}" in page.text for kind in ("Model", "Class 3", "Attack"))
    assert percent(report.to_dict()["robust_accuracy"]) in page.text
    sections = {attributes.get("id") for _, attributes in page.tags}
    assert sections >= report.to_dict()["parts"].keys()


def test_the_pictures_are_the_inputs_and_their_attacks(report, tmp_path):
    report.save(".")
    page, examples = Page(tmp_path / "report.html"), report.to_dict()["examples"]["attacks"]
    assert len({example["label"] for example in examples}) == len(page.pictures("Result")) == 2
    for example, before, after in zip(examples, page.pictures("Original"), page.pictures("Result"), strict=False):
        np.testing.assert_allclose(before[..., 0], samples(24)[0][example["index"], 0], atol=1 / 255)
        assert 0.1 < np.abs(after - before).max() <= 0.15 + 1 / 255
        assert example["prediction"] != example["label"]


def test_a_write_that_fails_leaves_the_older_files_whole(report, tmp_path, monkeypatch):
    report.save(".")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        Report(report.to_dict() | {"name": "another"}).save(".")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_without_the_extra_the_results_are_kept_and_no_audit_starts(report, monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[report\]"):
        report.save(".")
    assert Report.load(".").robust_accuracy == report.robust_accuracy
    with pytest.raises(ModuleNotFoundError, match=r"\[report\]"):
        audit(lambda x: pytest.fail("It started."), loader(), 0.1, folder="out")


@pytest.mark.parametrize(
    ("text", "message"), [('{"format_version": 5}', "Upgrade"), ('{"form', "damaged"), ("[]", "damaged")]
)
def test_a_report_that_cannot_be_read_says_why(tmp_path, text, message):
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        Report.load(tmp_path)


def test_estimates_are_written_without_flattery():
    assert percent({"value": 0.9999, "low": 0.0001, "high": 1.0}) == "99.9% (0.1% to 100.0%)"
    assert [radius(eps) for eps in (8 / 255, 0.031372549, 0.2, 0.03, 3.0)] == ["8/255", "8/255", "0.2", "0.03", "3"]


@pytest.mark.parametrize("name", METRICS)
def test_every_metric_plots_its_result_and_a_list_of_results(name):
    metric = METRICS[name]()
    metric.update(fitted(Plain(), steps=10), *samples(12))
    result = metric.compute()
    values = [float(value) for value in (result.values() if isinstance(result, dict) else [result])]
    for shown, repeats in ((result, 1), ([result, result], 2)):
        _, axes = metric.plot(shown)
        drawn = np.concatenate([np.ravel(line.get_ydata()) for line in axes.lines])
        assert sorted(drawn) == pytest.approx(sorted(values * repeats))
    figure, axes = metric.plot()
    assert axes.figure is figure
    assert axes.lines or axes.images
    pyplot.close("all")


def test_a_collection_plots_its_metrics():
    collection = MetricCollection({name: METRICS[name]() for name in ("clean", "pgd", "transfer")})
    collection.update(fitted(Plain()), *samples(12))
    assert len(collection.plot()) == len(collection.plot(collection.compute())) == 3
    pyplot.close("all")
