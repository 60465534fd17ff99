"""A black-box attack: adversarial inputs made on another model."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust._discovery import Model, copy_without_trainer, find_model
from lightning_robust._errors import warn
from lightning_robust._guard import evaluation_guard
from lightning_robust._labels import main_classes, read_labels
from lightning_robust._lockstep import lockstep
from lightning_robust._logits import is_correct, is_invalid
from lightning_robust._members import find_members
from lightning_robust._sharding import is_sharded
from lightning_robust._space import InputSpace
from lightning_robust.attacks._base import Attack, AttackFunction, Outcome, run_attack
from lightning_robust.attacks._goal import Goal
from lightning_robust.attacks._subject import Subject
from lightning_robust.attacks._wrapper import AttackWrapper

_FEWEST_TO_JUDGE = 32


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

    Example:
        >>> from lightning_robust.attacks import PGD
        >>> attack = Transfer(PGD(eps=0.1), surrogate=nn.Linear(8, 3))
        >>> attack(nn.Linear(8, 3), torch.rand(2, 8), torch.tensor([0, 1])).shape
        torch.Size([2, 8])
    """

    def __init__(
        self,
        attack: Attack | AttackFunction,
        surrogate: nn.Module,
        *,
        per_member: bool = False,
        members: str | None = None,
        space: InputSpace | None = None,
        seed: int | None = None,
    ) -> None:
        if isinstance(surrogate, type | Attack) or not callable(surrogate):
            raise TypeError(f"surrogate must be a model, got {surrogate!r}. The arguments are (attack, surrogate).")
        super().__init__(attack, space, seed)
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

    def _has_sharded_surrogate(self) -> bool:
        return is_sharded(self.surrogate)

    def _perturb(self, subject: Subject, x: Tensor, y: Tensor) -> Outcome:
        candidates = [inputs for _, inputs in self._attack_sources(x, y, subject.num_classes)]
        if len(candidates) == 1:
            return Outcome(candidates[0])
        goal = Goal(read_labels(y, len(x), subject.num_classes), self.targeted)
        merits = torch.stack([goal.merit(subject.as_logits(subject.logits(inputs))) for inputs in candidates])
        return Outcome(torch.stack(candidates)[merits.argmax(dim=0), torch.arange(len(x), device=x.device)])

    def _attack_sources(self, x: Tensor, y: Tensor, num_classes: int) -> list[tuple[Tensor, Tensor]]:
        """For the surrogate or each of its members: its logits before and after, stacked, and the attacked inputs."""
        attack = self._seeded()
        surrogate: Any = _matched(self.surrogate, x)
        results = []
        with lockstep(surrogate), evaluation_guard(surrogate, x):
            for source in find_members(surrogate, x, self.members) if self.per_member else [surrogate]:
                subject = self._subject(source, x, y)
                if subject.num_classes != num_classes:
                    raise ValueError(
                        f"The surrogate has {subject.num_classes} classes and the model has {num_classes}. "
                        "Train the surrogate on the same task."
                    )
                clean = subject.logits(x)
                self._check_source(clean, main_classes(read_labels(y, len(x), num_classes)))
                inputs = run_attack(attack, subject, x, y).inputs
                results.append((torch.stack([clean, subject.logits(inputs)]), inputs))
        return results

    def _check_source(self, logits: Tensor, classes: Tensor) -> None:
        chance = 1 / logits.shape[1]
        can_tell = len(classes) >= _FEWEST_TO_JUDGE and not self.targeted
        guesses = can_tell and is_correct(logits, classes).float().mean() < chance + (1 - chance) / 5
        if guesses or is_invalid(logits).any():
            warn(
                "The surrogate returns NaN or is little better than guessing, so its attacks will hardly transfer and "
                "the figure may be too good. Check that it is trained, and that its weights were loaded."
            )


def _matched(surrogate: Model, x: Tensor) -> Model:
    """A Trainer moves and casts only its own module, so a surrogate that was left behind is used through a copy."""
    if not isinstance(surrogate, nn.Module):
        return surrogate
    parameters = [parameter for parameter in surrogate.parameters() if parameter.is_floating_point()]
    if all((parameter.device, parameter.dtype) == (x.device, x.dtype) for parameter in parameters):
        return surrogate
    return copy_without_trainer(surrogate).to(x.device, x.dtype)
