"""Weights as people save them, and files that hold something else."""

import argparse
import dataclasses
import json
import pickle
import shutil
import sys
import zipfile
from collections import OrderedDict
from fractions import Fraction
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging, WeightAveraging
from safetensors.torch import save_file, save_model
from torch import nn
from torch.optim.swa_utils import AveragedModel

from lightning_robust import RobustnessWarning
from lightning_robust.audit import Report
from lightning_robust.cli import main
from lightning_robust.cli._arguments import Arguments, Section
from lightning_robust.cli._checkpoints import load_weights, read_checkpoint
from lightning_robust.cli._rebuilding import build, for_the_parser
from tests.cli.test_cli import BRIEF, DATA, QUIET, Bare, Own, Patterns, expected_outcomes
from tests.support import Plain, assert_same, largest_gap, loader, make_trainer, samples, small_cnn, weights

FILE = Path("weights.bin")
X = samples(8)[0]
INERT = {
    "scalars": [np.float64(0.5), np.int32(3), np.bool_(True), np.str_("cat"), np.str_(""), np.datetime64("2020-01-01")],
    "arrays": [np.eye(2, 3, dtype="f4").T, np.array([]), np.array(["cat", "dog"]), np.arange(3, dtype=np.uint32)],
    "paths": [Path("runs/a"), PureWindowsPath("C:/runs")],
    "args": [argparse.Namespace(lr=np.float32(0.1), out=Path("runs"))],
}


def load(module, path=FILE):
    return load_weights(module, read_checkpoint(Path(path)), Path(path))


def assert_same_function(loaded, original):
    assert_same(loaded.eval()(X), original.eval()(X))


def used():
    """With batch statistics of its own."""
    (net := small_cnn())(X)
    return net


def wrapped(net, prefix):
    for name in reversed(prefix.split(".")[:-1]):
        net = nn.Sequential(OrderedDict({name: net}))
    return net


def training_state(net):
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    (loss := net(X).sum()).backward()
    optimizer.step()
    extras = {"loss": loss, "rng": torch.get_rng_state(), "best": {"accuracy": torch.tensor(0.5)}}
    return {"epoch": 3, "optimizer": optimizer.state_dict(), **extras}


@pytest.mark.parametrize(
    "save",
    [
        lambda net: torch.save(net.state_dict(), FILE),
        lambda net: torch.save(net.state_dict(), FILE, _use_new_zipfile_serialization=False),
        lambda net: save_file(net.state_dict(), FILE),
        lambda net: torch.save(nn.DataParallel(net).state_dict(), FILE),
        lambda net: torch.save({"model": {"state_dict": net.state_dict()}}, FILE),
        lambda net: torch.save({"model": "cnn", "net": net.state_dict()}, FILE),
        lambda net: torch.save({"model": net.state_dict(), "net": weights(net)}, FILE),
        lambda net: torch.save((net.state_dict(), training_state(used())["optimizer"]), FILE),
        lambda net: torch.save([3, X, {"model": net.state_dict()}], FILE),
        lambda net: torch.save({"nets": [net.state_dict()]}, FILE),
        lambda net: torch.save({"best": net.state_dict(), "history": [{"recall": torch.ones(4)}]}, FILE),
        lambda net: torch.save({"model": net.state_dict(), **INERT}, FILE, _use_new_zipfile_serialization=False),
    ],
)
def test_ways_to_save(save):
    save(original := used())
    load(fresh := small_cnn())
    assert_same_function(fresh, original)


def test_the_suffix_does_not_decide():
    torch.save((original := used()).state_dict(), "torch.safetensors")
    load(fresh := small_cnn(), "torch.safetensors")
    assert_same_function(fresh, original)


@pytest.mark.parametrize("key", ["state_dict", "model_state_dict", "model", "net", "the_only_set"])
def test_weights_under_a_key(key):
    torch.save(training_state(original := used()) | {key: original.state_dict()}, FILE)
    said = load(fresh := small_cnn())
    assert_same_function(fresh, original)
    assert said == ("" if key == "state_dict" else f"The weights under ['{key}'] were audited.")


