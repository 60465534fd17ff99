"""Turning what a model returns into the outputs that a task reads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_robust.core.logits import Model, class_logits, find_logits, is_invalid, with_batch_axis
from lightning_robust.core.probe.exact_logits import ExactLogits
from lightning_robust.core.probe.output_kind import OutputForm, OutputKind
from lightning_robust.core.probe.straight_through import with_gradient_of
from lightning_robust.core.probe.unsquashed import Unsquashed
from lightning_robust.core.threat.space import at_least_float32


@dataclass(frozen=True)
class OutputReader:
    form: OutputForm
    takes_gradients: bool
    """Whether the model accepts inputs that require them."""
    kind: OutputKind = OutputKind.LOGITS
    has_one_output: bool = False
    mode: type[ExactLogits | Unsquashed] | None = None
    """Finds the scores behind outputs that saturate."""

    def outputs(self, model: Model, x: Tensor) -> Tensor:
        """In float32 or wider. For a classifier, `(B, K)` logits of which the largest is the model's own answer."""
        if self.mode is None:
            return self.as_logits(self.own_outputs(model, x))
        with self.mode() as mode:
            output = self.call(model, x)
        own, exact = self.as_logits(self.shaped(output, len(x))), mode.behind(output, self.kind)
        if exact is None:
            return own
        exact = self.shaped(exact, len(x)).to(own)
        # Probabilities that round to the same number are a tie for the model, whatever their logits say.
        if self.form == "classes" or (self.form == "maps" and self.kind is not OutputKind.SEPARATE_PROBABILITIES):
            same_answer = exact.argmax(dim=1, keepdim=True) == own.argmax(dim=1, keepdim=True)
        else:
            same_answer = (exact > 0) == (own > 0)
        is_valid = (~is_invalid(exact) & ~is_invalid(own)).view(-1, *[1] * (own.ndim - 1))
        return torch.where(same_answer & is_valid, exact, with_gradient_of(own, exact))

    def own_outputs(self, model: Model, x: Tensor) -> Tensor:
        """The model's values as they are, with a row for each input."""
        return self.shaped(self.call(model, x), len(x))

    def call(self, model: Model, x: Tensor) -> Tensor:
        # The copy protects x from models that work in place.
        return find_logits(model((x if self.takes_gradients else x.detach()).clone()))

    def shaped(self, output: Tensor, batch_size: int) -> Tensor:
        if self.form == "classes":
            return class_logits(output, batch_size)
        output = with_batch_axis(output, batch_size)
        if output.shape[:1] != (batch_size,) or not output.is_floating_point():
            raise ValueError(
                f"The model must return floats with a row for each of the {batch_size} inputs, but it returned "
                f"{output.dtype} values of shape {tuple(output.shape)}."
            )
        return output

    def as_logits(self, outputs: Tensor) -> Tensor:
        outputs = at_least_float32(outputs)
        if self.has_one_output and self.kind is not OutputKind.LOGITS:
            return class_logits(self.kind.to_logits(outputs[:, 1]), len(outputs))
        return self.kind.to_logits(outputs)
