"""SoftEquivariance: one setting between an unconstrained network and an equivariant one."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from lightning_robust.callbacks._constraint import ConstraintCallback
from lightning_robust.callbacks._hooks.replicas import trained_parameters
from lightning_robust.callbacks._training import parameters_of, share_changes
from lightning_robust.core.discovery.model import submodule_at
from lightning_robust.core.errors import warn
from lightning_robust.core.sharding import is_shard, overwrite, reshard, whole
from lightning_robust.symmetry import Group, SoftenReport, as_group
from lightning_robust.symmetry.internal import (
    ProjectionSetting,
    Setting,
    SoftWeight,
    Targets,
    check_targets,
    plan_weights,
    warn_of_lost_weights,
)

_FROZEN = "It is frozen, or in no optimiser."


class SoftEquivariance(ConstraintCallback):
    """Keeps kernels, position tables and chosen linear layers near a symmetry, with no new parameters in the model.

    Give one of `softness`, `cutoff` and `max_error`, as a number, a `Schedule`, or a dict of those by dotted path.

    Args:
        group: A `Group` or its name, such as `"C4"` or `"SO(2)"`.
        softness: From 0, exactly equivariant, to 1, unconstrained. It trains as if the forward pass used `B theta`.
        cutoff: The same filter, set by the singular value below which directions are kept.
        max_error: After each step, each layer's error is at most this. Training cannot undo it.
        smooth: For the first two, damp the other directions rather than remove them.
        targets: By default all kernels and position tables. A list of dotted paths narrows that down. A dict such as
            `{"layers.0": "V -> V"}` gives the representations of linear layers.
        model: The dotted path of the part to work on. Other paths are then within it.

    Attributes:
        report: What was projected and skipped, with each layer's bound, as of the start or the last epoch's end.
    """

    name = "soft_equivariance"
    _acts_first = True  # until then the model holds latent weights

    def __init__(
        self,
        group: Group | str,
        softness: Setting | None = None,
        cutoff: Setting | None = None,
        max_error: Setting | None = None,
        smooth: bool = True,
        targets: Targets | None = None,
        *,
        model: str | None = None,
    ) -> None:
        super().__init__(model=model)
        self.group = as_group(group)
        self._projection = ProjectionSetting(softness, cutoff, max_error)
        self.smooth = smooth
        check_targets(self.group, targets)  # a wrong setting fails here rather than in fit
        self.targets = targets
        self.report: SoftenReport | None = None
        self._planned: list[SoftWeight] = []
        self._skipped: dict[str, str] = {}
        self._active: dict[str, SoftWeight] = {}
        self._latents: dict[str, Tensor] = {}
        self._swapped: list[str] = []
        self._epoch: int | None = None
        self._settings: dict[str, float] = {}
        self._is_restored = False

    @property
    def _has_latents(self) -> bool:
        return self._projection.name != "max_error"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if self._has_latents and any(isinstance(optimizer, LBFGS) for optimizer in trainer.optimizers):
            raise ValueError(
                f"LBFGS runs the model within its step, where {self._projection.name} has the latent weights in place. "
                "Use max_error, or another optimiser."
            )
        reshard(pl_module)
        model = pl_module if self._model_path is None else submodule_at(pl_module, self._model_path, "model")
        self._planned, self._skipped = plan_weights(model, self.group, self._projection, self.smooth, self.targets)
        self._start_epoch(trainer, pl_module)
        share_changes(pl_module)
        if not self._active:
            warn("All layers of SoftEquivariance are frozen, and stay as they are until they train. See also soften().")
        self._is_restored = False
        self._epoch = None  # the first batch looks again, after callbacks that unfreeze layers
        self._update_report()
        rank_zero_info(str(self.report))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._epoch != trainer.current_epoch:
            self._start_epoch(trainer, pl_module)
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        super().on_before_optimizer_step(trainer, pl_module, optimizer)
        if not self._has_latents or _will_be_skipped(trainer, optimizer):
            return
        for path, weight in self._stepped_by(optimizer, pl_module).items():
            gradient = weight.target.parameter.grad
            overwrite(gradient, weight.softened(whole(gradient)))
            self._swapped.append(path)
            weight.write(self._latents[path])

    def after_optimizer_step(self, pl_module: LightningModule, optimizer: Optimizer) -> None:
        stepped = self._stepped_by(optimizer, pl_module)
        if self._has_latents and not stepped.keys() <= set(self._swapped):
            raise ValueError(
                f"The optimiser stepped without Lightning's hooks, which {self._projection.name} needs. Step the one "
                "from self.optimizers(), without use_pl_optimizer=False, or use max_error."
            )
        for path in self._swapped:
            self._latents[path].copy_(self._active[path].read())
        self._project(self._swapped if self._has_latents else list(stepped))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        self._project(self._swapped)  # after a step that was announced and not taken
        share_changes(pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        layers = self._update_report().layers.values()
        bounds = torch.tensor([layer.bound for layer in layers], device=trainer.strategy.root_device)
        if not len(bounds):
            return
        for name, value in {"max": bounds.max(), "mean": bounds.mean()}.items():
            # Every rank holds the same value already. sync_dist only keeps Lightning from warning.
            pl_module.log(self._log_key(f"layer_bound/{name}"), value.float(), sync_dist=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._update_report()
        super().on_train_end(trainer, pl_module)

    def _constrain_average(self, pl_module: LightningModule) -> None:
        if not self._has_latents:  # an average can exceed max_error
            self._project(list(self._active))
        self._update_report()

    def state_dict(self) -> dict[str, Any]:
        latents = {path: latent.to("cpu", copy=True) for path, latent in self._latents.items()}
        return {**super().state_dict(), "latents": latents}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._latents = {path: latent.clone() for path, latent in state_dict["latents"].items()}
        self._is_restored = True

    def _tensors_to_share(self, pl_module: LightningModule) -> list[Tensor]:
        reshard(pl_module)
        changed: list[Tensor] = [weight.target.parameter for weight in self._active.values()]
        if self._has_latents and changed:
            # Clipping the gradients by their norm carries the rounding of the filtered ones to all other parameters.
            changed += trained_parameters(pl_module, parameters_of(pl_module.trainer.optimizers))
            changed += [self._latents[path] for path in self._active]
        return super()._tensors_to_share(pl_module) + [tensor for tensor in changed if not is_shard(tensor)]

    def _constrains(self, parameter: nn.Parameter) -> bool:
        return self._path_of(parameter) is not None

    def _absorb_change(self, parameter: nn.Parameter) -> None:
        if (path := self._path_of(parameter)) is not None:
            weight = self._active[path]
            if self._has_latents:
                self._latents[path] += weight.read() - weight.softened(self._latents[path])
            self._project([path])

    def _absorb_changes(self) -> None:
        for weight in self._active.values():
            self._absorb_change(weight.target.parameter)

    def _rescale(self, parameter: nn.Parameter, factor: Tensor) -> None:
        if (path := self._path_of(parameter)) is not None:
            if self._has_latents:
                self._latents[path] *= factor
            else:
                self._active[path].write(self._active[path].read() * factor)
            self._project([path])

    def _latent_weights(self) -> dict[str, Tensor]:
        return self._latents

    def _path_of(self, parameter: nn.Parameter) -> str | None:
        return next((path for path, weight in self._active.items() if weight.target.parameter is parameter), None)

    def _stepped_by(self, optimizer: Optimizer, pl_module: LightningModule) -> dict[str, SoftWeight]:
        reshard(pl_module)
        stepped = {parameter for parameter in parameters_of([optimizer]) if parameter.grad is not None}
        return {path: weight for path, weight in self._active.items() if weight.target.parameter in stepped}

    def _start_epoch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Follow the schedule, and take up the layers that are trained by now."""
        self._epoch = trainer.current_epoch
        reshard(pl_module)
        owned = parameters_of(trainer.optimizers)
        changed = []
        for weight in self._planned:
            path, parameter = weight.target.path, weight.target.parameter
            setting = weight.schedule.at(self._epoch)
            if path in self._active:
                changed += [path] if weight.setting != setting else []
            elif parameter in owned and parameter.requires_grad:
                self._active[path] = weight
                changed.append(path)
                if self._has_latents:
                    self._latents[path] = self._first_latent(weight)
            if path in self._active:
                weight.use(setting)
                self._settings[path] = setting
        warn_of_lost_weights([self._active[path] for path in changed])
        self._project(changed)

    def _first_latent(self, weight: SoftWeight) -> Tensor:
        path, present = weight.target.path, weight.read()
        known = self._latents.get(path)
        if known is not None and known.shape == present.shape:
            known = known.to(present)
            weight.use(self._settings.get(path, weight.setting))
            # A new run on the weights that this callback left must not filter them a second time.
            if self._is_restored or torch.allclose(weight.softened(known), present):
                return known
        return present.clone()

    def _project(self, paths: list[str]) -> None:
        for path in paths:
            weight = self._active[path]
            weight.write(weight.softened(self._latents[path] if self._has_latents else weight.read()))
            self._has_unshared_changes = True
        self._swapped = [path for path in self._swapped if path not in paths]

    def _update_report(self) -> SoftenReport:
        frozen = {weight.target.path: _FROZEN for weight in self._planned if weight.target.path not in self._active}
        layers = {path: weight.report() for path, weight in self._active.items()}
        self.report = SoftenReport(self.group.name, self._projection.name, layers, self._skipped | frozen)
        return self.report

    def _detach(self, pl_module: LightningModule) -> None:
        super()._detach(pl_module)
        self._project(self._swapped)
        self._planned, self._active, self._epoch = [], {}, None


def _will_be_skipped(trainer: Trainer, optimizer: Optimizer) -> bool:
    """No hook follows a step that the scaler cancels, so weight averaging could read the latent weights."""
    if getattr(trainer.precision_plugin, "scaler", None) is None:
        return False
    gradients = [parameter.grad for parameter in parameters_of([optimizer]) if parameter.grad is not None]
    checks = [(g.coalesce().values() if g.is_sparse else g).isfinite().all() for g in gradients]
    return bool(checks) and not torch.stack(checks).all()
