"""The section that runs the masking checks."""

from collections.abc import Mapping
from typing import cast

from torch import Tensor

from lightning_robust.attacks.internal import may_index_by_fixed_features
from lightning_robust.audit._intervals import share
from lightning_robust.audit._sections.attack_checks import judge_masking
from lightning_robust.audit._sections.attacks import AttacksSection
from lightning_robust.audit._sections.base import DoesNotApply, Findings, Row, Section, as_rows, require_the_audits_ball
from lightning_robust.audit._sections.found_errors import with_adversarial_inputs
from lightning_robust.audit._settings import Settings
from lightning_robust.core.logits import Model
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.metrics import MaskingChecks

_ALREADY_COUNTED = " They count against the robust accuracy, but there may be more."


class MaskingSection(Section):
    """Its errors count against the robust accuracy. If the user's attacks replace ours, they are a doubt instead."""

    def __init__(self, settings: Settings, probed: ProbedModel, x: Tensor) -> None:
        require_the_audits_ball(settings)
        if may_index_by_fixed_features(probed, settings.threat, x):
            raise DoesNotApply("Its unbounded run would move fixed features, which this model may use as indices.")
        self._is_random, self._settings = probed.is_random, settings
        self._metric = MaskingChecks(settings.pgd(), queries=settings.budget.masking_queries, members=settings.members)
        self._metric._spares_broken_samples = True
        in_the_ball = {"white_box": self._metric.attack, **self._metric._weaker}
        self._attack_names = {key: type(attack).__name__ for key, attack in in_the_ball.items()}

    def measure(self, model: Model, x: Tensor, classes: Tensor) -> list[Row]:
        def measure() -> list[Row]:
            outcomes = self._metric.measure(model, x, classes)
            return as_rows({name: outcomes[name] for name in self._metric._shares if name in outcomes})

        return with_adversarial_inputs(measure, self._settings, x, classes)

    def broken_by(self, row: Row) -> str | None:
        return self._first_to_break(row) if self._settings.attacks is None else None

    def _first_to_break(self, row: Row) -> str | None:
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
        found = judge_masking(self._failed(rows, len(rows)), surviving, attacks._series.attacks, self._settings.norm)
        missed = sum(record["robust"] and self._first_to_break(record["masking"]) is not None for record in records)
        if missed and not self._is_random:
            found.doubts.append(
                f"The masking checks broke {missed:,} of {len(records):,} samples that your attacks missed, so the "
                "model is less robust within eps than the result says. Add Triage to attacks, or skip masking."
            )
        return found

    def _failed(self, rows: list[Row], total: int) -> dict[str, str]:
        """What each check means that these rows, out of `total`, fail."""
        failed = self._metric._findings({name: sum(row[name] for row in rows) / total for name in next(iter(rows), ())})
        for name in (name for name in failed if name.startswith("only_")):
            failed[name] = f"{self._attack_names[name.removeprefix('only_')]} breaks samples that PGD misses."
            failed[name] += _ALREADY_COUNTED if self._settings.attacks is None else ""
        return failed
