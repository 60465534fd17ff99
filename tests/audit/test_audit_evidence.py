"""The adversarial inputs that an audit keeps, and how it tells its samples apart."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

from lightning_robust import InputSpace, RobustnessWarning
from lightning_robust.attacks import FGSM
from lightning_robust.audit import Report, _kept_inputs
from lightning_robust.data import ImageFolderDataModule
from lightning_robust.tasks import Segmentation
from tests.audit.test_audit import stop_in_batch
from tests.audit.test_audit_samples import X, Y, errs_in_a_corner, near_the_corner, run, threshold
from tests.audit.test_report_files import contents
from tests.support import loader, samples
from tests.tasks.test_task_of_the_step import WITH_VOID, maps
from tests.tasks.test_task_of_the_step import X as IMAGES

slow = pytest.mark.slow
KEEP = {"keep_adversarial": True, "folder": "out"}


@pytest.fixture
def no_page(monkeypatch):
    monkeypatch.setattr("lightning_robust.audit._report.report.render_page", lambda report: report["name"])


pytestmark = pytest.mark.usefixtures("no_page")


def kept_in(folder="out"):
    listed = json.loads(Path(folder, "report.json").read_text())["adversarial"]
    parts = [load_file(Path(folder, name)) for name in listed["files"]]
    kept = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    assert len(kept["index"]) == listed["count"]
    return kept


def assert_each_error_is_kept(report, model, x, y, eps):
    kept, broken = kept_in(), [s["index"] for s in report.to_dict()["samples"] if s["correct"] and not s["robust"]]
    assert kept["index"].tolist() == broken != []
    assert kept["label"].equal(y[broken])
    assert model(kept["inputs"]).argmax(dim=1).equal(kept["prediction"])
    assert (kept["prediction"] != kept["label"]).all()
    assert (kept["inputs"] - x[broken]).abs().max() <= eps + 1e-6


def test_each_broken_sample_has_its_input(model):
    x, y = samples(40)
    y[:5] = y[5:10]
    report = run(model, [(x, y)], 0.15, **KEEP)
    assert report.clean_accuracy < 1
    assert_each_error_is_kept(report, model, x, y, 0.15)
    assert {path.name for path in Path("out").iterdir()} == {"report.json", "report.html", "adversarial"}


@pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")
def test_so_has_one_that_only_the_masking_checks_broke():
    ((x, y),) = near_the_corner(6, 4)
    report = run(errs_in_a_corner, [(x, y)], skip=["curve"], **KEEP)
    assert report.to_dict()["broken_by"] == {"The masking checks' Square": 6}
    assert_each_error_is_kept(report, errs_in_a_corner, x, y, 0.1)


@pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")
def test_so_has_one_that_only_a_smaller_radius_broke():
    def errs_in_a_band(x):
        return threshold(0.52 - (x - 0.55).abs())

    x, y = torch.tensor([[0.2], [0.5]]), torch.tensor([0, 0])
    report = run(errs_in_a_band, [(x, y)], attacks=[FGSM(0.1)], skip=["masking"], **KEEP)
    assert report.to_dict()["broken_by"] == {"The curve's attack": 1}
    assert_each_error_is_kept(report, errs_in_a_band, x, y, 0.1)


@slow
def test_a_random_models_saved_answers_are_those_of_its_verdict():
    report = run(lambda x: threshold(x + 0.2 * torch.randn_like(x)), [(X, Y)], attacks=[FGSM(0.1)], **KEEP)
    kept = kept_in()
    assert (kept["prediction"] != kept["label"]).all()
    assert report.to_dict()["adversarial"]["repeatable"] is False


@pytest.mark.parametrize(("shape", "shown"), [((8, 9, 3), [8, 9, 3]), ((8, 9), [8, 9])])
def test_channels_that_come_last_or_are_missing_give_whole_pictures(shape, shown):
    x = torch.full((1, *shape), 0.55)
    report = run(lambda x: threshold(x.flatten(1).mean(dim=1, keepdim=True)), [(x, Y[-1:])]).to_dict()
    assert report["examples"]["attacks"][0]["before"]["shape"] == shown


def test_they_are_saved_to_the_last_bit():
    attacked = torch.rand(40, 1, dtype=torch.float64) / 4
    run(threshold, [(X.double(), Y)], attacks=[lambda model, x, y: attacked[: len(x)]], **KEEP)
    assert kept_in()["inputs"].equal(attacked[20:])


@slow
def test_a_saved_input_fools_the_model_again_in_a_fresh_process(model):
    torch.save(model.state_dict(), "weights.pt")
    report = run(model, loader(40, 7), 0.15, **KEEP)
    program = """
