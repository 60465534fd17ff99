"""The base of all attacks: the call, the guard around it, and their use in training."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_robust.attacks._attacked_model import AttackedModel, run_on_attacked_model
from lightning_robust.attacks._objective import Objective
from lightning_robust.core.discovery.batch_reader import check_batch
from lightning_robust.core.discovery.model import find_model
from lightning_robust.core.errors import check_count, check_number
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.host_copies import indexed, on_host, remember, true_rows
from lightning_robust.core.labels import refuse_real_targets
from lightning_robust.core.lockstep import lockstep
from lightning_robust.core.logits import Model
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.repeated_passes import speculate
from lightning_robust.core.rows import on_rows
from lightning_robust.core.shadowing import set_inside
from lightning_robust.core.slabs import map_slabs, slabs_of
from lightning_robust.core.speculation import Speculation, warn_if
from lightning_robust.core.threat.feasible_set import FeasibleSet
from lightning_robust.core.threat.free_entries import free_entries
from lightning_robust.core.threat.noise import derive_seed, sample_keys
from lightning_robust.core.threat.norms import NORMS, norm_name
from lightning_robust.core.threat.per_feature import Radius, Values
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.core.threat.threat_model import ThreatModel, check_radius_fits, checked_eps, checked_space
from lightning_robust.tasks import Classification, Task
from lightning_robust.tasks.internal import checked_task, default_task

AttackFunction = Callable[[Model, Tensor, Tensor], Tensor]
_Value = TypeVar("_Value")
_Attack = TypeVar("_Attack", bound="Attack")

_runs_every_step: ContextVar[bool] = ContextVar("runs_every_step", default=False)
_runner: "ContextVar[AttackRunner | None]" = ContextVar("runner", default=None)


class Outcome(NamedTuple):
    inputs: Tensor
    logits: Tensor | None = None
    """The user's own model's logits on `inputs`, if the attack needed them anyway."""
    stuck: Tensor | None = None
    """If it follows the model's gradient: for each sample, whether that was dead or left out a part of the model."""
    undecided: Tensor | None = None
    """If it gives verdicts: the samples that it could not decide, which never count as robust."""
    by_black_box: Tensor | None = None
    """If it falls back on a black-box search: the samples that only this broke."""


AttackRunner = Callable[["Attack", ProbedModel, Tensor, Tensor], Outcome]


class DefaultTask:
    """An attack's `task`, until it is given one."""

    def __get__(self, attack: object, owner: type | None = None) -> Task:
        return default_task()


