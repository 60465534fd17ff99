"""One wrapper around `training_step`, through which all callbacks change the batch, the loss or the weights.

It is on the module only while a batch runs, so it is never pickled, copied into an averaged model or left behind.
Inside the step, accumulation, precision, gradient scaling and DDP treat an added term like the user's own loss.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_robust.callbacks._hooks.copies import copied_batch, copied_buffers, copied_weights
from lightning_robust.callbacks._hooks.training_step import Gradients, TrainingStep
from lightning_robust.core.discovery.batch_view import BatchView
from lightning_robust.core.discovery.silence import Silencer, files_left_alone
from lightning_robust.core.random_state import forked_random_state
from lightning_robust.core.shadowing import do_nothing, put_back, shadowed
from lightning_robust.core.slabs import release_free_memory

if TYPE_CHECKING:
    from lightning_robust.callbacks._training import TrainingCallback

_Steps = list[tuple["TrainingCallback", TrainingStep]]


def join_step(module: LightningModule, batch_idx: int, callback: "TrainingCallback") -> None:
    if not isinstance(vars(module).get("training_step"), _WrappedStep):
        vars(module)["training_step"] = _WrappedStep(module, batch_idx)
    vars(module)["training_step"].callbacks[callback.state_key] = callback


def restore_step(module: LightningModule) -> None:
    """Take the wrapper off, if it is on."""
    if isinstance(wrapper := vars(module).get("training_step"), _WrappedStep):
        wrapper.restore_weights()
        put_back(module, "training_step", wrapper.previous)


def restore_weights(module: LightningModule) -> bool:
    """Returns whether any were perturbed."""
    return isinstance(wrapper := vars(module).get("training_step"), _WrappedStep) and wrapper.restore_weights()


class _GradientsTaken(BaseException):
    """Ends a run of the step at its loss. Not an Exception, so that user code lets it through."""


class _WrappedStep:
    def __init__(self, module: LightningModule, batch_idx: int) -> None:
        self.callbacks: dict[str, TrainingCallback] = {}
        self._module, self._batch_idx = module, batch_idx
        self._unperturbed: dict[nn.Parameter, Tensor] = {}
        self._dependents: set[str] = set()  # the callbacks that need the step to have one loss
        self._has_loss = False
        self.previous = vars(module).get("training_step")  # torch.compile keeps its step on the instance
        self.own_step = module.training_step
        # Lightning reads the signature to decide on batch_idx, and looks through only one layer of wrapping.
        self.__wrapped__ = inspect.unwrap(self.own_step)

    def __call__(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        # By name, so that the order of the Trainer's callbacks cannot change the result.
        callbacks = [self.callbacks[name] for name in sorted(self.callbacks)]
        steps = [(callback, callback._begin_step(self._module, batch, self._batch_idx)) for callback in callbacks]
        for callback, step in steps:
            batch = callback._batch_for(step, batch)
        for _, step in steps:
            if batch is not step.batch:  # the step's scores will not be those of the clean inputs
                step._tap = None
        run = partial(self._run, steps, args, kwargs)
        self._perturb_weights(steps, partial(self._gradients, steps, run, batch))
        for callback in callbacks:
            callback._see_batch(self._module, batch, self._batch_idx)
        self._has_loss = False
        release_free_memory()
        output = run(batch, partial(self._real_loss, steps))
        if not self._has_loss:  # and so no backward pass
            self.restore_weights()
        return output

    @torch.no_grad()
    def restore_weights(self) -> bool:
        unperturbed, self._unperturbed = self._unperturbed, {}
        for parameter, value in unperturbed.items():
            parameter.copy_(value)  # subtracting the offset would round
        return bool(unperturbed)

    def _run(
        self, steps: _Steps, args: tuple[Any, ...], kwargs: dict[str, Any], batch: Any, change: Callable[[Tensor], Any]
    ) -> Any:
        """The module's step, with `change` applied to its loss."""
        with ExitStack() as stack:
            for _, step in steps:
                if step._tap is not None:
                    stack.enter_context(step._tap.listening(self._module))
            if not self._module.automatic_optimization:
                backward = self._module.manual_backward
                with shadowed(self._module, "manual_backward", lambda loss, *a, **k: backward(change(loss), *a, **k)):
                    return self.own_step(batch, *args, **kwargs)
            output = self.own_step(batch, *args, **kwargs)
        if isinstance(output, Mapping) and output.get("loss") is not None:
            return {**output, "loss": change(output["loss"])}
        return change(output) if isinstance(output, Tensor) else output

    def _real_loss(self, steps: _Steps, loss: Tensor) -> Tensor:
        if self._has_loss and self._dependents:
            raise ValueError(
                f"training_step calls manual_backward more than once, so {', '.join(sorted(self._dependents))} cannot "
                "tell which loss to work on. Sum the losses into one call, or use automatic optimisation."
            )
        self._has_loss = True
        for callback, step in steps:
            callback._see_loss(step, loss.detach())
        return self._whole_loss(steps, loss)

    def _whole_loss(self, steps: _Steps, loss: Tensor) -> Tensor:
        for _, step in steps:
            step._own_scores = None if step._tap is None else step._tap.logits_behind(loss)
            if step._task_weight != 1:
                loss = step._task_weight * loss
        for callback, step in steps:
            if (term := callback._term_for(step)) is not None:
                self._dependents.add(callback.state_key)
                loss = loss + term
        return loss

    def _perturb_weights(self, steps: _Steps, gradients: Callable[[bool], Gradients]) -> None:
        # All offsets are found before any is added, so that each callback sees the true weights.
        found = [(callback, callback._offsets_for(step, gradients)) for callback, step in steps]
        for callback, offsets in found:
            for parameter, offset in offsets.items():
                self._dependents.add(callback.state_key)
                self._unperturbed.setdefault(parameter, parameter.detach().clone())
                parameter.detach().add_(offset)
        if self._unperturbed:
            torch.clear_autocast_cache()  # it may hold casts of the true weights

    def _gradients(self, steps: _Steps, run: Callable[..., Any], batch: Any, scaled: bool) -> Gradients:
        module, gradients = self._module, {}
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        scaler = getattr(module.trainer.precision_plugin, "scaler", None) if scaled else None

        def differentiate(loss: Tensor) -> None:
            loss = self._whole_loss(steps, loss)
            found = torch.autograd.grad(loss if scaler is None else scaler.scale(loss), trained, allow_unused=True)
            gradients.update({p: gradient for p, gradient in zip(trained, found, strict=True) if gradient is not None})
            raise _GradientsTaken

        silencer = Silencer(module, [self.own_step])
        labels = [step._found.labels.values for _, step in steps if isinstance(step._found, BatchView)]
        with ExitStack() as stack:
            for callback, _ in steps:  # Lightning has bound these to the module's own, which are not silenced
                stack.enter_context(shadowed(callback, "log", do_nothing))
                stack.enter_context(shadowed(callback, "log_dict", do_nothing))
            stack.enter_context(forked_random_state({module.device}, silencer.generators))
            stack.enter_context(silencer.silenced(on_metric=do_nothing))
            stack.enter_context(files_left_alone(lambda: True))
            stack.enter_context(copied_buffers(module))
            stack.enter_context(copied_weights(module))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(suppress(_GradientsTaken))
            run(copied_batch(batch, labels), differentiate)
        return gradients
