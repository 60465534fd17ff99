"""The sections that search the eps-ball: the worst case and the masking checks."""

import re
from collections.abc import Mapping
from typing import Any, cast

from torch import Tensor

from lightning_robust.attacks import MORA, Attack, AutoAttack, SummedLogits, Triage, WorstCase
from lightning_robust.attacks.internal import (
    AttackFunction,
    check_for_evaluation,
    may_index_by_fixed_features,
    require_misclassification,
)
from lightning_robust.audit._examples import Gallery, before_and_after
from lightning_robust.audit._intervals import share
from lightning_robust.audit._sections.attack_checks import (
    AUTOATTACKS_SQUARE,
    OPTIMISES_AT_TEST_TIME,
    TRIAGES_SQUARE,
    check_gain_of_square,
    judge_masking,
    optimises_at_test_time,
)
from lightning_robust.audit._sections.base import DoesNotApply, Findings, Row, Section, as_rows
from lightning_robust.audit._sections.ensemble import has_members
from lightning_robust.audit._settings import Settings
from lightning_robust.core.logits import Model, is_correct
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.rows import on_rows
from lightning_robust.core.threat.threat_model import ThreatModel
from lightning_robust.metrics import MaskingChecks

EXTRA = "Extra: "
_ALREADY_COUNTED = "{} breaks samples that PGD misses. They count against the robust accuracy, but there may be more."


class AttacksSection(Section):
    def __init__(self, settings: Settings, probed: ProbedModel, x: Tensor) -> None:
        for extra in settings.extra_attacks.values():
            require_misclassification(extra, "A classifier's audit")
        chosen = _choose_attacks(settings, probed, x)
        self._series = WorstCase(dict(sorted(chosen.items(), key=lambda item: item[0].startswith(AUTOATTACKS_SQUARE))))
        self._optimises = optimises_at_test_time(probed, x)
        self.was_adapted = probed.is_adapted
        self._space, self._gallery = settings.space, Gallery(settings.examples if x.ndim in (4, 5) else 0)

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
        fell_back = self._credit(probed, x, classes, cast(Tensor, outcome.by_black_box) & (found_in == 0))
        for i, (position, is_broken) in enumerate(zip(found_in.tolist(), broken.tolist(), strict=True)):
            name = fell_back.get(i, [*names, "clean"][position])
            row: Row = {"broken_by": name if is_broken else None, "prediction": predictions[i]}
            if is_broken and position >= 0 and self._gallery.admits(int(classes[i])):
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
        for name, attack in turns:
            so_far.add(name)
            accuracy = share(row["broken_by"] not in so_far for row in rows)
            results.append({"name": name, "accuracy": accuracy, "settings": written(attack)})
        return {"turns": results}

    def findings(self, records: list[Row], sections: Mapping[str, Section]) -> Findings:
        return Findings(
            check_gain_of_square(records, self.was_adapted) + [OPTIMISES_AT_TEST_TIME] * self._optimises, []
        )


def written(attack: Attack) -> str:
    """The same in every run."""
    return re.sub(r" at 0x\w+", "", repr(attack))


def _choose_attacks(settings: Settings, probed: ProbedModel, x: Tensor) -> dict[str, Attack | AttackFunction]:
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
    return {**attacks, **{f"{EXTRA}{name}": attack for name, attack in settings.extra_attacks.items()}}


class MaskingSection(Section):
    def __init__(self, settings: Settings, probed: ProbedModel, x: Tensor) -> None:
        if may_index_by_fixed_features(probed, ThreatModel(settings.eps, settings.norm, settings.space), x):
            raise DoesNotApply("Its unbounded run would move fixed features, which this model may use as indices.")
        self._is_random, self._norm = probed.is_random, settings.norm
        self._metric = MaskingChecks(settings.pgd(), queries=settings.budget.masking_queries, members=settings.members)
        in_the_ball = {"white_box": self._metric.attack, **self._metric._weaker}
        self._attack_names = {key: type(attack).__name__ for key, attack in in_the_ball.items()}

    def measure(self, model: Model, x: Tensor, classes: Tensor) -> list[Row]:
        outcomes = self._metric.measure(model, x, classes)
        return as_rows({name: outcomes[name] for name in self._metric._shares if name in outcomes})

    def broken_by(self, row: Row) -> str | None:
        failed = (attack for key, attack in self._attack_names.items() if not row.get(key, True))
        return next((f"The masking checks' {attack}" for attack in failed), None)

    def summarise(self, rows: list[Row]) -> Row:
        shares = {name: share(row[name] for row in rows) for name in rows[0]}
        return {"shares": shares, "findings": self._failed(rows, len(rows))}

    def findings(self, records: list[Row], sections: Mapping[str, Section]) -> Findings:
        rows = [record["masking"] for record in records]
        attacks = cast(AttacksSection, sections["attacks"])
        survivors = [record["masking"] for record in records if record["attacks"]["broken_by"] is None]
        # The checks follow the model's own gradient, which the worst case has got past or done without.
        survivors = [
            row | {"unbounded": False} if attacks.was_adapted or row["zero_gradients"] else row for row in survivors
        ]
        surviving = set(self._failed(survivors, len(rows)))
        if self._is_random:  # some attack is always lucky on some draw
            surviving = {check for check in surviving if not check.startswith("only_")}
        return judge_masking(self._failed(rows, len(rows)), surviving, attacks._series.attacks, self._norm)

    def _failed(self, rows: list[Row], total: int) -> dict[str, str]:
        """What each check means that these rows, out of `total`, fail."""
        failed = self._metric._findings({name: sum(row[name] for row in rows) / total for name in next(iter(rows), ())})
        for name in (name for name in failed if name.startswith("only_")):
            failed[name] = _ALREADY_COUNTED.format(self._attack_names[name.removeprefix("only_")])
        return failed
