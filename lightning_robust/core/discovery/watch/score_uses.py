"""Recognising the calls in which a step's scores meet its labels: losses, metrics and comparisons."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_robust.core.discovery.step_runner import CannotFollowError, Point
from lightning_robust.core.discovery.watch.dataflow import Dataflow, Origin, Scores, logit_of
from lightning_robust.core.host_copies import on_host
from lightning_robust.core.labels import are_distributions
from lightning_robust.core.logits import class_logits, within_zero_and_one
from lightning_robust.core.torch_calls import argument

_SHARE_OF_TIES = 0.1
CLASS_LOSSES = ("cross_entropy", "nll_loss", "multi_margin_loss")
BINARY_LOSSES = ("binary_cross_entropy", "binary_cross_entropy_with_logits")
ABSOLUTE_LOSSES = ("l1_loss", "smooth_l1_loss", "huber_loss")
_REGRESSION_LOSSES = ("mse_loss", *ABSOLUTE_LOSSES, "gaussian_nll_loss", "poisson_nll_loss")
RESIDUAL = "sub"
"""A regression loss by hand starts with a difference, which may be something else too."""


@dataclass(frozen=True, eq=False)
class Use:
    scores: Scores
    sources: frozenset[Hashable]
    """Those of the tensor that met the labels."""
    labels: Tensor
    label_origin: Origin
    kind: Literal["loss", "prediction", "regression"]
    ignore_index: int | None = None
    function: str | None = None
    """The name of the loss, if it is one of torch's."""

    @property
    def identity(self) -> Hashable:
        """Equal in the runs of a step."""
        return self.kind, self.scores.point, self.label_origin.point

    @property
    def subset(self) -> tuple[int, ...] | None:
        """The rows of the batch, if the step chose some."""
        return None if self.label_origin.rows is None else tuple(self.label_origin.rows.tolist())


def use_in_call(
    flow: Dataflow, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], in_network: bool
) -> Use | None:
    first, second = argument(args, kwargs, 0, "input"), argument(args, kwargs, 1, "target")
    if name in (*CLASS_LOSSES, *BINARY_LOSSES, "kl_div"):
        return _known_loss(flow, name, first, second, kwargs)
    if name in _REGRESSION_LOSSES:
        return _regression(flow, *_scores_first(flow, first, second), name)
    if name in ("eq", "ne"):
        predictions, labels = _scores_first(flow, first, second)
        if flow[predictions].link == "map":
            return _map(flow, predictions, labels, None)
        return _prediction(flow, predictions, labels, None) if flow[predictions].link == "decision" else None
    if name == RESIDUAL and not in_network:
        return _residual(flow, *_scores_first(flow, first, argument(args, kwargs, 1, "other")))
    return None if in_network else _written_out_loss(flow, name, args, kwargs)


def use_in_metric(flow: Dataflow, package: str, outputs: Any, labels: Any, settings: Mapping[str, Any]) -> Use | None:
    """For a class or function of torchmetrics from the module `package`, or a user's own `Metric`."""
    if not flow.meet(outputs, labels):
        return None
    if ".regression." in package:
        return _regression(flow, outputs, labels)
    if flow[outputs].link == "decision":
        return _prediction(flow, outputs, labels, settings.get("ignore_index"))
    if flow[outputs].link == "map":
        return _map(flow, outputs, labels, settings.get("ignore_index"))
    if (scores := flow.scores_in(outputs)) is None:
        return None
    threshold = settings.get("threshold", 0.5)
    if ".classification." in package and outputs.numel() == labels.numel() and threshold != 0.5:
        is_probability = within_zero_and_one(outputs)  # as torchmetrics decides it
        scores = (
            flow.with_threshold(scores, outputs, threshold)
            if is_probability
            else replace(scores, threshold=logit_of(threshold))
        )
    return Use(scores, flow[outputs].sources, labels, flow[labels], "prediction", settings.get("ignore_index"))


def _scores_first(flow: Dataflow, first: Any, second: Any) -> tuple[Any, Any]:
    return (first, second) if flow.is_from_input(first) else (second, first)


def _known_loss(flow: Dataflow, name: str, outputs: Any, labels: Any, settings: Mapping[str, Any]) -> Use | None:
    # Labels may have come through Python, where their source is lost.
    if not flow.is_from_input(outputs) or not isinstance(labels, Tensor) or flow.is_from_input(labels):
        return None
    scores = flow.scores_in(outputs, ("squash",))
    if scores is None or (name == "kl_div" and (settings.get("log_target") or not flow[labels].items)):
        return None
    if name == "binary_cross_entropy" and flow[outputs].link != "squash":
        scores = replace(scores, is_probability=True)
    return Use(scores, flow[outputs].sources, labels, flow[labels], "loss", settings.get("ignore_index"), name)


