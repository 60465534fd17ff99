"""An attack as a metric runs it: followed by others wherever its own gradient cannot be trusted."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lightning_robust.attacks._base import (
    Attack,
    AttackRunner,
    Outcome,
    ends_at_an_error,
    has_own_code,
    inner_attacks_run_by,
    search_with,
    search_with_options,
    slabs_for,
    threat_model_of,
)
from lightning_robust.attacks._checks import check_for_evaluation, has_same_verdict
from lightning_robust.attacks._ensemble.majority import is_decided_by_majority
from lightning_robust.attacks._ensemble.member_attacks import SummedLogits
from lightning_robust.attacks._ensemble.member_tap import ensembles_that_hide_members
from lightning_robust.attacks._ensemble.mora import MORA
from lightning_robust.attacks._function import run_attack
from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._pgd import PGD
from lightning_robust.attacks._search_state import BestSoFar, outputs_to_choose_by
from lightning_robust.attacks._square import Square, black_box_search
from lightning_robust.attacks._through_choices import ThroughChoice
from lightning_robust.attacks._triage.staged_search import StagedSearch
from lightning_robust.attacks._wrappers.base import AttackWrapper
from lightning_robust.core.errors import is_ours
from lightning_robust.core.host_copies import read_once
from lightning_robust.core.labels import main_classes
from lightning_robust.core.logits import is_invalid, rounding_tolerance
from lightning_robust.core.probe.probed_model import LABELS_FOR_SCORES, ProbedModel
from lightning_robust.core.rows import on_rows
from lightning_robust.core.slabs import map_slabs
from lightning_robust.core.threat.feasible_set import FeasibleSet
from lightning_robust.core.threat.noise import derive_seed
from lightning_robust.core.threat.norms import NORMS
from lightning_robust.core.threat.threat_model import ThreatModel
from lightning_robust.tasks import Classification, Task
from lightning_robust.tasks.internal import ManyDecisions, gives_verdicts

_MORA_STEPS = 20
_QUERIES_TO_SEE_A_CHANGE = 250  # a search that has seen no output change by then has nothing to climb
_ENTRIES_THAT_CHANCE_COVERS = 4
_LEAST_SHARE_OF_BUDGET = 0.9
_L1_STEPS = 100  # each moves few entries


class FollowedUp(AttackWrapper):
    """Runs `attack`, and then on the samples that survive it:

    - `MORA`, if `through_members` and the model takes a vote or a mean of probabilities;
    - else `PGD` on the scores from before any squashes that the model ends in;
    - a search by way of each option, if the model makes a hard choice, as a canonicaliser does;
    - `PGD`, where a user's loss, a user's attack or one that only seeks a wrong class may have fallen short;
    - `PGD` and then `Square`, where the gradient was dead, left out a part of the model, or led away from an error.

    After Triage's staged search, that search takes the place of `PGD`, and of `MORA` unless a vote may be won without
    a majority. An attack that takes no gradients from the model, or follows itself up, is left as it is.
    """

    _uses_oracle = False

    def __init__(self, attack: Attack, *, through_members: bool = True, run: AttackRunner = run_attack) -> None:
        super().__init__(attack, None, None)
        self.through_members, self._run = through_members, run

    def __repr__(self) -> str:
        return repr(self.attack)

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        results = self._results(probed, x, y, None)
        return Outcome(results.best.inputs, undecided=results.undecided, by_black_box=results.by_black_box)

    def survivors(self, probed: ProbedModel, x: Tensor, y: Tensor, clean: Tensor | None = None) -> Tensor:
        """Which samples are unbroken both as they are and after the attacks. `clean` is `probed.logits(x)`."""

        def verdict(slab: slice) -> Tensor:
            return self._results(probed, x[slab], y[slab], None if clean is None else clean[slab]).verdict()

        return torch.cat(map_slabs(verdict, slabs_for(self, probed, x, y)))

    def worst_inputs(self, probed: ProbedModel, x: Tensor, y: Tensor, clean: Tensor) -> Outcome:
        """For each sample the most harmful input, which may be the clean one. `clean` is `probed.logits(x)`."""
        inputs, undecided = torch.empty_like(x), torch.zeros(len(x), dtype=torch.bool, device=x.device)

        def search(slab: slice) -> None:
            results = self._results(probed, x[slab], y[slab], clean[slab], for_any_metric=True)
            if not probed.is_random:  # whose chance errors are not the attack's work
                results.best.offer(results.best.everyone, x[slab], clean[slab])
            inputs[slab], undecided[slab] = results.best.inputs, results.undecided

        map_slabs(search, slabs_for(self, probed, x, y))
        return Outcome(inputs, undecided=undecided)

    def _results(
        self, probed: ProbedModel, x: Tensor, y: Tensor, clean: Tensor | None, for_any_metric: bool = False
    ) -> "_Results":
        """`for_any_metric`, a wrong class is the end only if the attack stops early and its task calls that broken."""
        y = read_once(y) if isinstance(self.task, Classification) else y
        searching = _searching_attacks(self.attack)
        too_modest = self._content_with_a_wrong_class(searching) if for_any_metric else []
        with following_up(self.through_members, self.early_stop):
            first = self._run(self.attack, probed, x, y)
        ends = self.early_stop if for_any_metric else ends_at_an_error(self)
        results = _Results(probed, x, y, self.task, first, clean, ends_at_an_error=ends)
        threats = dict.fromkeys(
            threat_model_of(part) for part in searching if part._needs_follow_up or part in too_modest
        )
        if list(threats) == [None] and (results.had_no_gradient & results.is_open).any():
            raise ValueError(
                "The model gives the attack no gradient for some samples, and without a budget no black-box search "
                "can take over. Give the attack eps= and norm=."
            )
        for threat in (threat for threat in threats if threat is not None and threat.eps):
            own = [attack for attack in searching if threat_model_of(attack) == threat]
            self._follow_up(results, threat, own, probed, x, doubts_all=all(part in too_modest for part in own))
        return results

    def _content_with_a_wrong_class(self, searching: list[Attack]) -> list[Attack]:
        """The attacks that look for nothing else, where more is wanted."""
        has_usual_verdict = has_same_verdict(self.task, Classification())
        found = [] if has_usual_verdict and self.early_stop else [part for part in searching if part._needs_classes]
        for attack in (attack for attack in found if attack.eps is None and not has_usual_verdict):
            raise ValueError(
                f"{type(attack).__name__} looks for a wrong top class, and the metric decides in another way, so the "
                "result would be too good. Use PGD or APGD, or a metric without top_k and threshold."
            )
        return [attack for attack in found if attack.eps is not None]

    def _follow_up(
        self,
        results: "_Results",
        threat: ThreatModel,
        own: list[Attack],
        probed: ProbedModel,
        x: Tensor,
        doubts_all: bool,
    ) -> None:
        """`own` are the attacks that have run in this ball."""
        eps, norm, space = threat
        pgd = PGD(eps, norm=norm, early_stop=self.early_stop, space=space, seed=derive_seed(self.seed))
        staged = next((attack for attack in own if isinstance(attack, StagedSearch)), None)
        stuck, has_mora = results.stuck, any(isinstance(attack, MORA) for attack in own)
        may_hide_members = self.through_members and not has_mora and isinstance(self.task, Classification)
        paths = ensembles_that_hide_members(probed, x) if may_hide_members else {}
        for path, combine in paths.items():
            if staged is not None:
                stuck = stuck & results.add(staged._replace(members=path), results.is_open)
            if staged is None or (combine == "vote" and not is_decided_by_majority(probed, x)):
                stuck = stuck & results.add(self._through_members(threat, path), results.is_open)
        if not (paths or has_mora) and (unsquashed := probed.unsquashed(x)) is not None:
            stuck = stuck & results.add(staged or pgd, results.is_open, unsquashed)
        results.add_options(threat, self.seed)
        doubtful = stuck | results.in_doubt(threat, own) | doubts_all if staged is None else stuck
        if not len(probed.rows_to_run(doubtful & results.is_open)):
            return  # each of the following would wait for the device to find that out
        if staged is None:
            stuck = results.add(pgd, doubtful)
        square = black_box_search(threat, x, self.seed, self.early_stop)
        if not any(isinstance(attack, Square) and attack.queries >= square.queries for attack in own):
            was_open = results.is_open
            short = square._replace(queries=min(square.queries, _QUERIES_TO_SEE_A_CHANGE))
            results.add(short, stuck)
            results.add(square, stuck & ~results.is_flat & (short.queries < square.queries))
            results.by_black_box = results.by_black_box | (was_open & ~results.is_open)
        if x.shape[1:].numel() > _ENTRIES_THAT_CHANCE_COVERS:
            results.refuse_labels(stuck)

    def _through_members(self, threat: ThreatModel, path: str) -> Attack:
        eps, norm, space = threat
        if norm == "l1":
            return SummedLogits(PGD(eps, _L1_STEPS, norm="l1"), members=path, space=space, seed=self.seed)
        return MORA(eps, _MORA_STEPS, norm, members=path, space=space, seed=self.seed)


def after_options(attack: Attack, probed: ProbedModel, x: Tensor, y: Tensor, first: Outcome) -> Outcome:
    """`first`, which is the attack's own, with what a search by way of each option finds in the same balls."""
    threats = dict.fromkeys(threat_model_of(part) for part in _searching_attacks(attack) if part._needs_follow_up)
    balls = [threat for threat in threats if threat is not None and threat.eps]
    # Without a gradient it is no white-box attack, and without a verdict it gives no figure.
    if first.stuck is None or not gives_verdicts(attack.task) or not balls:
        return first
    results = _Results(probed, x, y, attack.task, first, None, attack.targeted)
    for threat in balls:
        results.add_options(threat, attack.seed)
    return first._replace(inputs=results.best.inputs, logits=None)


