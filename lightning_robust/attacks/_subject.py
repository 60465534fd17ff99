"""The user's own model under attack, and what a few probing passes reveal about it."""

import copy
import functools
import math
import pickle
import random
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_robust._discovery import Model
from lightning_robust._errors import warn
from lightning_robust._logits import class_logits, find_logits, is_invalid
from lightning_robust._sharding import is_sharded
from lightning_robust._space import at_least_float32
from lightning_robust.attacks._outputs import Scale, hides_part_of_gradient, scale_of
from lightning_robust.attacks._tape import Tape

PROBE_SIZE = 4

# Chunks keep the largest activation near this size, so that a layer's input and output stay in the CPU's cache and
# the allocator reuses memory instead of mapping fresh pages.
_CHUNK_BYTES = 5 * 2**20
_SMALLEST_CHUNK = 4
# torch keeps a compiled kernel for each batch size that it meets. As samples drop out, that would add up to hundreds
# of megabytes, so chunks come in about this many sizes.
_SIZES_OF_CHUNK = 10
# A size that a long attack stays at is worth a kernel of its own.
_PASSES_BEFORE_EXACT_SIZE = 100
_REPEATS_WHEN_DRAWING = 8


class Steering(NamedTuple):
    """How a wrapper changes the gradient that its attack follows. `draw` numbers the passes."""

    samples: int = 1
    """The passes to average at each step."""
    transform: Callable[[Tensor, int], Tensor] | None = None
    """`(inputs, draw)`, before each pass."""
    scores: Callable[[Tensor, int], Tensor] | None = None
    """`(sample keys, draw)`, after each pass: what the loss is taken of, in place of the logits."""


