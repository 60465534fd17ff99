"""The user's model as other people's attack code gets it."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._oracle import has_no_gradient
from lightning_robust.core.guard import evaluation_guard, seed_global_generators
from lightning_robust.core.logits import Model
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.rows import together_or_one_by_one
from lightning_robust.core.threat.free_entries import FreeEntries, free_entries
from lightning_robust.core.threat.threat_model import ThreatModel


class AttackedModel(nn.Module):
    """Gives logits with gradients that pass. The user's model is no submodule, so `train()` and `to()` miss it.

    From the first gradient of the whole batch, it adds to `dead` which of the unbroken samples have none.
    Gradients are 0 outside the `free` entries.

    Attributes:
        to_inputs: For an attack that works in other units than the model.
    """

    def __init__(
        self, probed: ProbedModel, x: Tensor, objective: Objective, dead: list[Tensor], free: FreeEntries | None
    ) -> None:
        super().__init__()
        self.device_marker = nn.Parameter(x.new_empty(0), requires_grad=False)  # torchattacks looks for a parameter
        self.to_inputs: Callable[[Tensor], Tensor] | None = None
        self._probed, self._objective, self._free = probed, objective, free
        self._dead: list[Tensor] | None = dead
        self.eval()

    def unwrapped(self) -> Model:
        """For an attack of this library, which adapts by itself and has to see members and shards."""
        return self._probed.model if self.to_inputs is None else self

    def forward(self, x: Tensor) -> Tensor:
        wants_gradient = x.requires_grad and torch.is_grad_enabled()
        seen = x.view_as(x)  # a hook on it goes with this pass
        inputs = seen if self.to_inputs is None else self.to_inputs(seen)
        if wants_gradient and self._free is not None and self._free.places is not None:
            inputs = inputs.view_as(inputs)
            inputs.register_hook(self._free.only)
        with self._probed.passing_gradients() if wants_gradient else nullcontext():
            outputs = self._probed.forward(inputs.to(self.device_marker.dtype))
        if wants_gradient and not outputs.requires_grad:  # the attack would fail, where a black-box search can go on
            outputs = outputs + 0 * seen.reshape(len(x), -1)[:, 0].view(-1, *[1] * (outputs.ndim - 1))
        if wants_gradient and self._dead is not None:
            if len(x) == len(self._objective.y):
                seen.register_hook(partial(self._note_gradient, ~self._objective.is_reached(outputs.detach())))
            elif not self._dead:  # it takes gradients, of samples that cannot be told
                self._dead.append(x.new_empty(0, dtype=torch.bool))
        return outputs.to(torch.promote_types(x.dtype, torch.float32))

    def _note_gradient(self, is_unbroken: Tensor, gradient: Tensor) -> None:
        if self._dead is not None:
            self._dead.append(has_no_gradient(gradient) & is_unbroken)
            self._dead = None


def run_on_attacked_model(
    perturb: Callable[[AttackedModel, Tensor, Tensor], Tensor],
    name: str,
    probed: ProbedModel,
    x: Tensor,
    objective: Objective,
    seed: int,
    threat: ThreatModel | None,
) -> tuple[Tensor, Tensor | None]:
    """The attacked inputs and, if `perturb` took gradients, the samples on which those were of no use."""
    dead: list[Tensor] = []
    free = None if threat is None else free_entries(threat.eps, threat.space, x)

    def run(x: Tensor, y: Tensor) -> Tensor:
        model = AttackedModel(probed, x, Objective(y, objective.task), dead, free)
        # A guard of its own, so that nothing it does to the model or the batch reaches the verdict.
        with evaluation_guard(probed.model, x, y) as copies:
            seed_global_generators(seed, x.device)
            return checked_result(perturb(model, *copies), x, name).to(x)

    inputs = together_or_one_by_one(run, x, objective.y)
    if not dead:
        return inputs, None
    # On a random model it follows single draws, where the attacks of this library average.
    stuck = torch.full((len(x),), probed.is_partly_opaque or (probed.is_random and bool(threat)), device=x.device)
    return inputs, stuck | torch.cat(dead) if sum(map(len, dead)) == len(x) else stuck


def checked_result(result: object, x: Tensor, name: str) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != x.shape or not result.isfinite().all():
        raise ValueError(f"{name} must return a finite tensor shaped like its input, {tuple(x.shape)}.")
    return result.detach()
