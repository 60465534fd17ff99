"""Whether the loss that a step returns is that of a known task, or has more to it."""

from typing import Any, Literal

import torch
from torch import Tensor

from lightning_robust.core.discovery.own_loss.loss_model import LossReplay, total_loss
from lightning_robust.core.discovery.step_runner import CannotFollowError, Site
from lightning_robust.core.discovery.watch.dataflow import MIXED
from lightning_robust.core.discovery.watch.score_uses import BINARY_LOSSES, Use
from lightning_robust.core.discovery.watch.step_watch import Watch
from lightning_robust.core.probe.graph import nodes_behind, reaches
from lightning_robust.core.torch_calls import Function, detached_for_numpy

Makeup = Literal["known", "unknown", "no gradient"]

_PLAIN_ERRORS = ("mse_loss", "l1_loss")


class LossWatch(Watch):
    """A run to the end of the step, with a graph from the inputs to its loss."""

    def __init__(self, replay: LossReplay) -> None:
        super().__init__(replay.runner, None, len(replay.inputs), lambda _: False)
        self._terms: list[tuple[Use, Any, int]] = []  # with the node and the size of the loss's result
        self._class_scores: list[Any] = []
        self._leaf = replay.inputs.detach().requires_grad_()
        self._is_cut_short = False
        with replay.as_in_the_real_step():
            try:
                self.run_step(replay.batch_with(self._leaf.clone()), replay.found.path, replay.indices, has_graph=True)
            except CannotFollowError:
                self._is_cut_short = True
        self._loss = total_loss(self.losses)

    def makeup(self) -> Makeup | None:
        """`None` if the step skipped the batch."""
        if not (self.losses or self.ran_a_network or self.error or self._is_cut_short):
            return None
        if not reaches(self._loss, self._leaf):
            return "no gradient"
        return "known" if self._is_known() else "unknown"

    def _is_known(self) -> bool:
        """Whether the inputs act on the loss only through a known one, or else through a classifier's scores.

        Members, auxiliary heads and a classifier's MixUp have several losses on the same labels.
        """
        nodes = nodes_behind(self._loss)
        terms = [term for term in self._terms if term[1] in nodes]
        if not all(_are_alike(terms[0][0], use) for use, *_ in terms):
            return False
        losses = [node for use, node, entries in terms if _is_whole_loss(use, entries, self.size)]
        return not reaches(self._loss, self._leaf, barriers=[*losses, *self._class_scores])

    def _note_use(self, use: Use, may_stop: bool = True) -> None:
        if use.kind != "regression" and self._has_labels(use) and self._has_one_class_each(use):
            self._class_scores.append(use.scores.value.grad_fn)
        self.uses.append(use)

    def _compute(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any], use: Use | None) -> Any:
        result = func(*detached_for_numpy(func, args), **kwargs)
        if use is not None and use.kind != "prediction" and self._has_labels(use) and isinstance(result, Tensor):
            self._terms.append((use, result.grad_fn, result.numel()))
        return result

    def _is_left_out(self, site: Site, name: str, args: tuple[Any, ...]) -> bool:
        if name == "backward":
            self.note_backward(args[0])
        return super()._is_left_out(site, name, args)

    def _has_labels(self, use: Use) -> bool:
        """A contrastive loss makes up its own."""
        return bool(use.label_origin.items or self.flow.read_in_python)

    def _has_one_class_each(self, use: Use) -> bool:
        scores = use.scores.value
        is_flat = scores.shape[2:].numel() == 1 and scores.ndim > 0 and use.labels.shape[:1] == scores.shape[:1]
        if not is_flat or any(
            shape[1:].numel() > scores.shape[1:].numel() for shape in self.shapes_of(use.label_origin)
        ):
            return False
        return use.labels.numel() == len(scores) or use.function not in BINARY_LOSSES


def _are_alike(first: Use, other: Use) -> bool:
    """Whether an attack on the labels of one loss also serves the other."""
    if first.kind != other.kind or (first.kind == "regression" and first.function != other.function):
        return False
    if first.label_origin.items != other.label_origin.items:
        return False
    if first.labels.numel() != other.labels.numel():  # some may be soft
        return first.kind == "loss" and first.scores.value.shape == other.scores.value.shape
    # The two losses of MixUp are joined into soft labels, which only classes have.
    if MIXED in other.sources and (first.kind != "loss" or other.labels.numel() == len(other.scores.value)):
        return first.kind == "loss"
    return torch.equal(first.labels.flatten().float(), other.labels.flatten().float())


def _is_whole_loss(use: Use, entries: int, size: int) -> bool:
    """Not if the step goes on to weigh or mask the entries of a sample."""
    is_single = use.labels.numel() <= size
    is_like_ours = (
        use.kind == "loss"
        or use.function in _PLAIN_ERRORS
        or (is_single and use.function in ("huber_loss", "smooth_l1_loss"))
    )
    return is_like_ours and entries <= size
