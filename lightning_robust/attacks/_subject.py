"""The user's own model under attack, and what a few probing passes reveal about it."""

import functools
import pickle
import random
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from lightning_robust._discovery import Model
from lightning_robust._errors import warn
from lightning_robust._logits import class_logits, find_logits, is_invalid
from lightning_robust._sharding import is_sharded
from lightning_robust._space import at_least_float32
from lightning_robust.attacks._tape import Tape

PROBE_SIZE = 4

# Chunks keep the largest activation near this size, so that a layer's input and output stay in the CPU's cache and
# the allocator reuses memory instead of mapping fresh pages.
_CHUNK_BYTES = 5 * 2**20
_SMALLEST_CHUNK = 4
# Below this many input values a pass is too short for chunks to pay for measuring the model.
_CHUNKING_THRESHOLD = 2**15
_REPEATS_WHEN_DRAWING = 8
_RESHAPING_NODES = ("View", "Squeeze", "Unsqueeze", "Select", "Reshape", "Clone", "ToCopy")


class Subject:
    """Use it inside the evaluation guard. Building it warns about outputs that make attacks unreliable.

    Attributes:
        num_classes: 2 for a model with one logit.
        repeatable: A sample's output depends on that sample alone, not on chance or on the rest of the batch.
        divisible: Batches may be split and thinned. Otherwise every pass takes the whole batch and none is skipped.
        gives_probabilities: The output rows are distributions, so attacks take their logarithm.
    """

    def __init__(self, model: Model, x: Tensor) -> None:
        self.model = model
        probe = x[:PROBE_SIZE]
        random_state = _random_state(x.device)
        output = find_logits(model(probe.detach().requires_grad_().clone()))
        draws = _random_state(x.device) != random_state
        reference = class_logits(output, len(probe)).detach()
        self.num_classes = reference.shape[1]
        self.gives_probabilities = _are_distributions(reference)
        if self.gives_probabilities or (output.numel() == len(probe) and _ends_in_sigmoid(output)):
            warn(
                "The model's outputs are probabilities, not logits. Saturated probabilities hide gradients, and a "
                "single output is read as a logit, so the figure is unreliable. Remove the final softmax or sigmoid."
            )
        sharded = is_sharded(model)
        tape = Tape() if x.is_cpu and x.numel() >= _CHUNKING_THRESHOLD and not sharded else None
        # All passes run whatever the earlier ones showed, which keeps the ranks of a sharded model in step.
        with torch.no_grad():
            again = [self.forward(probe) for _ in range(_REPEATS_WHEN_DRAWING if draws else 1)]
            with tape or nullcontext():
                alone = self.forward(probe[:1].expand_as(probe).contiguous())
        self.repeatable = _check_repeatable(reference, again, alone)
        self.divisible = self.repeatable and not sharded
        self.chunk_size = len(x)
        if self.divisible and tape is not None:
            per_sample = max(tape.largest_activation(len(probe)), probe.nbytes) // len(probe)
            self.chunk_size = max(_CHUNK_BYTES // per_sample, _SMALLEST_CHUNK)
            _encourage_memory_reuse()

    def forward(self, x: Tensor) -> Tensor:
        # The copy protects x from models that work in place.
        return class_logits(self.model(x.clone()), len(x))

    def chunks(self, count: int) -> list[slice]:
        """Equal slices, as near to the chunk size as they can be, that cover `count` samples."""
        parts = max(1, round(count / self.chunk_size))
        return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]

    @torch.no_grad()
    def logits(self, x: Tensor) -> Tensor:
        """The model's own verdict on a batch that is not empty."""
        logits = torch.cat([self.forward(x[chunk]) for chunk in self.chunks(len(x))])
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
            "too good. Switch the randomness off in eval mode, or attack the average of many passes."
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


def agree(logits: Tensor, reference: Tensor) -> bool:
    """Whether two sets of logits differ by no more than rounding."""
    tolerance = max(torch.finfo(reference.dtype).eps ** 0.5, 1e-3)
    logits, reference = at_least_float32(logits), at_least_float32(reference)
    scale = max(reference.nan_to_num(0, 0, 0).abs().max().item(), 1e-3)
    return torch.allclose(logits, reference, rtol=0, atol=tolerance * scale, equal_nan=True)


def _are_distributions(outputs: Tensor) -> bool:
    tolerance = 4 * max(torch.finfo(outputs.dtype).eps, 1e-6)
    return bool((outputs >= 0).all() and ((outputs.float().sum(dim=1) - 1).abs() <= tolerance).all())


def _ends_in_sigmoid(output: Tensor) -> bool:
    """One number between 0 and 1 may well be a logit, so this asks the autograd graph."""
    node = output.grad_fn
    while node is not None and node.name().startswith(_RESHAPING_NODES):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(("Sigmoid", "Softmax"))


def _random_state(device: torch.device) -> list[object]:
    state: list[object] = [
        random.getstate(),
        pickle.dumps(np.random.get_state()),
        torch.get_rng_state().numpy().tobytes(),
    ]
    if device.type != "cpu":
        state.append(torch.get_device_module(device).get_rng_state(device).tolist())
    return state
