"""The common part of attacks that run another attack in a changed setting."""

import copy
from typing import Any, TypeVar

from lightning_robust.attacks._base import Attack, AttackFunction, takes_gradient_transforms
from lightning_robust.attacks._function import as_attack
from lightning_robust.core.errors import check_count
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.tasks import Task

_Wrapper = TypeVar("_Wrapper", bound="AttackWrapper")


class AttackWrapper(Attack):
    """`space`, `seed` and `task`, if given, replace those of `attack`."""

    _uses_oracle = True

    def __init__(
        self, attack: Attack | AttackFunction, space: InputSpace | None, seed: int | None, task: Task | None = None
    ) -> None:
        self.attack = as_attack(attack, type(self).__name__, space, task)
        self.targeted = getattr(attack, "targeted", False)
        self.seed = self.attack.seed if seed is None else check_count("seed", seed, at_least=0)

    @property
    def task(self) -> Task:  # type: ignore[override]
        return self.attack.task

    def _inner(self) -> list[Attack]:
        return [self.attack]

    def _replace(self: _Wrapper, strength: float = 1, **settings: Any) -> _Wrapper:
        wrapper = copy.copy(self)
        wrapper.attack = self.attack._replace(strength, **settings)
        if "early_stop" in settings:
            wrapper.early_stop = settings["early_stop"]
        return wrapper

    def _require_oracle(self) -> None:
        if not takes_gradient_transforms(self.attack):
            name = type(self).__name__
            raise TypeError(
                f"{name} changes the gradient inside an attack of this library, such as PGD or APGD, and cannot reach "
                f"into {self.attack!r}. With Transfer, write Transfer({name}(...), surrogate)."
            )

    def _seeded(self) -> Attack:
        attack = copy.copy(self.attack)
        attack.seed = self.seed
        return attack
