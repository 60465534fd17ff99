"""The public base of the training callbacks, which joins their hooks to the step and to the optimiser."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_robust.callbacks._base import RobustCallback, callbacks_of
from lightning_robust.callbacks._hooks.optimizer_steps import OptimizerSteps
from lightning_robust.callbacks._hooks.replicas import make_equal, ranks_train_apart, trained_parameters
from lightning_robust.callbacks._hooks.step_wrapper import join_step, restore_step, restore_weights
from lightning_robust.callbacks._hooks.training_step import Gradients, TrainingStep, seeded
from lightning_robust.core.discovery.batch_reader import BatchReader
from lightning_robust.core.discovery.follower import StepFollower
from lightning_robust.core.errors import is_ours, warn
from lightning_robust.core.sharding import is_sharded

_LOSS_HOOKS = ("loss_term", "perturb_weights")
_STEP_HOOKS = ("prepare_step", "change_batch", *_LOSS_HOOKS)
_HOOKS = (*_STEP_HOOKS, "after_optimizer_step")


class TrainingCallback(RobustCallback):
    """The base of a training method that works on an unmodified module. Override the hooks that it needs.

    A step runs `prepare_step`, `change_batch`, `perturb_weights`, the module's own `training_step` and `loss_term`, in
    that order and under the step's autocast. Then come the backward pass, the optimiser and `after_optimizer_step`.
    Gradient accumulation, scaling, clipping and DDP treat the result like the module's own loss, and the order of the
    Trainer's callbacks does not matter. A batch in which the step ignores every label skips the first four hooks.
    Their argument `step` has `model`, `x`, `y` and more, which the page "Extending" lists. In all five, the global
    random generators are seeded by the position in the run, and `backward()` is refused in the first four.

    To resume state of your own, override Lightning's `state_dict` and `load_state_dict`. A direct subclass need not
    call `super()`, in those, in `__init__` or in any other hook of Lightning's.

    Args:
        name: It logs under `train/NAME/`. Two callbacks of one class need different names. By default the class's
            name in snake case.
        model: The dotted path of the classifier, if it is not the one whose scores the step uses.
        input_key: Where the inputs are in a batch.
        target_key: Where the labels are in a batch.

    Attributes:
        optimizer_steps: The number of steps that have changed the weights, also before a resume.

    Example:
        >>> class Confidence(TrainingCallback):
        ...     def loss_term(self, step):
        ...         return -0.1 * step.model(step.x).log_softmax(dim=1).mean()
    """

    # Defaults on the class, for a subclass that does not call __init__.
    name: str | None = None
    optimizer_steps = 0
    _reader = BatchReader()
    _model_path: str | None = None
    _follower: StepFollower | None = None
    _step_watcher: OptimizerSteps | None = None
    _has_seen_loss = False
    _acts_first = False
    _reads_samples = True
    _has_unshared_changes = False

    def __init__(
        self,
        *,
        name: str | None = None,
        model: str | None = None,
        input_key: str | int | None = None,
        target_key: str | int | None = None,
    ) -> None:
        if name is not None:
            self.name = name
        self._model_path, self._reader = model, BatchReader(input_key, target_key)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if any(is_ours(base) for base in cls.__mro__[: cls.__mro__.index(TrainingCallback)]):
            return  # these choose when to call super()
        for name in filter(cls._overrides, _LIGHTNING_HOOKS):
            setattr(cls, name, _after_base(getattr(TrainingCallback, name), getattr(cls, name)))

    def prepare_step(self, step: TrainingStep) -> Any:
        """Runs first, at the true weights. It is the place for an attack whose result `loss_term` needs.

        What it returns becomes `step.prepared`.
        """

    def change_batch(self, step: TrainingStep) -> Any:
        """Return the batch that the module's step gets, such as `step.with_inputs(x)`, or `None` to leave it.

        Only one of a Trainer's callbacks may override this.
        """

    def perturb_weights(self, step: TrainingStep) -> Mapping[nn.Parameter, Tensor] | None:
        """Return offsets by parameter, which are added for this step's forward and backward pass.

        The optimiser, other callbacks and checkpoints get the true weights. It does not work under FSDP2.
        """

    def loss_term(self, step: TrainingStep) -> Tensor | None:
        """Return a tensor of one number to add to the module's loss, or `None`. It is logged as `train/NAME/loss`.

        It runs after the module's forward pass, and again for each call of `step.gradients()` by any callback.
        """

    def after_optimizer_step(self, pl_module: LightningModule, optimizer: Optimizer) -> None:
        """Runs after each step that changed weights, before they are averaged or saved, without gradients or autocast.

        Every rank then gets the first rank's values of the parameters that are trained, in one broadcast. Change
        anything else, such as a buffer or a frozen weight, in the same way on every rank.
        """

    @property
    def state_key(self) -> str:
        return self._generate_state_key(name=self.name) if "name" in vars(self) else super().state_key

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "optimizer_steps": self.optimizer_steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not isinstance(state_dict, _UsersState):
            super().load_state_dict(state_dict)
            self.optimizer_steps = state_dict["optimizer_steps"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if not self._acts_in(stage):
            return
        if not self._overrides(*_HOOKS):
            raise ValueError(f"{type(self).__name__} would do nothing. Override one of {', '.join(_HOOKS)}.")
        if trainer.global_step == 0:  # a checkpoint's count is loaded after this
            self.optimizer_steps = 0
        self._has_seen_loss = False
        if self._overrides(*_STEP_HOOKS):
            self._refuse_iterator_step(pl_module, "training_step")
        rivals = [type(other).__name__ for other in training_callbacks(trainer) if other._overrides("change_batch")]
        if len(rivals) > 1:
            raise ValueError(f"{' and '.join(rivals)} would each replace the batch's inputs. Keep one of them.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._overrides(*_LOSS_HOOKS) and len(trainer.optimizers) > 1:
            raise ValueError(
                f"{type(self).__name__} works on one loss, and cannot tell which under manual optimisation with "
                f"{len(trainer.optimizers)} optimisers. Use one optimiser, with a parameter group for each part."
            )
        if self._overrides("perturb_weights") and is_sharded(pl_module):
            raise ValueError(
                f"{type(self).__name__} cannot run under FSDP2: it perturbs the weights for each rank's batch, and the "
                'ranks share one copy of them. Use strategy="ddp".'
            )
        self._step_watcher = OptimizerSteps(
            functools.partial(self._on_real_step, pl_module),
            pl_module.device.type,
            getattr(trainer.precision_plugin, "scaler", None),
        )

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        for watcher in _step_watchers(trainer):
            watcher.watch(trainer.optimizers)  # each time, since a callback may replace them
        if self._overrides(*_STEP_HOOKS):
            join_step(pl_module, batch_idx, self)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        restore_weights(pl_module)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._step_watcher is not None:
            self._step_watcher.announce(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        restore_step(pl_module)
        for watcher in _step_watchers(trainer):
            watcher.catch_up()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        restore_step(pl_module)  # a module that returns -1 at a batch's start skips the hook at its end
        self._follower = None  # a step may change with the epoch

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._detach(pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._detach(pl_module)

    @classmethod
    def _overrides(cls, *hooks: str) -> bool:
        return any(getattr(cls, hook) is not getattr(TrainingCallback, hook) for hook in hooks)

    def _acts_in(self, stage: str) -> bool:
        return stage == "fit"

    def _warn_if_never_started(self, trainer: Trainer, start_epoch: int) -> None:
        if start_epoch and 0 <= (trainer.max_epochs or -1) <= start_epoch:
            warn(f"{type(self).__name__} starts at epoch {start_epoch}, counted from 0, and this run ends before that.")

    def _make_follower(self, pl_module: LightningModule) -> StepFollower | None:
        """`None` saves following the step, for hooks that read no samples."""
        return StepFollower(pl_module, "training_step", self._reader, self._model_path)

    def _begin_step(self, pl_module: LightningModule, batch: Any, batch_idx: int) -> TrainingStep:
        self._follower = self._follower or self._make_follower(pl_module)
        step = TrainingStep(self, pl_module, batch, batch_idx, self._follower, self._reads_samples)
        step.prepared = step._call(self.prepare_step)
        return step

    def _batch_for(self, step: TrainingStep, batch: Any) -> Any:
        changed = step._call(self.change_batch)
        if isinstance(changed, Tensor) and not isinstance(batch, Tensor):
            raise TypeError(f"{type(self).__name__}.change_batch must return a whole batch: use step.with_inputs(x).")
        return batch if changed is None or step._is_stand_in else changed

    def _offsets_for(self, step: TrainingStep, gradients: Callable[[bool], Gradients]) -> Mapping[nn.Parameter, Tensor]:
        step._take_gradients = gradients
        offsets = step._call(self.perturb_weights)
        step._take_gradients = None
        if offsets is None:
            return {}
        shapes = {parameter: parameter.shape for parameter in step.pl_module.parameters()}
        if not isinstance(offsets, Mapping) or any(
            shapes.get(p) != getattr(v, "shape", ()) for p, v in offsets.items()
        ):
            raise TypeError(
                f"{type(self).__name__}.perturb_weights must return a dict from the module's parameters, not their "
                "names or copies, to tensors of their shapes."
            )
        return {parameter: offset.detach() for parameter, offset in offsets.items()}

    def _term_for(self, step: TrainingStep) -> Tensor | None:
        if (term := step._call(self.loss_term)) is None:
            return None
        if not is_ours(self.loss_term):  # ours are constant while all that they train is frozen
            term = checked_term(term, f"{type(self).__name__}.loss_term")
        self._log(step.pl_module, loss=term)
        return 0 * term if step._is_stand_in else term

    def _see_batch(self, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """Gets the batch that the module's step is about to get."""

    def _see_loss(self, step: TrainingStep, loss: Tensor) -> None:
        """Gets the module's own loss, detached and unweighted."""
        self._has_seen_loss = self._needs_loss(step.pl_module)

    def _needs_loss(self, pl_module: LightningModule) -> bool:
        return self._overrides(*_LOSS_HOOKS)

    def _on_real_step(self, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if not pl_module.automatic_optimization and self._needs_loss(pl_module):
            is_still_perturbed = self._overrides("perturb_weights") and restore_weights(pl_module)
            if is_still_perturbed or not self._has_seen_loss:
                what = "term" if self._overrides("loss_term") else "part of the backward pass"
                raise ValueError(
                    f"The optimiser stepped without {type(self).__name__}'s {what}. Under manual optimisation it is "
                    "added in self.manual_backward(loss), so call that instead of loss.backward()."
                )
        self.optimizer_steps += 1
        if is_ours(self.after_optimizer_step):
            self.after_optimizer_step(pl_module, optimizer)
        else:
            with seeded(self.after_optimizer_step, pl_module, self.optimizer_steps):
                self.after_optimizer_step(pl_module, optimizer)
            for other in training_callbacks(pl_module.trainer):
                other._absorb_changes()
        if self._overrides("after_optimizer_step"):
            self._has_unshared_changes = True
            if self is (acting := _acting_after_steps(pl_module.trainer))[-1]:
                for callback in acting:
                    callback._finish_step(pl_module)

    def _finish_step(self, pl_module: LightningModule) -> None:
        """Runs once all callbacks have acted on an optimiser's step."""
        share_changes(pl_module)

    def _tensors_to_share(self, pl_module: LightningModule) -> list[Tensor]:
        """What it may have changed outside the optimiser, in the same order on every rank."""
        if is_ours(self.after_optimizer_step):
            return []
        return trained_parameters(pl_module, parameters_of(pl_module.trainer.optimizers))

    def _absorb_changes(self) -> None:
        """A user's callback may have changed weights of which this one keeps a copy."""

    def _log(self, pl_module: LightningModule, **values: Tensor | float) -> None:
        for name, value in values.items():
            if not isinstance(value, Tensor):  # Lightning would copy it to the device, and wait for that
                dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
                value = torch.full((), value, dtype=dtype, device=pl_module.device)
            pl_module.log(self._log_key(name), value, batch_size=1)  # values of single steps are not weighted

    def _log_key(self, name: str) -> str:
        return f"train/{self.name or re.sub(r'(?<=[a-z0-9])(?=[A-Z])', '_', type(self).__name__).lower()}/{name}"

    def _detach(self, pl_module: LightningModule) -> None:
        restore_step(pl_module)
        self._follower = None
        if self._step_watcher is not None:
            self._step_watcher.close()
            self._step_watcher = None


# Each of them does no harm if it runs twice.
_LIGHTNING_HOOKS = ["setup", "state_dict", "load_state_dict", *(n for n in vars(TrainingCallback) if n[:3] == "on_")]


def training_callbacks(trainer: Trainer) -> list[TrainingCallback]:
    """By name, so that the order of the Trainer's callbacks cannot change what happens to the weights."""
    found = [callback for callback in callbacks_of(trainer) if isinstance(callback, TrainingCallback)]
    return sorted(found, key=lambda callback: (not callback._acts_first, callback.state_key))


def share_changes(pl_module: LightningModule, *decisions: Tensor) -> None:
    """If callbacks have changed anything, give every rank the first rank's values, and its `decisions` with them."""
    trainer = pl_module.trainer
    if trainer.world_size == 1:
        return
    callbacks = _acting_after_steps(trainer)
    if any(callback._has_unshared_changes for callback in callbacks):
        tensors: list[Tensor] = []
        for callback in callbacks:
            callback._has_unshared_changes = False
            tensors += [] if ranks_train_apart(trainer) else callback._tensors_to_share(pl_module)
        make_equal([*tensors, *decisions])


def _acting_after_steps(trainer: Trainer) -> list[TrainingCallback]:
    return [callback for callback in training_callbacks(trainer) if callback._overrides("after_optimizer_step")]


def checked_term(term: Any, source: str) -> Tensor:
    term = torch.zeros((), device="cpu") if isinstance(term, int | float) and term == 0 else term
    if not isinstance(term, Tensor) or term.numel() != 1:
        got = f"the shape {tuple(term.shape)}" if isinstance(term, Tensor) else repr(term)
        raise ValueError(f"{source} must return a tensor of one number, such as a mean; got {got}.")
    if not term.requires_grad and term != 0:  # a plain 0 says that there is nothing to penalise
        raise ValueError(f"{source} returned a value with no gradient, which trains nothing. Is it detached?")
    return term.reshape(())


def parameters_of(optimizers: Iterable[Optimizer]) -> set[nn.Parameter]:
    return {parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]}


def _step_watchers(trainer: Trainer) -> list[OptimizerSteps]:
    return [other._step_watcher for other in training_callbacks(trainer) if other._step_watcher is not None]


class _UsersState(dict[str, Any]):
    """What a subclass saved, without the keys of the base, which has loaded those."""


def _after_base(base: Callable[..., Any], override: Callable[..., Any]) -> Callable[..., Any]:
    """Lightning's own hooks do nothing, so people override them without calling `super()`."""

    @functools.wraps(override)
    def hook(*args: Any, **kwargs: Any) -> Any:
        state = base(*args, **kwargs)
        if base is TrainingCallback.load_state_dict:
            callback, saved = *args, *kwargs.values()
            ours = TrainingCallback.state_dict(callback)
            return override(callback, _UsersState({key: value for key, value in saved.items() if key not in ours}))
        result = override(*args, **kwargs)
        if state is None:
            return result
        if clashes := [key for key in state if result.get(key, state[key]) != state[key]]:
            raise ValueError(f"TrainingCallback keeps its own state under {clashes}. Use other keys in state_dict.")
        return {**state, **result}

    return hook
