"""What SpectralClip and LOTOS share: following the norms of layers, and clipping them at the right moments."""

from contextlib import suppress
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device, rank_zero_info
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_robust.callbacks._constraint import ConstraintCallback, constraints_of
from lightning_robust.callbacks._hooks.copies import copied_batch
from lightning_robust.callbacks._training import parameters_of
from lightning_robust.core.collectives import copy_from_first_rank, from_each_rank, objects_from_each_rank
from lightning_robust.core.discovery.batch_inputs import BatchInputs
from lightning_robust.core.discovery.follower import StepFollower
from lightning_robust.core.discovery.replay.step_model import StepModel
from lightning_robust.core.errors import check_count, check_number, warn
from lightning_robust.core.probe.output_kind import OutputForm
from lightning_robust.core.rows import PROBE_SIZE, first_rows
from lightning_robust.core.sharding import is_shard, is_sharded, reshard
from lightning_robust.core.step_task import StepTask, current_step_task
from lightning_robust.ensembles.internal import is_frozen
from lightning_robust.spectral import (
    LayerOperator,
    SingularEstimate,
    clip_norm,
    deflate_top,
    estimate_singular,
    refine_singular,
)
from lightning_robust.spectral.internal import (
    MERGED,
    FoundLayer,
    automatic_limit,
    check_batch_norm,
    choose_operators,
    deflate_along,
    depths,
    layers_to_limit,
    refine_together,
    without_heads,
)

_TOLERANCE = 0.005  # half of what a full clip promises, since the estimates come from below

# Kept by layer and not by callback, or each new fit of a clipped net would take a share of the last one's share.
_earlier_limits: WeakKeyDictionary[nn.Module, float] = WeakKeyDictionary()


class _Batch(NamedTuple):
    input_size: int
    batch: Any
    batch_idx: int