import glob, torch
from safetensors.torch import load_file
from torch import nn
net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(64, 4)).eval()
net.load_state_dict(torch.load("weights.pt"))
parts = map(load_file, glob.glob("out/adversarial/*"))
print(sum(int(net(x[None]).argmax() != y) for part in parts for x, y in zip(part["inputs"], part["label"])))
"""
    fooled = int(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)
    assert fooled == round(40 * (report.clean_accuracy - report.robust_accuracy)) > 5


def test_they_go_to_disk_batch_by_batch_and_into_files_of_a_limited_size(monkeypatch):
    on_disk = []

    def stream():
        for x, y in zip(X.split(10), Y.split(10), strict=True):
            on_disk.append(sum(len(load_file(path)["inputs"]) for path in Path("out").rglob("*.safetensors")))
            yield x, y

    monkeypatch.setattr(_kept_inputs, "_FILE_BYTES", 5 * 20)
    run(threshold, stream(), 0.3, **KEEP)
    assert on_disk == [0, 2, 12, 22]
    assert [len(load_file(path)["index"]) for path in sorted(Path("out/adversarial").iterdir())] == [5, 5, 5, 5, 4]


@pytest.mark.parametrize("loses_them", [False, True])
def test_a_resumed_audit_writes_the_same_files(monkeypatch, loses_them):
    settings = {"skip": ["curve"], "keep_adversarial": True}
    run(threshold, [(X, Y)], folder="whole", **settings)
    stop_in_batch(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        run(threshold, [(X[:18], Y[:18]), (X[18:], Y[18:])], folder="out", **settings)
    for path in Path("out").rglob("*.safetensors") if loses_them else ():
        path.unlink()
    report = run(threshold, [(X, Y)], folder="out", **settings)
    assert report.to_dict()["run"]["resumed_outcomes"] == (16 if loses_them else 18)
    assert contents("out/adversarial") == contents("whole/adversarial") != {}


def test_inputs_of_several_sizes_get_files_of_their_own():
    run(lambda x: threshold(x.mean(dim=1, keepdim=True)), [(X, Y), (X.repeat(1, 2), Y)], **KEEP)
    assert [load_file(path)["inputs"].shape for path in sorted(Path("out/adversarial").iterdir())] == [(8, 1), (8, 2)]


def test_where_nothing_breaks_nothing_is_kept():
    assert run(threshold, [(X, Y)], 0.01, **KEEP).to_dict()["adversarial"] == {
        "count": 0,
        "files": [],
        "repeatable": True,
    }
    assert set(map(str, contents("out"))) == {"report.json", "report.html"}


def test_they_stay_with_their_report():
    first = run(threshold, [(X, Y)], **KEEP)
    Path("out/adversarial/mine.safetensors").write_text("The user's own")
    run(threshold, [(X, Y)], **KEEP)
    first.save("copy")
    Report.load("copy").save("copy")
    with pytest.warns(RobustnessWarning, match="another report"):
        run(threshold, [(X, Y)], 0.2, **KEEP)
    (aside,) = Path("out").glob("earlier-*")
    assert [len(kept_in(folder)["index"]) for folder in ("copy", aside, "out")] == [8, 8, 16]
    assert len(list(Path("out/adversarial").iterdir())) == 2
    with pytest.warns(RobustnessWarning, match="without adversarial inputs"):
        first.save("late")
    assert not Path("late/adversarial").exists()


@slow
def test_a_segmenters_kept_inputs_give_its_attacked_result():
    model = maps()
    report = run(model, [(IMAGES, WITH_VOID)], 0.05, task=Segmentation(255), skip=[], **KEEP)
    kept = kept_in()
    assert kept["label"].equal(WITH_VOID[kept["index"]])
    right = model(IMAGES.index_put((kept["index"],), kept["inputs"])).argmax(dim=1) == WITH_VOID
    accuracy = report.metrics["pixel_accuracy"]
    assert right[WITH_VOID != 255].float().mean() == pytest.approx(accuracy["attacked"])
    assert accuracy["attacked"] < accuracy["clean"]


def samples_of(model, data, **settings):
    return run(model, data, **settings).to_dict()["samples"]


def test_an_inputs_hash_holds_under_any_normalisation():
    space, x = InputSpace(mean=0.485, std=0.229), torch.cat([torch.arange(256.0) / 255, torch.tensor([0.5])])[:, None]
    y = (x[:, 0] > 0.5).long()
    plain = [sample["input_hash"] for sample in samples_of(threshold, [(x, y)])]
    normalised = samples_of(lambda x: threshold(space.to_pixels(x)), [(space.from_pixels(x), y)], space=space)
    assert plain == [sample["input_hash"] for sample in normalised]
    assert len(set(plain)) == 256


def test_a_file_has_its_name_and_one_hash_at_any_size():
    for name, grey in {"dark/a.png": 100, "dark/b <i>.png": 120, "light/c.png": 200}.items():
        Path("set/test", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (grey,) * 3).save(Path("set/test", name))

    def model(x):
        return threshold(x.mean(dim=(2, 3))[:, :1])

    theirs = datasets.ImageFolder("set/test", transforms.ToTensor())
    report = run(model, DataLoader(Subset(theirs, [2, 1]))).to_dict()
    ours = samples_of(model, ImageFolderDataModule("set", image_size=2))[:0:-1]
    assert [sample["name"] for sample in report["samples"]] == ["light/c.png", "dark/b <i>.png"]
    assert [example["name"] for example in report["examples"]["attacks"]] == ["dark/b <i>.png"]
    for key, agrees in {"name": True, "file_hash": True, "input_hash": False}.items():
        assert [mine[key] == other[key] for mine, other in zip(ours, report["samples"], strict=True)] == [agrees] * 2
    assert ".png" not in json.dumps(run(model, DataLoader(theirs), examples=0).to_dict())