@pytest.mark.parametrize(
    "saved", ["", "module.", "model.", "_orig_mod.", "module._orig_mod.model.", "model.model.", "net."]
)
@pytest.mark.parametrize("own", ["", "model.", "_orig_mod.module.", "net."])
def test_prefixes_on_either_side(saved, own):
    save_file(wrapped(original := used(), saved).state_dict(), FILE)
    said = load(fresh := wrapped(small_cnn(), own))
    assert_same_function(fresh, original)
    assert bool(said) == (saved.replace("_orig_mod.", "") != own.replace("_orig_mod.", ""))


def test_parts_that_are_named_like_wrappers_keep_their_places():
    def pair():
        return nn.Sequential(OrderedDict(model=nn.Linear(4, 4), module=nn.Linear(4, 4)))

    torch.save(wrapped(original := pair(), "module.").state_dict(), FILE)
    load(fresh := pair())
    assert_same_function(fresh, original)


@pytest.mark.parametrize("other", ["module.", "ema.", "", "model._orig_mod."])
def test_one_of_two_nets_in_a_state_dict_is_not_picked(other):
    torch.save(wrapped(used(), "model.").state_dict() | wrapped(used(), other).state_dict(), FILE)
    with pytest.raises(ValueError, match=r"Not in the module: \S*0.weight, \S*0.bias, \S*1.weight and 6 more"):
        load(small_cnn())


def test_a_wrapper_with_state_of_its_own_is_not_loaded_in_part():
    torch.save(used().state_dict(), FILE)
    (module := wrapped(small_cnn(), "model.")).register_buffer("mean", torch.zeros(1))
    with pytest.raises(ValueError, match=r"trained with\. Missing from the file: mean\.$"):
        load(module)


def test_a_module_that_turns_strict_off_is_not_loaded_in_part():
    class Lenient(nn.Linear):
        def load_state_dict(self, state):
            return super().load_state_dict(state, strict=False)

    torch.save({"weight": torch.ones(4, 4)}, FILE)
    with pytest.raises(ValueError, match="Missing from the file: bias"):
        load(Lenient(4, 4))


def test_a_mismatch_shows_the_first_keys_of_each_kind():
    state = used().state_dict() | {"4.weight": torch.ones(10, 64), "head.bias": torch.ones(1)}
    del state["0.bias"]
    torch.save({f"module.{name}": value for name, value in state.items()}, FILE)
    with pytest.raises(ValueError, match="do not fit this Sequential") as refusal:
        load(small_cnn())
    assert str(refusal.value).endswith(
        "Missing from the file: 0.bias. Not in the module: head.bias. "
        "Of another shape: 4.weight is (10, 64) in the file and (4, 64) in the module."
    )


def tied():
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 2))
    net[2].weight, net[3].weight = net[0].weight, nn.Parameter(net[0].weight.data[:2])
    return net


def test_tied_weights():
    save_model(wrapped(original := tied(), "model."), FILE)
    assert len(read_checkpoint(FILE)["state_dict"]) == 4
    load(fresh := tied())
    assert_same_function(fresh, original)


def test_tied_weights_are_not_taken_from_a_file_that_has_two_or_a_part():
    torch.save(tied().state_dict() | {"2.weight": torch.ones(4, 4)}, FILE)
    with pytest.raises(ValueError, match=r"different in the file: 0\.weight and 2\.weight"):
        load(tied())
    torch.save({name: value for name, value in tied().state_dict().items() if value.shape != (4, 4)}, FILE)
    with pytest.raises(ValueError, match=r"Missing from the file: 0\.weight, 2\.weight\."):
        load(tied())


