"""A straight-through gradient for steps that have none (BPDA; Athalye et al., 2018)."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_robust.attacks._base import Attack, AttackFunction, Outcome, takes_gradient_transforms
from lightning_robust.attacks._function import run_attack
from lightning_robust.attacks._wrappers.base import AttackWrapper
from lightning_robust.core.discovery.model import submodule_at
from lightning_robust.core.errors import warn
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.shadowing import shadowed
from lightning_robust.core.sharding import owning_module
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.tasks import Task


class BPDA(AttackWrapper):
    """Runs `attack` with gradients passing straight through the submodules that you name. Outputs stay the same.

    Every attack passes through rounding, casts to integers, `detach` and `no_grad` by itself. This is for other steps,
    such as a codec, and for `MaskingChecks`, which otherwise take the model's gradients as they are.

    Args:
        attack: An attack, or a function `(model, x, y)`.
        through: The dotted paths of submodules to treat as the identity in the backward pass. Each must return a
            tensor shaped like its input, and may leave torch to do so.
        space: Replaces that of `attack`.
        seed: Replaces that of `attack`.
        task: Replaces that of `attack`.

    Example:
        >>> from lightning_robust.attacks import FGSM
        >>> x, y = torch.full((1, 2), 0.5), torch.tensor([0])
        >>> model = torch.nn.Sequential(torch.nn.Threshold(0.6, -1.0))  # flat at these inputs
        >>> BPDA(FGSM(eps=0.25), through="0")(model, x, y)
        tensor([[0.2500, 0.7500]])
    """

    def __init__(
        self,
        attack: Attack | AttackFunction,
        through: str | Sequence[str] = (),
        *,
        space: InputSpace | None = None,
        seed: int | None = None,
        task: Task | None = None,
    ) -> None:
        super().__init__(attack, space, seed, task)
        self.through = list(through) if isinstance(through, list | tuple) else [through]

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        with self._bypassed(probed, x) as smoothed:
            return run_attack(self._seeded(), smoothed, x, y)

    @contextmanager
    def _bypassed(self, probed: ProbedModel, x: Tensor) -> Iterator[ProbedModel]:
        module, bypass = owning_module(probed.model), _Bypass()
        with ExitStack() as stack:
            for path in self.through:
                if module is None:
                    raise TypeError("through= names submodules, and the model is a plain function. Pass the module.")
                step = submodule_at(module, path, "through")  # type: ignore[arg-type]
                stack.enter_context(shadowed(step, "forward", partial(bypass.around, step.forward)))
            smoothed = ProbedModel(probed.model, x, form=self.task._output_form, afresh=True)
            smoothed.gradient_transform = probed.gradient_transform
            if not bypass.was_used and (self.through or smoothed.passing_gradients is nullcontext):
                warn(
                    "BPDA met no step to pass through, so it changes nothing. Name a submodule that the model calls, "
                    'with through="dotted.path".'
                )
            yield smoothed


def as_seen_by(attack: Attack, probed: ProbedModel, x: Tensor) -> AbstractContextManager[ProbedModel]:
    """The model with the gradients that `attack` gives it, if that is or wraps a `BPDA`."""
    if isinstance(attack, BPDA):
        return attack._bypassed(probed, x)
    if isinstance(attack, AttackWrapper) and takes_gradient_transforms(attack):
        return as_seen_by(attack.attack, probed, x)
    return nullcontext(probed)


class _Bypass:
    was_used = False

    def around(self, step: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.was_used = True
        return _StraightThrough.apply(x, lambda x: step(x, *args, **kwargs))


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, step: Callable[[Tensor], Any]) -> Tensor:
        result = step(x.detach().clone())
        if not isinstance(result, Tensor) or result.shape != x.shape or not result.is_floating_point():
            raise ValueError(
                "BPDA passes the gradient through unchanged, so the step must return floats in the shape of its "
                f"input, {tuple(x.shape)}. Name a submodule that does with through=."
            )
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