class Attack:
    """The base of all attacks. An attack holds settings only; the model comes with each call.

    For an attack of your own, override `perturb`. It then runs inside the evaluation guard, its result is checked
    against the budget, and it works in every metric, callback and audit.

    Args:
        eps: The radius of the ball, in pixel units, or `None` for an attack that keeps to no ball. In linf, each
            feature may have its own, and `self.eps` then acts as a tensor beside one.
        norm: `"linf"`, `"l2"` or `"l1"`.
        targeted: `y` holds the wanted classes.
        space: The input bounds, mask and normalisation. By default, pixels in [0, 1].
        seed: For the attack's random numbers.
        task: What the loss is and when a sample is broken. By default that of the step, or `Classification()`.

    Example:
        >>> class Darken(Attack):
        ...     def perturb(self, model, x, y):
        ...         return (x - self.eps).clamp(min=0)
        >>> Darken(eps=0.25)(lambda x: 3 * x, torch.tensor([[1.0, 0.125]]), torch.tensor([0]))
        tensor([[0.7500, 0.0000]])
    """

    eps: Radius | None = None
    norm = "linf"
    targeted = False
    space = InputSpace()
    seed = 0
    task: Task = DefaultTask()  # type: ignore[assignment]
    early_stop = True

    _is_for_training = False
    _uses_oracle = False
    """Whether its gradients come from a `GradientOracle`, where wrappers such as `EOT` can change them."""
    _needs_follow_up = True
    """Whether it trusts the gradients of the model under attack, so that a metric has to check on it."""
    _tries_options = True
    """Whether a call also searches by way of each option, if the model makes a hard choice."""
    _needs_classes = False
    _seeks_nearest_error = False
    """At any distance, so its results say nothing about a ball."""

    def __init__(
        self,
        eps: Values | None = None,
        norm: str = "linf",
        *,
        targeted: bool = False,
        space: InputSpace | None = None,
        seed: int = 0,
        task: Task | None = None,
    ) -> None:
        self.eps = None if eps is None else checked_eps(eps, norm)
        self.norm = norm_name(norm)
        self.targeted = targeted
        self.space = checked_space(space)
        self.seed = check_count("seed", seed, at_least=0)
        if task is not None:
            self.task = checked_task(task)
            Attack._check_task(self)
        # Radii for each feature are checked with the inputs, since a wrapper may yet bring their space.
        if isinstance(self.eps, float) and self.norm == "linf":
            check_radius_fits("eps", self.eps, self.norm, self.space, dimensions=1)

    def perturb(self, model: Model, x: Tensor, y: Tensor) -> Tensor:
        """The method to override: return adversarial inputs for a batch. To run an attack, call it instead.

        Gradients are on, the model is frozen and in eval mode, and the global random generators are seeded from `seed`
        and the batch.

        Args:
            model: A module that gives `(B, K)` logits, whatever the user's model returns, with gradients that pass
                through rounding. For segmentation and several labels it gives logits in the model's shape, and for
                other tasks the model's own outputs. Its gradient is 0 at the entries that may not change.
            x: A copy of the inputs, never empty. `self.space.to_pixels(x)` is in the units of `eps`.
            y: Class numbers or soft labels, masks of class numbers, or else the targets as they were given.
        """
        # A subclass of one of our attacks gets that attack's search from `super().perturb`.
        ours = next(kind for kind in type(self).__mro__ if issubclass(kind, Attack) and not has_own_code(kind))
        if ours._search is Attack._search:
            raise NotImplementedError(f"{type(self).__name__} must override perturb(self, model, x, y).")
        attack = object.__new__(ours)
        vars(attack).update(vars(self))
        return attack(model, x, y)

    @torch.compiler.disable
    def __call__(self, model: Model, x: Tensor, y: Tensor) -> Tensor:
        """Attack `model` in eval mode, leaving no trace on it.

        Args:
            model: Maps inputs to logits.
            x: `(B, ...)` inputs.
            y: The true labels, or the wanted classes if the attack is targeted.

        Returns:
            A new tensor with the shape, dtype and device of `x`.
        """
        with guarded_call(self, model, x, y) as (attack, model, x, y):
            if not isinstance(self.task, Classification) or y.numel() != len(y):
                return _call(attack, model, x, y)
            if (counts := on_host(y).reshape(-1).long() != self.task.ignore_index).all():
                return _call(attack, model, x, y)
            rows = true_rows(remember(y.reshape(-1).long() != self.task.ignore_index, counts))
            with on_rows(rows):
                x[rows] = _call(attack, model, x[rows], indexed(y, rows))
            return x

    def for_training(self: _Attack, epoch: int, batch_idx: int, *, member: int = 0, strength: float = 1.0) -> _Attack:
        """The copy of this attack that the training callbacks use on one batch.

        It never stops early, and its random start is new for each epoch, batch and member, yet the same after a resume.

        Args:
            epoch: The current epoch.
            batch_idx: The batch's index in the epoch.
            member: The index of the ensemble member that is attacked.
            strength: A factor between 0 and 1 on eps and on the step size.
        """
        position = {"epoch": epoch, "batch_idx": batch_idx, "member": member}
        seed = derive_seed(self.seed, *(check_count(name, n, at_least=0) for name, n in position.items()))
        attack = self._replace(strength=check_number("strength", strength, at_most=1), early_stop=False)
        attack.seed, attack._is_for_training = seed, True
        return attack

    def without_early_stop(self: _Attack) -> _Attack:
        """A copy that looks for the strongest input, and not for the first one that is misclassified."""
        return self._replace(early_stop=False)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    # The hooks that the library's own attacks override.

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        """Runs inside the guard, on a batch that is not empty and that it must not change."""
        objective, name = Objective.reading(y, probed, self.task), type(self).__name__
        if self.eps == 0:
            return Outcome(x)
        seed, threat = derive_seed(self.seed, int(sample_keys(x).sum())), threat_model_of(self)
        with early_stop_inside(self.early_stop):
            inputs, stuck = run_on_attacked_model(self.perturb, name, probed, x, objective, seed, threat)
        return Outcome(held_to_budget(self, x, inputs), stuck=stuck)

    def _inner(self) -> "list[Attack]":
        """The attacks that this one runs."""
        return []

    def _replace(self: _Attack, strength: float = 1, **settings: Any) -> _Attack:
        """A copy with another `eps`, `space`, `task` or `early_stop`, or eps times `strength`. Step sizes follow."""
        if strength != 1:
            if self.eps is None:
                raise ValueError(f"{self!r} has no eps to warm up. Use PGD or FGSM, or leave out the warm-up.")
            return self._replace(**settings, eps=self.eps * strength)
        if "space" in settings and self.eps is None and "space" not in vars(self):
            raise TypeError(f"space must be an InputSpace, for an attack that has one; {self!r} has none.")
        if settings.get("eps") is not None:
            settings["eps"] = checked_eps(settings["eps"], self.norm)
        attack = copy.copy(self)
        for name, value in settings.items():
            setattr(attack, name, value)
        return attack

    def _check_task(self) -> None:
        """Raise if the attack cannot work with its task, which may be that of the step."""
        if isinstance(task := self.task, Classification):
            return
        if self.targeted:
            raise ValueError(f"targeted=True needs classes, and the task is {task!r}. Write the aim into its loss.")
        if self._needs_classes:
            raise ValueError(
                f"{type(self).__name__} needs classes, one for each sample, and the task is {task!r}. Use PGD or APGD, "
                "or SEA for segmentation."
            )

    def _check_inputs(self, x: Tensor) -> None:
        """Raise if the attack cannot work on this batch. Runs before the model sees it."""
        if self.eps is not None:
            self.space.check(x)
            check_radius_fits("eps", self.eps, self.norm, self.space, x.shape[1:])
            free_entries(self.eps, self.space, x)  # checks the shapes

    def _check_reach(self, dimensions: float) -> None:
        """Raise if its steps cannot get as far as eps, in inputs with this many entries."""


