"""Several attacks in turn, each on the samples that have survived the earlier ones."""

import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_robust.attacks._base import (
    Attack,
    AttackFunction,
    Outcome,
    guarded_call,
    inner_runner,
    owes_options,
    probe_for,
    slabs_for,
    warn_if_stuck,
)
from lightning_robust.attacks._checks import has_same_verdict
from lightning_robust.attacks._function import as_attack, run_attack
from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._oracle import GradientOracle
from lightning_robust.attacks._search_state import SearchState
from lightning_robust.attacks._task_needs import ends_at_an_error, names_its_task
from lightning_robust.attacks._wrappers.follow_up import after_options
from lightning_robust.attacks._wrappers.transfer import has_sharded_surrogate
from lightning_robust.core.errors import check_count
from lightning_robust.core.logits import Model
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.rows import on_rows
from lightning_robust.core.slabs import map_slabs
from lightning_robust.core.threat.noise import derive_seed
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.tasks import Classification, Task

_CLEAN, _POSE_SEARCH = "clean", "Pose search"


@dataclass(frozen=True)
class WorstCaseResult:
    """What `WorstCase.run` and `AutoAttack.run` return.

    Attributes:
        inputs: The first misclassified input of each sample, or else the strongest.
        broken_by: For each sample, the name of an attack; `"clean"` if it needed none; or `None` if it survived.
        attacks: The names of the attacks, in the order in which they ran.
    """

    inputs: Tensor
    broken_by: list[str | None]
    attacks: list[str]


class AttackSeries(Attack, ABC):
    _uses_oracle = True

    @abstractmethod
    def _parts(self, probed: ProbedModel, x: Tensor) -> dict[str, Attack]: ...

    @torch.compiler.disable
    def run(self, model: Model, x: Tensor, y: Tensor) -> WorstCaseResult:
        """Like a call, but it also says which attack broke each sample."""
        with guarded_call(self, model, x, y) as (series, model, x, y):
            if not len(x):
                return WorstCaseResult(x, [], [])
            probed = probe_for(self, model, x, y)
            parts = map_slabs(lambda slab: series._run_slab(probed, x[slab], y[slab]), slabs_for(series, probed, x, y))
        return WorstCaseResult(x, [name for part in parts for name in part.broken_by], parts[0].attacks)

    def _run_slab(self, probed: ProbedModel, x: Tensor, y: Tensor) -> WorstCaseResult:
        """Overwrites `x`, which is the guard's copy, with the result."""
        names, state, outcome = self._run_parts(probed, x, y)
        if (runner := inner_runner()) is not None:  # a metric follows it up
            finished = copy.copy(self)
            vars(finished)["_search"] = lambda *_, found=outcome: found
            state.offer_last(state.best.everyone, runner(finished, probed, x, y).inputs)
            outcome = Outcome(state.best.inputs)
        elif owes_options(self, probed):
            was_open = ~state.best.is_reached
            state.offer_last(state.best.everyone, after_options(self, probed, x, y, outcome).inputs)
            state.found_in.masked_fill_(was_open, len(names))
            names, outcome = [*names, _POSE_SEARCH], outcome._replace(inputs=state.best.inputs)
        warn_if_stuck(self, outcome.stuck)
        results = zip(state.found_in.tolist(), state.best.is_reached.tolist(), strict=True)
        broken_by = [[*names, _CLEAN][part] if is_broken else None for part, is_broken in results]
        return WorstCaseResult(x.copy_(outcome.inputs), broken_by, names)

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        return self._run_parts(probed, x, y)[2]

    def _run_parts(self, probed: ProbedModel, x: Tensor, y: Tensor) -> tuple[list[str], SearchState, Outcome]:
        """The names of the parts, their results, and what those come to. A sample is stuck if every gradient was."""
        parts = self._parts(probed, x)
        probed = probed.undivided() if has_sharded_surrogate(self) else probed
        objective = Objective.reading(y, probed, self.task, self.targeted)
        state = SearchState(GradientOracle(probed), x, objective, self.early_stop)
        tried, moved, left_open, fell_back = (torch.zeros_like(state.best.is_reached) for _ in range(4))

        def run(attack: Attack, index: Tensor) -> None:
            attack = attack if self.early_stop else attack.without_early_stop()
            with on_rows(index):
                inputs, logits, stuck, undecided, by_black_box = run_attack(attack, probed, x[index], y[index])
            state.offer_last(index, inputs, logits)
            if stuck is not None:
                tried.index_fill_(0, index, True)
                moved[index] |= ~stuck
            if undecided is not None:
                left_open[index] |= undecided
            if by_black_box is not None:
                fell_back[index] |= by_black_box

        state.run_all([partial(run, attack) for attack in parts.values()])
        is_stuck = tried & ~moved & ~(state.best.is_reached & ends_at_an_error(self))
        return list(parts), state, Outcome(state.best.inputs, None, is_stuck, left_open, fell_back)


