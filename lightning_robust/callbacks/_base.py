"""The base of all callbacks: both Lightning packages, versioned state, and the setups that are refused."""

import inspect
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_robust.core.frameworks import import_lightning, is_lightning

_REFUSED_STRATEGIES = {
    "FSDPStrategy": "FSDP1 gives wrong gradients, with no error, when a model runs extra passes",
    "DeepSpeedStrategy": "DeepSpeed owns the backward pass and the optimiser step, which these callbacks work through",
}

if TYPE_CHECKING:
    EitherCallback = Callback
else:
    # `lightning` installs `pytorch_lightning`, and the Trainer and the CLI of each look for their own Callback class.
    class EitherCallback(Callback, import_lightning("pytorch_lightning").Callback):
        pass


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]  # public, but set outside Trainer.__init__


def lightning_callbacks(trainer: Trainer, *names: str) -> list[Any]:
    """Those that are of Lightning's own classes with these names, from either package."""
    return [callback for callback in callbacks_of(trainer) if is_lightning(callback, "callbacks", *names)]


class RobustCallback(EitherCallback):
    _state_version = 1  # a subclass that raises it migrates the earlier ones

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for name, reason in _REFUSED_STRATEGIES.items():
            if self._acts_in(stage) and is_lightning(trainer.strategy, "strategies", name):
                raise ValueError(
                    f"{type(self).__name__} cannot run under {name}: {reason}. "
                    'Use strategy="ddp", or FSDP2 through ModelParallelStrategy and fully_shard.'
                )

    def _acts_in(self, stage: str) -> bool:
        return stage != "predict"

    def _refuse_iterator_step(self, pl_module: LightningModule, step_name: str) -> None:
        if "dataloader_iter" in inspect.signature(getattr(pl_module, step_name)).parameters:
            raise ValueError(
                f"{type(self).__name__} needs to see each batch, but {step_name} fetches its own from dataloader_iter. "
                f"Write it as {step_name}(self, batch, batch_idx)."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"version": self._state_version}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        version = state_dict.get("version")
        if version not in range(1, self._state_version + 1):
            raise ValueError(
                f"The checkpoint holds {type(self).__name__} state of version {version!r}, and this release reads "
                f"up to version {self._state_version}. Upgrade lightning_robust."
            )