def _call(attack: Attack, model: Model, x: Tensor, y: Tensor) -> Tensor:
    """`x` is the guard's copy, which it may overwrite."""
    if not len(x):
        return x

    def search() -> Tensor:
        probed = probe_for(attack, model, x, y)
        outcome = _in_slabs(inner_runner() or search_with_options, attack, probed, x, y, in_place=True)
        warn_if_stuck(attack, outcome.stuck)
        return outcome.inputs

    # In evaluation a search is long, and would be made twice for any surprise in the probing.
    return speculate_on(attack, search, model, x) if is_in_training(attack) else search()


def speculate_on(
    attack: Attack, run: Callable[[], _Value], model: Model, x: Tensor, speculation: Speculation | None = None
) -> _Value:
    """`run` calls the attack on `x`, with the model or parts of it. Only a search in our own loop is made twice."""
    is_plain_search = takes_gradient_transforms(attack) and all(p._needs_follow_up for p in nested_attacks(attack))
    may_repeat = is_plain_search and inner_runner() is None
    return speculate(run, model, x, speculation or type(attack)) if may_repeat else run()


@contextmanager
def guarded_call(
    attack: _Attack, model: Model, x: Tensor, y: Tensor
) -> Iterator[tuple[_Attack, Model, Tensor, Tensor]]:
    """Check the arguments of a call, and yield what to work with inside the guard."""
    model = model.unwrapped() if isinstance(model, AttackedModel) else find_model(model)
    with lockstep(model):
        check_batch(x, y)
        labels = on_host(y) if isinstance(attack.task, Classification) and y.shape[2:].numel() == 1 else None
        Speculation().run(partial(_check_call, attack, x, labels))
        with evaluation_guard(model, x, y.to(x.device)) as (x, y):
            y = y if labels is None else remember(y, labels)
            yield attack.without_early_stop() if _runs_every_step.get() else attack, model, x, y


