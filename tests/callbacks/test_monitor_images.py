"""The monitor's pictures. Run as a module, it is what two ranks do."""

import io
import os
import random
import sys
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.loggers import CometLogger, CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from matplotlib import pyplot
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_robust import InputSpace, RobustnessWarning
from lightning_robust.attacks import PGD
from lightning_robust.callbacks import RobustnessMonitor
from lightning_robust.callbacks._monitor import image_logging
from lightning_robust.cli import main
from lightning_robust.metrics import (
    AccuracyCurve,
    AdversarialAccuracy,
    AdversarialDistance,
    CleanAccuracy,
    MaskingChecks,
)
from lightning_robust.tasks import MultiLabel
from tests.contracts.two_ranks import Sharded, fsdp2
from tests.support import (
    EvaluationSteps,
    Plain,
    Steps,
    assert_same,
    fitted,
    loader,
    make_trainer,
    run_on_two_ranks,
    samples,
    trace_of,
)

EPS = 0.1
NAMES = ["ant", r"$\bee$", "cat\n<b>", "d" * 99]


def pgd(**settings):
    return AdversarialAccuracy(PGD(EPS, steps=3, **settings))


def images_in(folder):
    events = EventAccumulator(str(folder), size_guidance={"images": 0}).Reload()
    return {tag: events.Images(tag) for tag in events.Tags()["images"]}


def drawn(metrics, module, data, count=4, **settings):
    """The figures of a validation run, by key. They are not rendered, which would take most of the time."""
    logger = settings.pop("logger", None) or TensorBoardLogger("board")
    trainer = make_trainer(RobustnessMonitor(metrics, log_images=count), logger=logger, **settings)
    figures = {}
    with (
        mock.patch.object(image_logging, "rendered", lambda figure: figure),
        mock.patch.dict(image_logging._WRITERS, TensorBoardLogger=lambda _, key, new, step: figures.update({key: new})),
    ):
        trainer.validate(module, data, verbose=False)
    return figures


def panels(figure):
    """The originals, the perturbations and the results, each as a batch of grey images and its titles."""
    columns = [figure.axes[column::3] for column in range(3)]
    images = (torch.tensor(np.array([ax.images[0].get_array() for ax in axes]))[:, None] for axes in columns)
    return [
        (batch, [ax.get_title().split("\n")[1] for ax in axes]) for batch, axes in zip(images, columns, strict=True)
    ]


def test_tensorboard_gets_pictures_and_curves_at_the_steps_of_the_numbers():
    metrics = {"curve": AccuracyCurve(PGD(EPS, steps=2), [0, 0.5]), "clean": CleanAccuracy()}
    trainer = make_trainer(RobustnessMonitor(metrics, log_images=1), logger=TensorBoardLogger("board"))
    (data := loader(8)).dataset.classes = [NAMES[1]] * 4  # no valid formula
    open_figures = pyplot.get_fignums()
    trainer.fit(fitted(Plain()), loader(16), data)
    images = images_in(trainer.logger.log_dir)
    assert images.keys() == {"val/curve/curve", "val/curve/examples"}
    (number,) = EventAccumulator(trainer.logger.log_dir).Reload().Scalars("val/clean")
    for (event,) in images.values():  # and none from the sanity check
        assert event.step == number.step == 1
        assert np.array(Image.open(io.BytesIO(event.encoded_image_string))).std() > 10
    assert pyplot.get_fignums() == open_figures