def test_the_modules_own_hooks_still_convert_names_and_make_layers():
    original = used()
    state = {name: value for name, value in original.state_dict().items() if "tracked" not in name}
    torch.save(state, FILE)
    (fresh := small_cnn())[4] = nn.LazyLinear(4)
    load(fresh)
    assert_same_function(fresh, original)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_quantised_weights():
    original, fresh = (torch.ao.quantization.quantize_dynamic(used(), {nn.Linear}) for _ in range(2))
    torch.save(original.state_dict(), FILE)
    load(fresh)
    assert_same_function(fresh, original)


@pytest.mark.parametrize("own", [lambda net: net, AveragedModel])
def test_an_averaged_model_of_torch(own):
    average = AveragedModel(used())
    for _ in range(2):
        average.update_parameters(used())
    torch.save(average.state_dict(), FILE)
    fresh = own(small_cnn())
    assert "averaged weights were audited" in load(fresh)
    assert_same_function(fresh, average)


@pytest.mark.parametrize(
    ("key", "rival"),
    [
        ("net", lambda _: nn.Linear(2, 2).state_dict()),
        ("model_ema", lambda net: net.state_dict()),
        ("swa", lambda net: AveragedModel(net).state_dict()),
        ("ema", lambda net: {"decay": 0.9, "shadow_params": list(net.parameters())}),
    ],
)
def test_two_sets_of_weights_are_refused_with_a_fix_that_works(key, rival):
    torch.save({"model": (original := used()).state_dict(), key: rival(used())}, FILE)
    with pytest.raises(ValueError, match=rf"under \['model'\] and \['{key}'\]") as refusal:
        read_checkpoint(FILE)
    exec(str(refusal.value).partition("itself: ")[2].removesuffix("."))
    load(fresh := small_cnn(), "weights.pt")
    assert_same_function(fresh, original)


@pytest.mark.parametrize("beside", [3, INERT])
def test_two_sets_in_a_tuple_are_refused_with_a_fix_that_works(beside):
    torch.save(((original := used()).state_dict(), used().state_dict(), beside), FILE)
    with pytest.raises(ValueError, match=r"under \[0\] and \[1\]") as refusal:
        read_checkpoint(FILE)
    assert ("weights_only" in str(refusal.value)) == (beside is INERT)
    exec(str(refusal.value).partition("itself: ")[2].removesuffix("."))
    load(fresh := small_cnn(), "weights.pt")
    assert_same_function(fresh, original)


@pytest.mark.parametrize(("saved", "own"), [("backbone.", ""), ("", "backbone."), ("_orig_mod.a.b.", "model.c.")])
def test_another_prefix_is_named_with_a_fix_that_works(saved, own):
    torch.save(state_dict := wrapped(original := used(), saved).state_dict(), FILE)
    with pytest.raises(ValueError, match=rf"the file has '{saved}\*' and the module '{own}\*'") as refusal:
        load(fresh := wrapped(small_cnn(), own))
    fix = str(refusal.value).partition("renamed: ")[2].partition(". Missing")[0]
    torch.save(eval(fix, {"state_dict": state_dict}), FILE)
    load(fresh)
    assert_same_function(fresh, original)


@pytest.mark.parametrize(("core", "paths"), [(b"core", b"pathlib"), (b"_core", b"pathlib._local")])
def test_inert_values_beside_the_weights_from_any_version(core, paths):
    torch.save({"model": used().state_dict(), **INERT}, "own.pt")
    with zipfile.ZipFile("own.pt") as own, zipfile.ZipFile(FILE, "w") as other:
        for name in own.namelist():
            data = own.read(name).replace(b"numpy._core", b"numpy.core").replace(b"pathlib._local", b"pathlib")
            data = data.replace(b"numpy.core", b"numpy." + core).replace(b"pathlib", paths)
            other.writestr(name, data.replace(b"PureWindowsPath", b"WindowsPath") if sys.platform != "win32" else data)
    allowed, checkpoint = set(torch.serialization.get_safe_globals()), read_checkpoint(FILE)
    assert repr({key: checkpoint[key] for key in INERT}) == repr(INERT)
    assert set(torch.serialization.get_safe_globals()) == allowed


def from_registry(name, **settings):
    return {"linear": nn.Linear, "dict": dict}[name](**settings)


