"""LightningModules that train any classifier, or any ensemble, with cross-entropy."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn

from lightning_robust.callbacks.internal import repeated_rows
from lightning_robust.core.discovery.batch_reader import BatchReader
from lightning_robust.core.ensemble import Ensemble
from lightning_robust.core.labels import main_classes, read_labels
from lightning_robust.core.logits import class_logits, find_logits, is_correct
from lightning_robust.core.threat.space import PerChannel, at_least_float32
from lightning_robust.data.internal import DataRecord, ImageDataModule, as_entry, read_record, record_of_classes
from lightning_robust.modules._optimization import (
    UNSAVED,
    OptimizerFactory,
    SchedulerFactory,
    check_scheduler,
    optimizer_factory,
    scheduler_config,
)
from lightning_robust.nets import export
from lightning_robust.nets.internal import check_module, normalised


class StepOutputs(NamedTuple):
    prediction: Tensor
    trained: Iterable[Tensor]
    """The logits whose cross-entropies add up to the loss."""
    penalty: Tensor | None = None
    """Trained on too, but no part of the logged loss."""
    logged: Mapping[str, Tensor] = {}
    """Further values for each sample, whose means are logged."""


class Classifier(LightningModule):
    """Trains `model` with cross-entropy, and logs `loss` and `accuracy` under `train/`, `val/` and `test/`.

    Args:
        model: Maps inputs to logits. It is kept as `.model`.
        mean: With `std`, a normalisation to put in front of the model, so that batches stay in pixel units.
        std: See `mean`.
        optimizer: `"adam"`, `"adamw"`, `"sgd"` (with momentum 0.9), or a function from parameters to an optimiser.
        lr: By default 0.1 for `"sgd"`, and otherwise the optimiser's own.
        weight_decay: By default the optimiser's own.
        scheduler: `"cosine"`, which falls to 0 step by step, or a function from the optimiser to a scheduler or to
            one of Lightning's scheduler dicts.
    """

    _trained_on: DataRecord | None = None  # our data modules read it too
    # Given a checkpoint's weights, which include mean and std, these have no effect on the outputs.
    _training_settings: tuple[str, ...] = ("mean", "std", "optimizer", "lr", "weight_decay", "scheduler")

    def __init__(
        self,
        model: nn.Module,
        *,
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        optimizer: str | OptimizerFactory = "adam",
        lr: float | None = None,
        weight_decay: float | None = None,
        scheduler: str | SchedulerFactory | None = None,
    ) -> None:
        super().__init__()
        self.model = normalised(check_module(model), mean, std)
        self.lr = lr  # where Lightning's learning-rate finder looks
        self._optimizer, self._weight_decay = optimizer, weight_decay
        self._scheduler = check_scheduler(scheduler)
        optimizer_factory(optimizer, lr, weight_decay)  # a wrong setting fails here rather than in fit
        self._remember(mean=mean, std=std, optimizer=optimizer, lr=lr, weight_decay=weight_decay, scheduler=scheduler)

    def _remember(self, **settings: Any) -> None:
        """Save settings for `load_from_checkpoint`, as plain values so that it works with `weights_only=True`."""
        self.save_hyperparameters({name: _plain(value) for name, value in settings.items()})

    def forward(self, x: Tensor) -> Tensor:
        return find_logits(self.model(x))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer is not None and self.trainer.state.fn == "fit":
            self._note_training_data()  # a subclass may have its own on_train_start
        checkpoint |= as_entry(type(self).__name__ if _is_ours(type(self)) else None, self._trained_on)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._trained_on = read_record(checkpoint)

    def on_train_start(self) -> None:
        self._note_training_data()

    def on_validation_start(self) -> None:
        self._check_classes("validate")

    def on_test_start(self) -> None:
        self._check_classes("test")

    def export(self) -> nn.Module:
        """A copy of the net in eval mode, with plain layers in the place of group layers. See `nets.export`."""
        return export(self.model)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self._step(batch, "train")

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "val", self._repeated_rows("val", batch_idx, dataloader_idx))

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "test", self._repeated_rows("test", batch_idx, dataloader_idx))

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else BatchReader().inputs(batch))

    def configure_optimizers(self) -> Any:
        optimizer = optimizer_factory(self._optimizer, self.lr, self._weight_decay)(self.parameters())
        if self._scheduler is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": scheduler_config(self._scheduler, optimizer, self.trainer)}

    def _note_training_data(self) -> None:
        source = self.trainer.fit_loop._data_source.instance  # trainer.datamodule may be that of an earlier run
        if isinstance(source, ImageDataModule):
            self._trained_on = source._written
        else:  # after ddp_spawn there is none, since other processes have read the data
            self._trained_on = None if source is None else record_of_classes(source, self.trainer.train_dataloader)

    def _check_classes(self, loop: str) -> None:
        """Of data that is not ours. Our data modules see to it themselves, and can adapt."""
        state = getattr(self._trainer, "state", None)
        if self._trained_on is None or state is None or (state.fn, state.status) != (loop, "running"):
            return
        source = getattr(self.trainer, f"{loop}_loop")._data_source.instance
        if not isinstance(source, ImageDataModule):
            for loader in self._loaders("test" if loop == "test" else "val"):
                self._trained_on.check_loader(source, loader)

    def _repeated_rows(self, stage: str, batch_idx: int, dataloader_idx: int) -> slice | None:
        if getattr(self._trainer, "world_size", 1) == 1:
            return None
        return repeated_rows(self._loaders(stage)[dataloader_idx], batch_idx)

    def _loaders(self, stage: str) -> list[Any]:
        return CombinedLoader(getattr(self.trainer, f"{stage}_dataloaders"), "sequential").flattened

    def _step(self, batch: Any, stage: str, repeats: slice | None = None) -> Tensor:
        x, y = BatchReader().read(batch)
        output, trained_outputs, penalty, logged = self._outputs(x)
        logits = class_logits(output, len(x))
        labels = read_labels(y, len(x), logits.shape[1])
        reduction = "mean" if repeats is None else "none"
        losses = [
            nn.functional.cross_entropy(at_least_float32(class_logits(trained, len(x))), labels, reduction=reduction)
            for trained in trained_outputs
        ]
        loss, correct = torch.stack(losses).sum(dim=0), is_correct(logits, main_classes(labels)).float()
        per_sample = {"accuracy": correct, **logged}
        if repeats is None:
            means, count = {"loss": loss} | {name: values.mean() for name, values in per_sample.items()}, len(x)
        else:
            counts = torch.ones(len(x), dtype=torch.bool, device=correct.device)
            counts[repeats] = False
            count = len(x) - len(range(len(x))[repeats])
            per_sample = {"loss": loss} | per_sample
            means = {name: torch.where(counts, values, 0).sum() / max(count, 1) for name, values in per_sample.items()}
        # Lightning averages the ranks' counts, and would round that average down if they were integers.
        weight: Any = float(count)
        values = {f"{stage}/{name}": mean for name, mean in means.items()}
        self.log_dict(values, batch_size=weight, sync_dist=stage != "train")
        return means["loss"] if penalty is None else means["loss"] + penalty

    def _outputs(self, x: Tensor) -> StepOutputs:
        output = self(x)
        return StepOutputs(output, [output])


class EnsembleClassifier(Classifier):
    """Trains each member on its own cross-entropy, and predicts with their `Ensemble`, which is kept as `.model`.

    Args:
        members: The classifiers.
        combine: As for `Ensemble`.
        mean: With `std`, a normalisation to put in front of each member.
        std: See `mean`.
        training: `optimizer`, `lr`, `weight_decay` and `scheduler`, as for `Classifier`.
    """

    model: Ensemble

    def __init__(
        self,
        members: Iterable[nn.Module],
        combine: str = "logits",
        *,
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        **training: Any,
    ) -> None:
        members = list(members)
        if len(set(members)) < len(members):
            raise ValueError("members holds one network several times. Build each member by a call of its own.")
        super().__init__(Ensemble([normalised(member, mean, std) for member in members], combine), **training)
        self._remember(combine=combine, mean=mean, std=std)

    @property
    def members(self) -> nn.ModuleList:
        return self.model.members

    def _outputs(self, x: Tensor) -> StepOutputs:
        outputs = self.model.member_logits(x)
        return StepOutputs(self.model.combine_logits(outputs.detach()), outputs)


def settings_in(constructor_locals: dict[str, Any]) -> dict[str, Any]:
    """The named arguments of the constructor whose `locals()` these are, so that none is left out of a checkpoint."""
    names = inspect.signature(constructor_locals["__class__"]).parameters
    return {name: constructor_locals[name] for name in names if name != "training"}


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith(f"{__package__}.")


def _plain(value: Any) -> Any:
    if callable(value):
        return UNSAVED
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