def test_pictures_are_the_attacks_errors_in_pixels_with_class_names():
    (x, y), space, net = samples(32, seed=1), InputSpace(mean=0.5, std=0.1), fitted(Plain()).eval()

    class Normalised(Plain):
        def forward(self, x):
            return super().forward(space.to_pixels(x))

    (module := Normalised()).load_state_dict(net.state_dict())
    (dataset := TensorDataset(space.from_pixels(x), y)).classes = NAMES
    figure = drawn({"pgd": pgd(space=space)}, module, DataLoader(Subset(dataset, range(32)), 8))["val/pgd/examples"]
    (before, labels), (change, sizes), (after, answers) = panels(figure)
    rows = torch.cdist(before.flatten(1), x.flatten(1)).argmin(dim=1)
    assert_same(before, x[rows], atol=1e-6)
    assert sorted(y[rows].tolist()) == [0, 1, 2, 3]
    assert net(before).argmax(dim=1).equal(y[rows])
    assert (net(after).argmax(dim=1) != y[rows]).all()
    shown = ["ant (0)", r"$\bee$ (1)", "cat?<b> (2)", "d" * 19 + "… (3)"]
    assert labels == [shown[label] for label in y[rows]]
    assert answers == [shown[label] for label in net(after).argmax(dim=1)]
    largest = (after - before).abs().amax(dim=(1, 2, 3), keepdim=True)
    assert largest.max() <= EPS + 1e-6
    assert sizes == [f"up to {size:.3g}" for size in largest.flatten()]
    assert_same(change, 0.5 + (after - before) / (2 * largest), atol=1e-5)


@pytest.mark.slow
def test_curves_show_the_logged_results_of_each_loader():
    metrics = {"curve": AccuracyCurve(PGD(EPS, steps=2), [0, EPS]), "distance": AdversarialDistance(steps=10)}
    figures = drawn(metrics, module := fitted(Plain()), [loader(16), loader(16, seed=1)], count=1)
    for index in (0, 1):
        expected = [value.item() for value in metrics["curve"](module, *samples(16, index)).values()]
        curve, distance = (figures[f"val/{name}/curve/dataloader_idx_{index}"].axes[0].lines[0] for name in metrics)
        assert list(curve.get_ydata()) == expected
        assert distance.get_ydata()[0] == expected[0]


@pytest.mark.slow
def test_the_unbounded_run_of_the_masking_checks_is_not_shown():
    checks = MaskingChecks(PGD(0.05, steps=3), queries=5, tolerance=1)
    (before, _), _, (after, _) = panels(drawn({"m": checks}, fitted(Plain()), loader(24, seed=1), 24)["val/m/examples"])
    assert (after - before).abs().max() <= 0.05 + 1e-6


@pytest.mark.slow
def test_a_step_with_a_second_input():
    class Shifted(Plain):
        def validation_step(self, batch, batch_idx):
            x, y, shift = batch
            return nn.functional.cross_entropy(self(x) + shift, y)

    (x, y), shift = samples(16, seed=1), torch.randn(16, 4)
    figures = drawn({"pgd": pgd()}, module := fitted(Shifted()), DataLoader(TensorDataset(x, y, shift), 8))
    (before, _), _, (after, answers) = panels(figures["val/pgd/examples"])
    rows = torch.cdist(before.flatten(1), x.flatten(1)).argmin(dim=1)
    assert answers == [f"class {label}" for label in (module.eval()(after) + shift[rows]).argmax(dim=1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "used", "key", "has_names"),
    [
        (lambda y: 3 - y, lambda y: 3 - y, "y", False),
        (lambda y: y + 1, lambda y: y.sub_(1), "y", False),
        (lambda y: 3 - y, lambda y: 3 - y, "kind", False),
        (lambda y: y, lambda y: y, "kind", True),
        (lambda y: y[:, None].float(), lambda y: y[:, 0].long(), "y", True),
        (lambda y: nn.functional.one_hot(y, 4), lambda y: y.argmax(dim=1), "y", True),
        (lambda y: y, lambda y: y.masked_fill(y == 0, -100), "y", True),
    ],
)
def test_names_are_dropped_if_the_step_changes_the_labels(stored, used, key, has_names):
    class Remapping(Plain):
        def validation_step(self, batch, batch_idx):
            return nn.functional.cross_entropy(self(batch["x"]), used(batch[key]))

    class Named(list):
        classes = ("a", "b", "c", "d")

    x, y = samples(16, seed=1)
    data = DataLoader(Named({"x": image, key: label} for image, label in zip(x, stored(y), strict=True)), 8)
    (_, labels), _, (_, answers) = panels(drawn({"pgd": pgd()}, fitted(Remapping()), data)["val/pgd/examples"])
    assert {caption.startswith("class ") for caption in labels + answers} == {not has_names}


