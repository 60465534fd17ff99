"""The logits of an ensemble's members, read off the model's own forward pass at no extra cost."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust._ensemble import COMBINATIONS, Ensemble
from lightning_robust._errors import check_choice
from lightning_robust._logits import class_logits, find_logits
from lightning_robust._members import NoEnsembleError, bare_member, find_members
from lightning_robust._shadowing import shadowed
from lightning_robust._sharding import owning_module
from lightning_robust._space import at_least_float32
from lightning_robust.attacks._outputs import Scale, scale_of
from lightning_robust.attacks._subject import PROBE_SIZE, Subject


class MemberTap:
    """Get one from `tap_members`."""

    def __init__(self, count: int) -> None:
        self.count, self.combine = count, "logits"
        self._outputs: dict[int, Tensor] = {}
        self._scales = [Scale.LOGITS] * count

    def logits(self, batch_size: int) -> Tensor:
        """`(members, B, K)`, from the model's latest pass, less any padding."""
        rows = []
        for number, scale in enumerate(self._scales):
            output = at_least_float32(self._outputs[number])
            rows.append(class_logits(scale.to_logits(output), len(output))[:batch_size])
        return torch.stack(rows)

    def _call(self, number: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        batch = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        self._outputs[number] = find_logits(output).clone().reshape(len(batch), -1)  # forward may go on in place
        return output

    def _probe(self, subject: Subject, x: Tensor) -> str:
        """Learn what the members return, and guess how the model combines it."""
        own = subject.as_logits(subject.forward(x.detach().requires_grad_()))
        if len(self._outputs) < self.count:
            raise NoEnsembleError(
                "This attack needs a model whose forward() calls every member. Try EOT, or name members=."
            )
        self._scales = [scale_of(self._outputs[number], len(x)) for number in range(self.count)]
        if not own.requires_grad:
            return "vote"
        mine, mean = (z.detach() - z.detach().mean(dim=1, keepdim=True) for z in (own, self.logits(len(x)).mean(dim=0)))
        is_multiple = (nn.functional.normalize(mine) - nn.functional.normalize(mean)).abs().max() < 1e-4
        return "logits" if is_multiple else "probabilities"


def checked_combination(combine: str | None) -> str | None:
    return None if combine is None else check_choice("combine", combine, COMBINATIONS)


@contextmanager
def tap_members(subject: Subject, x: Tensor, path: str | None, combine: str | None = None) -> Iterator[MemberTap]:
    owner = owning_module(subject.model)
    module: Any = subject.model if owner is None else owner
    members = [bare_member(member) for member in find_members(module, x[:PROBE_SIZE], path)]
    tap = MemberTap(len(members))
    with ExitStack() as stack:
        for number, member in enumerate(members):
            stack.enter_context(shadowed(member, "forward", partial(tap._call, number, member.forward)))
        guess = tap._probe(subject, x[:PROBE_SIZE])
        declared = (m.combine for m in module.modules() if isinstance(m, Ensemble) and list(m.members) == members)
        tap.combine = combine or next(declared, guess)
        yield tap


def is_ensemble(subject: Subject, x: Tensor) -> bool:
    if owning_module(subject.model) is None:
        return False
    try:
        with tap_members(subject, x, None) as tap:
            return tap.count > 1
    except NoEnsembleError:
        return False
