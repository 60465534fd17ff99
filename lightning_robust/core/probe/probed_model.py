"""The user's model as attacks and metrics call it, adapted to its traits."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_robust.core.guard import seed_global_generators
from lightning_robust.core.lockstep import on_any_rank
from lightning_robust.core.logits import Model, agree, class_logits, warn_if_invalid
from lightning_robust.core.probe.cache import traits_of
from lightning_robust.core.probe.choices import ChoiceReader, Choices, Option
from lightning_robust.core.probe.chunking import Chunking
from lightning_robust.core.probe.gradient_transform import GradientTransform
from lightning_robust.core.probe.output_items import refuse_if_another_item_fits
from lightning_robust.core.probe.output_kind import OutputForm, OutputKind
from lightning_robust.core.probe.traits import probe_model
from lightning_robust.core.probe.unsquashed import Unsquashed
from lightning_robust.core.random_state import RandomState, forked_random_state, generators_of
from lightning_robust.core.rows import first_rows, on_rows, runs_whole_batch
from lightning_robust.core.sharding import is_sharded
from lightning_robust.core.threat.space import at_least_float32

_DRAWS_FOR_A_GRADIENT = 20  # as in the published AutoAttack for random models

LABELS_FOR_SCORES = (
    "The model gives labels, or probabilities that are all 0 and 1, and no scores can be seen behind them. No search "
    "can tell how near an error is, so the result would be far too good. Give it a model that returns its logits."
)


class ProbedModel:
    """A model for one batch `x`, inside the evaluation guard.

    Args:
        y: The true labels, with which it refuses a classifier whose first output is plainly not its logits.
        form: What the outputs are read as.
        forward_only: No gradients will be taken.
        afresh: Probe even if this pass has done so, since the model may have been changed.

    Attributes:
        output_shape: For one sample.
        num_classes: Its number of entries, which is 2 for a classifier with one logit.
        dtype: Of the model's own outputs.
        is_random: Its outputs vary by chance. Gradients are then averaged over draws.
        repeatable: A sample's output depends on that sample alone, not on chance or on the rest of the batch.
        divisible: Batches may be split and thinned. Otherwise every rank has to make the same passes.
        allows_fast_path: Passes may be rewritten for speed.
        passing_gradients: Makes the context for a pass that is to be differentiated.
        is_partly_opaque: Even there, the gradient leaves out a part of the model.
        makes_choices: Its output jumps where `choose_best` takes another option.
    """

    def __init__(
        self,
        model: Model,
        x: Tensor,
        y: Tensor | None = None,
        *,
        form: OutputForm = "classes",
        forward_only: bool = False,
        afresh: bool = False,
    ) -> None:
        self.model = model
        self._traits = traits = (probe_model if afresh else traits_of)(model, x, form, forward_only)
        self._reader, self.output_kind = traits.reader, traits.reader.kind
        self.output_shape, self.num_classes, self.dtype = traits.output_shape, traits.output_shape.numel(), traits.dtype
        self.is_random, self.is_partly_opaque = traits.is_random, traits.is_partly_opaque
        self.makes_choices = traits.makes_choices
        self.repeatable = not (traits.is_random or traits.depends_on_batch)
        self.allows_fast_path = self.repeatable and not is_sharded(model)
        self.divisible = self.allows_fast_path and not runs_whole_batch()
        self.chunks = Chunking(len(x), traits.bytes_per_sample if self.divisible and x.is_cpu else None)
        self.gradient_transform = GradientTransform(samples=_DRAWS_FOR_A_GRADIENT if self.is_random else 1)
        self.passing_gradients: Callable[[], AbstractContextManager[Any]]
        self.passing_gradients = nullcontext if traits.passage is None else traits.passage.open()
        self._generators = generators_of(model) if traits.draws or traits.is_random else []
        self._verdict_draws = self._reserved_draws(x) if self.is_random else None
        if y is not None and form == "classes":
            self.check_output_items(x, y)

    def check_output_items(self, x: Tensor, y: Tensor) -> None:
        if self._traits.has_unnamed_items:
            refuse_if_another_item_fits(self.model, x, y)

    def forward(self, x: Tensor) -> Tensor:
        """In float32 or wider. For a classifier, `(B, K)` logits of which the largest is the model's own answer."""
        return self._reader.outputs(self.model, x)

    def padded_forward(self, x: Tensor) -> Tensor:
        """For one chunk."""
        return self.chunks.padded(self.forward, x)

    @torch.no_grad()
    def logits(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        """The model's own verdict on inputs, at least one, that stand for these of the samples, or for all.

        A random model gives each verdict on a sample the same draw, so that its chance errors do not add up.
        """
        with on_rows(rows):
            if self._verdict_draws is None:
                logits = torch.cat(self.chunks.map(lambda chunk: self.padded_forward(x[chunk]), len(x)))
            else:
                with forked_random_state({x.device}, self._generators):
                    self._verdict_draws.restore()
                    logits = self._with_a_draw_for_each(x)
        warn_if_invalid(logits)
        return logits

    @torch.no_grad()
    def gives_labels(self, x: Tensor) -> Tensor:
        """For each sample: whether its outputs are whole numbers, as one-hot rows and saturated probabilities are."""
        outputs = at_least_float32(self._reader.own_outputs(self.model, x)).reshape(len(x), -1)
        is_a_tie = (outputs.amax(dim=1) == outputs.amin(dim=1)) & (self.output_kind is OutputKind.LOGITS)
        return ((outputs - outputs.round()).abs() < 1e-6).all(dim=1) & ~is_a_tie

    def with_same_draws(self, x: Tensor) -> AbstractContextManager[Any]:
        """For a pass whose random numbers the next pass is to get again."""
        return forked_random_state({x.device}, self._generators) if self.is_random else nullcontext()

    def rows_to_run(self, wanted: Tensor) -> Tensor:
        """The indices in a mask. If the model is not divisible, all of them as long as any rank wants one."""
        if not self.divisible:
            wanted = torch.full_like(wanted, on_any_rank(bool(wanted.any())))
        return wanted.nonzero().squeeze(1)

    def samples_to_run(self, index: Tensor, wanted: Tensor) -> Tensor:
        """`index[wanted]`, with as few others as keep the model's outputs the same and the ranks in step."""
        if not (self.divisible or on_any_rank(bool(wanted.any()))):
            return index[:0]
        if self._traits.depends_on_batch:
            return index
        return index[wanted] if self.divisible or wanted.any() else index[:1]

    @property
    def passes_gradient_cuts(self) -> bool:
        """Whether the model has steps without a gradient of their own, such as rounding, that are given one."""
        return self.passing_gradients is not nullcontext

    @property
    def is_adapted(self) -> bool:
        """Whether attacks get other gradients than the model gives, or are followed by a search that needs none."""
        changes_gradients = self.passes_gradient_cuts or self._reader.mode is not None
        return changes_gradients or self.is_random or self.is_partly_opaque

    def with_gradient_transform(self, **changes: Any) -> "ProbedModel":
        return self._changed(gradient_transform=self.gradient_transform._replace(**changes))

    def undivided(self) -> "ProbedModel":
        return self._changed(divisible=False, allows_fast_path=False)

    def unadapted(self) -> "ProbedModel":
        """With the gradients that the model itself gives, one draw at a time."""
        plain = self._changed(passing_gradients=nullcontext, _reader=replace(self._reader, mode=None))
        return plain.with_gradient_transform(samples=1)

    @torch.no_grad()
    def unsquashed(self, x: Tensor) -> "ProbedModel | None":
        """With the scores from before the model's last squashes, if `forward` does not give those already."""
        if not self._traits.may_be_squashed:
            return None
        with first_rows(x) as probe:
            with forked_random_state({x.device}, self._generators), Unsquashed() as mode:
                output = self._reader.call(self.model, probe)
            if (scores := mode.behind(output, self.output_kind)) is None:
                return None
            is_known = agree(class_logits(scores, len(probe)).float(), self.forward(probe).float())
        return self._changed(_reader=replace(self._reader, mode=Unsquashed)) if on_any_rank(not is_known) else None

    @torch.no_grad()
    def options(self, x: Tensor) -> list[Option]:
        """Those of all the hard choices that the model makes with `choose_best`."""
        if not self.makes_choices:
            return []
        with first_rows(x) as probe, forked_random_state({x.device}, self._generators), Choices() as choices:
            self._reader.call(self.model, probe)
        return choices.options

    def with_fixed_choices(self, option: Option | None = None) -> "ProbedModel":
        """Its outputs are those of a `ChoiceReader`."""
        if not self.makes_choices:
            return self
        return self._changed(_reader=replace(ChoiceReader(**vars(self._reader)), option=option))

    def _changed(self, **attributes: Any) -> "ProbedModel":
        twin = copy.copy(self)
        vars(twin).update(attributes)
        return twin

    def _reserved_draws(self, x: Tensor) -> RandomState:
        """Random numbers for the verdicts, which no search gets to see."""
        state = RandomState({x.device}, self._generators)
        seed_global_generators(int(torch.randint(2**62, (), device="cpu")), x.device)
        return state

    def _with_a_draw_for_each(self, x: Tensor) -> Tensor:
        """A model may draw once for a whole pass, as when it picks one of its members."""
        if self._traits.depends_on_batch or is_sharded(self.model) or runs_whole_batch():
            return self.forward(x)
        logits = []
        for row in range(len(x)):
            with on_rows(slice(row, row + 1)):
                logits.append(self.forward(x[row : row + 1]))
        return torch.cat(logits)