class WorstCase(AttackSeries):
    """Gives each attack only the samples that are still classified correctly. Put cheap attacks first.

    Args:
        attacks: Attacks or functions `(model, x, y)`, in a list or by name. Their norms and radii may differ.
        space: Replaces that of each attack.
        seed: Any other than 0 gives every attack new random numbers.
        task: Replaces that of each attack.

    Example:
        >>> from lightning_robust.attacks import FGSM, PGD
        >>> x, y = torch.tensor([[0.4, 0.6], [0.55, 0.45], [0.65, 0.35], [0.9, 0.1]]), torch.tensor([0, 0, 0, 0])
        >>> WorstCase([FGSM(0.1), PGD(0.2)]).run(lambda x: 3 * x, x, y).broken_by
        ['clean', 'FGSM', 'PGD', None]
    """

    def __init__(
        self,
        attacks: Sequence[Attack | AttackFunction] | Mapping[str, Attack | AttackFunction],
        *,
        space: InputSpace | None = None,
        seed: int = 0,
        task: Task | None = None,
    ) -> None:
        if not isinstance(attacks, Sequence | Mapping) or isinstance(attacks, str) or not attacks:
            raise TypeError(
                f"WorstCase needs a list or dict of attacks, as in [PGD(eps), Square(eps)]; got {attacks!r}."
            )
        named = attacks if isinstance(attacks, Mapping) else by_name(attacks)
        if _CLEAN in named:
            raise ValueError(f"The name {_CLEAN!r} stands for samples that need no attack. Choose another.")
        self.attacks = {name: as_attack(attack, "WorstCase", space, task) for name, attack in named.items()}
        self.seed = check_count("seed", seed, at_least=0)
        aims = {bool(getattr(attack, "targeted", False)) for attack in named.values()}
        if len(aims) > 1:
            raise ValueError("Targeted and untargeted attacks read y differently. Give WorstCase only one kind.")
        self.targeted = aims.pop()
        self._check_task()

    @property
    def task(self) -> Task:  # type: ignore[override]
        attacks = list(self.attacks.values())
        named = (attack.task for attack in attacks if names_its_task(attack))
        return next((task for task in named if not isinstance(task, Classification)), None) or attacks[0].task

    def _check_task(self) -> None:
        if not all(has_same_verdict(attack.task, self.task) for attack in self._inner()):
            raise ValueError("The attacks disagree on when a sample is broken. Give all of them the same task.")

    def _parts(self, probed: ProbedModel, x: Tensor) -> dict[str, Attack]:
        parts = dict(zip(self.attacks, map(copy.copy, self._inner()), strict=True))
        for attack in parts.values():
            attack.seed = derive_seed(self.seed, attack.seed) if self.seed else attack.seed
        return parts

    def _inner(self) -> list[Attack]:
        """Those without a task take that of the others."""
        attacks = list(self.attacks.values())
        if not any(map(names_its_task, attacks)) or isinstance(task := self.task, Classification):
            return attacks
        return [attack if names_its_task(attack) else attack._replace(task=task) for attack in attacks]

    def _replace(self, strength: float = 1, **settings: Any) -> "WorstCase":
        series = copy.copy(self)
        series.attacks = {name: attack._replace(strength, **settings) for name, attack in self.attacks.items()}
        series.early_stop = settings.get("early_stop", self.early_stop)
        return series


def by_name(attacks: Sequence[Attack | AttackFunction]) -> dict[str, Attack | AttackFunction]:
    """A second `PGD` is `PGD 2`."""
    seen, named = Counter([_CLEAN]), {}
    for attack in attacks:
        name = str(getattr(attack, "name", getattr(attack, "__name__", type(attack).__name__)))
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name} {seen[name]}"] = attack
    return named
