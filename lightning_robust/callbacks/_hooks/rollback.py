"""Ending a run with earlier weights, also in what Lightning's own callbacks hold and save."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_robust.callbacks._base import lightning_callbacks
from lightning_robust.core.sharding import overwrite, reshard, whole


def copy_weights(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and the buffers that are saved, whole and on the CPU. Every rank has to call it."""
    return {name: whole(tensor.detach()).to("cpu", copy=True) for name, tensor in _tensors_of(module).items()}


def put_weights_back(trainer: Trainer, pl_module: LightningModule, weights: Mapping[str, Tensor]) -> None:
    """An average has taken in later weights, and Lightning validates, saves and ends with it. So it gets them too."""
    modules: list[nn.Module] = [pl_module]
    for averager in lightning_callbacks(trainer, "WeightAveraging"):
        modules.append(averager._average_model.module)
        averager._latest_update_step = trainer.global_step  # as if it came before us, whatever the order
    modules += [averager._average_model for averager in lightning_callbacks(trainer, "StochasticWeightAveraging")]
    for module in modules:
        for name, tensor in _tensors_of(module).items():
            if name in weights and weights[name].shape == tensor.shape:  # a cache may have come or grown since
                overwrite(tensor, weights[name])


def stop_now(trainer: Trainer) -> Callable[[], None]:
    """Lifts `min_epochs` and `min_steps`, which outrank `should_stop`. Returns what puts them back."""
    loop = trainer.fit_loop
    least = loop.min_epochs, loop.epoch_loop.min_steps
    trainer.should_stop, loop.min_epochs, loop.epoch_loop.min_steps = True, 0, None

    def put_back() -> None:
        loop.min_epochs, loop.epoch_loop.min_steps = least

    return put_back


def is_about_to_save(trainer: Trainer) -> bool:
    """Whether a `ModelCheckpoint`, which comes after all other callbacks, saves at the end of this batch."""

    def is_due(saver: Any) -> bool:
        if saver._train_time_interval is None:
            return saver._every_n_train_steps > 0 and trainer.global_step % saver._every_n_train_steps == 0
        waited = 0 if saver._last_time_checked is None else time.monotonic() - saver._last_time_checked
        return trainer.strategy.broadcast(waited >= saver._train_time_interval.total_seconds())

    return any(map(is_due, lightning_callbacks(trainer, "ModelCheckpoint")))


def save_as_latest(trainer: Trainer) -> None:
    """For each `ModelCheckpoint` that was not due at the last step: renew the files that stand for the run's end."""
    for saver in lightning_callbacks(trainer, "ModelCheckpoint"):
        if not saver._should_skip_saving_checkpoint(trainer):
            metrics = saver._monitor_candidates(trainer)
            if saver.monitor is None:
                saver._save_topk_checkpoint(trainer, metrics)
            saver._save_last_checkpoint(trainer, metrics)


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    reshard(module)
    tensors: dict[str, Tensor] = dict(module.named_parameters())
    for prefix, part in module.named_modules():
        unsaved = getattr(part, "_non_persistent_buffers_set", ())
        buffers = part.named_buffers(prefix, recurse=False)
        tensors |= {name: buffer for name, buffer in buffers if name.rpartition(".")[2] not in unsaved}
    return {name: tensor for name, tensor in tensors.items() if not nn.parameter.is_lazy(tensor)}
