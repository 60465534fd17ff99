"""Tiny models of timm and transformers, against each library's own preprocessing."""

import json
import shutil
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from lightning_robust.audit import Report
from lightning_robust.cli import main
from lightning_robust.cli._pretrained.loading import load_pretrained
from lightning_robust.cli._pretrained.location import Location, locate
from tests.cli.test_recorded_data import BRIEF
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")
slow = pytest.mark.slow

NAMES = ["tabby, tabby cat", "Great Dane", "hen"]
STATISTICS = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.25)}


def photo(index=0):
    pixels = np.random.default_rng(index).integers(256, size=(5 + index % 3, 7, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((61 - 9 * (index % 3), 45), Image.Resampling.NEAREST)


def write_photos(folders=("great_dane", "HEN", "tabby_cat")):
    for index, folder in enumerate(folders):
        Path("photos", folder).mkdir(parents=True, exist_ok=True)
        photo(index).save(f"photos/{folder}/{index}.png")


def save_timm(name="test_resnet", config=None, data=None, names=NAMES, **arguments):
    """The net, and the library's own transform for the folder."""
    import timm
    from timm.models._hub import save_for_hf

    net = timm.create_model(name, **({"num_classes": 3} | arguments)).eval()
    save_for_hf(net, "net", {"label_names": names} | (config or {}), arguments, safe_serialization=True)
    edit(
        "config", lambda saved: saved["pretrained_cfg"].update({"input_size": (3, 32, 32)} | STATISTICS | (data or {}))
    )
    net = timm.create_model("local-dir:net", pretrained=True).eval()
    return net, timm.data.create_transform(**timm.data.resolve_model_data_config(net))


def save_transformers(family="ViT", processor="ViT", kind="ForImageClassification", config=None, **settings):
    import transformers

    sizes = {"image_size": 32, "patch_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]} if family == "ResNet" else sizes
    config = getattr(transformers, f"{family}Config")(**({"id2label": dict(enumerate(NAMES))} | sizes | (config or {})))
    net = getattr(transformers, family + kind)(config).eval()
    settings = {"size": {"height": 32, "width": 32}} | settings
    net.save_pretrained("net")
    getattr(transformers, f"{processor}ImageProcessor")(**settings).save_pretrained("net")
    loaded = transformers.AutoImageProcessor.from_pretrained("net")
    return lambda x: net(x).logits, lambda image: loaded(image, return_tensors="pt").pixel_values[0]


def edit(name, change):
    path = Path(f"net/{name}.json")
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))


def edit_weights(change):
    weights = {key: value.clone() for key, value in safetensors.torch.load_file("net/model.safetensors").items()}
    safetensors.torch.save_file(change(weights), "net/model.safetensors", {"format": "pt"})


def loaded(size=None):
    return load_pretrained(Location("net", is_local=True), size)


def audited(*args):
    assert main(["audit", *BRIEF, *args]) == 0
    return Report.load("audit").to_dict()


def refusal(capsys, *args):
    capsys.readouterr()
    assert main(["audit", *BRIEF, *args]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


def margins(logits, labels):
    own = logits[range(len(labels)), labels]
    return own - logits.scatter(1, torch.tensor(labels)[:, None], -torch.inf).amax(dim=1)


@pytest.mark.parametrize("save", [save_timm, save_transformers])
def test_one_line_gives_the_librarys_own_predictions(save):
    net, transform = save()
    write_photos()
    report = audited("net", "--data", "photos/")
    labels, logits = [2, 1, 0], net(torch.stack([transform(photo(index)) for index in (1, 0, 2)])).detach()
    assert [sample["label"] for sample in report["samples"]] == labels
    assert [sample["prediction"] for sample in report["samples"]] == logits.argmax(dim=1).tolist()
    assert [sample["margin"] for sample in report["samples"]] == pytest.approx(margins(logits, labels), abs=1e-4)
    assert (report["class_names"], report["name"], report["doubts"]) == (NAMES, "net", [])
    assert report["settings"]["space"] == {"bounds": [0, 1], "mean": None, "std": None}
    mean = [0.4, 0.5, 0.6] if save is save_timm else [0.5] * 3
    assert "32 by 32 RGB pixels" in report["details"]["Preprocessing"]
    assert f"mean {mean}" in report["details"]["Preprocessing"]


SHORTEST, CROP = {"size": {"shortest_edge": 40}}, {"crop_size": {"height": 32, "width": 32}}
PREPROCESSING = {
    "timm, centre": lambda: save_timm(data={"crop_pct": 0.8, "interpolation": "bicubic"}),
    "timm, squashed": lambda: save_timm(data={"crop_mode": "squash", "input_size": (3, 32, 48)}),
    "timm, padded": lambda: save_timm(data={"crop_mode": "border", "interpolation": "nearest"}),
    "ViT": lambda: save_transformers(image_mean=STATISTICS["mean"], image_std=STATISTICS["std"]),
    "ResNet": lambda: save_transformers("ResNet", "ConvNext", crop_pct=0.8, **SHORTEST),
    "DINOv2": lambda: save_transformers("Dinov2", "Bit", **SHORTEST, **CROP),
    "BGR": lambda: save_transformers("ResNet", "MobileViT", **SHORTEST, **CROP),
    "normalised twice": lambda: save_transformers("ResNet", "EfficientNet", rescale_offset=True, include_top=True),
    "from 0 to 255": lambda: save_transformers("ResNet", do_rescale=False, do_normalize=False),
}


@pytest.mark.parametrize("case", [pytest.param(case, marks=[slow] * ("centre" not in case)) for case in PREPROCESSING])
def test_attacks_get_pixels_and_the_net_gets_what_its_library_gives_it(case):
    net, transform = PREPROCESSING[case]()
    pretrained, given = loaded(), []
    pretrained.module.net.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    pixels = torch.stack([pretrained.preprocessing(photo(index)) for index in range(3)])
    expected = torch.stack([transform(photo(index)) for index in range(3)]).float()
    assert_same(pretrained.module(pixels), net(expected), atol=1e-4)
    assert_same(given[0], expected, atol=1e-4)
    assert pixels.equal((pixels * 255).round().clamp(0, 255) / 255)
    plain = pretrained.preprocessing(Image.new("RGB", (50, 50), (255, 102, 0)))
    assert plain[:, 16, 16].tolist() == pytest.approx([1, 0.4, 0])


@slow
@pytest.mark.parametrize(
    "save",
    [
        save_timm,
        lambda: save_timm("test_vit", img_size=32, patch_size=8, depth=1),
        *(PREPROCESSING[case] for case in ("ViT", "ResNet", "DINOv2")),
    ],
)
def test_another_image_size(save):
    save()
    write_photos()
    assert "48 by 48" in audited("net", "--data=photos", "--data.image_size=48")["details"]["Module"]


@slow
def test_imagenets_names_for_a_timm_model_without_any_and_grey_images():
    save_timm(names=None, num_classes=1000, in_chans=1, data={"input_size": (1, 32, 32), "mean": [0.5], "std": [0.2]})
    write_photos(["n01443537", "tabby"])
    report = audited("net", "--data=photos")
    assert [sample["label"] for sample in report["samples"]] == [1, 281]
    assert report["class_names"][0] == "tench, Tinca tinca"


@slow
@pytest.mark.parametrize(("save", "folders"), [(save_timm, ("a", "HEN", "0")), (save_transformers, ("", "", ""))])
def test_a_config_on_two_devices_gives_the_same_samples(save, folders):
    save()
    write_photos(folders)
    Path("map.yaml").write_text("a: Great Dane")
    class_map = "class_map: map.yaml" if folders[0] else ""
    Path("audit.yaml").write_text(f"checkpoint: net\ndata: photos/\n{class_map}")
    one = audited("--config=audit.yaml", "--data.batch_size=1")
    two = audited("--config=audit.yaml", "--data.batch_size=1", "--devices=2", "--data.num_workers=1")
    assert (two["run"]["ranks"], two["samples"]) == (2, one["samples"])


@slow
def test_a_timm_model_that_would_be_partly_random_or_run_code_is_refused(capsys):
    write_photos()
    save_timm()
    edit_weights(lambda weights: {key: value for key, value in weights.items() if not key.startswith("fc.")})
    assert "fc.weight" in refusal(capsys, "net", "--data=photos")
    Path("net/model.safetensors").write_bytes(b"cut")
    assert "Cannot load net" in refusal(capsys, "net", "--data=photos")
    Path("net/model.safetensors").unlink()
    torch.save({"fc.weight": Fraction(1, 3)}, "net/pytorch_model.bin")
    assert "more than tensors" in refusal(capsys, "net", "--data=photos")
    shutil.rmtree("net")
    save_timm(names=None, num_classes=0)
    assert "no image classifier" in refusal(capsys, "net", "--data=photos")


@slow
def test_a_model_of_transformers_that_would_be_partly_random_is_refused(capsys):
    write_photos()
    save_transformers(kind="Model")
    assert "it is a ViTModel" in refusal(capsys, "net", "--data=photos")
    edit("config", lambda config: config.pop("architectures"))
    assert "such as classifier.bias" in refusal(capsys, "net", "--data=photos")
    save_transformers()
    edit("config", lambda config: config.update(id2label={0: "a", 1: "b"}, label2id=None))
    assert "such as classifier.bias" in refusal(capsys, "net", "--data=photos")
    save_transformers(config={"num_hidden_layers": 2})
    edit("config", lambda config: config.update(num_hidden_layers=1))
    assert "does not use" in audited("net", "--data=photos")["doubts"][0]
    Path("net/preprocessor_config.json").unlink()
    assert "Save the image processor" in refusal(capsys, "net", "--data=photos")


@slow
@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("config", {"auto_map": {"AutoModelForImageClassification": "own.Net"}}),
        ("config", {"auto_map": {"AutoConfig": "own.Config"}, "model_type": "own"}),
        ("preprocessor_config", {"auto_map": {"AutoImageProcessor": "own.Processor"}}),
        ("preprocessor_config", {"auto_map": {"AutoImageProcessor": "own.Own"}, "image_processor_type": "Own"}),
    ],
)
def test_a_models_own_code_is_never_run_or_offered(capsys, monkeypatch, file, change):
    write_photos()
    save_transformers()
    Path("net/own.py").write_text(f"open({str(Path('ran').resolve())!r}, 'w')")
    edit(file, lambda config: config.update(change))
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("It asked."))
    assert "never runs" in refusal(capsys, "net", "--data=photos")
    assert not Path("ran").exists()


