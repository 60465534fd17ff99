"""From a module and its batches to the function that its step computes."""

import copy
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.core.discovery.batch_inputs import lists_samples
from lightning_robust.core.discovery.batch_items import take_rows
from lightning_robust.core.discovery.batch_reader import BatchReader, check_batch, item_at
from lightning_robust.core.discovery.batch_view import BatchView
from lightning_robust.core.discovery.choice.chooser import Chooser
from lightning_robust.core.discovery.choice.rival_uses import measures_plain_forward
from lightning_robust.core.discovery.choice.step_labels import (
    Labels,
    computed_labels,
    usual_label_path,
    with_classes_of_sequences,
    without_ignored,
)
from lightning_robust.core.discovery.choice.task_reader import TaskReader
from lightning_robust.core.discovery.model import find_model, submodule_at
from lightning_robust.core.discovery.module_calls import on_fewer_rows
from lightning_robust.core.discovery.replay.checks import check_replay
from lightning_robust.core.discovery.replay.step_model import Replay, StepModel
from lightning_robust.core.discovery.replay.step_plan import Findings, StepPlan
from lightning_robust.core.discovery.silence import Silencer, is_lightning_module
from lightning_robust.core.discovery.step_runner import CannotFollowError, Step, StepRunner
from lightning_robust.core.discovery.watch.start_hooks import attributes_from_start_hooks
from lightning_robust.core.discovery.watch.step_watch import Watch
from lightning_robust.core.discovery.watch.survey import Survey, surveying
from lightning_robust.core.guard import guard_without_copies
from lightning_robust.core.host_copies import true_rows
from lightning_robust.core.lockstep import lockstep
from lightning_robust.core.logits import Model
from lightning_robust.core.precision import without_tf32
from lightning_robust.core.random_state import RandomState, forked_random_state
from lightning_robust.core.sharding import is_sharded
from lightning_robust.core.step_task import TORCH_IGNORE_INDEX

_STEPS = {
    "validation_step": ("validation_step", "test_step", "training_step"),
    "test_step": ("test_step", "validation_step", "training_step"),
    "training_step": ("training_step",),
}
_QUICK_LOOK = 2


def skip_step(*args: Any, **kwargs: Any) -> None:
    """Stands in for a step that Lightning needs and the module lacks."""


def own_step(module: nn.Module, name: str) -> Step | None:
    step = getattr(module, name)
    step = getattr(step, "own_step", step)  # behind the wrapper of the training callbacks
    return None if step is skip_step or getattr(step, "__qualname__", "") == f"LightningModule.{name}" else step


def _copy_of(batch: Any, inputs: Tensor) -> Any:
    return take_rows(batch, len(inputs), slice(None))