def built(*words, **saved):
    return build("model", Arguments(list(words)).take_section("model"), saved)


def test_settings_pass_through_kwargs():
    registry, named = f"--model={__name__}.from_registry", {"class_path": "torch.nn.Tanh"}
    given = ["--model.name=dict", "--model.a=2", "--model.b=1/4", "--model.c=false", "--model.d=max", "--model.e=[1]"]
    assert built(registry, *given, f=named) == {"a": 2, "b": 0.25, "c": False, "d": "max", "e": [1], "f": named}
    linear = [registry, "--model={init_args: {name: linear}, dict_kwargs: {in_features: 3}}"]
    assert built(*linear, out_features=2, lr=0.1).weight.shape == (2, 3)
    with pytest.raises(ValueError, match=r"has no setting 'bais'\. Correct --model\.bais"):
        built(*linear, "--model.bais=false", out_features=2)
    with pytest.raises(argparse.ArgumentError, match=r"model\.widht"):
        built("--model=StandardCNN", "--model.widht=3")


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        "--model timm.create_model --model.model_name resnet18 --model.num_classes 2",
        "--model timm.models.resnet18 --model.num_classes 2",
        "--config run.yaml",
    ],
)
def test_fine_tuned_timm_weights(model):
    original = pytest.importorskip("timm").create_model("resnet18", num_classes=2)
    torch.save(original.state_dict(), FILE)
    Path("run.yaml").write_text(
        "model: {class_path: timm.create_model, init_args: {model_name: resnet18}, dict_kwargs: {num_classes: 2}}"
    )
    load(fresh := built(*model.split()))
    assert_same(weights(fresh), weights(original))


@dataclasses.dataclass
class Config:
    activation: str = "relu"


@dataclasses.dataclass
class ConfigWithALayer:
    layer: nn.Module


class Typed:
    def __init__(
        self,
        layer: nn.Module,
        kind: type[nn.Module],
        net: str | nn.Module,
        args: argparse.Namespace,
        free,
        config: Config,
        nested: ConfigWithALayer,
        names: dict[int, object],
    ):
        pass


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"layer": "Tanh"}, "are objects"),
        ({"kind": np.str_("torch.nn.Tanh")}, "are objects"),
        ({"net": Path("net.yaml")}, "are objects"),
        ({"net": "torch.nn.Tanh"}, "are objects"),
        ({"nested": {"layer": "Tanh"}}, "are objects"),
        ({"free": ["{class_path: torch.nn.Tanh}"]}, "are objects"),
        ({"args": argparse.Namespace()}, "Remove that annotation"),
    ],
)
def test_the_trainers_parser_gets_no_saved_name_to_import(saved, message):
    section, plain = Section(f"{__name__}.Typed", {}, []), {"layer": None, "net": "small", "free": "a.b"}
    usual = {"net": "resnet18.a1_in1k", "config": {"activation": "gelu"}, "names": {0: "cat"}, "free": {(0, 1): 2.0}}
    assert [for_the_parser("model", section, each) for each in (plain, usual)] == [plain, usual]
    with pytest.raises(ValueError, match=message):
        for_the_parser("model", section, saved)