def _check_call(attack: Attack, x: Tensor, labels: Tensor | None) -> None:
    check_inputs(attack, x)
    if labels is not None and not is_in_training(attack):
        refuse_real_targets(labels)
    if lost := [threat.is_lost_in_rounding(x) for threat in threat_models_of(attack) if threat is not None]:
        warn_if(
            torch.stack(lost),
            f"eps is close to the rounding step of {x.dtype} inputs, so the attack uses only a part of it. "
            "Keep the inputs in float32, as mixed precision does, or in float64.",
        )


def probe_for(attack: Attack, model: Model, x: Tensor, y: Tensor, afresh: bool = True) -> ProbedModel:
    """Afresh by default, since whoever calls an attack may have changed the model since the last call."""
    probed = ProbedModel(model, x, None if attack.targeted else y, form=attack.task._output_form, afresh=afresh)
    # Training is an average over draws already.
    return probed.with_gradient_transform(samples=1) if is_in_training(attack) else probed


def is_in_training(attack: Attack) -> bool:
    return attack._is_for_training or _runs_every_step.get()


def search_with(attack: Attack, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
    """What `Attack.__call__` runs inside the guard. A subclass's `perturb` comes before the search that it inherits."""
    if type(attack).perturb is Attack.perturb:
        return _in_slabs(lambda attack, *batch: attack._search(*batch), attack, probed, x, y)
    return Attack._search(attack, probed, x, y)


def search_with_options(attack: Attack, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
    """`search_with`, and then the search through the model's hard choices, if it makes any."""
    outcome = search_with(attack, probed, x, y)
    if not owes_options(attack, probed):
        return outcome
    from lightning_robust.attacks._wrappers.follow_up import after_options  # its attacks derive from this module's

    return after_options(attack, probed, x, y, outcome)


def owes_options(attack: Attack, probed: ProbedModel) -> bool:
    """Training has no time for that search, and gives no figure."""
    return probed.makes_choices and attack._tries_options and not is_in_training(attack)


def takes_slabs(attack: Attack) -> bool:
    """Whether only the search loop runs, and on the model itself. Other people's code gets the batch as it came."""
    inner = attack._inner() if attack._needs_follow_up else []
    return not has_own_code(type(attack)) and (all(map(takes_slabs, inner)) if inner else attack._uses_oracle)


def slabs_for(attack: Attack, probed: ProbedModel, x: Tensor, y: Tensor) -> list[slice]:
    """The parts of a batch that may each go through the whole attack, with the same results."""
    if len(slabs := slabs_of(x, probed.divisible)) == 1 or not takes_slabs(attack):
        return [slice(None)]
    Objective.reading(y, probed, attack.task)  # a bad label fails now, and not when its slab comes
    return slabs


def _in_slabs(
    run: AttackRunner, attack: Attack, probed: ProbedModel, x: Tensor, y: Tensor, in_place: bool = False
) -> Outcome:
    if len(slabs := slabs_for(attack, probed, x, y)) == 1:
        return run(attack, probed, x, y)
    inputs = x if in_place else torch.empty_like(x)

    def run_slab(slab: slice) -> Outcome:
        outcome = run(attack, probed, x[slab], y[slab])
        inputs[slab] = outcome.inputs
        return outcome._replace(inputs=inputs[slab])

    _, logits, *all_masks = zip(*map_slabs(run_slab, slabs), strict=True)
    known = None if any(rows is None for rows in logits) else torch.cat(logits)
    return Outcome(inputs, known, *(_joined(masks, slabs, x) for masks in all_masks))


def _joined(masks: Sequence[Tensor | None], slabs: list[slice], x: Tensor) -> Tensor | None:
    """A slab without a mask marks none of its samples."""
    joined = x.new_zeros(len(x), dtype=torch.bool)
    for mask, slab in zip(masks, slabs, strict=True):
        joined[slab] = False if mask is None else mask
    return None if all(mask is None for mask in masks) else joined


def held_to_budget(attack: Attack, x: Tensor, inputs: Tensor) -> Tensor:
    """Refuses a result of a user's code that leaves the attack's ball, and takes back its rounding errors."""
    if (threat := threat_model_of(attack)) is None:
        if not attack.space._is_per_feature:
            return inputs
        threat = ThreatModel(math.inf, "linf", attack.space)
    if (fault := threat.overstep(x, inputs)) is not None:
        raise ValueError(
            f"{type(attack).__name__} {fault}, so a result would mean nothing. Keep its results within its budget, in "
            f"pixel units: {threat}."
        )
    held = torch.empty_like(x)
    for slab in slabs_of(x):
        feasible = FeasibleSet.around(x[slab], threat.eps, NORMS[threat.norm], threat.space)
        held[slab] = feasible.inputs(feasible.project(feasible.offset_of(inputs[slab])))
    return held


def has_own_code(kind: type[Attack]) -> bool:
    return kind.perturb is not Attack.perturb or kind.__call__ is not Attack.__call__


def nested_attacks(attack: Attack) -> Iterator[Attack]:
    """Those that the attack runs, at any depth, and then itself."""
    for inner in attack._inner():
        yield from nested_attacks(inner)
    yield attack


def takes_gradient_transforms(attack: Attack) -> bool:
    return all(part._uses_oracle and not has_own_code(type(part)) for part in nested_attacks(attack))


def check_inputs(attack: Attack, x: Tensor) -> None:
    for part in reversed(list(nested_attacks(attack))):  # the outermost has the name that the user knows
        part._check_task()
    for part in nested_attacks(attack):
        part._check_inputs(x)


def threat_models_of(attack: Attack) -> set[ThreatModel | None]:
    """The budgets of the attacks that do the searching. `None` stands for any that has no ball."""
    searching = (part for part in nested_attacks(attack) if not part._inner())
    return {None if part.eps is None else ThreatModel(part.eps, part.norm, part.space) for part in searching}


def threat_model_of(attack: Attack) -> ThreatModel | None:
    """The budget, if the attack has a single one."""
    threats = threat_models_of(attack)
    return threats.pop() if len(threats) == 1 else None


def early_stop_inside(allowed: bool) -> AbstractContextManager[None]:
    """For the attacks of this library that a user's code calls."""
    return set_inside(_runs_every_step, _runs_every_step.get() or not allowed)


def inner_runner() -> AttackRunner | None:
    return _runner.get()


def inner_attacks_run_by(runner: AttackRunner) -> AbstractContextManager[None]:
    """For the same. The runner gets each of them inside its guard."""
    return set_inside(_runner, runner)


def warn_if_stuck(attack: Attack, stuck: Tensor | None) -> None:
    """For callers that get an attack's inputs, and no result of ours."""
    if stuck is None:
        return
    advice = "AdversarialAccuracy and the audit give those a black-box search. In your own loop, add Square."
    if attack._is_for_training:  # where a few are usual and harmless: a young net may have all its ReLUs off for them
        stuck = 2 * stuck.sum() > len(stuck)
        advice = (
            "They were most of a training batch, so its attack was weak. If that lasts beyond the first steps, lower "
            "the learning rate in case ReLUs have died, or look for a part of the model that passes no gradient."
        )
    fault = "For some samples the input gradients are all zero, not finite, or leave out a part of the model."
    warn_if(stuck, f"{fault} {advice}")