@pytest.mark.slow
def test_another_task_has_pictures_without_classes():
    x, module = samples(8)[0], fitted(Plain()).eval()
    data = DataLoader(TensorDataset(x, (module(x) > 0).float()), 8)
    assert panels(drawn({"pgd": pgd(task=MultiLabel())}, module, data, 2)["val/pgd/examples"])[2][1] == ["", ""]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_colour_images_and_the_data_modules_names_in_the_other_package(precision):
    class Colour(EvaluationSteps, Steps, pytorch_lightning.LightningModule):
        def forward(self, x):
            return super().forward(x.mean(dim=1, keepdim=True))

    class Data(pytorch_lightning.LightningDataModule):
        classes = ("a", "b", "c", "d")

        def val_dataloader(self):
            return DataLoader(TensorDataset(x.repeat(1, 3, 1, 1), y), 8)

    (x, y), logger = samples(16, seed=1), pytorch_lightning.loggers.TensorBoardLogger("board")
    settings = {"package": pytorch_lightning, "logger": logger, "precision": precision}
    original = drawn({"pgd": pgd()}, fitted(Colour()), Data(), **settings)["val/pgd/examples"].axes[0]
    assert original.images[0].get_array().shape == (4, 4, 3)
    assert original.get_title().split("\n")[1] in ("a (0)", "b (1)", "c (2)", "d (3)")


def test_without_an_error_there_is_no_picture():
    assert drawn({"pgd": AdversarialAccuracy(PGD(1e-5, steps=1))}, fitted(Plain()), loader(8)) == {}


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0, 0.05])
def test_pictures_change_nothing_else(noise):
    class Noisy(Plain):
        def forward(self, x):
            return super().forward(x + noise * torch.randn_like(x))

    class Drawing(TensorBoardLogger):
        @property
        def experiment(self):
            return mock.Mock(add_image=lambda *_, **__: calls.append((random.random(), np.random.rand())))

    def run(count):
        module = fitted(Noisy())
        pl.seed_everything(0)
        metrics = {"pgd": pgd(), "curve": AccuracyCurve(PGD(EPS, steps=2), [0, 0.3])}
        trainer = make_trainer(RobustnessMonitor(metrics, log_images=count), logger=Drawing("board"), max_epochs=2)
        trainer.fit(module, loader(16, shuffle=True), loader(16, seed=1))
        return trace_of(module) | {"identity": None, "logged": trainer.callback_metrics}

    calls = []
    assert run(0) == run(2)
    assert len(calls) == 6


def test_other_loggers():
    wandb, mlflow, comet = loggers = [mock.Mock(spec=kind) for kind in (WandbLogger, MLFlowLogger, CometLogger)]
    trainer = mock.Mock(loggers=[*loggers, CSVLogger("csv")], **{"fit_loop.epoch_loop._batches_that_stepped": 7})
    curve = AccuracyCurve(PGD(EPS), [0])
    with mock.patch.object(image_logging, "rendered", return_value="image"):
        image_logging.log_images(trainer, "val/a", "", curve, {"eps_0": 1}, None)
    wandb.log_image.assert_called_once_with("val/a/curve", ["image"], step=7)
    mlflow.experiment.log_image.assert_called_once_with(mlflow.run_id, "image", key="val/a/curve", step=7)
    comet.experiment.log_image.assert_called_once_with("image", name="val/a/curve", step=7)