class WithInertValues(Own):
    def __init__(self, width: int, notes: Path, args, scales=None):
        assert (notes, args) == (Path("notes"), argparse.Namespace(depth=2))
        super().__init__(int(width))
        self.save_hyperparameters(logger=False)

    def on_save_checkpoint(self, checkpoint):
        checkpoint.update(INERT)

    def on_load_checkpoint(self, checkpoint):
        assert repr({key: checkpoint[key] for key in INERT}) == repr(INERT)

    def validation_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    test_step = validation_step


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["audit", "run.ckpt", *BRIEF],
        ["fit", "--ckpt_path=run.ckpt", "--trainer.max_epochs=2", *DATA, *QUIET],
        ["validate", "--ckpt_path=run.ckpt", *DATA, *QUIET],
        ["test", "--ckpt_path=run.ckpt", "--trainer.strategy=ddp_spawn", "--trainer.devices=1", *DATA, *QUIET],
    ],
    ids=lambda words: words[0],
)
def test_every_command_takes_a_checkpoint_with_inert_values(words, capsys):
    module = WithInertValues(np.int64(7), Path("notes"), argparse.Namespace(depth=np.int64(2)), np.ones(2))
    (trainer := make_trainer(limit_val_batches=0)).fit(module, Patterns().train_dataloader())
    trainer.save_checkpoint("run.ckpt")
    assert main(command := [*words, f"--model={__name__}.WithInertValues"]) == 0
    checkpoint = read_checkpoint(Path("run.ckpt"))
    checkpoint["hyper_parameters"]["args"].depth = {"class_path": "torch.nn.Tanh"}
    torch.save(checkpoint, "run.ckpt")
    assert main(command) == 2
    assert "['args'] are objects" in capsys.readouterr().err


def fit(module, *callbacks):
    trainer = make_trainer(ModelCheckpoint(".", "during"), *callbacks, max_epochs=3)
    trainer.fit(module, loader(16))
    trainer.save_checkpoint("after.ckpt")
    return module


def without_batch_norm():
    for net in (module := Plain()).nets:
        net[1] = nn.Identity()
    return module


@pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:You defined a `validation_step`")
class TestLightningsAverages:
    def test_weight_averaging(self):
        deployed = fit(Plain(), WeightAveraging())
        fresh = Plain()
        assert "The averaged weights were audited" in load(fresh, "during.ckpt")
        assert_same_function(fresh, deployed)
        assert largest_gap(weights(fresh), torch.load("during.ckpt")["current_model_state"]) > 1e-3

    def test_an_average_that_never_began_is_refused(self):
        (averaging := WeightAveraging()).should_update = lambda **_: False
        fit(Plain(), averaging)
        with pytest.raises(ValueError, match="from before training"):
            load(Plain(), "during.ckpt")

    @pytest.mark.parametrize(("make", "path"), [(Plain, "during.ckpt"), (without_batch_norm, "after.ckpt")])
    def test_a_finished_stochastic_average(self, make, path):
        deployed = fit(make(), StochasticWeightAveraging(0.05, swa_epoch_start=1))
        fresh = make()
        assert load(fresh, path) == "The averaged weights were audited."
        assert_same_function(fresh, deployed)

    def test_a_stochastic_average_that_the_module_does_not_hold_yet_is_named(self):
        fit(without_batch_norm(), StochasticWeightAveraging(0.05, swa_epoch_start=1))
        with pytest.warns(RobustnessWarning, match="as after fit"):
            said = load(fresh := without_batch_norm(), "during.ckpt")
        assert "not the different ones under ['callbacks']['StochasticWeightAveraging']" in said
        assert_same(weights(fresh), torch.load("during.ckpt")["state_dict"])

    def test_a_run_that_stopped_early_is_not_called_averaged(self):
        (module := Plain()).on_train_epoch_end = lambda: setattr(
            module.trainer, "should_stop", module.current_epoch > 0
        )
        fit(module, StochasticWeightAveraging(0.05, swa_epoch_start=1))
        with pytest.warns(RobustnessWarning, match="not the different ones"):
            assert "averaged weights were" not in load(Plain(), "after.ckpt")

    def test_the_modules_hook_chooses(self):
        average = Plain()
        nn.init.normal_(average.nets[0][4].weight)
        (module := Plain()).on_save_checkpoint = lambda checkpoint: checkpoint.update(ema=average.state_dict())
        fit(module)
        with pytest.warns(RobustnessWarning, match=r"different ones under \['ema'\]"):
            load(Plain(), "after.ckpt")
        (fresh := Plain()).on_load_checkpoint = lambda checkpoint: checkpoint.update(state_dict=checkpoint["ema"])
        assert load(fresh, "after.ckpt") == "The averaged weights were audited."
        assert_same_function(fresh, average)


