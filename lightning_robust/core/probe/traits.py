"""What a few trial passes reveal about a model, as far as it would mislead an attack."""

from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.core.errors import DEPENDS_ON_BATCH, warn
from lightning_robust.core.guard import refuse_bound_inputs
from lightning_robust.core.lockstep import on_any_rank
from lightning_robust.core.logits import Model, differs, find_logits, is_invalid
from lightning_robust.core.probe.call_trace import CallTrace
from lightning_robust.core.probe.choices import choose_best
from lightning_robust.core.probe.exact_logits import ExactLogits, may_saturate
from lightning_robust.core.probe.gradient_cuts import Cut, GradientCuts
from lightning_robust.core.probe.output_items import has_unnamed_items
from lightning_robust.core.probe.output_kind import OutputForm, ValueRanges
from lightning_robust.core.probe.output_reader import OutputReader
from lightning_robust.core.probe.passage import Passage, find_passage
from lightning_robust.core.probe.unsquashed import SQUASHES
from lightning_robust.core.random_state import RandomState, forked_random_state, generators_of
from lightning_robust.core.repeated_passes import speculate
from lightning_robust.core.rows import PROBE_SIZE, first_rows, on_rows, runs_whole_batch
from lightning_robust.core.sharding import is_sharded
from lightning_robust.core.speculation import Speculation, expecting, once_confirmed, rarely

_REPEATS_WHEN_DRAWING = 16


@dataclass(frozen=True)
class ModelTraits:
    """They hold for any batch with the same signature, and keep neither the model nor a tensor alive."""

    samples: int
    """How many the model was probed on."""
    signature: Hashable
    """What the first pass showed. Samples that take another branch of the model give another."""
    reader: OutputReader
    dtype: torch.dtype
    output_shape: torch.Size
    """For one sample."""
    bytes_per_sample: int
    """Of the largest activation."""
    has_unnamed_items: bool
    may_be_squashed: bool
    makes_choices: bool
    passage: Passage | None
    is_partly_opaque: bool
    draws: bool
    """It takes random numbers, whether or not they change its outputs."""
    is_random: bool
    depends_on_batch: bool

    def hold_for(self, samples: int) -> bool:
        """More samples may show more, and random numbers that changed nothing for some may do so for others."""
        return samples <= self.samples and (self.is_random or not self.draws)


