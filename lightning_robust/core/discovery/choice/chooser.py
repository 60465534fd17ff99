"""Choosing, from what a watched step did, the scores that are its prediction and the labels that go with them."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from lightning_robust.core.discovery.batch_reader import Path
from lightning_robust.core.discovery.choice.prediction import (
    Prediction,
    covers,
    feeds,
    has_rows,
    last_output,
    logits_of,
    whole_output,
)
from lightning_robust.core.discovery.choice.rival_uses import of_the_main_call, overruling_accuracy
from lightning_robust.core.discovery.choice.unlabelled import without_labels
from lightning_robust.core.discovery.model import has_forward
from lightning_robust.core.discovery.step_runner import CannotFollowError
from lightning_robust.core.discovery.watch.dataflow import MIXED
from lightning_robust.core.discovery.watch.score_uses import RESIDUAL, Use
from lightning_robust.core.discovery.watch.step_watch import Watch
from lightning_robust.core.discovery.watch.survey import Survey
from lightning_robust.core.ensemble import Ensemble


class Chooser:
    """Build it outside the guard, which freezes the parameters that tell it which networks are trained."""

    def __init__(self, module: nn.Module, named: nn.Module | None, is_training: bool) -> None:
        self._module, self._named, self._is_training = module, named, is_training
        self._aim: Hashable = None
        """The identity of the step's accuracy, if that counts otherwise than its first loss or metric."""
        self._chosen: Hashable = None
        """That of the latest choice. A later watch may stop before what decided it."""
        self._networks = [set(network.modules()) for network in _networks_in(module, are_members=False)]
        lists = (part for part in module.modules() if isinstance(part, nn.ModuleList | nn.ModuleDict))
        self._lists = [set(entries.children()) for entries in lists]

    def is_settled(self, watch: Watch, label_path: Path | None) -> bool:
        """Whether nothing that the step does after its latest use of scores could be a better prediction."""
        use = watch.uses[-1]
        if self._aim is not None:
            return use.identity == self._aim
        if use.function == RESIDUAL or (self._is_training and _is_only_for_logs(use)):
            return False
        has_rival_labels = not _has_usual_labels(use, label_path)
        if self._named is not None:
            return watch.named_call is not None and not has_rival_labels
        outputs = [item for call in watch.calls if call.is_network for item in call.items]
        if has_rival_labels and any(item.point not in use.sources for item in outputs):
            return False
        is_from_forward = any(call.module is self._module and feeds(call, use.sources) for call in watch.calls)
        all_ran = all(network & watch.modules_run for network in self._networks)
        return covers(watch, use.scores, use.sources) and (is_from_forward or all_ran)

    def learn_from(self, survey: Survey, label_path: Path | None) -> None:
        """Later watches go on to the step's accuracy, if they would have stopped at something that counts otherwise."""
        if survey.first_choice is not None:
            with suppress(CannotFollowError):  # a watch says so, if it gets that far
                accuracy = overruling_accuracy(
                    survey, _on_the_same_labels(survey.uses, label_path), survey.first_choice
                )
                self._aim = None if accuracy is None else accuracy.identity

    def choose(self, watch: Watch, label_path: Path | None) -> Prediction | None:
        """`None` if the step ran no network."""
        uses = _on_the_same_labels(watch.uses, label_path)
        if self._named is not None:
            return _of_named(watch, uses)
        if self._aim is not None and watch.ran_a_network:
            prediction = _ignoring_as_the_loss(self._aimed_at(watch, uses), uses)
            return _unflattened(watch, prediction) or prediction
        if uses:
            self._refuse_unfinished_members(watch)
            prediction = _ignoring_as_the_loss(self._among(watch, uses), uses)
            if (unflattened := _unflattened(watch, prediction)) is not None:
                return unflattened
            if prediction.scores.origin.rows is not None or has_rows(prediction.scores, watch.size):
                return prediction
            if self._is_training and (views := _count_views(prediction, watch.size)):
                return prediction._replace(scores=replace(prediction.scores, views=views))
            # As where the step picks the pixels that count.
            dense = last_output(watch, self._module)
            if dense is None or dense.value.ndim <= 2:
                raise CannotFollowError(f"gives its loss {len(prediction.scores.value)} rows for {watch.size} samples")
            return Prediction(dense, uses[-1], is_partial=True)
        return without_labels(watch, self._module)

    def _aimed_at(self, watch: Watch, uses: list[Use]) -> Prediction:
        if (use := next((use for use in uses if use.identity == self._aim), None)) is None:
            raise CannotFollowError(
                "has an accuracy on other scores than its loss gets, and does not reach it in every run"
            ) from watch.error
        return Prediction(use.scores, use)

    def _refuse_unfinished_members(self, watch: Watch) -> None:
        """An error between two members would make the first look like the whole model."""
        called = {call.module for call in watch.calls if call.is_network}
        if watch.error is not None and any(entries & called and entries - called for entries in self._lists):
            raise CannotFollowError(f"raised {watch.error!r} in a trial run, between two members") from watch.error

    def _among(self, watch: Watch, uses: list[Use]) -> Prediction:
        if self._is_training:
            uses = [use for use in uses if not _is_only_for_logs(use)] or uses
        predictions = [use for use in uses if use.kind == "prediction"]
        complete = [use for use in reversed(predictions) if covers(watch, use.scores, use.sources)]
        complete += [use for use in uses if covers(watch, use.scores, use.sources)]
        repeated = of_the_main_call(watch, predictions or uses)
        with_loss = {use.scores.point for use in uses if use.kind == "loss"}
        trained = [use for use in predictions if use.scores.point in with_loss]
        as_before = [use for use in uses if use.identity == self._chosen]
        main_head = self._of_the_main_head(watch, uses)
        for rivals in (as_before, complete[:1], uses, predictions, trained, repeated, main_head):
            if len({use.scores.point for use in rivals}) == 1:
                self._chosen = rivals[0].identity
                return Prediction(rivals[0].scores, rivals[0])
        return Prediction(uses[-1].scores, uses[-1], is_one_of_several=True)

    def _of_the_main_head(self, watch: Watch, uses: list[Use]) -> list[Use]:
        """Of the items that `forward` returns, the one whose loss weighs most, or else its logits.

        The step's only network will do too if it names its logits, as torchvision's segmenters do.
        """
        calls = [call for call in watch.calls if call.module is self._module]
        networks = [call for call in watch.calls if call.is_network]
        if len(networks) == 1 and isinstance(networks[0].output, Mapping) and logits_of(networks[0]) is not None:
            calls = networks
        heads = [use for use in uses if any(item.point == use.scores.point for call in calls for item in call.items)]
        weights = {use.scores.point: watch.clues.loss_weights.get(use.scores.point, 1) for use in heads}
        heaviest = [point for point, weight in weights.items() if weight == max(weights.values())]
        if len(weights) < 2 or len(heaviest) > 1:
            heaviest = [item.point for item in map(logits_of, calls) if item is not None]
        return [use for use in heads if use.scores.point in heaviest]


