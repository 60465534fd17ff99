"""Measuring robustness in the Trainer's own validation and test loops."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor
from torchmetrics import Metric

from lightning_robust.callbacks._base import RobustCallback, callbacks_of
from lightning_robust.callbacks._monitor.examples import Examples, finds_examples
from lightning_robust.callbacks._monitor.image_logging import (
    can_log_images,
    class_names,
    has_curve,
    keeps_labels,
    log_images,
)
from lightning_robust.callbacks._monitor.sample_window import SampleWindow
from lightning_robust.core.discovery.batch_reader import BatchReader
from lightning_robust.core.discovery.follower import StepFollower, own_step, skip_step
from lightning_robust.core.errors import check_count, check_number, warn
from lightning_robust.core.frameworks import is_lightning
from lightning_robust.core.probe.cache import ProbeCache
from lightning_robust.core.progress import listen_to_progress
from lightning_robust.core.slabs import release_free_memory
from lightning_robust.metrics import RobustnessMetric
from lightning_robust.metrics.internal import computed, flattened, fresh_copy, update_takes

_SANITY_SAMPLES = 2
_MOST_IMAGES = 64


class _Pass(NamedTuple):
    """Over one data loader."""

    window: SampleWindow
    follower: StepFollower
    metrics: dict[str, Metric]
    examples: dict[str, Examples]


class RobustnessMonitor(RobustCallback):
    """Runs metrics on the validation and test batches, and logs them as `val/NAME` and `test/NAME`.

    A result that is a dict logs `val/NAME/KEY`, and a vector `val/NAME/0` and so on. With several data loaders, keys
    end in `/dataloader_idx_N`.

    Args:
        metrics: Metrics by name, each with `update(model, x, y)`. The monitor works on copies of them.
        limit_batches: Measure only the samples in the first this many batches that one device would see.
        every_n_epochs: In `fit`, measure only in every n-th epoch and in the last.
        progress_seconds: When a batch takes longer than this, print the attack's progress at this interval, as long
            as the Trainer has a progress bar. `None` never prints.
        log_images: Log up to this many adversarial examples of each metric as `val/NAME/examples`, and accuracy
            curves as `val/NAME/curve`, to the loggers that take images.
        model: The dotted path of the classifier, if it is not the one whose scores the step uses.
        input_key: Where the inputs are in a batch.
        target_key: Where the labels are in a batch.
    """

    def __init__(
        self,
        metrics: Mapping[str, Metric],
        *,
        limit_batches: int | None = None,
        every_n_epochs: int = 1,
        progress_seconds: float | None = 10.0,
        log_images: int = 0,
        model: str | None = None,
        input_key: str | int | None = None,
        target_key: str | int | None = None,
    ) -> None:
        self.metrics = _check_metrics(metrics)
        self.limit_batches = None if limit_batches is None else check_count("limit_batches", limit_batches)
        self.every_n_epochs = check_count("every_n_epochs", every_n_epochs)
        self.progress_seconds = None if progress_seconds is None else check_number("progress_seconds", progress_seconds)
        self.log_images = check_count("log_images", log_images, at_least=0, at_most=_MOST_IMAGES)
        if log_images and not any(finds_examples(metric) or has_curve(metric) for metric in self.metrics.values()):
            raise ValueError(
                f"log_images has nothing to draw for {list(self.metrics)}. Add AdversarialAccuracy, AccuracyCurve or "
                "AdversarialDistance, or leave it out."
            )
        self._draws = False
        self._model_path = model
        self._reader = BatchReader(input_key, target_key)
        self._passes: list[_Pass] = []
        self._until_batch_end = ExitStack()
        self._waiting_batch: Any = None
        self._probes = ProbeCache()

    @property
    def state_key(self) -> str:
        return self._generate_state_key(metrics=sorted(self.metrics))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if not self._acts_in(stage):
            return
        self._refuse_iterator_step(pl_module, "test_step" if stage == "test" else "validation_step")
        for other in callbacks_of(trainer):
            if isinstance(other, RobustnessMonitor) and other is not self and other.metrics.keys() & self.metrics:
                raise ValueError(f"Two monitors would log {sorted(other.metrics.keys() & self.metrics)}. Rename one.")
        self._draws = self.log_images > 0 and can_log_images(trainer)
        if stage == "fit":
            self._refuse_watchers_of_skipped_epochs(trainer)
            # Lightning skips the validation loop of a module without this step.
            if own_step(pl_module, "validation_step") is None:
                vars(pl_module)["validation_step"] = skip_step

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._detach(pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._detach(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.enable_validation:
            return
        fix = "Pass val_dataloaders= to fit(), or define val_dataloader(), and keep limit_val_batches above 0."
        for watcher, key in self._watchers(trainer):
            raise ValueError(f"{type(watcher).__name__} watches {key!r}, but there is no validation data. {fix}")
        if trainer.limit_val_batches != 0:
            warn(f"RobustnessMonitor has no validation data, so it measures nothing during fit. {fix}")

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch = trainer.current_epoch + 1
        due = epoch % self.every_n_epochs == 0 or epoch == trainer.max_epochs
        due = due or trainer.global_step == trainer.max_steps
        if due or trainer.sanity_checking or trainer.state.fn != "fit":
            self._start(trainer, pl_module, trainer.val_dataloaders)
            return
        # Otherwise the results of older weights would be saved with this epoch's checkpoint.
        for key in filter(self._is_own_key, list(trainer.callback_metrics)):
            del trainer.callback_metrics[key]

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer, pl_module, trainer.test_dataloaders)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not self._passes or (trainer.sanity_checking and batch_idx > 0):
            return
        self._waiting_batch = self._passes[dataloader_idx].follower.survey_real_step(batch, self._until_batch_end)
        if self._waiting_batch is None:  # now, before the user's step can change the batch in place
            self._measure(trainer, pl_module, batch, batch_idx, dataloader_idx)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._until_batch_end.close()
        batch, self._waiting_batch = self._waiting_batch, None
        if batch is not None:
            self._measure(trainer, pl_module, batch, batch_idx, dataloader_idx)

    on_test_batch_start, on_test_batch_end = on_validation_batch_start, on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        passes, self._passes = self._passes, []
        if trainer.sanity_checking:
            return
        for index, (*_, metrics, examples) in enumerate(passes):
            suffix = f"/dataloader_idx_{index}" if len(passes) > 1 else ""
            for name, metric in metrics.items():
                result = computed(metric)
                for key, value in flattened(_key(trainer, name), result):
                    value = value.float() if isinstance(value, Tensor) else value
                    # Every rank holds the same value already. sync_dist only keeps Lightning from warning.
                    pl_module.log(key + suffix, value, add_dataloader_idx=False, sync_dist=True, batch_size=1)
                if index == 0 and isinstance(original := self.metrics[name], RobustnessMetric):
                    original._keep_results_of(metric)
                if self._draws:
                    log_images(trainer, _key(trainer, name), suffix, metric, result, examples.get(name))

    on_test_epoch_end = on_validation_epoch_end

    def _start(self, trainer: Trainer, pl_module: LightningModule, loaders: Any) -> None:
        self._probes, device = ProbeCache(), trainer.strategy.root_device  # an offloaded module's own may be the CPU
        pictured = [name for name, metric in self.metrics.items() if self._draws and finds_examples(metric)]
        self._passes = [
            _Pass(
                SampleWindow(loader, self.limit_batches),
                StepFollower(
                    pl_module, "test_step" if trainer.testing else "validation_step", self._reader, self._model_path
                ),
                {name: fresh_copy(metric).to(device) for name, metric in self.metrics.items()},
                {name: Examples(self.log_images, class_names(trainer, loader)) for name in pictured},
            )
            for loader in CombinedLoader(loaders, "sequential").flattened
        ]

    def _measure(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, loader: int) -> None:
        window, follower, metrics, examples = self._passes[loader]
        if not window.is_open:
            return
        with trainer.precision_plugin.forward_context():
            view = follower.follow(batch, *((batch_idx, loader) if len(self._passes) > 1 else (batch_idx,)))
        count = window.take(len(view.inputs))
        if trainer.sanity_checking:  # enough to bring up a wrong setting before the first epoch
            count = min(count, _SANITY_SAMPLES)
        rows, are_stand_ins = view.rows_to_run(stop=count)
        if not view.count(rows):
            return
        examples = {} if trainer.sanity_checking else examples
        if any(kept.class_names for kept in examples.values()) and not keeps_labels(view, batch, self._reader):
            for kept in examples.values():
                kept.class_names = []
        for name, metric in metrics.items():
            is_ours = isinstance(metric, RobustnessMetric)
            view.require(classes=isinstance(metric, RobustnessMetric) and metric._needs_classes, user=repr(name))
            printer = self._progress_printer(trainer, f"{_key(trainer, name)}, batch {batch_idx + 1}")
            with (
                listen_to_progress(printer),
                self._probes.in_use(),
                trainer.precision_plugin.forward_context(),
                view.samples(rows, metric if is_ours else None) as (x, y),
                examples[name].collecting(metric, view.model, x, y, are_stand_ins)
                if name in examples
                else nullcontext(),
            ):
                (fresh_copy(metric) if are_stand_ins else metric).update(view.model, x, y)
            release_free_memory()

    def _progress_printer(self, trainer: Trainer, label: str) -> Callable[[float], None] | None:
        bar, interval = trainer.progress_bar_callback, self.progress_seconds
        if bar is None or interval is None or not trainer.is_global_zero or not getattr(bar, "is_enabled", True):
            return None
        last_print = time.monotonic()

        def print_progress(share_done: float) -> None:
            nonlocal last_print
            if time.monotonic() - last_print >= interval:
                bar.print(f"{label}: attack {share_done:.0%} done")
                last_print = time.monotonic()

        return print_progress

    def _refuse_watchers_of_skipped_epochs(self, trainer: Trainer) -> None:
        n = self.every_n_epochs
        if (trainer.check_val_every_n_epoch or 1) % n == 0:
            return
        for watcher, key in self._watchers(trainer):
            if is_lightning(watcher, "callbacks", "EarlyStopping"):
                copes, setting = not watcher.strict, "strict=False"
            else:
                copes, setting = watcher.every_n_epochs % n == 0, f"every_n_epochs={n}"
            if not copes:
                raise ValueError(
                    f"{type(watcher).__name__} reads {key!r} after every validation, but RobustnessMonitor measures "
                    f"it every {n} epochs. Give {type(watcher).__name__} {setting}, or use "
                    f"Trainer(check_val_every_n_epoch={n})."
                )

    def _watchers(self, trainer: Trainer) -> Iterator[tuple[Any, str]]:
        for callback in callbacks_of(trainer):
            key = getattr(callback, "monitor", None)
            if (
                key
                and is_lightning(callback, "callbacks", "EarlyStopping", "ModelCheckpoint")
                and self._is_own_key(key)
            ):
                yield callback, key

    def _is_own_key(self, key: str) -> bool:
        return any(f"{key}/".startswith(f"val/{name}/") for name in self.metrics)

    def _detach(self, pl_module: LightningModule) -> None:
        self._until_batch_end.close()
        self._passes, self._waiting_batch = [], None
        if vars(pl_module).get("validation_step") is skip_step:
            del vars(pl_module)["validation_step"]


def _check_metrics(metrics: Mapping[str, Metric]) -> dict[str, Metric]:
    example = '{"robust": AdversarialAccuracy(eps=8 / 255)}'
    if not hasattr(metrics, "items") or not len(metrics):
        raise TypeError(f"RobustnessMonitor needs metrics by name, such as {example}; got {metrics!r}.")
    for name, metric in metrics.items():
        if not isinstance(name, str) or not name or not isinstance(metric, Metric):
            raise TypeError(f"Each entry must be a name and a metric, such as {example}; got {name!r}: {metric!r}.")
        if not update_takes(metric, "model", "x", "y"):
            raise TypeError(
                f"The monitor calls update(model, x, y), which {name!r} does not take. Wrap a metric of predictions "
                "and targets in UnderAttack(metric, attack) or UnderTransform(metric, group)."
            )
    return dict(metrics.items())


def _key(trainer: Trainer, name: str) -> str:
    return f"{'test' if trainer.testing else 'val'}/{name}"
