"""A step's prediction, and how its scores relate to the calls of its networks."""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, nn

from lightning_robust.core.discovery.watch.dataflow import Scores
from lightning_robust.core.discovery.watch.score_uses import Use
from lightning_robust.core.discovery.watch.step_watch import ModuleCall, Watch
from lightning_robust.core.logits import find_logits


class Prediction(NamedTuple):
    scores: Scores
    use: Use | None
    """Where the labels come from, if the step showed any."""
    is_one_of_several: bool = False
    """The step has several scores of equal rank, such as those of members that each have a loss."""
    is_partial: bool = False
    """Its loss gets only some entries of these scores, and of the targets."""


def covers(watch: Watch, scores: Scores, sources: frozenset[Hashable]) -> bool:
    """Whether no network gave other scores of this shape beside them, as a second member does, or finer maps."""
    others = (item for call in watch.calls if call.is_network for item in call.items)
    beside = (item for item in others if item.point not in sources and item.point != scores.point)
    shape = scores.value.squeeze().shape
    rivals = (item.value.squeeze().shape == shape or _is_finer(item.value, scores.value) for item in beside)
    return not scores.origin.is_picked and not any(rivals)


def _is_finer(maps: Tensor, others: Tensor) -> bool:
    is_alike = maps.ndim == others.ndim and maps.shape[:2] == others.shape[:2]
    return is_alike and maps.numel() > others.numel() and others.shape[2:].numel() > 1


def feeds(call: ModuleCall, sources: frozenset[Hashable]) -> bool:
    return any(item.point in sources for item in call.items)


def has_rows(scores: Scores, size: int) -> bool:
    return scores.value.shape[:1] == (size,) or (size == 1 and scores.value.ndim < 2)


def last_output(watch: Watch, module: nn.Module) -> Scores | None:
    """A network beside the module's own `forward`, such as a teacher, does not count."""
    networks = [call for call in watch.calls if call.is_network] or watch.calls
    if own := [call for call in networks if call.module is module]:
        networks = [
            call for call in networks if call in own or any(feeds(own[-1], i.origin.sources) for i in call.items)
        ]
    item = (logits_of(networks[-1]) or next(iter(networks[-1].items), None)) if networks else None
    return item if item is not None and has_rows(item, watch.size) else None


def logits_of(call: ModuleCall) -> Scores | None:
    try:
        logits = find_logits(call.output)
    except TypeError:
        return None
    return next((item for item in call.items if item.value is logits), None)


def whole_output(call: ModuleCall) -> Scores:
    """Nothing showed which item the step takes, so the logits are found in it as they are outside a Trainer."""
    scores = logits_of(call) or call.items[0]
    return replace(scores, point=scores.point._replace(item=None))