def archived(kind):
    Path("run").mkdir()
    torch.save(used().state_dict(), "run/weights.pt")
    shutil.move(shutil.make_archive("packed", kind, ".", "run"), FILE)


def cut(save):
    save(used().state_dict(), FILE)
    FILE.write_bytes(FILE.read_bytes()[:-200])


def by_numpy(save):
    with FILE.open("wb") as file:
        save(file, np.ones(3))


def exported():
    with FILE.open("wb") as file:
        torch.export.save(torch.export.export(nn.Linear(4, 4), (X,)), file)


INDEX = {"metadata": {"total_size": 8}, "weight_map": {"0.weight": "model-00001-of-00002.safetensors"}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "Git LFS pointer"),
        (b"\n\n<!DOCTYPE html>\n<html>", "HTML"),
        (json.dumps(INDEX, indent=2).encode(), "index of sharded weights"),
        (b'{"architectures": ["ViT"]}', "JSON"),
        (b"\x89HDF\r\n\x1a\n" + bytes(64), "HDF5"),
        (b"GGUF\x03\0\0\0" + bytes(64), "GGUF"),
        (b"\x08\x08\x12\x07pytorch\x1a\x052.6.0:", "ONNX"),
        (pickle.dumps({"weight": np.ones(3)}), "plain pickle"),
        (b"Not found", "no PyTorch checkpoint"),
        (lambda: by_numpy(np.save), r"\(npy\)"),
        (lambda: by_numpy(np.savez), r"\(npz\)"),
        (lambda: archived("zip"), "zip archive"),
        (lambda: archived("tar"), "tar archive"),
        (lambda: archived("gztar"), "compressed archive"),
        (lambda: cut(torch.save), "its end is missing"),
        (lambda: cut(save_file), "damaged safetensors file"),
        (lambda: torch.save(Bare(), FILE), r"whole pickled module \(tests.cli.test_cli.Bare\)"),
        (lambda: torch.save({"model": used()}, FILE, _use_new_zipfile_serialization=False), "whole pickled module"),
        (lambda: torch.save({"args": argparse.Namespace(eps=Fraction(1))}, FILE), "holds a fractions.Fraction"),
        (lambda: torch.save({"a": np.array([1, None])}, FILE), "holds a NumPy array of objects"),
        (lambda: torch.save({"a": np.zeros(1, [("b", object)])}, FILE), "holds a NumPy array of records"),
        (lambda: torch.save({"a": np.random.default_rng()}, FILE), "holds a numpy.random"),
        (lambda: torch.save(list(used().parameters()), FILE), "tensors without names"),
        (lambda: torch.save((1, "a"), FILE), "no weights, but a tuple"),
        (lambda: torch.save({"epoch": 1, "loss": torch.tensor(0.1)}, FILE), r"no weights, but the keys \['epoch'"),
        (lambda: torch.save(X, FILE), "no weights, but a Tensor"),
        (lambda: torch.jit.save(torch.jit.trace(nn.Linear(4, 4), X), FILE), "TorchScript"),
        pytest.param(exported, "torch.export", marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_other_formats_are_named(content, message):
    content() if callable(content) else FILE.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_checkpoint(FILE)


@pytest.mark.parametrize("command", ["fit", "validate", "test"])
def test_the_trainers_commands_need_a_lightning_checkpoint(command, capsys):
    torch.save({"state_dict": used().state_dict()}, FILE)
    assert main([command, f"--ckpt_path={FILE}", "--model=StandardCNN", *DATA, *QUIET]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "is no Lightning checkpoint" in line


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")
def test_an_audit_of_a_safetensors_file():
    save_model(nn.DataParallel(original := Bare()), "model.safetensors")
    assert main(["audit", "model.safetensors", "--model=tests.cli.test_cli.Bare", *BRIEF]) == 0
    assert Report.load("audit").to_dict()["samples"] == expected_outcomes(original).to_dict()["samples"]
    assert "The file's 'module.*' were loaded" in Path("audit/report.json").read_text()
