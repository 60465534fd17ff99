"""A model's hard choice between options, such as the poses of an image, in a form that attacks can see and steer."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary

from lightning_robust.core.logits import Model
from lightning_robust.core.probe.output_reader import OutputReader
from lightning_robust.core.probe.straight_through import with_gradient_of
from lightning_robust.core.rows import own_rows
from lightning_robust.core.torch_calls import Function


def choose_best(scores: Tensor, may_saturate: bool) -> Tensor:
    """From `(B, options)` scores, weights that the best options share, with the gradient of the softmax.

    Unless it `may_saturate`, the softmax is warmed until the best option leads by at most 1, so that an attack gets a
    gradient from a confident choice too. Torch function modes see all this as one call, wherever it is made.
    """
    if has_torch_function_unary(scores):
        return handle_torch_function(choose_best, (scores,), scores, may_saturate)
    best, second = scores.detach().topk(2, dim=1).values.chunk(2, dim=1)
    warmed = scores if may_saturate else scores / (best - second).clamp(min=1)
    return with_gradient_of(_shares_of_the_best(scores), warmed.softmax(dim=1))


def _shares_of_the_best(scores: Tensor) -> Tensor:
    is_best = (scores == scores.amax(dim=1, keepdim=True)).to(scores.dtype)
    return is_best / is_best.sum(dim=1, keepdim=True)


class Option(NamedTuple):
    choice: int | None
    """Which of the choices of a pass, in their order. `None` stands for all that have the column."""
    column: int

    def applies_to(self, choice: int, scores: Tensor) -> bool:
        return self.choice in (None, choice) and self.column < scores.shape[1]


class Choices(TorchFunctionMode):
    """Keeps the scores of the choices of one pass. A `forced` option is taken whatever its score.

    The other choices are the model's own, with their true gradient of zero.
    """

    def __init__(self, forced: Option | None = None) -> None:
        super().__init__()
        self._forced = forced
        self.scores: list[Tensor] = []

    @property
    def options(self) -> list[Option]:
        """Members of an ensemble tend to turn together, and one that turns alone may be outvoted."""
        counts = [scores.shape[1] for scores in self.scores]
        together = [Option(None, column) for column in range(max(counts))] if len(counts) > 1 else []
        return together + [Option(choice, column) for choice, count in enumerate(counts) for column in range(count)]

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is choose_best:
            self.scores.append(scores := args[0])
            if self._forced is not None and self._forced.applies_to(len(self.scores) - 1, scores):
                return _is_column(scores, self._forced.column).to(scores.dtype)
            return _shares_of_the_best(scores)
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class ChoiceReader(OutputReader):
    """Gives logits whose gradient leaves out the choices.

    With an `option`, they are those that it leads to, and further columns have its lead over each other option.
    """

    option: Option | None = None

    def outputs(self, model: Model, x: Tensor) -> Tensor:
        with Choices(self.option) as choices:
            logits = super().outputs(model, x)
        if self.option is None:
            return logits
        forced = (own_rows(scores) for n, scores in enumerate(choices.scores) if self.option.applies_to(n, scores))
        leads = [_leads(scores, self.option.column).to(logits) for scores in forced if len(scores) == len(x)]
        # A model may skip a choice, or make it for crops and not for samples. Then only the logits steer.
        return torch.cat([logits, *(leads or [logits.new_ones(len(x), 1)])], dim=1)


def _leads(scores: Tensor, column: int) -> Tensor:
    return scores[:, column, None] - torch.cat([scores[:, :column], scores[:, column + 1 :]], dim=1)


def _is_column(scores: Tensor, column: int) -> Tensor:
    return (torch.arange(scores.shape[1], device=scores.device) == column).expand_as(scores)