def test_what_cannot_be_drawn_is_said(monkeypatch):
    with pytest.raises(ValueError, match="nothing to draw"):
        RobustnessMonitor({"clean": CleanAccuracy()}, log_images=1)
    with pytest.raises(TypeError, match="log_images must be a whole number"):
        RobustnessMonitor({"pgd": pgd()}, log_images=True)
    monitor = RobustnessMonitor({"pgd": pgd()}, log_images=1)
    with pytest.warns(RobustnessWarning, match="no logger takes images"):
        monitor.setup(make_trainer(logger=CSVLogger("csv")), Plain(), "validate")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ModuleNotFoundError, match=r"lightning-robust\[report\]"):
        monitor.setup(make_trainer(logger=TensorBoardLogger("board")), Plain(), "validate")


def test_a_table_has_a_curve_and_no_pictures():
    class Table(Plain):
        def forward(self, x):
            return super().forward(x.view(-1, 1, 4, 4))

    (x, y), curve = samples(8), AccuracyCurve(PGD(EPS, steps=1), [0.5])
    with pytest.warns(RobustnessWarning, match=r"has the shape \(16,\)"):
        assert list(drawn({"a": curve}, Table(), DataLoader(TensorDataset(x.flatten(1), y), 8))) == ["val/a/curve"]


@pytest.mark.slow
def test_from_yaml():
    Path("run.yaml").write_text("""\
model: {class_path: tests.support.Plain}
trainer:
  logger: {class_path: TensorBoardLogger, init_args: {save_dir: board, name: "", version: ""}}
  callbacks:
    - class_path: RobustnessMonitor
      init_args:
        log_images: 2
        metrics: {robust: {class_path: lightning_robust.metrics.AdversarialAccuracy, init_args: {eps: 0.3}}}
""")
    assert main(["test", "--config=run.yaml", f"--data={__name__}.Samples", "--trainer.accelerator=cpu"]) == 0
    assert list(images_in("board")) == ["test/robust/examples"]


class Samples(pl.LightningDataModule):
    def test_dataloader(self):
        return loader(16)


def pictures_of_run(folder, count, module_class=Plain, **settings):
    (module := module_class()).load_state_dict(fitted(Plain()).state_dict())
    monitor = RobustnessMonitor({"pgd": pgd(), "distance": AdversarialDistance(steps=10)}, log_images=5)
    logger = TensorBoardLogger(folder, "", "") if settings.pop("has_logger", True) else False
    with mock.patch.object(image_logging, "draw_examples", wraps=image_logging.draw_examples) as draw:
        make_trainer(monitor, logger=logger, **settings).validate(module, loader(count, 4, seed=1), verbose=False)
    return [torch.tensor(example.pictures[0]) for call in draw.call_args_list[:1] for example in call.args[0]]


# With one sample, the second rank has nothing but padding.
RUNS = [("ddp", 21), ("ddp", 1), ("fsdp2", 21), ("fsdp2", 1)]


@pytest.mark.slow
def test_two_ranks_log_the_pictures_of_one_once(tmp_path):
    first, second = run_on_two_ranks(__name__, tmp_path)
    assert len(first["ddp", 21]) == 5
    for strategy, count in RUNS:
        assert_same(first[strategy, count], pictures_of_run(f"alone/{strategy}{count}", count))
        assert second[strategy, count] == []
        logged, expected = (images_in(f"{parent}/{strategy}{count}") for parent in (tmp_path, "alone"))
        assert {tag: len(events) for tag, events in logged.items()} == dict.fromkeys(expected, 1)


if __name__ == "__main__":

    class ShardedPlain(Sharded, Plain):
        pass

    folder, rank, results = Path(sys.argv[1]), int(os.environ["RANK"]), {}
    for strategy, count in RUNS:
        own = {"strategy": fsdp2(), "module_class": ShardedPlain} if strategy == "fsdp2" else {"strategy": "ddp"}
        own["has_logger"] = rank == 0 or count > 1
        results[strategy, count] = pictures_of_run(folder / f"{strategy}{count}", count, devices=2, **own)
    torch.save(results, folder / f"rank{rank}.pt")