@slow
@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", "64"])
def test_another_precision(precision):
    save_timm()
    write_photos()
    assert len(audited("net", "--data=photos", "--precision", precision)["samples"]) == 3


@slow
def test_a_data_module_has_to_give_the_models_size(capsys):
    save_timm(names=None, num_classes=4, data={"input_size": (3, 8, 8)})
    assert len(audited("net", "--data=tests.cli.test_cli.Colours", "--data.count=4")["samples"]) == 4
    assert "the data gives (1, 8, 8)" in refusal(capsys, "net", "--data=tests.cli.test_cli.Patterns")


@pytest.mark.parametrize(
    "path",
    ["best.ckpt", "mine/best.ckpt", "./timm/net", "~/net", "/net", "a/b/c", "mine/net/", "runs/7", "here/net", "net"],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(capsys, monkeypatch, path):
    Path("here").mkdir()
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "There is no checkpoint" in refusal(capsys, path, "--data=here")


def test_what_is_a_name_on_the_hub():
    Path("timm").mkdir()
    assert locate("google/vit-base-patch16-224", has_class=False) == ("google/vit-base-patch16-224", False)
    assert locate("hf-hub:timm/resnet18.a1_in1k", has_class=False) == ("timm/resnet18.a1_in1k", False)
    assert locate("mine/weights", has_class=True) is None


@pytest.mark.parametrize(
    ("config", "args", "message"),
    [
        ({"architecture": "resnet18"}, [], 'pip install ".[pretrained]"'),
        ({"model_type": "vit"}, [], 'pip install ".[pretrained]"'),
        ({"model_type": "vit", "problem_type": "regression"}, [], "trained for regression"),
        ({"lr": 0.1}, [], "neither timm's nor"),
        ({"model_type": "vit"}, ["--mean=0.5", "--std=0.5"], "Leave --mean and --std out"),
        ({"model_type": "vit"}, ["--bounds=[0,255]"], "--eps 4/255"),
        ({"model_type": "vit"}, ["--model=ResNet"], "Leave --model out"),
        ({"model_type": "vit"}, ["--split=val"], "no val/ folder"),
    ],
)
def test_what_is_refused_before_the_library_is_needed(capsys, monkeypatch, config, args, message):
    write_photos()
    Path("net").mkdir()
    Path("net/config.json").write_text(json.dumps(config))
    for library in ("timm", "transformers"):
        monkeypatch.setitem(sys.modules, library, None)
    assert message in refusal(capsys, "net", "--data=photos", *args)


def test_a_model_is_loaded_by_its_name_from_the_hubs_cache(monkeypatch):
    save_timm()
    repository, revision = Path("cache/models--someone--net").resolve(), "0" * 40
    shutil.move("net", repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("It went online."))
    pretrained = load_pretrained(locate("someone/net", has_class=False), None)
    saved = safetensors.torch.load_file(repository / "snapshots" / revision / "model.safetensors")
    assert (pretrained.classes.names, pretrained.module.net.fc.weight.equal(saved["fc.weight"])) == (NAMES, True)


@slow
@pytest.mark.parametrize("names", [None, ["dog"], {"0": "dog"}])
def test_a_timm_model_with_one_output_has_two_classes(names):
    net, transform = save_timm(names=names, num_classes=1)
    write_photos(["cats", "dogs"])
    samples = audited("net", "--data=photos")["samples"]
    first, second = net(torch.stack([transform(photo(index)) for index in range(2)])).flatten().tolist()
    assert [sample["margin"] for sample in samples] == pytest.approx([-first, second], abs=1e-4)


@slow
def test_class_names_cannot_reorder_the_models_own(capsys):
    save_timm(names=["dogs", "cats"], num_classes=2)
    write_photos(["cats", "dogs"])
    assert "model has for label 1" in refusal(capsys, "net", "--data=photos", "--class-names=[Cats, Hund]")
    assert audited("net", "--data=photos", "--class-names=[Hund, Cats]")["class_names"] == ["Hund", "Cats"]


def test_a_file_or_the_parent_of_a_models_folder_leads_to_that_folder(capsys):
    write_photos()
    for step in (5, 10):
        Path(f"run/checkpoint-{step}").mkdir(parents=True)
        Path(f"run/checkpoint-{step}/config.json").write_text('{"model_type": "vit"}')
    safetensors.torch.save_file({"weight": torch.ones(1)}, weights := "run/checkpoint-5/model.safetensors")
    assert f"{Path('run/checkpoint-10')} has one" in refusal(capsys, "run", "--data=photos")
    assert f"audit {Path('run/checkpoint-5')}." in refusal(capsys, weights, "--data=photos")
