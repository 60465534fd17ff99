"""Where each tensor of a watched step comes from."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_robust.core.discovery.batch_reader import Path
from lightning_robust.core.discovery.step_runner import Point
from lightning_robust.core.logits import with_batch_axis, within_zero_and_one
from lightning_robust.core.probe.output_kind import OutputKind
from lightning_robust.core.torch_calls import COPIES, RESHAPES, argument, tensors_in

INPUT = "the inputs"
MIXED = "the inputs of other samples"

_READ_ONLY_THE_FIRST = frozenset({"expand_as", "reshape_as", "to", "type_as", "view_as"})
_SQUASHES = frozenset({"softmax", "sigmoid", "special_expit"})
_LOGARITHMS = frozenset({"log_softmax", "log_sigmoid"})
_KEEP_DECISIONS = COPIES | RESHAPES | {"getitem", "movedim", "one_hot", "permute"}
_RANKINGS = {"argmax": 1, "max": 1, "topk": 1, "argmin": -1, "min": -1}
_THRESHOLDS = {"gt": 1, "ge": 1, "greater": 1, "lt": -1, "le": -1, "less": -1}


@dataclass(frozen=True, eq=False)
class Scores:
    """A tensor of the step, and how it turns into logits, of which the largest is the prediction."""

    point: Point
    value: Tensor
    origin: "Origin"
    is_probability: bool = False
    threshold: float = 0.0
    """On the scale of logits."""
    sign: int = 1
    views: int = 1
    """How many versions of the batch it holds, one after the other. The first one counts."""
    unflattened: tuple[int, ...] = ()
    """If the step flattened its samples into rows: their shape, with the classes last, or a 1 if there are none."""

    @property
    def are_logits(self) -> bool:
        return (self.is_probability, self.threshold, self.sign, self.views, self.unflattened) == (False, 0, 1, 1, ())

    def sample_shape(self, size: int) -> torch.Size:
        """Of the logits, for a batch of this size."""
        return with_batch_axis(self._arranged(self.value), size).shape[1:]

    def release(self) -> None:
        """Keeps only the shape of the values."""
        vars(self)["value"] = self.value.new_empty(()).expand(self.value.shape)
        if self.origin.behind is not None:
            self.origin.behind.release()

    def _arranged(self, value: Tensor) -> Tensor:
        if self.unflattened:
            value = value.reshape(-1, *self.unflattened)
            return value.movedim(-1, 1) if self.unflattened[-1] > 1 else value.squeeze(-1)
        return value[: len(value) // self.views] if self.views > 1 else value

    def to_logits(self, value: Any) -> Any:
        if self.are_logits:
            return value
        value = self._arranged(value)
        if self.is_probability:
            value = OutputKind.SEPARATE_PROBABILITIES.to_logits(value)
        return value if (self.sign, self.threshold) == (1, 0) else self.sign * (value - self.threshold)


@dataclass(frozen=True)
class Origin:
    """What is known of one tensor.

    Attributes:
        sources: The batch's items, the outputs of the step's module calls, `INPUT` and `MIXED` that it depends on.
        point: Where its values were made, or their place in the batch. Copies and reshapes keep it.
        rows: If the step chose or reordered samples, the row of the batch for each of its own.
        behind: The scores that it was made from.
        link: How: as their softmax or sigmoid, by a longer formula of that, by deciding on a class, or by deciding
            on each pixel or label.
        is_picked: It is one of a stack, as a member's logits may be.
    """

    sources: frozenset[Hashable] = frozenset()
    point: Point | Path | None = None
    rows: Tensor | None = None
    behind: Scores | None = None
    link: Literal["squash", "formula", "decision", "map"] | None = None
    is_picked: bool = False

    @property
    def items(self) -> set[Path]:
        return {source for source in self.sources if type(source) is tuple}


class Dataflow:
    """It keeps no tensor alive, but for those that may be the scores."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.read_in_python: set[Path] = set()
        self._origins: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def __getitem__(self, tensor: Any) -> Origin:
        return (self._origins.get(tensor) if isinstance(tensor, Tensor) else None) or Origin()

    def __setitem__(self, tensor: Tensor, origin: Origin) -> None:
        self._origins[tensor] = origin

    def sources_of(self, value: Any) -> frozenset[Hashable]:
        return frozenset().union(*(self[tensor].sources for tensor in tensors_in(value)))

    def is_from_input(self, value: Any) -> bool:
        return INPUT in self[value].sources

    def meet(self, outputs: Any, labels: Any) -> bool:
        """Whether these may be scores and their labels. Labels that came through Python have lost their source."""
        if not self.is_from_input(outputs) or not isinstance(labels, Tensor) or self.is_from_input(labels):
            return False
        return bool(self[labels].items or (self.read_in_python and labels.shape[:1] == (self._size,)))

    def scores_in(self, tensor: Tensor, links: tuple[str, ...] = ("squash", "decision")) -> Scores | None:
        """Those that `tensor` was made from by one of the `links`, or else itself."""
        origin = self[tensor]
        if origin.behind is not None and origin.link in links:
            return origin.behind
        if not isinstance(origin.point, Point) or not tensor.is_floating_point():
            return None
        return Scores(origin.point, tensor, origin)

    def note_call(
        self,
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        results: list[Tensor],
        point: Point,
        in_network: bool,
    ) -> None:
        first = argument(args, kwargs, 0, "input")
        read = [first] if name in _READ_ONLY_THE_FIRST else list(tensors_in((args, kwargs)))
        if name.endswith("_like") or name.startswith("new"):
            read = read[1:]
        origins = [self[tensor] for tensor in read]
        sources = self.sources_of(read) | ({MIXED} if self._mixes(name, args, kwargs) else set())
        rows = self._rows_after(name, args, origins)
        made = []
        for item, result in enumerate(results):
            if isinstance(first, Tensor) and self._is_copy(name, first, result):
                made.append(self[first])
            else:
                behind, link = self._link(name, first, args, kwargs, read, result) if INPUT in sources else (None, None)
                if link in (None, "formula") and not in_network and (maps := self._map_of(name, args, kwargs, result)):
                    behind, link = maps, "map"
                is_picked = len(read) == 1 and (origins[0].is_picked or _picks(name, read[0], result))
                own = sources | self[result].sources
                made.append(Origin(own, point._replace(item=item), rows, behind, link, is_picked))
        for result, origin in zip(results, made, strict=True):
            self[result] = origin

    def _is_copy(self, name: str, original: Tensor, result: Tensor) -> bool:
        if name in COPIES and result.shape == original.shape:
            return result.is_floating_point() or (
                not self.is_from_input(original)
                and (_is_lossless(original, result) or result.to(original).equal(original))
            )
        drops_an_axis = name == "getitem" and result.ndim < original.ndim and result.data_ptr() == original.data_ptr()
        if not (name in RESHAPES or drops_an_axis) or result.numel() != original.numel():
            return False
        has_rows = original.shape[:1] == (self._size,) and all(length == 1 for length in original.shape[2:])
        return has_rows and result.squeeze().shape == original.squeeze().shape

    def _mixes(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if not args or not self.is_from_input(args[0]) or args[0].shape[:1] != (self._size,):
            return False
        if name == "getitem":
            index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
            is_chosen_by_the_batch = bool(self[index].sources)
            return (isinstance(index, list) or getattr(index, "ndim", 0) == 1) and not is_chosen_by_the_batch
        if name in ("flip", "index_select", "roll"):
            axes = argument(args, kwargs, 2 if name == "roll" else 1, "dim" if name == "index_select" else "dims")
            return 0 in (axes if isinstance(axes, tuple | list) else [axes])
        return False

    def _rows_after(self, name: str, args: tuple[Any, ...], origins: list[Origin]) -> Tensor | None:
        if name == "getitem" and self[args[0]].sources:
            index, *others = args[1] if isinstance(args[1], tuple) and args[1] else (args[1],)
            is_from_batch = self[index].items and not self.is_from_input(index) and index.ndim == 1
            rows = self[args[0]].rows
            rows = torch.arange(self._size, device="cpu") if rows is None else rows
            if is_from_batch and not any(isinstance(other, Tensor) for other in others) and len(args[0]) == len(rows):
                return rows[index.cpu()]
        return next((origin.rows for origin in origins if origin.rows is not None), None)

    def _link(
        self, name: str, first: Any, args: tuple[Any, ...], kwargs: dict[str, Any], read: list[Tensor], result: Tensor
    ) -> tuple[Scores | None, Any]:
        parents = [tensor for tensor in read if self.is_from_input(tensor)]
        if not parents:
            return None, None
        if parents[0] is first and first.is_floating_point() and self[first].link not in ("decision", "map"):
            axis = argument(args, kwargs, 2 if name == "topk" else 1, "dim", kwargs.get("axis"))
            is_across_classes = first.ndim == 2 and not isinstance(axis, Tensor) and axis in (1, -1, None)
            is_squashed = is_across_classes or "softmax" not in name or _is_across_maps(first, axis)
            if name in _SQUASHES | _LOGARITHMS and is_squashed:
                return self.scores_in(first, ()), "squash" if name in _SQUASHES else "formula"
            if (decided := self._decided(name, first, args, kwargs, is_across_classes and result.ndim > 0)) is not None:
                return decided, "decision"
        behind, link = self[parents[0]].behind, self[parents[0]].link
        if behind is None or link == "map" or any(self[parent].behind is not behind for parent in parents):
            return None, None
        if link == "decision":
            return behind, link
        return (behind, "formula") if result.shape == behind.value.shape else (None, None)

    def _map_of(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor) -> Scores | None:
        """The scores, if the step decides on each of their pixels or labels. Before any module, it prepares inputs."""
        first = argument(args, kwargs, 0, "input")
        if not self.is_from_input(first) or not any(isinstance(source, Point) for source in self[first].sources):
            return None
        if self[first].link == "map":
            return self[first].behind if name in _KEEP_DECISIONS and result.numel() >= first.numel() else None
        if (scores := self.scores_in(first, ("squash",))) is None or first.shape[1:].numel() == 1:
            return None
        if name in ("argmax", "max") and _is_across_maps(first, argument(args, kwargs, 1, "dim", kwargs.get("axis"))):
            return None if result.is_floating_point() else scores
        threshold = 0.5 if name == "round" else argument(args, kwargs, 1, "other")
        if (_THRESHOLDS.get(name) == 1 or name == "round") and isinstance(threshold, int | float):
            return self.with_threshold(scores, first, threshold)
        return None

    def _decided(
        self, name: str, first: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any], is_across_classes: bool
    ) -> Scores | None:
        scores = self.scores_in(first)
        if scores is None:
            return None
        if name in _RANKINGS and is_across_classes and first.shape[1] > 1:
            return replace(scores, sign=_RANKINGS[name] if kwargs.get("largest", True) else -1)
        threshold = 0.5 if name == "round" else argument(args, kwargs, 1, "other")
        if isinstance(threshold, Tensor) and threshold.numel() == 1 and not self[threshold].sources:
            threshold = threshold.item()
        is_single = all(length == 1 for length in first.shape[1:])
        if (name in _THRESHOLDS or name == "round") and is_single and isinstance(threshold, int | float):
            return replace(self.with_threshold(scores, first, threshold), sign=_THRESHOLDS.get(name, 1))
        return None

    def with_threshold(self, scores: Scores, compared: Tensor, threshold: float) -> Scores:
        """`compared` holds the scores, or their sigmoid."""
        if not (0 < threshold < 1 and within_zero_and_one(compared)):
            return replace(scores, threshold=threshold)
        return replace(scores, threshold=logit_of(threshold), is_probability=self[compared].link != "squash")


def _is_across_maps(scores: Tensor, axis: Any) -> bool:
    return scores.ndim > 2 and isinstance(axis, int) and axis % scores.ndim == 1


def _is_lossless(original: Tensor, result: Tensor) -> bool:
    """Whether the types alone show it, which saves waiting for a device."""
    return result.dtype in (original.dtype, torch.int64) and not original.is_floating_point()


def _picks(name: str, stack: Tensor, result: Tensor) -> bool:
    is_one_less = name in ("getitem", "select", "unbind") and stack.ndim == result.ndim + 1
    return is_one_less and (stack.ndim == 3 or stack.shape[1:] == result.shape)


def logit_of(probability: float) -> float:
    return math.log(probability / (1 - probability))