class Subject:
    """Use it inside the evaluation guard. Building it warns about outputs that make attacks unreliable.

    With `forward_only` it keeps no activations, and so cannot warn of hidden gradients or size chunks.

    Attributes:
        num_classes: 2 for a model with one logit.
        dtype: Of the outputs.
        repeatable: A sample's output depends on that sample alone, not on chance or on the rest of the batch.
        divisible: Batches may be split and thinned. Otherwise every pass takes the whole batch and none is skipped.
        scale: Whether the outputs are logits or probabilities. Those of a model that is no classifier stay as they are.
    """

    def __init__(self, model: Model, x: Tensor, *, is_classifier: bool = True, forward_only: bool = False) -> None:
        self.model, self.steering = model, Steering()
        probe, sharded, tape = x[:PROBE_SIZE], is_sharded(model), Tape()
        before = random_state(x.device)
        # Under FSDP2, a second pass that depends on the outputs would put the ranks out of step.
        keeps_graph = sharded or not forward_only
        with nullcontext() if sharded or forward_only else tape, nullcontext() if keeps_graph else torch.no_grad():
            first, self._takes_gradients = _first_call(model, probe)
            output = find_logits(first)
        if not keeps_graph and ((output >= 0) & (output <= 1)).all():  # only the graph shows a final sigmoid
            output = find_logits(_first_call(model, probe)[0])
        draws = random_state(x.device) != before
        reference = class_logits(output, len(probe)).detach()
        self.num_classes, self.dtype = reference.shape[1], reference.dtype
        self._hides_gradient = hides_part_of_gradient(tape, output)
        self.scale = scale_of(output, len(probe)) if is_classifier else Scale.LOGITS
        self._has_one_output = output.numel() == len(probe)
        if self.scale is not Scale.LOGITS:
            warn(
                "The model's outputs are probabilities, not logits. Saturated probabilities hide gradients, so the "
                "figure may be too good. Remove the final softmax or sigmoid."
            )
        # All passes run whatever the earlier ones showed, which keeps the ranks of a sharded model in step.
        with torch.no_grad():
            again = [self._outputs(probe) for _ in range(_REPEATS_WHEN_DRAWING if draws else 1)]
            alone = self._outputs(probe[:1].expand_as(probe).contiguous())
        self.repeatable = _check_repeatable(reference, again, alone)
        self.divisible = self.repeatable and not sharded
        self.chunk_size, self._granule = len(x), 1
        self._passes_by_size: Counter[int] = Counter()
        if self.divisible and x.is_cpu:
            per_sample = max(tape.largest_activation(len(probe)), probe.nbytes, len(probe)) // len(probe)
            self.chunk_size = max(_CHUNK_BYTES // per_sample, _SMALLEST_CHUNK)
            self._granule = max(min(self.chunk_size, len(x)) // _SIZES_OF_CHUNK, 1)
            _encourage_memory_reuse()

    def steered(self, steering: Steering) -> "Subject":
        twin = copy.copy(self)
        twin.steering = steering
        return twin

    def undivided(self) -> "Subject":
        twin = copy.copy(self)
        twin.divisible = False
        return twin

    def warn_if_gradient_is_hidden(self) -> None:
        if self._hides_gradient:
            warn(
                "Part of the model runs under no_grad or is detached, so the attack is blind to it and the figure "
                "may be too good. Freeze that part with requires_grad_(False) instead."
            )

    def forward(self, x: Tensor) -> Tensor:
        """`(B, K)` scores, of which the largest is the model's answer."""
        outputs = self._outputs(x)
        if self._has_one_output and self.scale is not Scale.LOGITS:
            return class_logits(self.scale.to_logits(outputs[:, 1]), len(x))
        return outputs

    def as_logits(self, scores: Tensor) -> Tensor:
        """The result of `forward` on the scale that losses expect, in float32 or wider."""
        scores = at_least_float32(scores)
        return scores if self._has_one_output else self.scale.to_logits(scores)

    def _outputs(self, x: Tensor) -> Tensor:
        # The copy protects x from models that work in place.
        return class_logits(self.model((x if self._takes_gradients else x.detach()).clone()), len(x))

    def chunks(self, count: int) -> list[slice]:
        """Slices of about the chunk size that cover `count` samples. Only the last may need padding."""
        parts, granules = max(1, round(count / self.chunk_size)), math.ceil(count / self._granule)
        return [slice(*ends) for ends in pairwise(granules * p // parts * self._granule for p in range(parts + 1))]

    def padded(self, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`forward(x)`, run at one of the few sizes that chunks have."""
        self._passes_by_size[len(x)] += 1
        missing = -len(x) % self._granule if self._passes_by_size[len(x)] <= _PASSES_BEFORE_EXACT_SIZE else 0
        return (
            forward(torch.cat([x, x[:1].detach().expand(missing, *x.shape[1:])]))[: len(x)] if missing else forward(x)
        )

    @torch.no_grad()
    def logits(self, x: Tensor) -> Tensor:
        """The model's own verdict on a batch that is not empty."""
        logits = torch.cat([self.padded(self.forward, x[chunk]) for chunk in self.chunks(len(x))])
        warn_if_invalid(logits)
        return logits


@functools.cache
def _encourage_memory_reuse() -> None:
    """glibc returns freed memory to the system past twice the largest block it has seen, up to a limit of 32 MiB.

    Showing it one such block, which is never touched, saves faulting every chunk's pages in again at every step.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def _check_repeatable(reference: Tensor, again: list[Tensor], alone: Tensor) -> bool:
    """`again` repeats the probe, and `alone` is a batch of nothing but its first sample."""
    if not all(agree(logits, reference) for logits in again):
        warn(
            "The model's outputs are random in eval mode. Noise misleads gradient attacks, so the figure may be "
            "too good. Switch the randomness off in eval mode, or attack the average of many passes with EOT."
        )
        return False
    if not agree(alone[:1], reference[:1]):
        warn(
            "A sample's output depends on the rest of its batch in eval mode, so the figure depends on the batch "
            "size. Give batch norm layers running statistics (track_running_stats=True)."
        )
        return False
    return True


def warn_if_invalid(logits: Tensor) -> None:
    if is_invalid(logits).any():
        warn("The model returned NaN or infinite outputs. Those samples count as wrong.")


def rounding_tolerance(dtype: torch.dtype) -> float:
    """Relative to the largest logit."""
    return max(torch.finfo(dtype).eps ** 0.5, 1e-3)


def agree(logits: Tensor, reference: Tensor) -> bool:
    """Whether two sets of logits differ by no more than rounding."""
    tolerance = rounding_tolerance(reference.dtype)
    logits, reference = at_least_float32(logits), at_least_float32(reference)
    scale = max(reference.nan_to_num(0, 0, 0).abs().max().item(), 1e-3)
    return torch.allclose(logits, reference, rtol=0, atol=tolerance * scale, equal_nan=True)


def _first_call(model: Model, probe: Tensor) -> tuple[object, bool]:
    """The output, and whether the model accepts inputs that require gradients."""
    try:
        return model(probe.detach().requires_grad_().clone()), True
    except RuntimeError as error:
        if "numpy() on Tensor that requires grad" not in str(error):
            raise
        return model(probe.clone()), False  # Square and BPDA can attack such a model
    except (AttributeError, LookupError, TypeError) as error:
        raise TypeError(
            f"Calling the model as model(x), with inputs of shape {tuple(probe.shape)}, raised {error!r}. It must "
            'take the inputs alone. If a submodule does, name it with model="dotted.path".'
        ) from error


def random_state(device: torch.device) -> list[object]:
    state: list[object] = [
        random.getstate(),
        pickle.dumps(np.random.get_state()),
        torch.get_rng_state().numpy().tobytes(),
    ]
    if device.type != "cpu":
        state.append(torch.get_device_module(device).get_rng_state(device).tolist())
    return state
