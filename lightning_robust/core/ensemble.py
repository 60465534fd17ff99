"""Several networks that answer as one."""

import math
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_robust.core.errors import check_choice
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.logits import class_logits, find_logits, with_batch_axis, within_zero_and_one
from lightning_robust.core.probe.output_kind import OutputKind, probe_output_kind
from lightning_robust.core.sharding import is_sharded

COMBINATIONS = ("logits", "probabilities", "vote")
# Below 1, so that the mean probability settles ties but never outweighs a vote.
_TIE_BREAK_WEIGHT = 0.5

_output_kinds: WeakKeyDictionary[nn.Module, OutputKind] = WeakKeyDictionary()


class Ensemble(nn.Module):
    """Networks that take the same input. However classifiers are combined, the output is logits.

    Args:
        members: The networks, kept in `.members`.
        combine: `"logits"` gives the mean of their outputs, and serves any task. `"probabilities"` gives the logarithm
            of the mean softmax. `"vote"` gives `log(votes + mean softmax / 2)`, normalised: the class with most votes
            wins, the mean softmax settles ties, and attacks get a gradient. These two need classes on axis 1, for
            each sample or each pixel.

    Example:
        >>> ensemble = Ensemble([nn.Linear(4, 3), nn.Linear(4, 3)], combine="vote")
        >>> ensemble(torch.rand(5, 4)).shape
        torch.Size([5, 3])
    """

    def __init__(self, members: Iterable[nn.Module], combine: str = "logits") -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        if not self.members:
            raise ValueError("An Ensemble needs at least one member.")
        self.combine = check_choice("combine", combine, COMBINATIONS)

    def member_logits(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Each member's logits, stacked on a new first axis. Further inputs, such as a mask, go to every member."""
        outputs = [with_batch_axis(find_logits(member(x, *args, **kwargs)), x.shape[0]) for member in self.members]
        if self.combine != "logits":
            outputs = [as_logits(net, z, x, *args, **kwargs) for net, z in zip(self.members, outputs, strict=True)]
        shapes = [tuple(output.shape) for output in outputs]
        if len(set(shapes)) > 1:
            raise ValueError(f"The members return logits of different shapes, {shapes}. Give them the same classes.")
        return torch.stack(outputs)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.combine_logits(self.member_logits(x, *args, **kwargs))

    def combine_logits(self, outputs: Tensor) -> Tensor:
        """The ensemble's logits, from the result of `member_logits`."""
        if self.combine == "logits":
            return outputs.mean(dim=0)
        if outputs.shape[3:].numel() == 1:
            return self._combine_classes(outputs)
        if outputs.ndim == 4:
            raise ValueError(
                f"combine={self.combine!r} cannot tell which axis of the members' outputs, {tuple(outputs.shape[1:])}, "
                'holds the classes. Use combine="logits", or return maps of shape (batch, classes, height, width).'
            )
        by_pixel = outputs.movedim(2, -1)
        return self._combine_classes(by_pixel.flatten(1, -2)).reshape(by_pixel.shape[1:]).movedim(-1, 1)

    def _combine_classes(self, outputs: Tensor) -> Tensor:
        logits = torch.stack([class_logits(output, output.shape[0]) for output in outputs])
        scores = log_mean_softmax(logits)
        if self.combine == "vote":
            votes = nn.functional.one_hot(logits.argmax(dim=-1), logits.shape[-1]).sum(dim=0).to(scores.dtype)
            scores = torch.logaddexp(votes.log(), scores + math.log(_TIE_BREAK_WEIGHT)).log_softmax(dim=-1)
        if outputs[0].numel() != scores.numel():  # binary members with one logit each
            scores = scores[:, 1] - scores[:, 0]
        return scores.reshape(outputs.shape[1:])

    def extra_repr(self) -> str:
        return f"combine={self.combine!r}"


def as_logits(member: nn.Module, output: Tensor, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """A member may end in a sigmoid or a softmax, which its first call shows."""
    if torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling():  # torch.export has no values
        return _output_kinds.get(member, OutputKind.LOGITS).to_logits(output)
    return _kind_of(member, output, x, args, kwargs).to_logits(output)


@torch.compiler.disable
def _kind_of(member: nn.Module, output: Tensor, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OutputKind:
    if member not in _output_kinds:
        kind = OutputKind.LOGITS
        if is_sharded(member) or within_zero_and_one(output):
            with evaluation_guard(member, x) as (x,):
                kind = output_kind_of(lambda x: member(x, *args, **kwargs), x)
        _output_kinds[member] = kind
    return _output_kinds[member]


def output_kind_of(member: Callable[[Tensor], Any], x: Tensor) -> OutputKind:
    """Use it inside the guard. Of a map, the first pixel shows it."""

    def scores(inputs: Tensor) -> Tensor:
        output = find_logits(member(inputs))
        return output.flatten(2)[:, :, 0] if output.ndim > 2 else output

    return probe_output_kind(scores, x)


def log_mean_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(dim=-1).logsumexp(dim=0) - math.log(len(logits))
