"""From a module and its batches to the function that its step computes."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust._batches import BatchReader, Path, check_batch, item_at
from lightning_robust._discovery import Model, find_model, submodule_at
from lightning_robust._guard import evaluation_guard
from lightning_robust._lockstep import lockstep
from lightning_robust._logits import find_logits, with_batch_axis
from lightning_robust._sharding import is_sharded
from lightning_robust.core.discovery.batch_items import is_per_sample, items_of, take_rows
from lightning_robust.core.discovery.batch_view import BatchView
from lightning_robust.core.discovery.dataflow import MIXED
from lightning_robust.core.discovery.prediction import Chooser, Prediction
from lightning_robust.core.discovery.replay_checks import (
    Findings,
    ReplayChecks,
    feeds_like_the_step,
    gives_the_scores,
)
from lightning_robust.core.discovery.silence import Silencer, is_lightning_module
from lightning_robust.core.discovery.step_labels import (
    TORCH_IGNORE_INDEX,
    Labels,
    computed_labels,
    label_path_of,
    usual_label_path,
    without_ignored,
)
from lightning_robust.core.discovery.step_model import Replay, StepModel
from lightning_robust.core.discovery.step_runner import CannotFollowError, Point, Step, StepRunner
from lightning_robust.core.discovery.watch import ModuleCall, Sites, Watch
from lightning_robust.core.probe.output_items import has_unnamed_items
from lightning_robust.core.random_state import RandomState, forked_random_state

_STEPS = {
    "validation_step": ("validation_step", "test_step", "training_step"),
    "test_step": ("test_step", "validation_step", "training_step"),
    "training_step": ("training_step",),
}
_QUICK_LOOK = 2


def skip_step(*args: Any, **kwargs: Any) -> None:
    """Stands in for a step that Lightning needs and the module lacks."""


@dataclass
class _Plan:
    """What the latest watched run showed."""

    runner: StepRunner
    prediction: Prediction
    sites: Sites
    label_path: Path | None
    first_network: ModuleCall | None
    uses_seen: int
    draws: bool
    is_random: bool
    needs_rows: bool
    findings: Findings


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
        self.module, self._reader, self._path = module, reader, model
        self._is_training, self._may_give_up = step == "training_step", may_give_up or model is not None
        self._plan: _Plan | None = None
        self._findings: dict[Point, Findings] = {}
        self._model: StepModel | None = None
        self._random_state: RandomState | None = None
        self._runners: list[tuple[str, StepRunner]] = []
        if not (isinstance(module, nn.Module) and is_lightning_module(module)):
            return
        self._named = None if model is None else submodule_at(module, model, "model")
        steps = {name: own for name in _STEPS[step] if (own := own_step(module, name)) is not None}
        silencer, self._chooser = Silencer(module, steps.values()), Chooser(module, self._named)
        self._runners = [(name, StepRunner(module, own, silencer, self._is_training)) for name, own in steps.items()]

    def follow(self, batch: Any, *indices: int) -> BatchView:
        """`indices` are `batch_idx`, and `dataloader_idx` if there are several loaders."""
        inputs, plan = self._reader.inputs(batch), self._plan
        if plan is not None and plan.findings.is_direct and plan.label_path is not None:
            return self._view(plan, batch, indices, None)
        if not self._runners or not inputs.ndim or not len(inputs):
            return self._direct_view(batch)
        try:
            generators = self._runners[0][1].silencer.generators
            with lockstep(self.module), evaluation_guard(self.module, inputs), forked_random_state((), generators):
                self._random_state = RandomState({inputs.device}, generators)
                return self._follow(batch, indices)
        except CannotFollowError as reason:
            if not self._may_give_up:
                raise self._refusal(reason) from reason.__cause__
        self._runners, self._plan = [], None
        return self._direct_view(batch)

    def _follow(self, batch: Any, indices: tuple[int, ...]) -> BatchView:
        plan, inputs = self._plan, self._reader.inputs(batch)
        if plan is not None and self._still_holds(plan, batch, indices):
            return self._view(plan, batch, indices, None)
        while self._runners:
            name, runner = self._runners[0]
            watch, prediction = self._watch(runner, batch, len(inputs), indices)
            if prediction is not None:
                if name == "training_step" and not self._is_training and watch.step_draws:
                    raise CannotFollowError("draws random numbers, and the module has no validation_step to follow")
                return self._replan(runner, watch, prediction, batch, indices)
            if plan is not None:  # the step skips this batch
                nobody = inputs.new_zeros(len(inputs), dtype=torch.bool)
                return BatchView(self._model or self._direct_model(), inputs, Labels(nobody.long(), nobody))
            if self._is_training and not watch.ran_a_network:
                break
            self._runners.pop(0)
        return self._direct_view(batch)

    def _still_holds(self, plan: _Plan, batch: Any, indices: tuple[int, ...]) -> bool:
        """A look at two samples shows whether the step takes the same path, if its labels are the batch's own."""
        if plan.label_path is None or plan.prediction.use is None:
            return plan.label_path is not None
        if plan.draws or plan.findings.needs_whole_batch or is_sharded(self.module):
            return False
        with suppress(CannotFollowError):
            size = min(len(self._reader.inputs(batch)), _QUICK_LOOK)
            watch, prediction = self._watch(plan.runner, batch, size, indices)
            if prediction is not None and prediction.use is not None and not watch.step_draws:
                is_same = prediction.scores.point == plan.prediction.scores.point and watch.sites == plan.sites
                return is_same and label_path_of(watch, prediction, self._reader, batch) == plan.label_path
        return False

    def _watch(
        self, runner: StepRunner, batch: Any, size: int, indices: tuple[int, ...]
    ) -> tuple[Watch, Prediction | None]:
        inputs, label_path, plan = self._reader.inputs(batch), usual_label_path(self._reader, batch), self._plan

        def is_enough(watch: Watch) -> bool:
            return self._chooser.is_settled(watch, label_path) or (
                plan is not None and len(watch.uses) == plan.uses_seen
            )

        watch, part = Watch(runner, self._named, size, is_enough), torch.arange(size, device=inputs.device)
        with forked_random_state({inputs.device}, runner.silencer.generators):
            watch.run_step(take_rows(batch, len(inputs), part), self._reader.input_path(batch), indices)
        return watch, self._chooser.choose(watch, label_path)

    def _replan(
        self, runner: StepRunner, watch: Watch, prediction: Prediction, batch: Any, indices: tuple[int, ...]
    ) -> BatchView:
        label_path = label_path_of(watch, prediction, self._reader, batch)
        labels = None if label_path is not None else computed_labels(prediction, watch.size, self._is_training)
        first = next((call for call in watch.calls if call.is_network), None)
        first = watch.named_call or first
        known = self._findings.get(prediction.scores.point)
        plan = _Plan(
            runner,
            prediction,
            watch.sites,
            label_path,
            first,
            len(watch.uses),
            watch.step_draws or MIXED in prediction.scores.origin.sources,
            watch.network_draws or (watch.step_draws and not self._is_training),
            self._needs_rows(watch, prediction, batch),
            known or self._compare_with_model(watch, prediction, first, self._reader.inputs(batch)),
        )
        view = self._view(plan, batch, indices, labels)
        if known is None and isinstance(view.model, StepModel):
            if not view.count(view.labelled_rows()):
                return view
            self._check_replay(plan, view.model)
            view = self._view(plan, batch, indices, labels)
        self._plan, self._findings[prediction.scores.point] = plan, plan.findings
        return view

    def _needs_rows(self, watch: Watch, prediction: Prediction, batch: Any) -> bool:
        scores = [use.scores for use in watch.uses] if prediction.is_one_of_several else []
        reads = watch.read_in_python.union(*(each.origin.items for each in (prediction.scores, *scores)))
        unseen = (item for item in items_of(batch, watch.size).values() if not isinstance(item, Tensor))
        return bool(reads) or any(is_per_sample(item, watch.size) for item in unseen)

    def _compare_with_model(
        self, watch: Watch, prediction: Prediction, first: ModuleCall | None, x: Tensor
    ) -> Findings:
        """Whether the user's own model is the step's function, or at least joins the members that the step calls."""
        scores, model = prediction.scores, self._default_model()
        if self._named is not None and (watch.named_call is None or scores.point.site.callee is not self._named):
            return Findings(is_direct=True)
        if model is None or first is None:
            return Findings()
        is_plain = x.is_floating_point() and not watch.step_draws and not scores.origin.items and scores.are_logits
        is_plain = is_plain and scores.origin.rows is None
        if (
            first.module is model
            and first.takes_inputs_alone
            and scores.point[:2] == (first.items[0].point[:2] if first.items else None)
        ):
            is_its_logits = scores.point.item is None or _is_named_logits(first.output, scores.value)
            return Findings(is_direct=is_plain and is_its_logits)
        if first.module is model or (not prediction.is_one_of_several and not first.takes_inputs_alone):
            return Findings()
        if is_plain and feeds_like_the_step(model, ((x,), {}), first):
            return Findings(is_direct=prediction.is_one_of_several or gives_the_scores(model, x, scores.value))
        joins = prediction.is_one_of_several and feeds_like_the_step(model, first.arguments, first)
        return Findings(combiner=model if joins else None)

    def _check_replay(self, plan: _Plan, model: StepModel) -> None:
        replay, findings, scores = model.replay, plan.findings, plan.prediction.scores
        expected: Tensor | None = with_batch_axis(scores.to_logits(scores.value), len(replay.inputs))
        if findings.combiner is not None and plan.first_network is not None:
            with torch.no_grad():
                args, kwargs = plan.first_network.arguments
                expected = find_logits(findings.combiner(*args, **kwargs))
        if expected is not None and (order := scores.origin.rows) is not None:
            expected = expected.new_zeros(len(replay.inputs), *expected.shape[1:]).index_put_((order,), expected)
        checks = ReplayChecks(model, None if plan.is_random else expected, self._is_training)
        findings.needs_whole_batch = checks.needs_whole_batch(is_known=plan.draws and self._is_training)
        findings.as_floats = checks.as_floats()
        findings.passes_detach = checks.passes_detach(plan.first_network)

    def _view(self, plan: _Plan, batch: Any, indices: tuple[int, ...], labels: Labels | None) -> BatchView:
        inputs, use, findings = self._reader.inputs(batch), plan.prediction.use, plan.findings
        if labels is None:
            assert plan.label_path is not None
            labels = without_ignored(
                item_at(batch, plan.label_path), TORCH_IGNORE_INDEX if use is None else use.ignore_index
            )
        check_batch(inputs, labels.values)
        refusal = _refusal_of_targets(plan, labels.values)
        if findings.is_direct:
            return BatchView(self._direct_model(), inputs, labels, not_a_classifier=refusal)
        everyone = torch.arange(len(inputs), device=inputs.device)
        with torch.inference_mode(False):  # a copy, since the real step may change its batch in place
            batch = take_rows(batch, len(inputs), everyone)
            spare_rows = everyone.clone() if labels.labelled is None else everyone[labels.labelled]
            labels, inputs = labels._replace(values=labels.values.clone()), self._reader.inputs(batch)
        has_fixed_draws = plan.draws and self._is_training
        replay = Replay(
            plan.runner,
            batch,
            self._reader.input_path(batch),
            inputs,
            indices,
            plan.prediction.scores,
            plan.sites,
            spare_rows if len(spare_rows) else everyone,
            self._random_state if has_fixed_draws else None,
            plan.first_network and plan.first_network.module,
            findings.combiner,
            findings.passes_detach,
            findings.as_floats,
        )
        if self._model is None:
            self._model = StepModel(replay, self._default_model())
        vars(self._model)["replay"] = replay
        no_prediction = None
        if plan.prediction.is_one_of_several and findings.combiner is None:
            no_prediction = (
                f"{plan.runner.name} has several sets of scores, and no forward() or accuracy shows how they make one "
                'prediction. Add a forward() that returns it, or name one classifier with model="dotted.path".'
            )
        whole = findings.needs_whole_batch or has_fixed_draws
        return BatchView(self._model, inputs, labels, plan.needs_rows, whole, refusal, no_prediction)

    def _direct_view(self, batch: Any) -> BatchView:
        inputs, labels = self._reader.read(batch)
        check_batch(inputs, labels)
        try:
            return BatchView(self._direct_model(), inputs, Labels(labels))
        except ValueError as error:
            if self._path is not None:
                raise
            return BatchView(self.module, inputs, Labels(labels), no_prediction=str(error))

    def _direct_model(self) -> Model:
        return find_model(self.module, self._path)

    def _default_model(self) -> nn.Module | None:
        try:
            model = self._direct_model()
        except ValueError:
            if self._path is not None:
                raise
            return None
        return model if isinstance(model, nn.Module) else None

    def _refusal(self, reason: CannotFollowError) -> ValueError:
        return ValueError(
            f"Cannot follow {self._runners[0][1].name}: it {reason}. Compute the step with torch, from the batch's inputs to "
            'a loss or a metric; or name with model="dotted.path" a submodule that takes the batch\'s inputs as they '
            'are, where "" is the module itself, and give the attack an InputSpace if they arrive normalised.'
        )


def own_step(module: nn.Module, name: str) -> Step | None:
    step = getattr(module, name)
    step = getattr(step, "own_step", step)  # behind the wrapper of the training callbacks
    return None if step is skip_step or getattr(step, "__qualname__", "") == f"LightningModule.{name}" else step


def _is_named_logits(output: Any, scores: Tensor) -> bool:
    with suppress(TypeError):
        return not has_unnamed_items(output) and torch.equal(find_logits(output), scores)
    return False


def _refusal_of_targets(plan: _Plan, labels: Tensor) -> str | None:
    use = plan.prediction.use
    if use is None:
        is_regression = labels.is_floating_point() and labels.numel() == len(labels) and bool((labels % 1).any())
    else:
        is_regression = use.kind == "regression"
    if not is_regression:
        return None
    return (
        f"{plan.runner.name} is no classifier with one label for each sample: its targets are real numbers or maps. "
        "Attacks and accuracies do not support regression or segmentation."
    )
