"""What a watched run says about how to treat a step's batches."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.core.discovery.batch_items import is_per_sample, items_of
from lightning_robust.core.discovery.batch_reader import BatchReader
from lightning_robust.core.discovery.choice.prediction import Prediction
from lightning_robust.core.discovery.choice.step_labels import label_path_of
from lightning_robust.core.discovery.module_calls import Arguments, arguments_of
from lightning_robust.core.discovery.step_runner import StepRunner
from lightning_robust.core.discovery.watch.dataflow import MIXED, Scores
from lightning_robust.core.discovery.watch.step_watch import ModuleCall, Watch
from lightning_robust.core.logits import agree, find_logits
from lightning_robust.core.probe.output_items import has_unnamed_items
from lightning_robust.core.torch_calls import tensors_in


@dataclass
class Findings:
    """They take trial passes, and hold for every batch on which the step takes the same path.

    Attributes:
        is_direct: The user's own model, called on the inputs alone, is the step's function.
        combiner: The model that joins the members which the step calls one by one. It takes what the first gets.
        needs_whole_batch: The step fails, or gives other scores, on a part of its batch.
        spares_networks: Even so, its networks can be run on a part.
        passes_detach: The scores have a gradient only without the step's calls of `detach`.
        as_floats: For whole-number inputs, the factor with which floats give the step the same scores.
    """

    is_direct: bool = False
    combiner: nn.Module | None = None
    needs_whole_batch: bool = False
    spares_networks: bool = False
    passes_detach: bool = False
    as_floats: float | None = None


class StepPlan:
    """The part of a `Watch` that outlives it.

    Attributes:
        label_path: The item of the batch that holds the labels, or `None` if the step computes them.
        first_call: Of the step's first network, or of the one that `model=` names.
        networks: The modules with parameters that the step itself calls.
        draws: The step's own code draws random numbers or mixes its samples.
        may_vary: Other batches may take another path, as past an `if` or through a layer that does nothing yet.
        needs_rows: The scores depend on more of a sample than its input.
    """

    def __init__(
        self, runner: StepRunner, watch: Watch, prediction: Prediction, reader: BatchReader, batch: Any
    ) -> None:
        self.runner, self.prediction, self.sites, self.uses_seen = runner, prediction, watch.sites, watch.uses_seen
        self.label_path = label_path_of(watch, prediction, reader, batch)
        self.first_call = watch.named_call or next((call for call in watch.calls if call.is_network), None)
        self.networks = {call.module for call in watch.calls if call.is_network}
        self.draws = watch.step_draws or MIXED in prediction.scores.origin.sources
        self.network_draws = watch.network_draws
        self.may_vary = watch.has_branched or not all(call.is_network for call in watch.calls)
        scores = [prediction.scores, *(use.scores for use in watch.uses if prediction.is_one_of_several)]
        unseen = (item for item in items_of(batch, watch.size).values() if not isinstance(item, Tensor))
        self.needs_rows = bool(watch.flow.read_in_python.union(*(each.origin.items for each in scores))) or any(
            is_per_sample(item, watch.size) for item in unseen
        )
        self.findings = Findings()

    @property
    def path(self) -> tuple[Any, ...]:
        """Equal for runs that take the same way through the step."""
        is_alone = self.first_call is not None and self.first_call.takes_inputs_alone
        return self.prediction.scores.point, self.label_path, self.draws, self.needs_rows, is_alone

    def compare_with(self, model: nn.Module | None, is_named: bool, x: Tensor) -> Findings:
        """Whether the user's own model is the step's function, or at least joins the members that the step calls."""
        scores, first, is_one_of_several = self.prediction.scores, self.first_call, self.prediction.is_one_of_several
        if is_named and scores.point.site.callee is not model:
            return Findings(is_direct=True)
        if model is None or first is None:
            return Findings()
        is_plain = x.is_floating_point() and scores.are_logits and scores.origin.rows is None
        is_plain = is_plain and not self.draws and not scores.origin.items
        if first.module is model:
            is_its_output = (scores.point.site.callee, scores.point.ordinal) == (model, 0)
            is_its_logits = scores.point.item is None or _are_named_logits(scores.value, first.output)
            return Findings(is_direct=is_plain and first.takes_inputs_alone and is_its_output and is_its_logits)
        if is_plain and (is_one_of_several or first.takes_inputs_alone) and _feeds_alike(model, ((x,), {}), first):
            return Findings(is_direct=is_one_of_several or _gives(model, x, scores.value))
        return Findings(combiner=model if is_one_of_several and _feeds_alike(model, first.arguments, first) else None)

    def scores_of(self, named: nn.Module | None) -> Scores | None:
        """The step's scores, unless they are only a member's, or not those of the model that the user has named."""
        scores = self.prediction.scores
        is_anothers = named is not None and scores.point.site.callee is not named
        return None if is_anothers or self.prediction.is_one_of_several else scores

    def release(self) -> None:
        """Let go of what is as large as the batch or its scores, and only served the checks."""
        if self.first_call is not None:
            self.first_call.arguments, self.first_call.output, self.first_call.items = ((), {}), None, []
        self.prediction.scores.release()
        if (use := self.prediction.use) is not None:
            use.scores.release()
            self.prediction = self.prediction._replace(use=replace(use, labels=use.labels.new_empty(0)))

    def refusal_of_prediction(self) -> str | None:
        if not self.prediction.is_one_of_several or self.findings.is_direct or self.findings.combiner is not None:
            return None
        return (
            f"{self.runner.name} has several sets of scores, and no forward() or accuracy shows how they make one "
            'prediction. Add a forward() that returns it, or name one classifier with model="dotted.path".'
        )


def is_close(output: Any, expected: Tensor) -> bool:
    scores = find_logits(output)
    if scores.squeeze().shape != expected.squeeze().shape:
        return False
    return not scores.numel() or agree(scores.reshape(expected.shape), expected)


def _are_named_logits(scores: Tensor, output: Any) -> bool:
    with suppress(TypeError):
        return not has_unnamed_items(output) and is_close(output, scores)
    return False


def _feeds_alike(model: nn.Module, arguments: Arguments, first: ModuleCall) -> bool:
    """Whether `model`, called with `arguments`, gives the step's first network what the step gave it."""
    args = [value.clone() if isinstance(value, Tensor) else value for value in arguments[0]]
    with suppress(Exception), torch.no_grad():
        seen = arguments_of(first.module, lambda: model(*args, **arguments[1]))
        own, others = list(tensors_in(first.arguments)), list(tensors_in(seen))
        return seen is not None and len(own) == len(others) and all(map(torch.equal, own, others))
    return False


def _gives(model: nn.Module, x: Tensor, expected: Tensor) -> bool:
    with suppress(Exception), torch.no_grad():
        output = model(x.clone())
        return not has_unnamed_items(output) and is_close(output, expected)
    return False
