"""The worst case and the curve, for the tasks in which an attack does more or less harm to each sample."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from lightning_robust.attacks import APGD, BPDA, PGD, SEA, Attack, Transfer
from lightning_robust.attacks.internal import FollowedUp, check_for_evaluation, nested_attacks
from lightning_robust.audit._examples import masks_before_and_after
from lightning_robust.audit._scores import Scores, SegmentationScores
from lightning_robust.audit._sections.attack_accounts import accounts_of, written
from lightning_robust.audit._sections.attack_checks import OPTIMISES_AT_TEST_TIME, optimises_at_test_time
from lightning_robust.audit._sections.base import ADVERSARIAL, Findings, Row, Section
from lightning_robust.audit._sections.curve import Radii
from lightning_robust.audit._settings import Settings
from lightning_robust.core.logits import Model
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.progress import progress_of_part
from lightning_robust.core.threat.per_feature import Radius
from lightning_robust.tasks import Regression, Segmentation, Task

_MOST_WITHOUT_GRADIENT = 0.01  # all of a small net's ReLUs may be off for a few samples


class MetricAttacksSection(Section):
    """Every attack gets every sample. The clean input is a candidate too."""

    def __init__(self, scores: Scores, settings: Settings, probed: ProbedModel, x: Tensor) -> None:
        self._scores, self._form, self._space = scores, settings.task._output_form, settings.space
        extras, self._accounts = settings.named_extras, accounts_of(settings)
        for name, attack in ((settings.attacks or {}) | settings.extra_attacks).items():
            if attack.task._output_form != self._form:
                raise ValueError(
                    f"The {'extra ' * (name in settings.extra_attacks)}attack {name!r} has the task {attack.task!r}, "
                    f"and the audit has {settings.task!r}. Leave out the attack's task=, or derive its task from the "
                    "audit's."
                )
        self._attacks = _attacks_at(settings.eps, settings, probed, in_full=True) | extras
        self.for_metrics = (settings.attacks or _preset_attacks(settings.eps, settings, None, in_full=True)) | extras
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
        return [row | {ADVERSARIAL: inputs} for row, inputs in zip(rows, worst_inputs, strict=True)]

    def summarise(self, rows: list[Row]) -> Row:
        turns = [{"name": name, "settings": written(attack)} for name, attack in self._attacks.items()]
        return {"turns": [turn | self._accounts.get(turn["name"], {}) for turn in turns]}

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
    """PGD at each radius, or the attacks that replace the preset's. At eps itself it takes the worst case."""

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
        within_eps: list[Tensor | None] = [None] * len(x)
        for number, attacks in enumerate(self._attacks):
            with progress_of_part(number, len(self._attacks)):
                for inputs, outputs in _run(attacks, probed, x, y, clean):
                    before, worst = worst, list(map(self._scores.worse, worst, self._scores.statistics(outputs, y)))
                    for i in (i for i in range(len(x)) if number < self._radii.at_eps and worst[i] != before[i]):
                        within_eps[i] = inputs[i]
            columns.append(worst)
        by_sample = zip(zip(*columns, strict=True), within_eps, strict=True)
        return [{"statistics": list(by_radius), ADVERSARIAL: inputs} for by_radius, inputs in by_sample]

    def adds_harm(self, row: Row, attacked: Row) -> bool:
        """Whether it found a worse input within eps."""
        return self._scores.worse(attacked, row["statistics"][self._radii.at_eps]) != attacked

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
    if settings.attacks is not None:
        return {name: attack if in_full else attack._replace(eps=eps) for name, attack in settings.attacks.items()}
    tasks = {"": settings.task}
    if isinstance(settings.task, Regression) and probed.num_classes > 1:  # MAE and RMSE then peak at different inputs
        tasks = {f" ({loss})": Regression(loss) for loss in ("squared", "absolute")}
    by_task = {suffix: _preset_attacks(eps, settings, task, in_full) for suffix, task in tasks.items()}
    return {name + suffix: attack for suffix, attacks in by_task.items() for name, attack in attacks.items()}


def _preset_attacks(eps: Radius, settings: Settings, task: Task | None, in_full: bool) -> dict[str, Attack]:
    """PGD and, `in_full`, the stronger attack for the audit's task. Without a `task`, a metric may aim them."""
    shared: dict[str, Any] = {name: getattr(settings, name) for name in ("norm", "space", "seed")}
    budget, shared = settings.budget, shared | {"eps": eps, "task": task}
    short, long, of_sea = map(settings.steps_in_its_norm, (budget.pgd_steps, budget.steps, budget.sea_steps))
    # A random start may take the side on which a regressor's error first has to pass through zero.
    attacks: dict[str, Attack] = {f"PGD-{short}": PGD(steps=short, random_start=False, **shared)}
    if in_full and isinstance(settings.task, Segmentation):
        attacks[f"SEA-{of_sea}"] = SEA(steps=of_sea, **shared)
    elif in_full:
        attacks[f"APGD-{long}"] = APGD(steps=long, restarts=budget.restarts, **shared)
    return attacks
