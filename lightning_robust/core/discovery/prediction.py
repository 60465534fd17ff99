"""Choosing, from what a watched step did, the scores that are its prediction and the labels that go with them."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from lightning_robust._batches import Path
from lightning_robust._discovery import has_forward
from lightning_robust._ensemble import Ensemble
from lightning_robust._logits import find_logits
from lightning_robust.core.discovery.dataflow import MIXED, Scores
from lightning_robust.core.discovery.score_uses import Use
from lightning_robust.core.discovery.step_runner import CannotFollowError
from lightning_robust.core.discovery.watch import ModuleCall, Watch


class Prediction(NamedTuple):
    scores: Scores
    use: Use | None
    """Where the labels come from, if the step showed any."""
    is_one_of_several: bool = False
    """The step has several scores of equal rank, such as those of members that each have a loss."""


class Chooser:
    """Build it outside the guard, which freezes the parameters that tell it which networks are trained."""

    def __init__(self, module: nn.Module, named: nn.Module | None) -> None:
        self._module, self._named = module, named
        self._networks = [set(network.modules()) for network in _networks_in(module, are_members=False)]
        lists = (part for part in module.modules() if isinstance(part, nn.ModuleList | nn.ModuleDict))
        self._lists = [set(entries.children()) for entries in lists]

    def is_settled(self, watch: Watch, label_path: Path | None) -> bool:
        """Whether nothing that the step does after its latest use of scores could be a better prediction."""
        use = watch.uses[-1]
        has_rival_labels = not _has_usual_labels(use, label_path)
        if self._named is not None:
            return watch.named_call is not None and not has_rival_labels
        outputs = [item for call in watch.calls if call.is_network for item in call.items]
        if has_rival_labels and any(item.point not in use.sources for item in outputs):
            return False
        is_from_forward = any(call.module is self._module and _feeds(call, use.sources) for call in watch.calls)
        all_ran = all(network & watch.modules_run for network in self._networks)
        return _covers(watch, use.scores, use.sources) and (is_from_forward or all_ran)

    def choose(self, watch: Watch, label_path: Path | None) -> Prediction | None:
        """`None` if the step ran no network."""
        uses = _on_the_same_labels(watch.uses, label_path)
        if self._named is not None:
            return _of_named(watch, uses)
        if uses:
            self._refuse_unfinished_members(watch)
            prediction = self._among(watch, uses)
            if prediction.scores.origin.rows is not None or _has_rows(prediction.scores, watch.size):
                return prediction
            # As in segmentation, where the step flattens its pixels for the loss.
            dense = _last_output(watch)
            if dense is None or dense.value.ndim <= 2:
                raise CannotFollowError(f"gives its loss {len(prediction.scores.value)} rows for {watch.size} samples")
            return Prediction(dense, replace(uses[-1], kind="regression"))
        return self._without_labels(watch)

    def _refuse_unfinished_members(self, watch: Watch) -> None:
        """An error between two members would make the first look like the whole model."""
        called = {call.module for call in watch.calls if call.is_network}
        if watch.error is not None and any(entries & called and entries - called for entries in self._lists):
            raise CannotFollowError(f"raised {watch.error!r} in a trial run, between two members") from watch.error

    def _among(self, watch: Watch, uses: list[Use]) -> Prediction:
        predictions = [use for use in uses if use.kind == "prediction"]
        complete = [use for use in reversed(predictions) if _covers(watch, use.scores, use.sources)]
        complete += [use for use in uses if _covers(watch, use.scores, use.sources)]
        own = [_logits_of(call) for call in watch.calls if call.module is self._module]
        of_forward = [use for use in uses if any(item and item.point == use.scores.point for item in own)]
        for rivals in (complete[:1], uses, predictions, of_forward):
            if len({use.scores.point for use in rivals}) == 1:
                return Prediction(rivals[0].scores, rivals[0])
        return Prediction(uses[-1].scores, uses[-1], is_one_of_several=True)

    def _without_labels(self, watch: Watch) -> Prediction | None:
        last = _last_output(watch)
        if last is None:
            if watch.error is not None:
                raise CannotFollowError(f"raised {watch.error!r} in a trial run") from watch.error
            if not watch.ran_a_network:
                return None
            raise CannotFollowError(
                "runs no network that gives a row of scores for each sample"
                if any(call.is_network for call in watch.calls)
                else "takes its inputs out of torch, as through numpy or PIL, before the model gets them"
            )
        if MIXED in last.origin.sources:
            raise CannotFollowError("mixes its samples, and has a loss that does not show their labels")
        call = next(call for call in watch.calls if last in call.items)
        decisions = {scores.point: scores for scores in watch.decisions if _feeds(call, scores.origin.sources)}
        if len(decisions) == 1 and sum(call.is_network for call in watch.calls) == 1:
            return Prediction(decisions.popitem()[1], None)
        feeds = [scores for scores in watch.candidates if last.point in scores.origin.sources]
        for scores in (*reversed(watch.decisions), last, *feeds):
            if _feeds(call, scores.origin.sources) and _covers(watch, scores, scores.origin.sources):
                return Prediction(_whole_output(call) if scores is last else scores, None)
        has_own_output = call.module is self._module or len([c for c in watch.calls if c.is_network]) == 1
        return Prediction(_whole_output(call) if has_own_output else last, None, not has_own_output)


def _of_named(watch: Watch, uses: list[Use]) -> Prediction | None:
    call = watch.named_call
    if call is None or not any(_has_rows(item, watch.size) for item in call.items):
        return Prediction(uses[0].scores, uses[0]) if uses else None
    use = next((use for use in uses if _feeds(call, use.sources)), next(iter(uses), None))
    used = [item for item in call.items if use is not None and item.point in use.sources]
    return Prediction(used[0] if len(used) == 1 else _whole_output(call), use)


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
    uses = [use for use in uses if _has_usual_labels(use, label_path)] or uses
    uses = [use for use in uses if use.kind != "regression"] or uses
    uses = [use for use in uses if use.label_origin.items] or uses
    places = {frozenset(use.label_origin.items) for use in uses}
    if len(places) > 1 and not frozenset.intersection(*places):
        raise CannotFollowError("has losses on several kinds of labels, so name one with target_key=")
    return uses


def _covers(watch: Watch, scores: Scores, sources: frozenset[Hashable]) -> bool:
    """Whether no network gave other scores of this shape beside them, as a second member or head does."""
    others = (item for call in watch.calls if call.is_network for item in call.items)
    beside = (item for item in others if item.point not in sources and item.point != scores.point)
    shape = scores.value.squeeze().shape
    return not scores.origin.is_picked and all(item.value.squeeze().shape != shape for item in beside)


def _feeds(call: ModuleCall, sources: frozenset[Hashable]) -> bool:
    return any(item.point in sources for item in call.items)


def _has_rows(scores: Scores, size: int) -> bool:
    return scores.value.shape[:1] == (size,) or (size == 1 and scores.value.ndim < 2)


def _last_output(watch: Watch) -> Scores | None:
    networks = [call for call in watch.calls if call.is_network] or watch.calls
    item = (_logits_of(networks[-1]) or next(iter(networks[-1].items), None)) if networks else None
    return item if item is not None and _has_rows(item, watch.size) else None


def _logits_of(call: ModuleCall) -> Scores | None:
    try:
        logits = find_logits(call.output)
    except TypeError:
        return None
    return next((item for item in call.items if item.value is logits), None)


def _whole_output(call: ModuleCall) -> Scores:
    """Nothing showed which item the step takes, so the logits are found in it as they are outside a Trainer."""
    scores = _logits_of(call) or call.items[0]
    return replace(scores, point=scores.point._replace(item=None))