def _is_only_for_logs(use: Use) -> bool:
    """An accuracy on mixed samples, or on some, does not show the labels that a training step learns from."""
    return use.kind == "prediction" and (MIXED in use.sources or use.subset is not None)


def _ignoring_as_the_loss(prediction: Prediction, uses: list[Use]) -> Prediction:
    if prediction.use is None or prediction.use.ignore_index is not None:
        return prediction
    ignore_index = next((use.ignore_index for use in uses if use.ignore_index is not None), None)
    return prediction._replace(use=replace(prediction.use, ignore_index=ignore_index))


def _unflattened(watch: Watch, prediction: Prediction) -> Prediction | None:
    """With a row for each sample again, if the step gives its loss one for each pixel or entry of its targets.

    So it does for each line of a map, where `squeeze()` takes the batch axis from a single sample.
    """
    scores, use = prediction.scores, prediction.use
    if use is None or not scores.value.ndim or use.labels.shape[:1] != scores.value.shape[:1]:
        return None
    shapes = [shape for shape in watch.shapes_of(use.label_origin) if shape[:1] == (watch.size,)]
    is_squeezed = watch.size == 1 and not has_rows(scores, 1) and scores.value.shape == use.labels.shape
    if is_squeezed and any([size for size in shape if size > 1] == list(use.labels.shape) for shape in shapes):
        scores = replace(scores, unflattened=(*use.labels.shape, 1))
        return prediction._replace(scores=scores, use=replace(use, labels=use.labels[None]))
    shape = next((shape for shape in shapes if shape.numel() == use.labels.numel() == len(scores.value)), None)
    if shape is None or shape.numel() == watch.size or scores.value.shape[2:].numel() > 1:
        return None
    classes = scores.value.shape[1:].numel()
    sizes = shape[2:] if classes > 1 and len(shape) > 2 and shape[1] == 1 else shape[1:]
    labels = use.labels.reshape(watch.size, *sizes)
    return prediction._replace(scores=replace(scores, unflattened=(*sizes, classes)), use=replace(use, labels=labels))


def _count_views(prediction: Prediction, size: int) -> int | None:
    """If the step joins versions of its batch, each with the same labels."""
    if prediction.use is None or prediction.use.labels.shape[:1] != prediction.scores.value.shape[:1]:
        return None
    views = torch.atleast_1d(prediction.use.labels).split(size)
    is_whole = prediction.scores.value.ndim > 0 and len(views[-1]) == size
    return len(views) if is_whole and all(view.equal(views[0]) for view in views) else None


def _of_named(watch: Watch, uses: list[Use]) -> Prediction | None:
    call = watch.named_call
    if call is None or not any(has_rows(item, watch.size) for item in call.items):
        return Prediction(uses[0].scores, uses[0]) if uses else None
    use = next((use for use in uses if feeds(call, use.sources)), next(iter(uses), None))
    used = [item for item in call.items if use is not None and item.point in use.sources]
    return Prediction(used[0] if len(used) == 1 else whole_output(call), use)


def _networks_in(module: nn.Module, are_members: bool) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, Ensemble) or not has_forward(child):
            yield from _networks_in(child, are_members=isinstance(child, nn.ModuleList | nn.ModuleDict))
        elif any(parameter.requires_grad or are_members for parameter in child.parameters()):
            yield child


def _has_usual_labels(use: Use, label_path: Path | None) -> bool:
    """If the usual place holds a further input, as in `(x, mask, y)`, any labels will do."""
    return label_path in use.label_origin.items or (label_path in use.sources and bool(use.label_origin.items))


def _on_the_same_labels(uses: list[Use], label_path: Path | None) -> list[Use]:
    uses = [use for use in uses if use.function != RESIDUAL] or uses
    uses = [use for use in uses if _has_usual_labels(use, label_path)] or uses
    uses = [use for use in uses if use.kind != "regression"] or uses
    uses = [use for use in uses if use.label_origin.items] or uses
    places = {frozenset(use.label_origin.items) for use in uses}
    if len(places) > 1 and not frozenset.intersection(*places):
        raise CannotFollowError("has losses on several kinds of labels, so name one with target_key=")
    return uses
