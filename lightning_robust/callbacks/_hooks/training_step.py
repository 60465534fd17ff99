"""One training step as one callback sees it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_robust.callbacks._hooks.copies import copied_buffers
from lightning_robust.core.discovery.batch_inputs import BatchInputs
from lightning_robust.core.discovery.batch_view import BatchView
from lightning_robust.core.discovery.follower import StepFollower
from lightning_robust.core.discovery.replay.score_tap import ScoreTap
from lightning_robust.core.errors import is_ours
from lightning_robust.core.guard import protected_parameters, seed_global_generators
from lightning_robust.core.host_copies import cloned
from lightning_robust.core.logits import Model, find_logits, with_batch_axis
from lightning_robust.core.random_state import RandomState, forked_random_state
from lightning_robust.core.threat.noise import derive_seed

Gradients = dict[nn.Parameter, Tensor]


class TrainingStep:
    """What the hooks of a `TrainingCallback` get. Each callback has a new one for each step.

    Attributes:
        pl_module: The LightningModule.
        batch: The batch as the data loader gave it, whatever other callbacks do.
        batch_idx: Its index in the epoch.
        prepared: What `prepare_step` returned.
    """

    def __init__(
        self,
        callback: object,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        follower: StepFollower | None,
        copies_samples: bool = True,
    ) -> None:
        self.pl_module, self.batch, self.batch_idx = pl_module, batch, batch_idx
        self.prepared: Any = None
        self._callback, self._follower = callback, follower
        self._task_weight = 1.0
        self._take_gradients: Callable[[bool], Gradients] | None = None
        self._tap: ScoreTap | None = None
        self._own_scores: Tensor | None = None
        self._draws_of_step: RandomState | None = None
        self._found: BatchView | Exception | None = None
        self._inputs: BatchInputs | None = None  # of a step that shows no prediction
        self._is_skipped = self._is_stand_in = False
        if follower is None:
            return
        try:  # now, since the module's step may draw random numbers or change its batch in place
            self._found = follower.follow(batch, batch_idx)
        except (TypeError, ValueError) as error:  # a callback that reads only weights serves any step
            self._found = error
            with suppress(TypeError, ValueError):
                self._inputs = BatchInputs.of(batch, follower.reader)
                self._samples = [self._inputs.stacked().clone()]
            return
        self._rows, self._is_stand_in = self._view.rows_to_run()
        self._is_skipped = not self._view.count(self._rows)
        if copies_samples:
            with self._selected() as samples:
                self._samples = list(map(cloned, samples))  # the batch may belong to an in-memory data set

    @property
    def model(self) -> Model:
        """From inputs like `x` to scores, as the module's step computes them, with any normalisation that it does."""
        self._view.require(classes=False)
        return self._view.model

    @property
    def x(self) -> Tensor:
        """A copy of the clean inputs, without the samples whose label the step ignores. A list comes padded."""
        return self._sample(0) if self._inputs is None else self._samples[0]

    @property
    def y(self) -> Tensor:
        """Their labels, masks or real targets, as the step's loss gets them."""
        return self._sample(1)

    def with_inputs(self, x: Tensor) -> Any:
        """A new batch, with these inputs in the place of `step.x`."""
        if not isinstance(x, Tensor) or x.shape != self.x.shape:
            got = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(f"with_inputs takes a tensor of the shape of step.x, {tuple(self.x.shape)}; got {got}.")
        if self._inputs is not None:
            return self._inputs.replaced(self.batch, x)
        assert self._follower is not None
        return self._follower.with_inputs(self.batch, self._view.inputs_with(self._rows, x))

    def outputs(self, x: Tensor) -> Any:
        """`model(x)`, with gradients, in a pass that leaves batch norm's running statistics as they are."""
        with copied_buffers(self.pl_module):
            return self.model(x)

    def gradients(self) -> Gradients:
        """For `perturb_weights`: each parameter's gradient of the whole loss, with all callbacks' batch and terms.

        It runs the step once more, and leaves no trace in `.grad`, buffers, logs or the random state. Under DDP the
        gradients are those of this rank's batch.
        """
        return self._gradients(scaled=False)

    def _gradients(self, scaled: bool) -> Gradients:
        """With `scaled`, times the factor of any gradient scaler, without which float16 loses small gradients."""
        if self._take_gradients is None:
            raise ValueError("step.gradients() works only in perturb_weights, when the batch and the terms are known.")
        with forked_random_state({self.pl_module.device}), protected_parameters(self.pl_module, freeze=False):
            if self._draws_of_step is not None:  # so that dropout draws what it will in the real step
                self._draws_of_step.restore()
            return self._take_gradients(scaled)

    def _clean_outputs(self, may_listen: bool) -> Callable[[], Tensor]:
        """Call it before the module's step. In `loss_term`, the result gives the scores of `x`, with gradients.

        They are the step's own where it has them, and otherwise come from a pass that leaves the buffers alone.
        """
        view, own_pass = self._view, self._outputs_in_batch(self.x)
        self._tap = ScoreTap(view.scores, len(view.inputs)) if may_listen and view.scores is not None else None

        def outputs() -> Tensor:
            if self._own_scores is not None:
                return self._own_scores[self._rows]
            with copied_buffers(self.pl_module):
                return own_pass()

        return outputs

    def _outputs_in_batch(self, x: Tensor) -> Callable[[], Tensor]:
        """The same for a pass on inputs in the place of `x`. As in the step, batch norm also gets ignored samples."""
        view, rows = self._view, self._rows
        if view.count(rows) == len(view.inputs) or view.needs_whole_batch or view.picks_rows:
            return lambda: with_batch_axis(find_logits(view.model(x.clone())), len(x))
        with view.samples(slice(None), self._callback) as (inputs, _):
            inputs = inputs.clone()
        inputs[rows] = x

        def outputs() -> Tensor:
            with view.samples(slice(None), self._callback):
                return find_logits(view.model(inputs.clone()))[rows]

        return outputs

    @property
    def _view(self) -> BatchView:
        if isinstance(self._found, Exception):
            if self._inputs is not None and self._inputs.is_list:
                raise ValueError(
                    f"{type(self._callback).__name__} needs scores and labels as one tensor each. {self._found}"
                )
            raise self._found
        assert self._found is not None
        return self._found

    def _sample(self, index: int) -> Tensor:
        self._view.require(classes=False, prediction=False)
        return self._samples[index]

    def _selected(self) -> AbstractContextManager[Any]:
        """Inside, `model` knows which rows of the batch `x` stands for."""
        return self._found.samples(self._rows, self._callback) if isinstance(self._found, BatchView) else nullcontext()

    def _call(self, hook: Callable[["TrainingStep"], Any]) -> Any:
        if self._is_skipped:
            return None
        with self._selected():
            return hook(self) if is_ours(hook) else self._call_users(hook)

    def _call_users(self, hook: Callable[["TrainingStep"], Any]) -> Any:
        module = self.pl_module
        with (
            seeded(hook, module, module.current_epoch, self.batch_idx, module.global_rank) as outside,
            protected_parameters(module, freeze=False),  # sets aside the gradients that are being accumulated
        ):
            self._draws_of_step = self._draws_of_step or outside
            result = hook(self)
            if any(parameter.grad is not None for parameter in module.parameters()):
                raise ValueError(
                    f"{hook.__qualname__} calls backward(), which adds to the gradients that the optimiser gets. "
                    "Use torch.autograd.grad, or return a term from loss_term."
                )
        return result


@contextmanager
def seeded(hook: Any, pl_module: LightningModule, *position: int) -> Iterator[RandomState]:
    """Draws that a resumed run repeats, and that leave those of the module alone. Yields the state outside."""
    outside = RandomState({pl_module.device})
    name = f"{hook.__self__.state_key}.{hook.__name__}"
    seed_global_generators(derive_seed(*name.encode(), *position), pl_module.device)
    try:
        yield outside
    finally:
        outside.restore()
