"""The section that gives a classifier's worst case over the attacks."""

from collections.abc import Mapping
from typing import Any, cast

from torch import Tensor

from lightning_robust.attacks import MORA, Attack, AutoAttack, SummedLogits, Triage, WorstCase
from lightning_robust.attacks.internal import (
    FollowedUp,
    check_for_evaluation,
    require_misclassification,
)
from lightning_robust.audit._examples import Gallery, before_and_after, has_pictures
from lightning_robust.audit._intervals import share
from lightning_robust.audit._sections.attack_accounts import accounts_of, written
from lightning_robust.audit._sections.attack_checks import (
    AUTOATTACKS_SQUARE,
    OPTIMISES_AT_TEST_TIME,
    TRIAGES_SQUARE,
    check_gain_of_square,
    optimises_at_test_time,
)
from lightning_robust.audit._sections.base import ADVERSARIAL, Findings, Row, Section
from lightning_robust.audit._sections.ensemble import has_members
from lightning_robust.audit._settings import EXTRA, Settings
from lightning_robust.core.logits import Model, is_correct
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.rows import on_rows

_UNDECIDED = "Undecided, and not counted as robust"


class AttacksSection(Section):
    def __init__(self, settings: Settings, probed: ProbedModel, x: Tensor) -> None:
        for attack in (*(settings.attacks or {}).values(), *settings.extra_attacks.values()):
            require_misclassification(attack, "A classifier's audit")
        self._has_own_attacks = settings.attacks is not None
        chosen = _choose_attacks(settings, probed, x) if settings.attacks is None else settings.attacks
        chosen, self._accounts = chosen | settings.named_extras, accounts_of(settings)
        chosen = dict(sorted(chosen.items(), key=lambda item: item[0].startswith(AUTOATTACKS_SQUARE)))
        self.for_metrics = chosen
        # The preset's attacks follow themselves up. The user's get what AdversarialAccuracy would give them.
        self._series = WorstCase(chosen | {name: FollowedUp(own) for name, own in (settings.attacks or {}).items()})
        self._optimises = optimises_at_test_time(probed, x)
        self.was_adapted = probed.is_adapted
        self._space, self._gallery = settings.space, Gallery(settings.examples if has_pictures(x) else 0)

    def measure(self, model: Model, x: Tensor, classes: Tensor) -> list[Row]:
        probed = ProbedModel(model, x)
        check_for_evaluation(self._series, x)
        names, state, outcome = self._series._run_parts(probed, x, classes)
        logits = probed.logits(outcome.inputs)
        broken, found_in, predictions = ~is_correct(logits, classes), state.found_in, logits.argmax(dim=1).tolist()
        if probed.is_random:  # the verdict's draw alone decides
            found_in = found_in.where(is_correct(probed.logits(x), classes), -1)
            broken |= found_in < 0
        else:
            broken |= state.best.is_reached
        rows: list[Row] = []
        by_square = cast(Tensor, outcome.by_black_box) & (found_in == 0) & (not self._has_own_attacks)
        fell_back, undecided = self._credit(probed, x, classes, by_square), cast(Tensor, outcome.undecided).tolist()
        for i, (position, is_broken) in enumerate(zip(found_in.tolist(), broken.tolist(), strict=True)):
            name = fell_back.get(i, [*names, "clean"][position])
            name = name if is_broken else _UNDECIDED if undecided[i] else None
            row: Row = {"broken_by": name, "prediction": predictions[i]}
            if is_broken and position >= 0:
                row[ADVERSARIAL] = outcome.inputs[i]
                if self._gallery.admits(int(classes[i])):
                    row["pictures"] = before_and_after(x[i : i + 1], outcome.inputs[i : i + 1], self._space)
            rows.append(row)
        return rows

    def _credit(self, probed: ProbedModel, x: Tensor, classes: Tensor, by_square: Tensor) -> dict[int, str]:
        """For each sample that only Triage's Square broke: an extra attack that breaks it too, which ends the doubt."""
        credit = dict.fromkeys(by_square.nonzero().flatten().tolist(), TRIAGES_SQUARE)
        extras = {name: attack for name, attack in self._series.attacks.items() if name.startswith(EXTRA)}
        if extras and len(index := probed.rows_to_run(by_square)):
            with on_rows(index):
                names, state, _ = WorstCase(extras)._run_parts(probed, x[index], classes[index])
            found = zip(index.tolist(), state.found_in.tolist(), state.best.is_reached.tolist(), strict=True)
            credit |= {row: names[part] for row, part, is_broken in found if is_broken and row in credit}
        return credit

    def broken_by(self, row: Row) -> str | None:
        return row["broken_by"]

    def summarise(self, rows: list[Row]) -> Row:
        so_far, results = {"clean"}, []
        turns = list(self._series.attacks.items())
        if any(row["broken_by"] == TRIAGES_SQUARE for row in rows):
            turns.insert(1, (TRIAGES_SQUARE, turns[0][1]))
        if any(row["broken_by"] == _UNDECIDED for row in rows):
            turns.append((_UNDECIDED, self._series))
        for name, attack in turns:
            so_far.add(name)
            accuracy = share(row["broken_by"] not in so_far for row in rows)
            account = {"settings": written(attack), **self._accounts.get(name, {})}
            results.append({"name": name, "accuracy": accuracy, **account})
        return {"turns": results}

    def findings(self, records: list[Row], sections: Mapping[str, Section]) -> Findings:
        return Findings(
            check_gain_of_square(records, self.was_adapted) + [OPTIMISES_AT_TEST_TIME] * self._optimises, []
        )


def _choose_attacks(settings: Settings, probed: ProbedModel, x: Tensor) -> dict[str, Attack]:
    budget = settings.budget
    shared: dict[str, Any] = {name: getattr(settings, name) for name in ("eps", "norm", "space", "seed")}
    attacks: dict[str, Attack] = {"Triage": Triage(**shared)}
    # On a random model Triage cannot check its gradient, and only the worst case counts.
    goes_further = budget.runs_autoattack or probed.is_random
    if goes_further:
        prefix = "AutoAttack's " if budget.runs_autoattack else ""
        parts = AutoAttack(steps=budget.steps, **shared)._parts(probed, x)
        attacks |= {prefix + name: attack for name, attack in parts.items()}
    # Triage finds only the outermost ensembles, and the user may have named another.
    if (goes_further or settings.members is not None) and has_members(settings, probed, x):
        if settings.norm == "l1":
            attacks["SummedLogits"] = SummedLogits(settings.pgd(), members=settings.members)
        else:
            attacks["MORA"] = MORA(steps=budget.steps, targets=budget.targets, members=settings.members, **shared)
    return attacks