def _regression(flow: Dataflow, outputs: Any, targets: Any, function: str | None = None) -> Use | None:
    if not flow.meet(outputs, targets):
        return None
    # The Brier score is a squared error too: of probabilities, against one-hot rows or against zeros and ones.
    is_one_hot = are_distributions(targets) and bool((targets.amax(dim=1) == 1).all())
    is_single = outputs.shape[1:].numel() == 1 and flow[outputs].link == "squash"
    is_binary = is_single and bool(((targets == 0) | (targets == 1)).all())
    if (scores := flow.scores_in(outputs, ("squash",) if is_one_hot or is_binary else ())) is None:
        return None
    if is_one_hot or is_binary:
        return Use(scores, flow[outputs].sources, targets, flow[targets], "loss")
    return Use(scores, flow[outputs].sources, targets, flow[targets], "regression", function=function)


def _residual(flow: Dataflow, outputs: Any, targets: Any) -> Use | None:
    if not (flow.meet(outputs, targets) and targets.is_floating_point()) or outputs.shape != targets.shape:
        return None
    sources, scores = flow[outputs].sources, flow.scores_in(outputs, ())
    if scores is None or not any(isinstance(source, Point) for source in sources) or flow[targets].items <= sources:
        return None
    if len(on_host(targets).unique()) <= 2 and (targets == 0).any():  # labels, or a margin for each
        return None
    return Use(scores, sources, targets, flow[targets], "regression", function=RESIDUAL)


def _map(flow: Dataflow, predictions: Tensor, labels: Any, ignore_index: int | None) -> Use | None:
    scores = flow[predictions].behind
    if scores is None or not flow.meet(predictions, labels) or labels.numel() != predictions.numel():
        return None
    return Use(scores, flow[predictions].sources, labels, flow[labels], "prediction", ignore_index)


def _prediction(flow: Dataflow, predictions: Tensor, labels: Any, ignore_index: int | None) -> Use | None:
    scores, origin = flow[predictions].behind, flow[labels]
    if scores is None or not flow.meet(predictions, labels):
        return None
    sources, rows = flow[predictions].sources, flow[predictions].rows
    if predictions.ndim == labels.ndim == 2 and min(predictions.shape) > 1:  # the top k, along either axis
        axis = 0 if len(labels) == 1 or labels.stride(0) == 0 else 1
        predictions, labels = predictions.select(axis, 0), labels.select(axis, 0)
    logits = torch.atleast_1d(scores.to_logits(scores.value))
    classes = class_logits(logits, len(logits)).argmax(dim=1)
    if rows is not None and scores.origin.rows is None:  # it dropped samples after deciding
        classes = classes[rows.to(classes.device)]
    if not predictions.numel() == labels.numel() == len(classes):
        return None
    shifts = on_host(predictions.flatten().long() - classes)
    if len(shifts.unique()) == 1 and shifts[0] != 0:  # it shifts its predictions in place of its labels
        labels, origin = labels - shifts[0], replace(origin, point=None)
    elif shifts.count_nonzero() > _SHARE_OF_TIES * len(shifts) and logits.unique().numel() > 1:
        raise CannotFollowError("maps its predictions to other classes before it compares them with the labels")
    return Use(scores, sources, labels, origin, "prediction", ignore_index)


def _written_out_loss(flow: Dataflow, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Use | None:
    """A cross-entropy or a focal loss by hand: it picks the label's entry of a softmax, or weighs them all."""
    outputs = argument(args, kwargs, 0, "input")
    if name == "mul":
        outputs, labels = _scores_first(flow, outputs, argument(args, kwargs, 1, "other"))
    elif name in ("gather", "take_along_dim"):
        labels = argument(args, kwargs, 2, "index") if name == "gather" else argument(args, kwargs, 1, "indices")
    elif name == "getitem" and isinstance(args[1], tuple) and len(args[1]) == 2:
        labels = args[1][1]
    else:
        return None
    scores = flow[outputs].behind
    is_decided = flow[outputs].link in ("decision", "map")
    if scores is None or is_decided or outputs.ndim != 2 or not flow.meet(outputs, labels):
        return None
    if name != "mul":
        return (
            Use(scores, flow[outputs].sources, labels, flow[labels], "loss") if labels.numel() == len(outputs) else None
        )
    if labels.shape != outputs.shape:
        return None
    if are_distributions(seen := on_host(labels)):
        return Use(scores, flow[outputs].sources, labels, flow[labels], "loss")
    if are_distributions(-seen):
        return Use(scores, flow[outputs].sources, -labels, replace(flow[labels], point=None), "loss")
    return None
