"""The worst case and the curve, for the tasks in which an attack does more or less harm to each sample."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from lightning_robust.attacks import APGD, BPDA, PGD, SEA, Attack, Transfer
from lightning_robust.attacks.internal import FollowedUp, check_for_evaluation, nested_attacks
from lightning_robust.audit._examples import masks_before_and_after
from lightning_robust.audit._scores import Scores, SegmentationScores
from lightning_robust.audit._sections.attack_checks import OPTIMISES_AT_TEST_TIME, optimises_at_test_time
from lightning_robust.audit._sections.attacks import EXTRA, written
from lightning_robust.audit._sections.base import Findings, Row, Section
from lightning_robust.audit._sections.curve import Radii
from lightning_robust.audit._settings import Settings
from lightning_robust.core.logits import Model
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.progress import progress_of_part
from lightning_robust.core.threat.per_feature import Radius
from lightning_robust.tasks import Regression, Segmentation

_MOST_WITHOUT_GRADIENT = 0.01  # all of a small net's ReLUs may be off for a few samples


class MetricAttacksSection(Section):
    """Every attack gets every sample. The clean input is a candidate too."""

    def __init__(self, scores: Scores, settings: Settings, probed: ProbedModel, x: Tensor) -> None:
        self._scores, self._form, self._space = scores, settings.task._output_form, settings.space
        self._attacks = _attacks_at(settings.eps, settings, probed, in_full=True)
        for name, attack in settings.extra_attacks.items():
            if attack.task._output_form != self._form:
                raise ValueError(
                    f"The extra attack {name!r} has the task {attack.task!r}, and the audit has {settings.task!r}. "
                    "Leave out the attack's task=, or derive its task from the audit's."
                )
            self._attacks[f"{EXTRA}{name}"] = attack
        self._optimises, self._pictures_left = optimises_at_test_time(probed, x), settings.examples

    def measure(self, model: Model, x: Tensor, y: Tensor) -> list[Row]:
        probed = ProbedModel(model, x, form=self._form)
        clean = probed.logits(x)
        rows: list[Row] = [{"statistics": found, "worst_by": "clean"} for found in self._scores.statistics(clean, y)]
        worst_inputs, worst_outputs = x.clone(), clean.clone()
        for name, (inputs, outputs) in zip(self._attacks, _run(self._attacks, probed, x, y, clean), strict=True):
            for i, statistics in enumerate(self._scores.statistics(outputs, y)):
                if (worse := self._scores.worse(rows[i]["statistics"], statistics)) != rows[i]["statistics"]:
                    rows[i] = {"statistics": worse, "worst_by": name}
                    worst_inputs[i], worst_outputs[i] = inputs[i], outputs[i]
        if isinstance(self._scores, SegmentationScores) and self._pictures_left:
            (before, true), (after, _) = (self._scores.masks(outputs, y) for outputs in (clean, worst_outputs))
            for i in [i for i, row in enumerate(rows) if row["statistics"]["counts"]][: self._pictures_left]:
                masks = {"truth": true[i], "prediction": before[i], "attacked_prediction": after[i]}
                rows[i]["pictures"] = masks_before_and_after(x[i : i + 1], worst_inputs[i : i + 1], masks, self._space)
                self._pictures_left -= 1
        return rows

    def summarise(self, rows: list[Row]) -> Row:
        return {"turns": [{"name": name, "settings": written(attack)} for name, attack in self._attacks.items()]}

    def findings(self, records: list[Row], sections: Mapping[str, Section]) -> Findings:
        found = Findings([OPTIMISES_AT_TEST_TIME] * self._optimises, [])
        if (count := sum(not record["has_gradient"] for record in records)) > _MOST_WITHOUT_GRADIENT * len(records):
            fault = f"For {count:,} of {len(records):,} samples the gradient is zero or leaves out a part of the model"
            parts = itertools.chain(*map(nested_attacks, self._attacks.values()))
            if any(isinstance(part, BPDA | Transfer) for part in parts):
                found.notes.append(f"{fault}. That was answered: the worst case includes BPDA or Transfer.")
            else:
                found.doubts.append(
                    f"{fault}. The black-box search that took over is weaker, so the result may be too good. Give "
                    "extra_attacks one made for this model, such as BPDA or Transfer."
                )
        return found


class MetricCurveSection(Section):
    """PGD at each radius. At eps itself it takes the worst case."""

    def __init__(self, scores: Scores, settings: Settings, probed: ProbedModel, x: Tensor) -> None:
        self._scores, self._form, self._radii = scores, settings.task._output_form, Radii(settings, x)
        self._attacks: list[dict[str, Attack]] = [{} for _ in self._radii.values]
        for place, radius in enumerate(self._radii.values):
            if radius and place != self._radii.at_eps:
                self._attacks[place] = _attacks_at(radius * self._radii.unit, settings, probed, in_full=False)

    def measure(self, model: Model, x: Tensor, y: Tensor) -> list[Row]:
        probed = ProbedModel(model, x, form=self._form)
        clean = probed.logits(x)
        worst, columns = self._scores.statistics(clean, y), []
        for number, attacks in enumerate(self._attacks):
            with progress_of_part(number, len(self._attacks)):
                for _, outputs in _run(attacks, probed, x, y, clean):
                    worst = list(map(self._scores.worse, worst, self._scores.statistics(outputs, y)))
            columns.append(worst)
        return [{"statistics": list(by_radius)} for by_radius in zip(*columns, strict=True)]

    def merge(self, row: Row, attacked: Row) -> Row:
        """What any attack found within eps counts at each larger radius too. Returns the worst within eps."""
        statistics, at_eps = row["statistics"], self._radii.at_eps
        statistics[at_eps:] = [self._scores.worse(attacked, found) for found in statistics[at_eps:]]
        return statistics[at_eps]

    def summarise(self, rows: list[Row]) -> Row:
        columns = zip(*(row["statistics"] for row in rows), strict=True)
        return self._radii.points("metrics", (self._scores.metrics(list(column)) for column in columns))


def _run(
    attacks: Mapping[str, Attack], probed: ProbedModel, x: Tensor, y: Tensor, clean: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each attack's most harmful inputs, and the model's own outputs on them."""
    for attack in attacks.values():
        check_for_evaluation(attack, x)
    for number, attack in enumerate(attacks.values()):
        with progress_of_part(number, len(attacks)):
            inputs = FollowedUp(attack).without_early_stop().worst_inputs(probed, x, y, clean).inputs
        yield inputs, probed.logits(inputs)