class BatchLoss(nn.Module):
    """A model that gives a training step's loss, on batch after batch.

    Each trial pass costs a whole step, so it keeps its traits, and one pass for each call confirms them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.traits: dict[tuple[OutputForm, bool], ModelTraits] = {}


def probe_model(
    model: Model, x: Tensor, form: OutputForm, forward_only: bool, known: ModelTraits | None = None
) -> ModelTraits:
    """Call it inside the guard. With `forward_only` it keeps no activations, so it cannot look for hidden gradients.

    If the first pass confirms the `known` traits of an earlier batch, it is the only one.
    """
    kept, key = model.traits if isinstance(model, BatchLoss) else {}, (form, forward_only)
    traits = speculate(partial(_probe, model, x, form, forward_only, known or kept.get(key)), model, x, Speculation())
    once_confirmed(partial(kept.update, {key: traits}))
    return traits


def _probe(model: Model, x: Tensor, form: OutputForm, forward_only: bool, known: ModelTraits | None) -> ModelTraits:
    sharded, trace, before = is_sharded(model), CallTrace(), RandomState({x.device}, generators_of(model))
    with first_rows(x) as probe:
        is_loss, ranges = isinstance(model, BatchLoss), ValueRanges(probe)
        with (
            nullcontext() if sharded or forward_only or is_loss else trace,
            torch.no_grad() if forward_only and not sharded else nullcontext(),
            nullcontext() if form == "values" else ranges,
            GradientCuts(probe.shape) as cuts,
        ):
            first, takes_gradients = _first_call(model, probe)
            output = find_logits(first)
        draws, reader = before.has_advanced(), OutputReader(form, takes_gradients)
        reference = reader.shaped(output, len(probe)).detach()
        kind = ranges.kind_of(output, model, probe, form)
        cut = cuts.before(output, is_loss) if takes_gradients else Cut.PASSABLE | Cut.OPAQUE
        signature = frozenset(cuts.called), cut, draws, kind, rarely(is_invalid(reference))
        is_new = known is None or not known.hold_for(len(probe)) or known.signature != signature
        if not (on_any_rank(is_new) if sharded else is_new) and known is not None:
            return known
        mode = ExactLogits if form != "values" and may_saturate(model, probe, kind, cuts.called) else None
        has_one_output = form == "classes" and output.numel() == len(probe)
        reader = replace(reader, kind=kind, has_one_output=has_one_output, mode=mode)
        passage, is_partly_opaque = find_passage(model, probe, Cut.NONE if forward_only else cut)
        with torch.no_grad():
            if draws:
                is_random = _varies_over_draws(model, reader, probe, reference.dtype)
            else:
                is_random = rarely(differs(reader.own_outputs(model, probe), reference))
            depends_on_batch = _depends_on_batch(model, reader, probe, None if draws else reference)
        if depends_on_batch and not is_random:
            refuse_bound_inputs(model, probe)
            warn(DEPENDS_ON_BATCH)
    return ModelTraits(
        samples=len(probe),
        signature=signature,
        reader=reader,
        dtype=reference.dtype,
        output_shape=reference.shape[1:],
        bytes_per_sample=max(trace.largest_activation(len(probe)), probe.nbytes, len(probe)) // len(probe),
        has_unnamed_items=has_unnamed_items(first),
        may_be_squashed=form == "classes" and not SQUASHES.isdisjoint(cuts.called),
        makes_choices=choose_best.__name__ in cuts.called,
        passage=passage,
        is_partly_opaque=is_partly_opaque,
        draws=draws,
        is_random=is_random,
        depends_on_batch=depends_on_batch,
    )


def _first_call(model: Model, probe: Tensor) -> tuple[Any, bool]:
    """The output, and whether the model accepts inputs that require gradients."""
    try:
        return model(probe.detach().requires_grad_(probe.is_floating_point()).clone()), True
    except RuntimeError as error:
        if "numpy() on Tensor that requires grad" not in str(error):
            raise
        return model(probe.clone()), False  # Square and BPDA can attack such a model
    except (AttributeError, LookupError, TypeError) as error:
        raise TypeError(
            f"Calling the model as model(x), with inputs of shape {tuple(probe.shape)}, raised {error!r}. It must "
            'take the inputs alone. If a submodule does, name it with model="dotted.path".'
        ) from error


def _varies_over_draws(model: Model, reader: OutputReader, probe: Tensor, dtype: torch.dtype) -> bool:
    # Under FSDP2 all passes run whatever the earlier ones showed, which keeps the ranks in step.
    varies, runs_all = False, is_sharded(model)
    for number in range(PROBE_SIZE):
        rows = probe.new_full((2,), number % len(probe), dtype=torch.long)  # batch statistics need two
        with on_rows(rows):
            first, *others = (reader.outputs(model, probe[rows]).to(dtype) for _ in range(_REPEATS_WHEN_DRAWING))
        varies |= expecting(True, differs(torch.stack(others), first))
        if varies and not runs_all:
            break
    return varies


def _depends_on_batch(model: Model, reader: OutputReader, probe: Tensor, reference: Tensor | None) -> bool:
    """`reference` is the output on `probe`, unless the model draws random numbers."""
    if runs_whole_batch():
        return False

    def outputs_on(inputs: Tensor) -> Tensor:
        with forked_random_state({probe.device}, generators_of(model)) if reference is None else nullcontext():
            return reader.own_outputs(model, inputs)

    # Two samples, since the batch's maximum may be in one. With the same draws, only the same row gets the same noise.
    together, differences = outputs_on(probe) if reference is None else reference, []
    for row in (0, len(probe) - 1):
        with on_rows(slice(row, row + 1)):
            alone = outputs_on(probe[row].expand_as(probe).contiguous())
        differences.append(differs(alone[row if reference is None else 0], together[row]))
    return rarely(torch.stack(differences))