def following_up(through_members: bool = True, early_stop: bool = True) -> AbstractContextManager[None]:
    """Inside, the attacks that a user's code calls are checked and followed up as those of a metric are."""
    return inner_attacks_run_by(partial(_run_inner, through_members, early_stop))


def _run_inner(
    through_members: bool, early_stop: bool, attack: Attack, probed: ProbedModel, x: Tensor, y: Tensor
) -> Outcome:
    check_for_evaluation(attack, x)
    if attack.targeted:
        return search_with_options(attack, probed, x, y)
    followed = FollowedUp(attack, through_members=through_members, run=search_with)  # its `__call__` is running
    followed.early_stop = early_stop
    outcome = followed._search(probed, x, y)
    if outcome.undecided is not None and outcome.undecided.any():
        raise ValueError(
            f"{type(attack).__name__} left samples undecided, and through a function they would count as robust. "
            "Give it to the metric as it is, or in a WorstCase."
        )
    return outcome


def _searching_attacks(attack: Attack) -> list[Attack]:
    """Those behind any wrappers and series. What runs inside a `Transfer` never sees the model."""
    inner = attack._inner() if attack._needs_follow_up else []
    return [found for part in inner for found in _searching_attacks(part)] or [attack]


class _Results:
    """What the first attack and those after it have found.

    Attributes:
        stuck: The samples on which the first attack's gradient was of no use.
        undecided: Those that the first attack could not decide.
        by_black_box: Those that only Square broke.
    """

    def __init__(
        self,
        probed: ProbedModel,
        x: Tensor,
        y: Tensor,
        task: Task,
        first: Outcome,
        clean: Tensor | None,
        targeted: bool = False,
        ends_at_an_error: bool = True,
    ) -> None:
        self._probed, self._x, self._y, self._ends_at_an_error = probed, x, y, ends_at_an_error
        objective = Objective.reading(y, probed, task, targeted)
        if has_same_verdict(task, Classification()):  # the attacks that follow then take the loss that is known to work
            objective = replace(objective, task=Classification())
        self._objective = replace(objective, y=main_classes(objective.y)) if objective.has_soft_labels else objective
        self.best, outputs = BestSoFar(x, self._objective), self._outputs_of(first)
        self.best.offer(self.best.everyone, first.inputs, outputs)
        self._clean = self._clean_outputs(outputs) if clean is None else clean
        is_own = not (isinstance(task, Classification) or objective.has_built_in_search)
        if is_own and (objective.loss(self._clean).isnan() & ~is_invalid(self._clean)).any():
            raise ValueError(f"{type(task).__name__}.loss is NaN for some samples. Leave out those without a target.")
        self._took_gradients = first.stuck is not None
        nobody = torch.zeros_like(self.best.is_reached)
        self.undecided = nobody if first.undecided is None else first.undecided
        self.by_black_box = nobody if first.by_black_box is None else first.by_black_box
        self.had_no_gradient = nobody if first.stuck is None else first.stuck
        self.stuck = self._is_stuck(first, outputs, self.best.everyone)

    @property
    def is_open(self) -> Tensor:
        """The samples that more attacks could still break."""
        if self._probed.is_random or not self._ends_at_an_error:  # any may be right on a random verdict's draw
            return torch.ones_like(self.best.is_reached)
        return ~self.best.is_reached & ~self._objective.is_reached(self._clean)

    @property
    def is_flat(self) -> Tensor:
        """No attack has changed these samples' outputs for the worse."""
        clean = self._objective.merit(self._clean).to(self.best.merit)
        return (self.best.merit <= clean) & (not self._probed.is_random)

    def in_doubt(self, threat: ThreatModel, attacks: list[Attack]) -> Tensor:
        """Samples that a user's loss may have misled, or on which a user's gradient attack left its budget unused."""
        has_own_loss = any(type(attack.task).loss is not type(self._objective.task).loss for attack in attacks)
        if has_own_loss or not (self._took_gradients and any(has_own_code(type(attack)) for attack in attacks)):
            return torch.full_like(self.stuck, has_own_loss)
        feasible = FeasibleSet.around(self._x, threat.eps, NORMS[threat.norm], threat.space)
        return feasible.size(feasible.offset_of(self.best.inputs)).squeeze(1) < _LEAST_SHARE_OF_BUDGET * feasible.eps

    def refuse_labels(self, stuck: Tensor) -> None:
        unmoved = stuck & self.is_open & self.is_flat
        if len(self._probed.rows_to_run(unmoved)) and (unmoved & self._probed.gives_labels(self._x)).any():
            raise ValueError(LABELS_FOR_SCORES)

    def verdict(self) -> Tensor:
        broken = self.best.is_reached
        if not self._probed.repeatable:
            broken = self._objective.is_reached(self._probed.logits(self.best.inputs))
        return ~(broken | self._objective.is_reached(self._clean) | self.undecided)

    def add(self, attack: Attack, wanted: Tensor, seen_as: ProbedModel | None = None) -> Tensor:
        """Attack those of these samples that are open. Returns which of them this attack was stuck on."""
        wanted, attack = wanted & self.is_open, attack._replace(task=self._objective.task)
        if not len(index := self._probed.rows_to_run(wanted)):
            return wanted
        with on_rows(index):
            outcome = run_attack(attack, seen_as or self._probed, self._x[index], self._y[index])
            outputs = self._outputs_of(outcome if seen_as is None else outcome._replace(logits=None))
        self.best.offer(index, outcome.inputs, outputs, only=wanted[index])
        return wanted & wanted.index_put((index,), self._is_stuck(outcome, outputs, index))

    def add_options(self, threat: ThreatModel, seed: int) -> None:
        """Attack the open samples by way of each option of the model's hard choices."""
        if self._probed.makes_choices and not has_same_verdict(task := self._objective.task, Classification()):
            raise ValueError(
                f"The search through a canonicaliser's poses looks for a wrong class, and {type(task).__name__} calls "
                "other samples broken, so the result would be too good. Leave out task=, or use GroupAverage."
            )
        for option in self._probed.options(self._x):
            self.add(ThroughChoice(threat, option, seed, self._objective.targeted), self.is_open)

    def _outputs_of(self, outcome: Outcome) -> Tensor:
        return outputs_to_choose_by(self._probed, outcome.inputs) if outcome.logits is None else outcome.logits

    def _clean_outputs(self, attacked: Tensor) -> Tensor:
        """An attack can turn a wrong answer into a right one, but the clean input is in the ball too."""
        if not (self._probed.divisible and self._ends_at_an_error):
            return self._probed.logits(self._x)
        rows = (~self.best.is_reached).nonzero().squeeze(1)  # the others are broken either way
        return attacked.index_put((rows,), self._probed.logits(self._x[rows], rows)) if len(rows) else attacked

    def _is_stuck(self, outcome: Outcome, outputs: Tensor, index: Tensor) -> Tensor:
        if outcome.stuck is None:
            return torch.zeros_like(index, dtype=torch.bool)
        if not self._probed.repeatable:
            return outcome.stuck
        clean, objective = self._clean[index], self._objective[index]
        has_more_to_lose = _has_more_to_lose(objective, outputs)
        if objective.has_built_in_search:  # which keeps its best iterate, so a gradient that misleads gains nothing
            return (outcome.stuck | (objective.merit(outputs) <= objective.merit(clean))) & has_more_to_lose
        outputs_of_each = clean.nan_to_num(0, 0, 0).reshape(len(index), -1)
        if isinstance(objective.task, Classification):  # a masked class must not set the scale
            outputs_of_each = outputs_of_each.topk(2, dim=1).values
        largest = outputs_of_each.abs().amax(dim=1)
        rounding = rounding_tolerance(self._probed.dtype) * largest
        return (outcome.stuck | (objective.loss(outputs) < objective.loss(clean) - rounding)) & has_more_to_lose


def _has_more_to_lose(objective: Objective, outputs: Tensor) -> Tensor | bool:
    """Not a sample whose pixels or labels are all ignored or, where only their number counts, all wrong."""
    if not (isinstance(task := objective.task, ManyDecisions) and is_ours(task.loss)):
        return True
    margins = task._margins(outputs, objective.y)
    return (margins.isfinite() & ((margins >= 0) | (not objective.has_built_in_search))).any(dim=1)
