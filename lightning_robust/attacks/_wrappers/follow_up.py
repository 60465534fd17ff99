"""An attack as a metric runs it: followed by others wherever its own gradient cannot be trusted."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor

from lightning_robust.attacks._base import (
    Attack,
    AttackRunner,
    Outcome,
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
from lightning_robust.attacks._pgd import PGD
from lightning_robust.attacks._square import Square, black_box_search
from lightning_robust.attacks._task_needs import ends_at_an_error
from lightning_robust.attacks._triage.staged_search import StagedSearch
from lightning_robust.attacks._wrappers.base import AttackWrapper
from lightning_robust.attacks._wrappers.findings import Findings
from lightning_robust.core.host_copies import read_once
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.slabs import map_slabs
from lightning_robust.core.threat.noise import derive_seed
from lightning_robust.core.threat.threat_model import ThreatModel
from lightning_robust.tasks import Classification
from lightning_robust.tasks.internal import gives_verdicts

_MORA_STEPS = 20
_QUERIES_TO_SEE_A_CHANGE = 250  # a search that has seen no output change by then has nothing to climb
_ENTRIES_THAT_CHANCE_COVERS = 4
_L1_STEPS = 100  # each moves few entries


class FollowedUp(AttackWrapper):
    """Runs `attack`, and then on the samples that survive it:

    - `MORA`, if `through_members` and the model takes a vote or a mean of probabilities;
    - else `PGD` on the scores from before any squashes that the model ends in;
    - a search by way of each option, if the model makes a hard choice, as a canonicaliser does;
    - `PGD`, where a user's loss, a user's attack or one that only seeks a wrong class may have fallen short;
    - `PGD`, where an attack on pixels, labels or real numbers has done no harm;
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

    def survivors(
        self, probed: ProbedModel, x: Tensor, y: Tensor, clean: Tensor | None, report: Callable[..., None]
    ) -> Tensor:
        """Which samples are unbroken both as they are and after the attacks.

        `clean` is `probed.logits(x)`, if that is known. For each slab, `report` gets the attack, the inputs, the
        attacked inputs, the labels, and which samples only the attacks broke.
        """

        def verdict(slab: slice) -> Tensor:
            results = self._results(probed, x[slab], y[slab], None if clean is None else clean[slab])
            survives, broken = results.verdict()
            report(self.attack, x[slab], results.best.inputs, y[slab], broken)
            return survives

        return torch.cat(map_slabs(verdict, slabs_for(self, probed, x, y)))

    def worst_inputs(self, probed: ProbedModel, x: Tensor, y: Tensor, clean: Tensor | None = None) -> Outcome:
        """For each sample the most harmful input, which may be the clean one. `clean` is `probed.logits(x)`."""
        inputs, undecided = torch.empty_like(x), torch.zeros(len(x), dtype=torch.bool, device=x.device)

        def search(slab: slice) -> None:
            known = None if clean is None else clean[slab]
            results = self._results(probed, x[slab], y[slab], known, for_any_metric=True)
            inputs[slab], undecided[slab] = results.best.inputs, results.undecided

        map_slabs(search, slabs_for(self, probed, x, y))
        return Outcome(inputs, undecided=undecided)

    def _results(
        self, probed: ProbedModel, x: Tensor, y: Tensor, clean: Tensor | None, for_any_metric: bool = False
    ) -> Findings:
        """`for_any_metric`, a wrong class is the end only if the attack stops early and its task calls that broken."""
        y = read_once(y) if isinstance(self.task, Classification) else y
        searching = _searching_attacks(self.attack)
        too_modest = self._content_with_a_wrong_class(searching) if for_any_metric else []
        with following_up(self.through_members, self.early_stop):
            first = self._run(self.attack, probed, x, y)
        ends = self.early_stop if for_any_metric else ends_at_an_error(self)
        results = Findings(probed, x, y, self.task, first, clean, ends_at_an_error=ends, offers_clean=for_any_metric)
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
        results: Findings,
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
        stuck = results.stuck | (results.took_gradients and results.is_misled(threat))
        has_mora = any(isinstance(attack, MORA) for attack in own)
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
        doubtful = stuck | results.unharmed | results.in_doubt(threat, own) | doubts_all if staged is None else stuck
        if not len(probed.rows_to_run(doubtful & results.is_open)):
            return  # each of the following would wait for the device to find that out
        if staged is None:
            stuck = results.add(pgd, doubtful) | (doubtful & results.is_misled(threat))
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
    results = Findings(probed, x, y, attack.task, first, None, attack.targeted)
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