class SpectralCallback(ConstraintCallback):
    """A subclass finds the layers in `_find_layers`, and hands them to `_clip_layers` and `_follow`."""

    _state_version = 2
    _PAPER_SETTINGS = "max_norm=1.0"

    def __init__(
        self,
        max_norm: float | Literal["auto"] | None,
        every_n_steps: int,
        batch_norm: str | None,
        push_up: bool,
        log_layers: bool,
        input_key: str | int | None,
    ) -> None:
        super().__init__(input_key=input_key)
        self.max_norm = None if max_norm is None else check_max_norm(max_norm)
        self.every_n_steps = check_count("every_n_steps", every_n_steps)
        self.batch_norm = check_batch_norm(batch_norm)
        self.push_up = push_up
        self.log_layers = log_layers
        self._operators: dict[str, LayerOperator] = {}
        self._clipped: list[str] = []
        self._estimates: dict[str, SingularEstimate] = {}
        self._limits: dict[str, float] = {}  # under "auto", a layer gets its own at its first full clip
        self._depths: dict[nn.Module, int] = {}
        self._input_size = 0
        self._larger_batch: _Batch | None = None  # this rank's largest, until the layers are found at its size
        self._has_drifted = self._in_last_batch = False
        self._has_paper_defaults = False  # true for a run that began with a state of version 1

    @property
    def norm_estimates(self) -> dict[str, float]:
        """The latest estimate, from below, of each layer's norm."""
        return {name: estimate.values[0].item() for name, estimate in self._estimates.items()}

    @property
    def limits(self) -> dict[str, float]:
        """The limit on each layer that has one so far."""
        return dict(self._limits)

    @property
    def _max_norm(self) -> float | Literal["auto"] | None:
        return 1.0 if self._has_paper_defaults and self.max_norm == "auto" else self.max_norm

    def _find_layers(self, pl_module: LightningModule, step: StepModel | None, example: Tensor) -> None:
        """`step` runs the networks as the module's step does, unless its `forward` does that."""
        raise NotImplementedError

    def _find_layers_on_list(self, pl_module: LightningModule, inputs: BatchInputs) -> None:
        """For inputs with a tensor for each sample."""
        raise NotImplementedError

    def _check_real_targets(self, y: Tensor, task: StepTask) -> None:
        """Gets those of a regressor's first batch."""

    def _find_layers_in_step(self, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """A convolution's norm depends on the size of its input, which the step may change."""
        view, inputs = None, BatchInputs.of(batch, self._reader)
        if inputs.is_list:
            self._find_layers_on_list(pl_module, inputs)
            return
        with suppress(TypeError, ValueError):  # norms need neither labels nor gradients, so forward may still do
            view = StepFollower(pl_module, "training_step", self._reader, self._model_path).follow(batch, batch_idx)
        if view is None:
            self._find_layers(pl_module, None, inputs.stacked()[:PROBE_SIZE])
            return
        rows = view.labelled_rows()
        with view.samples(rows if view.count(rows) else slice(None)) as (x, y), first_rows(x) as example:
            self._find_layers(pl_module, view.model if isinstance(view.model, StepModel) else None, example)
            if self.optimizer_steps == 0 and (task := current_step_task()) is not None and task.kind == "regression":
                self._check_real_targets(y, task)

    def _follow_input_size(self, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # Ranks have to wait for each other to compare sizes, so they leave that until a full clip may be near.
        next_steps = (self.optimizer_steps + 1 + number for number in range(len(pl_module.trainer.optimizers)))
        is_midway = bool(self._operators) and batch_idx > 0 and not any(map(self._clips_in_full, next_steps))
        can_wait = is_midway and pl_module.trainer.world_size > 1
        size = BatchInputs.of(batch, self._reader).sample_size
        largest = self._input_size if self._larger_batch is None else self._larger_batch.input_size
        if not self._operators or size > largest:
            self._larger_batch = _Batch(size, copied_batch(batch) if can_wait else batch, batch_idx)
        if not can_wait:
            self._find_layers_at_largest_size(pl_module)

    def _find_layers_at_largest_size(self, pl_module: LightningModule) -> None:
        """Of all batches so far, on all ranks: a convolution's norm can only be higher there."""
        trainer, largest, self._larger_batch = pl_module.trainer, self._larger_batch, None
        if trainer.world_size > 1:
            sizes = from_each_rank(-1 if largest is None else largest.input_size)
            if min(sizes) < max(sizes):
                largest = trainer.strategy.broadcast(move_data_to_device(largest, "cpu"), src=sizes.index(max(sizes)))
                largest = move_data_to_device(largest, trainer.strategy.root_device)
        if largest is None:
            return
        self._operators, self._input_size, self._has_unshared_changes = {}, largest.input_size, True
        with trainer.precision_plugin.forward_context():
            self._find_layers_in_step(pl_module, largest.batch, largest.batch_idx)
        if trainer.world_size > 1:
            self._agree_on_shapes()
        self._estimates = {name: self._estimates[name] for name in self._operators}

    def _agree_on_shapes(self) -> None:
        """Ranks share their vectors, but a step may resize at random. The rank with the largest inputs counts."""
        by_rank = objects_from_each_rank({name: self._estimates[name].vectors.shape for name in self._operators})
        largest = max(by_rank, key=lambda shapes: sum(shape.numel() for shape in shapes.values()))
        if any(shapes.keys() != largest.keys() for shapes in by_rank):
            raise ValueError(
                f"{type(self).__name__} found other layers on each rank: {[list(shapes) for shapes in by_rank]}. "
                "Choose with layers= those that the step always runs."
            )
        found, self._operators = self._operators, {}
        for name, shape in largest.items():
            operator = found[name]
            if any(shapes[name] != shape for shapes in by_rank):
                operator = LayerOperator(operator.layer, shape[1:], batch_norm=operator.batch_norm)
                self._estimates[name] = estimate_singular(operator, shape[0])
            self._operators[name] = operator

    def _follow(self, name: str, operator: LayerOperator, k: int = 1) -> None:
        """Keep `k` vectors of this layer up to date. The first call for a name decides."""
        if name in self._operators:
            return
        if k > operator.input_size:
            raise ValueError(f"k={k} exceeds the {operator.input_size} values in the input of {name!r}. Lower k.")
        saved = self._estimates.get(name)
        if saved is not None and _is_larger(saved.vectors.shape[1:], operator):  # as before a resume
            operator = LayerOperator(operator.layer, saved.vectors.shape[1:], batch_norm=operator.batch_norm)
        self._operators[name] = operator
        if saved is None or saved.vectors.shape != (k, *operator.input_shape):
            self._estimates[name] = estimate_singular(operator, k)
        else:
            with operator.snapshot() as snapshot:
                self._estimates[name] = SingularEstimate(*(part.to(snapshot.weight) for part in saved))

    def _clip_layers(self, networks: list[list[FoundLayer]], patterns: list[str | int] | None, keyword: str) -> None:
        self._depths, batch_norm = depths(networks), self.batch_norm
        if not patterns and (task := current_step_task()) is not None and task.kind == "regression":
            networks = [self._layers_of_regressor(network, keyword) for network in networks]
        if self._max_norm == "auto" and batch_norm is None:
            batch_norm = MERGED
            networks = networks if patterns else list(map(layers_to_limit, networks))
        chosen = choose_operators(networks, patterns, batch_norm, keyword)
        operators = {name: operator for network in chosen for name, operator in network.items()}
        self._clipped = list(operators)
        if isinstance(self._max_norm, float):
            self._limits = dict.fromkeys(operators, self._max_norm)
        for name, operator in operators.items():
            self._follow(name, operator)
        frozen = sum(map(is_frozen, operators.values()))
        if frozen == len(operators):
            warn(f"All layers of {type(self).__name__} are frozen, and only layers that are trained get clipped.")
        limit = "a share of their first norms" if self._max_norm == "auto" else f"the norm {self._max_norm:g}"
        rank_zero_info(
            f"{type(self).__name__} clips {len(operators) - frozen} layers to {limit}"
            + (f", and leaves {frozen} frozen ones alone." if frozen else ".")
        )

    def _layers_of_regressor(self, network: list[FoundLayer], keyword: str) -> list[FoundLayer]:
        """Logits that are too small still give a class. Outputs that cannot reach their targets are just wrong."""
        name, hidden = type(self).__name__, without_heads(network)
        if self._max_norm != "auto":
            warn(
                f"{name}(max_norm={self._max_norm:g}) also limits the head of a regressor, whose outputs then cannot "
                f'follow targets on a larger scale. Standardise the targets and confirm with {keyword}="*", choose '
                f'the hidden layers with {keyword}=, or use max_norm="auto".'
            )
            return network
        if not any(layer.position is not None for layer in hidden):
            raise ValueError(
                f"{name} found only the head of a regressor, and an automatic limit on that could keep it from "
                f'reaching its targets. Give a max_norm that suits their scale, with {keyword}="*".'
            )
        return network if self.batch_norm is None else hidden

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if self._acts_in(stage):
            self._refuse_iterator_step(pl_module, "training_step")
            if trainer.global_step == 0:
                self._estimates, self._limits = {}, {}
                self._has_drifted = self._has_paper_defaults = False

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._in_last_batch = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        if not self._operators or self._has_convolutions():
            self._follow_input_size(pl_module, batch, batch_idx)
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)

    def after_optimizer_step(self, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._has_drifted = True
        clippable = self._clippable(pl_module)
        trained = {name: operator for name, operator in self._operators.items() if not is_frozen(operator)}
        with_many = [name for name in trained if len(self._estimates[name].vectors) > 1]
        refined = refine_together([(trained[name], self._estimates[name].vectors) for name in with_many])
        self._estimates.update(zip(with_many, refined, strict=True))
        for name, operator in trained.items():
            vectors = self._estimates[name].vectors
            if name in clippable and name in self._limits:
                if len(vectors) > 1:
                    deflate_along(operator, vectors[:1], self._limits[name])
                else:
                    self._estimates[name] = deflate_top(operator, vectors, self._limits[name])
                for keeper in _keepers(pl_module.trainer, clippable[name]):
                    keeper._absorb_change(clippable[name])
            elif len(vectors) == 1:
                self._estimates[name] = refine_singular(operator, vectors)
        if self._clips_in_full(self.optimizer_steps):
            self._clip_all(pl_module)
            self._wants_statistics = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        norms = {name: estimate.values[0].float() for name, estimate in self._estimates.items()}
        trained = [norms[name] for name, operator in self._operators.items() if not is_frozen(operator)]
        summarised = torch.stack(trained or list(norms.values()))
        logged = {"norm_estimate/max": summarised.max(), "norm_estimate/mean": summarised.mean()}
        if self.log_layers:
            logged |= {f"norm_estimate/layer/{name}": norm for name, norm in norms.items()}
        self._log(pl_module, **logged)

    def state_dict(self) -> dict[str, Any]:
        estimates = {name: [part.cpu() for part in estimate] for name, estimate in self._estimates.items()}
        return {
            **super().state_dict(),
            "estimates": estimates,
            "limits": self.limits if self._max_norm == "auto" else {},
            "has_drifted": self._has_drifted,
            "has_paper_defaults": self._has_paper_defaults,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if state_dict["version"] == 1:
            state_dict = {**state_dict, "limits": {}, "has_paper_defaults": True}
        self._estimates = {name: SingularEstimate(*parts) for name, parts in state_dict["estimates"].items()}
        self._limits = dict(state_dict["limits"]) if self.max_norm == "auto" else {}
        self._has_drifted, self._has_paper_defaults = state_dict["has_drifted"], state_dict["has_paper_defaults"]
        if self._has_paper_defaults:
            rank_zero_info(
                f"{type(self).__name__} keeps the defaults with which this run began, {self._PAPER_SETTINGS}. For "
                "the present ones, load only the weights and start a new fit."
            )

    def _tensors_to_share(self, pl_module: LightningModule) -> list[Tensor]:
        changed = [parameter for parameter in self._clippable(pl_module).values() if not is_shard(parameter)]
        estimates = [part for name in self._operators for part in self._estimates[name]]
        return [*super()._tensors_to_share(pl_module), *changed, *estimates]

    def _clips_in_full(self, step: int) -> bool:
        return step == 1 or step % self.every_n_steps == 0 or self._in_last_batch

    def _has_convolutions(self) -> bool:
        return any(len(operator.input_shape) > 1 for operator in self._operators.values())

    def _clippable(self, pl_module: LightningModule) -> dict[str, nn.Parameter]:
        """The parameters to change, by their operators' names: only those that an optimiser trains."""
        if not self._clipped:
            return {}
        reshard(pl_module)  # or the change could go to a gathered copy
        owned = parameters_of(pl_module.trainer.optimizers)
        parameters = {name: self._operators[name].parameter for name in self._clipped}
        return {name: p for name, p in parameters.items() if p is not None and p in owned and p.requires_grad}

    def _note_rollback(self) -> None:
        super()._note_rollback()
        self._has_drifted = True

    def _settle_weights(self, pl_module: LightningModule) -> None:
        if self._has_drifted and self._has_convolutions():
            self._find_layers_at_largest_size(pl_module)
        self._clip_all(pl_module)

    def _clip_all(self, pl_module: LightningModule) -> None:
        if self.max_norm is None or not self._has_drifted or not self._operators:
            return
        self._has_drifted = False
        self._measure_for_clip(pl_module)
        self._set_limits(pl_module)
        for name, parameter in self._clippable(pl_module).items():
            self._clip(name, parameter, pl_module.trainer)
        self._note_change()

    def _measure_for_clip(self, pl_module: LightningModule) -> None:
        """By stale statistics it would clip too much, which nothing undoes."""
        if any(self._operators[name].norm_layer is not None for name in self._clipped):
            self._measure(pl_module)

    def _set_limits(self, pl_module: LightningModule) -> None:
        """Of all new layers at once, since a clip changes the statistics, and so the norms, of later ones."""
        if self._max_norm != "auto":
            return
        limits = {}
        owners = {name: self._operators[name].batch_norm or self._operators[name].layer for name in self._clipped}
        for name in (name for name in self._clippable(pl_module) if name not in self._limits):
            operator, start = self._operators[name], self._estimates[name].vectors
            norm = estimate_singular(operator, len(start), start=start).values[0].item()
            limit = automatic_limit(norm, self._depths[operator.layer], operator.norm_layer is not None)
            limits[name] = max(limit, _earlier_limits.get(owners[name], 0.0))
        if limits and pl_module.trainer.world_size > 1:
            limits = objects_from_each_rank(limits)[0]
        self._limits |= limits
        _earlier_limits.update({owner: self._limits[name] for name, owner in owners.items() if name in self._limits})

    def _follow_statistics(self, pl_module: LightningModule) -> bool:
        has_changed = False
        for name, parameter in self._clippable(pl_module).items():
            operator = self._operators[name]
            if operator.norm_layer is None or name not in self._limits:
                continue
            is_off = abs(self._factor_to_limit(name, operator) - 1) > _TOLERANCE
            if is_sharded(pl_module):  # then a clip is a collective
                copy_from_first_rank([is_off])
            if is_off:
                self._clip(name, parameter, pl_module.trainer)
                has_changed = True
        return has_changed

    def _constrain_average(self, pl_module: LightningModule) -> None:
        """An average carries the drift of its steps."""
        self._measure_for_clip(pl_module)
        for name in (name for name in self._clippable(pl_module) if name in self._limits):
            operator = self._operators[name]
            factor = self._factor_to_limit(name, operator)
            with operator.snapshot() as snapshot:
                operator.assign(snapshot.weight * factor)

    def _clip(self, name: str, parameter: nn.Parameter, trainer: Trainer) -> None:
        operator, start = self._operators[name], self._estimates[name].vectors
        self._estimates[name] = clip_norm(
            operator, self._limits[name], start=start, push_up=self.push_up, seed=self.optimizer_steps
        )
        self._has_unshared_changes = True
        for keeper in _keepers(trainer, parameter):
            keeper._absorb_change(parameter)
            keeper._rescale(parameter, self._factor_to_limit(name, operator))

    def _factor_to_limit(self, name: str, operator: LayerOperator) -> Tensor:
        """Unlike deflation, scaling keeps what other callbacks ask of a weight."""
        start = self._estimates[name].vectors
        values, vectors = estimate_singular(operator, len(start), start=start, seed=self.optimizer_steps)
        max_norm = self._limits[name]
        is_scaled = values[0] > (0 if self.push_up else max_norm)
        factor = torch.where(is_scaled & values[0].isfinite(), max_norm / values[0], 1)
        self._estimates[name], self._has_unshared_changes = SingularEstimate(values * factor, vectors), True
        return factor

    def _detach(self, pl_module: LightningModule) -> None:
        super()._detach(pl_module)
        self._operators, self._clipped, self._depths, self._larger_batch = {}, [], {}, None


def check_max_norm(max_norm: float | Literal["auto"]) -> float | Literal["auto"]:
    if not isinstance(max_norm, str):
        return check_number("max_norm", max_norm, positive=True)
    if max_norm != "auto":
        raise ValueError(f'max_norm must be a number or "auto", got {max_norm!r}.')
    return max_norm


def form_of_members() -> OutputForm:
    """Norms need no particular outputs, but a classifier's tell its members from other lists of layers."""
    task = current_step_task()
    return "classes" if task is not None and task.kind == "classification" else "values"


def _is_larger(shape: torch.Size, operator: LayerOperator) -> bool:
    fits = len(shape) == len(operator.input_shape) and shape[0] == operator.input_shape[0]
    return fits and shape.numel() > operator.input_size


def _keepers(trainer: Trainer, parameter: nn.Parameter) -> list[ConstraintCallback]:
    return [callback for callback in constraints_of(trainer) if callback._constrains(parameter)]
