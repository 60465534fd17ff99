"""Ending a run with earlier weights, also in what other callbacks hold and save."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_robust.callbacks._base import lightning_callbacks
from lightning_robust.callbacks._constraint import constraints_of, settle_constraints
from lightning_robust.callbacks._hooks import saved_files
from lightning_robust.core.sharding import overwrite, reshard, whole


class Rollback:
    """A point to go back to. Every rank has to make the same calls.

    Attributes:
        step: The number of optimiser steps at that point.
        weights: Whole, and on the CPU.
    """

    def __init__(self) -> None:
        self.step = 0
        self.weights: dict[str, Tensor] | None = None
        self._files: dict[str, float] | None = None
        self._least_length: tuple[int | None, int | None] | None = None

    def state_dict(self, step: int) -> dict[str, Any]:
        """Weights of the present `step` are in the checkpoint already."""
        return {"step": self.step, "weights": None if step == self.step else self.weights, "files": self._files}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.weights, self._files = state["step"], state["weights"], state["files"]

    def keep(self, pl_module: LightningModule, step: int) -> None:
        tensors = _saved_tensors(pl_module) | _latent_weights(pl_module.trainer)
        self.weights = {name: whole(tensor.detach()).to("cpu", copy=True) for name, tensor in tensors.items()}
        self.step, self._files = step, None

    def distrust_later_files(self, trainer: Trainer) -> None:
        """Call it before anything is saved that has other weights than those kept."""
        if self._files is None:
            self._files = saved_files.ranked_files(trainer)

    def go_back_and_stop(self, trainer: Trainer, pl_module: LightningModule, step: int) -> None:
        assert self.weights is not None
        for tensors in (*map(_saved_tensors, [pl_module, *_frozen_averages(trainer)]), _latent_weights(trainer)):
            for name, tensor in tensors.items():
                if name in self.weights and self.weights[name].shape == tensor.shape:  # a cache may have come or grown
                    overwrite(tensor, self.weights[name])
        for constraint in constraints_of(trainer):
            constraint._note_rollback()
        settle_constraints(pl_module)
        if self._files is not None:
            saved_files.set_aside_ranked_files(trainer, but=self._files)
        self.step, self._files = step, None
        loop = trainer.fit_loop  # its least length outranks should_stop
        self._least_length = loop.min_epochs, loop.epoch_loop.min_steps
        trainer.should_stop, loop.min_epochs, loop.epoch_loop.min_steps = True, 0, None

    def end_run(self, trainer: Trainer, *, saves: bool) -> None:
        if self._least_length is not None:
            trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = self._least_length
            self._least_length = None
            if saves:
                saved_files.save_as_latest(trainer)


def _frozen_averages(trainer: Trainer) -> list[nn.Module]:
    """They have taken in later weights, and Lightning validates, saves and ends with them."""
    averages = [averager._average_model for averager in lightning_callbacks(trainer, "StochasticWeightAveraging")]
    for averager in lightning_callbacks(trainer, "WeightAveraging"):
        averages.append(averager._average_model.module)
        averager._latest_update_step = trainer.global_step  # as if it came first, whatever the order of callbacks
    return averages


def _latent_weights(trainer: Trainer) -> dict[str, Tensor]:
    constraints = constraints_of(trainer)
    return {f"{one.state_key}/{path}": latent for one in constraints for path, latent in one._latent_weights().items()}


def _saved_tensors(module: nn.Module) -> dict[str, Tensor]:
    """A buffer that is not saved may be large, or hold samples."""
    reshard(module)
    tensors: dict[str, Tensor] = dict(module.named_parameters())
    for prefix, part in module.named_modules():
        unsaved = getattr(part, "_non_persistent_buffers_set", ())
        buffers = part.named_buffers(prefix, recurse=False)
        tensors |= {name: buffer for name, buffer in buffers if name.rpartition(".")[2] not in unsaved}
    return {name: tensor for name, tensor in tensors.items() if not nn.parameter.is_lazy(tensor)}