def _attacks_at(eps: Radius, settings: Settings, probed: ProbedModel, in_full: bool) -> dict[str, Attack]:
    """PGD and, `in_full`, the task's stronger attack."""
    shared: dict[str, Any] = {"eps": eps, "norm": settings.norm, "space": settings.space, "seed": settings.seed}
    budget, tasks, attacks = settings.budget, {"": settings.task}, dict[str, Attack]()
    if isinstance(settings.task, Regression) and probed.num_classes > 1:  # MAE and RMSE then peak at different inputs
        tasks = {f" ({loss})": Regression(loss) for loss in ("squared", "absolute")}
    short, long, of_sea = map(settings.steps_in_its_norm, (budget.pgd_steps, budget.steps, budget.sea_steps))
    for suffix, task in tasks.items():
        # A random start may take the side on which a regressor's error first has to pass through zero.
        attacks[f"PGD-{short}{suffix}"] = PGD(steps=short, random_start=False, task=task, **shared)
        if in_full and isinstance(task, Segmentation):
            attacks[f"SEA-{of_sea}"] = SEA(steps=of_sea, task=task, **shared)
        elif in_full:
            attacks[f"APGD-{long}{suffix}"] = APGD(steps=long, restarts=budget.restarts, task=task, **shared)
    return attacks