class StepFollower:
    """Serves one data loader for one epoch. It watches the first batch, and later ones only as far as it has to.

    Args:
        module: A LightningModule. Any other model has no step, and is taken as it is.
        step: The name of the step. In evaluation, another one serves if the module lacks it or it runs no network.
        reader: Finds the inputs, and the labels where the step shows none.
        model: The dotted path of the classifier. If the step does not lead to it, it is called on the inputs alone.
        may_give_up: Call the model on the inputs alone, rather than raise, if the step cannot be followed.
    """

    def __init__(
        self, module: Model, step: str, reader: BatchReader, model: str | None = None, *, may_give_up: bool = False
    ) -> None:
        self._module, self.reader, self._path = module, reader, model
        self._is_training, self._may_give_up = step == "training_step", may_give_up or model is not None
        self._plan: StepPlan | None = None
        self._findings: dict[Any, Findings] = {}
        self._model: StepModel | None = None
        self._random_state: RandomState | None = None
        self._of_pairs: StepFollower | None = None
        self._takes_pairs = False
        self._kind, self._survey_is_due = step, not self._is_training and model is None
        self._survey: Survey | None = None
        self._runners: list[StepRunner] = []
        if isinstance(module, nn.Module) and is_lightning_module(module):
            self._named = None if model is None else submodule_at(module, model, "model")
            steps = {name: own for name in _STEPS[step] if (own := own_step(module, name)) is not None}
            self._silencer, self._chooser = (
                Silencer(module, steps.values()),
                Chooser(module, self._named, self._is_training),
            )
            self._runners = [StepRunner(module, *entry, self._silencer, self._is_training) for entry in steps.items()]
            self._tasks = TaskReader(any(hasattr(metric, "num_labels") for metric in self._silencer.metrics))

    def survey_real_step(self, batch: Any, until: ExitStack) -> Any:
        """In evaluation, call this before the Trainer runs the step on a batch.

        If it returns a copy of the batch, follow that after the step has run and `until` is closed.
        """
        is_due, self._survey_is_due = self._survey_is_due, False
        if not is_due or not self._runners or self._runners[0].kind != self._kind:
            return None
        self._refuse_listed_samples(batch)
        inputs, is_settled = self.reader.inputs(batch), self._is_settled_on(batch)
        if not inputs.ndim:
            return None
        self._survey = until.enter_context(
            surveying(self._runners[0], inputs, self.reader.input_path(batch), is_settled)
        )
        return _copy_of(batch, inputs)

    def follow(self, batch: Any, *indices: int) -> BatchView:
        """`indices` are `batch_idx`, and `dataloader_idx` if there are several loaders."""
        if self._of_pairs is not None:
            return self._of_pairs.follow(self.reader.read(batch), *indices)
        inputs, plan = self.reader.inputs(batch), self._plan
        if plan is None:
            self._refuse_listed_samples(batch)
        if plan is not None and plan.findings.is_direct and plan.label_path is not None and not plan.may_vary:
            return self._view(plan, batch, indices)
        if not self._runners or not inputs.ndim or not len(inputs):
            return self._direct_view(batch)
        try:
            with lockstep(self._module), guard_without_copies(self._module, inputs):
                self._random_state = RandomState({inputs.device}, self._silencer.generators)
                # Passes on different numbers of rows are compared, which TF32 would round apart.
                with forked_random_state((), self._silencer.generators), without_tf32():
                    return self._follow(batch, indices)
        except CannotFollowError as reason:
            if reason.__cause__ is not None and plan is not None:  # it ran on earlier batches, so the error is its own
                raise reason.__cause__ from None
            if reason.__cause__ is not None and not (self._is_training or self._takes_pairs):
                with suppress(TypeError, ValueError):
                    return self._follow_pairs(batch, indices)
            if not self._may_give_up:
                raise ValueError(
                    f"Cannot follow {self._runners[0].name}: it {reason}. Compute it with torch, from the batch's "
                    'inputs to a loss or a metric. Or name with model="dotted.path" a submodule that takes those '
                    'inputs as they are ("" is the module itself), and give the attack an InputSpace if they arrive '
                    "normalised."
                ) from reason.__cause__
        self._runners, self._plan = [], None
        return self._direct_view(batch)

    def with_inputs(self, batch: Any, inputs: Tensor) -> Any:
        """A new batch, with these in the place of its view's `inputs`."""
        return self.reader.with_inputs(batch, inputs)

    def _refuse_listed_samples(self, batch: Any) -> None:
        if lists_samples(batch, self.reader.input_path(batch)):
            raise ValueError(
                "The batch's inputs are a list with a tensor for each sample, as a detector's are. AdversarialTraining "
                "and FastAdversarialTraining take those, and climb the step's own loss if they get no task= or model=. "
                "For anything else, stack the samples into one tensor."
            )

    def _follow_pairs(self, batch: Any, indices: tuple[int, ...]) -> BatchView:
        """A step that failed on this batch may have been written for another loader, which gives (inputs, labels)."""
        follower = copy.copy(self)
        follower.reader, follower._may_give_up, follower._takes_pairs = BatchReader(), False, True
        view = follower.follow(self.reader.read(batch), *indices)
        self._of_pairs = follower
        return view

    def _follow(self, batch: Any, indices: tuple[int, ...]) -> BatchView:
        inputs = self.reader.inputs(batch)
        if self._plan is not None and (plan := self._known_plan(self._plan, batch, indices)) is not None:
            return self._adopt(plan, batch, indices)
        while self._runners:
            if self._needs_no_following(batch, indices):
                self._runners = []
                break
            watch, plan = self._watch(batch, indices)
            if plan is not None:
                return self._adopt(plan, batch, indices)
            if self._plan is not None:  # the step skips this batch
                nobody = inputs.new_zeros(len(inputs), dtype=torch.bool)
                return BatchView(self._model or self._direct_model(), inputs, Labels(nobody.long(), nobody))
            if self._is_training and not watch.ran_a_network:
                break
            self._runners.pop(0)
        return self._direct_view(batch)

    def _needs_no_following(self, batch: Any, indices: tuple[int, ...]) -> bool:
        """Looks at the whole of an evaluation step. One that runs an attack of its own could not be run again."""
        survey, self._survey, runner = self._survey, None, self._runners[0]
        if self._survey_is_due and self._plan is None and runner.kind != "training_step":
            survey = self._survey_silently(batch, indices)
        if survey is None:
            return False
        label_path = usual_label_path(self.reader, batch)
        self._chooser.learn_from(survey, label_path)
        return survey.takes_gradients and measures_plain_forward(survey, runner.module, label_path)

    def _survey_silently(self, batch: Any, indices: tuple[int, ...]) -> Survey:
        runner, inputs, input_path = self._runners[0], self.reader.inputs(batch), self.reader.input_path(batch)
        survey = Survey(runner, len(inputs), self._is_settled_on(batch))
        with forked_random_state({inputs.device}, self._silencer.generators):
            survey.run_step(_copy_of(batch, inputs), input_path, indices)
            if isinstance(survey.error, AttributeError) and (
                lacking := attributes_from_start_hooks(runner, batch, input_path, len(inputs))
            ):
                self._silencer.lent_attributes |= lacking
                return self._survey_silently(batch, indices)
        return survey

    def _is_settled_on(self, batch: Any) -> Callable[[Watch], bool]:
        return partial(self._chooser.is_settled, label_path=usual_label_path(self.reader, batch))

    def _known_plan(self, latest: StepPlan, batch: Any, indices: tuple[int, ...]) -> StepPlan | None:
        """A run in which the networks get two samples shows the labels, and whether the step takes a known path."""
        if latest.prediction.use is None:
            return latest
        inputs = self.reader.inputs(batch)
        if len(inputs) > _QUICK_LOOK and not is_sharded(self._module):
            places = torch.arange(len(inputs), device=inputs.device) % _QUICK_LOOK
            with suppress(CannotFollowError), on_fewer_rows(latest.networks, len(inputs), slice(_QUICK_LOOK), places):
                _, plan = self._watch(batch, indices)
                if plan is not None and plan.path in self._findings:
                    return plan
        return None

    def _watch(self, batch: Any, indices: tuple[int, ...]) -> tuple[Watch, StepPlan | None]:
        inputs, label_path, runner = self.reader.inputs(batch), usual_label_path(self.reader, batch), self._runners[0]

        def is_enough(watch: Watch) -> bool:
            is_as_far_as_before = self._plan is not None and len(watch.uses) == self._plan.uses_seen
            return is_as_far_as_before or self._chooser.is_settled(watch, label_path)

        watch = Watch(runner, self._named, len(inputs), is_enough)
        with forked_random_state({inputs.device}, self._silencer.generators):
            watch.run_step(_copy_of(batch, inputs), self.reader.input_path(batch), indices)
        if (prediction := self._chooser.choose(watch, label_path)) is None:
            return watch, None
        if runner.kind == "training_step" and not self._is_training and watch.step_draws:
            raise CannotFollowError("draws random numbers, and the module has no validation_step to follow")
        return watch, StepPlan(runner, watch, prediction, self.reader, batch)

    def _adopt(self, plan: StepPlan, batch: Any, indices: tuple[int, ...]) -> BatchView:
        known, inputs = self._findings.get(plan.path), self.reader.inputs(batch)
        plan.findings = known or plan.compare_with(self._default_model(), self._named is not None, inputs)
        view = self._view(plan, batch, indices)
        if known is None and isinstance(view.model, StepModel):
            if not view.count(view.labelled_rows()):
                return view
            check_replay(plan, view.model, self._is_training)
            view = self._view(plan, batch, indices)
        plan.release()
        self._plan, self._findings[plan.path] = plan, plan.findings
        return view

    def _view(self, plan: StepPlan, batch: Any, indices: tuple[int, ...]) -> BatchView:
        if not plan.findings.is_direct:  # the real step may change its batch in place
            batch = _copy_of(batch, self.reader.inputs(batch))
        inputs, use = self.reader.inputs(batch), plan.prediction.use
        if plan.label_path is None:
            labels = computed_labels(plan.prediction, len(inputs), self._tasks.is_multi_label)
        else:
            ignore_index = TORCH_IGNORE_INDEX if use is None else use.ignore_index
            labels = without_ignored(item_at(batch, plan.label_path), ignore_index)
        check_batch(inputs, labels.values)
        labels = with_classes_of_sequences(labels, use)
        task = self._tasks.read(plan.runner.name, plan.prediction, labels.values, self._is_training)
        of_step = plan.refusal_of_prediction(), plan.scores_of(self._named), task, plan.runner.name
        if plan.findings.is_direct:
            return BatchView(self._direct_model(), inputs, labels, False, False, *of_step)
        everyone = torch.arange(len(inputs), device=inputs.device)
        labelled = everyone if labels.labelled is None else true_rows(labels.labelled).to(inputs.device)
        spare_rows = labelled if len(labelled) else everyone
        random_state = self._random_state if plan.draws and self._is_training else None
        replay = Replay(plan, batch, self.reader.input_path(batch), inputs, indices, spare_rows, random_state)
        if self._model is None:
            self._model = StepModel(replay, self._default_model())
        self._model.replay = replay
        needs_whole_batch = plan.findings.needs_whole_batch or random_state is not None
        return BatchView(self._model, inputs, labels, plan.needs_rows, needs_whole_batch, *of_step)

    def _direct_view(self, batch: Any) -> BatchView:
        inputs, labels = self.reader.read(batch)
        check_batch(inputs, labels)
        try:
            return BatchView(self._direct_model(), inputs, Labels(labels))
        except ValueError as error:
            if self._path is not None:
                raise
            return BatchView(self._module, inputs, Labels(labels), no_prediction=str(error))

    def _direct_model(self) -> Model:
        return find_model(self._module, self._path)

    def _default_model(self) -> nn.Module | None:
        try:
            model = self._direct_model()
        except ValueError:
            if self._path is not None:
                raise
            return None
        return model if isinstance(model, nn.Module) else None
