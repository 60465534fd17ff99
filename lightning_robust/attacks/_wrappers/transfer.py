"""A black-box attack: adversarial inputs made on another model."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.attacks._base import Attack, AttackFunction, Outcome, nested_attacks, probe_for
from lightning_robust.attacks._function import run_attack
from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._search_state import BestSoFar, outputs_to_choose_by
from lightning_robust.attacks._wrappers.base import AttackWrapper
from lightning_robust.core.discovery.members import find_members
from lightning_robust.core.discovery.model import copy_without_trainer, find_model
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.labels import main_classes
from lightning_robust.core.lockstep import lockstep, on_any_rank
from lightning_robust.core.logits import Model, is_correct, is_invalid
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.rows import PROBE_SIZE
from lightning_robust.core.sharding import is_sharded
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.tasks import Classification, Task

_STANDARD_ERRORS = 3.7  # chance gets that far once in 10,000 batches


class Transfer(AttackWrapper):
    """Runs `attack` on `surrogate`, so that the model under test gives no gradients to the search.

    Accuracy under it describes an attacker who does not have the model. It is no measure of white-box robustness.

    Args:
        attack: An attack or a function `(model, x, y)`. Early stopping is switched off, since an input that only just
            fools the surrogate rarely transfers. A function with a search of its own has to see to that itself.
        surrogate: A model of the same inputs and classes. It is not changed, and is in no checkpoint.
        per_member: Attack each member of the surrogate alone, and keep for each sample the result that does most harm
            to the model under test.
        members: The dotted path of the surrogate's members, if it has several lists.
        space: Replaces that of `attack`.
        seed: Replaces that of `attack`.
        task: Replaces that of `attack`.

    Example:
        >>> from lightning_robust.attacks import PGD
        >>> attack = Transfer(PGD(eps=0.1), surrogate=nn.Linear(8, 3))
        >>> attack(nn.Linear(8, 3), torch.rand(2, 8), torch.tensor([0, 1])).shape
        torch.Size([2, 8])
    """

    _uses_oracle = _needs_follow_up = False

    def __init__(
        self,
        attack: Attack | AttackFunction,
        surrogate: nn.Module,
        *,
        per_member: bool = False,
        members: str | None = None,
        space: InputSpace | None = None,
        seed: int | None = None,
        task: Task | None = None,
    ) -> None:
        if isinstance(surrogate, type | Attack) or not callable(surrogate):
            raise TypeError(f"surrogate must be a model, got {surrogate!r}. The arguments are (attack, surrogate).")
        super().__init__(attack, space, seed, task)
        self.attack = self.attack.without_early_stop()
        self.surrogate = surrogate if per_member else find_model(surrogate)
        self.per_member = per_member
        self.members = members

    def __deepcopy__(self, memo: dict[int, Any]) -> "Transfer":
        # The monitor copies its metrics for each pass, and the surrogate may be large.
        twin = copy.copy(self)
        twin.attack = copy.deepcopy(self.attack, memo)
        return twin

    def __repr__(self) -> str:
        return f"Transfer({self.attack!r}, {type(self.surrogate).__name__}, per_member={self.per_member})"

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        candidates = [inputs for _, inputs in self._attack_sources(probed, x, y)]
        if len(candidates) == 1:
            return Outcome(candidates[0])
        best = BestSoFar(x, Objective.reading(y, probed, self.task, self.targeted))
        for inputs in candidates:
            best.offer(best.everyone, inputs, outputs_to_choose_by(probed, inputs))
        return Outcome(best.inputs)

    def _attack_sources(self, target: ProbedModel, x: Tensor, y: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For the surrogate or each of its members: its logits before and after, stacked, and the attacked inputs."""
        attack, num_classes = self._seeded(), target.num_classes
        objective = Objective.reading(y, target, self.task)
        surrogate: Any = _matched(self.surrogate, x)
        results = []
        with lockstep(surrogate), evaluation_guard(surrogate, x):
            form = self.task._output_form
            for source in find_members(surrogate, x, self.members, form=form) if self.per_member else [surrogate]:
                probed = probe_for(self, source, x, y, afresh=False)
                if probed.num_classes != num_classes:
                    unit = "classes" if isinstance(self.task, Classification) else "outputs"
                    raise ValueError(
                        f"The surrogate has {probed.num_classes} {unit} and the model has {num_classes}. "
                        "Train the surrogate on the same task."
                    )
                clean = probed.logits(x)
                if isinstance(self.task, Classification):
                    self._check_source(clean, target, x, main_classes(objective.y))
                inputs, _, stuck, *_ = run_attack(attack, probed, x, y)
                if stuck is not None and stuck.all() and len(x) >= PROBE_SIZE:
                    raise ValueError(
                        "The surrogate has no usable gradient, so nothing is made on it that could transfer. Use a "
                        "surrogate in floats, or attack it with Square."
                    )
                results.append((torch.stack([clean, probed.logits(inputs)]), inputs))
        return results

    def _check_source(self, logits: Tensor, target: ProbedModel, x: Tensor, classes: Tensor) -> None:
        """Refuses a surrogate that only guesses where the model does not, as one does whose weights were not loaded."""
        chance = 1 / logits.shape[1]
        halfway, accuracy = (1 + chance) / 2, is_correct(logits, classes).float().mean().item()
        firmly_below = halfway - _STANDARD_ERRORS * math.sqrt(halfway * (1 - halfway) / len(x))
        guesses = not self.targeted and accuracy < min(chance + (1 - chance) / 5, firmly_below)
        if on_any_rank(guesses):
            guesses &= bool(is_correct(target.logits(x), classes).float().mean() > halfway)
        if guesses or is_invalid(logits).any():
            raise ValueError(
                "The surrogate returns NaN or is little better than guessing, so its attacks would hardly transfer. "
                "Check that it is trained on this task, and that its weights were loaded."
            )


def has_sharded_surrogate(attack: Attack) -> bool:
    """If so, no rank may skip this attack."""
    return any(isinstance(part, Transfer) and is_sharded(part.surrogate) for part in nested_attacks(attack))


def _matched(surrogate: Model, x: Tensor) -> Model:
    """A Trainer moves and casts only its own module, so a surrogate that was left behind is used through a copy."""
    if not isinstance(surrogate, nn.Module):
        return surrogate
    parameters = [parameter for parameter in surrogate.parameters() if parameter.is_floating_point()]
    if all((parameter.device, parameter.dtype) == (x.device, x.dtype) for parameter in parameters):
        return surrogate
    return copy_without_trainer(surrogate).to(x.device, x.dtype)
