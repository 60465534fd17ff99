"""The audit of a segmenter, a regressor or a multi-label model, whose results are the task's usual metrics."""

import itertools
from collections import Counter
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from lightning_robust.attacks.internal import Objective
from lightning_robust.audit._gradient_norms import gradient_norms
from lightning_robust.audit._intervals import finite
from lightning_robust.audit._scores import scores_for
from lightning_robust.audit._sections.base import DoesNotApply, Row, Section
from lightning_robust.audit._sections.by_metrics import MetricAttacksSection, MetricCurveSection
from lightning_robust.audit._settings import Settings
from lightning_robust.audit._tasks.base import CleanBatch, TaskAudit
from lightning_robust.audit._tasks.choice import in_terms_of_the_audit
from lightning_robust.core.logits import Model
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.free_entries import free_entries
from lightning_robust.tasks.internal import KINDS

_ONLY_FOR_CLASSES = {
    "masking": "Its checks count misclassified samples. In {}, the audit looks only for gradients that are missing.",
    "equivariance": "It expects a class that stays the same. For {}, use UnderTransform(metric, group).",
    "geometric": "Its verdicts need one class for each sample, which {} does not have.",
    "transfer": "Its rates need one class for each sample, which {} does not have.",
    "diversity": "Its decomposition needs one class for each sample, which {} does not have.",
}


class MetricAudit(TaskAudit):
    """A record has the sample's statistics, `clean` and `attacked`."""

    def __init__(self, settings: Settings, model: Model, x: Tensor, y: Tensor) -> None:
        self._settings, self._task = settings, settings.task
        self.probed, y = self._read(model, x, y)
        self._scores = scores_for(self._task, self.probed, y)
        self.num_classes = self._scores.num_classes
        kind = KINDS[type(self._task)]
        self.builders = {
            "attacks": partial(MetricAttacksSection, self._scores),
            "curve": partial(MetricCurveSection, self._scores),
            **{name: partial(_refuse, text.format(kind)) for name, text in _ONLY_FOR_CLASSES.items()},
        }

    def _read(self, model: Model, x: Tensor, y: Tensor) -> tuple[ProbedModel, Tensor]:
        probed = ProbedModel(model, x, form=self._task._output_form)
        with in_terms_of_the_audit():
            return probed, self._task._read_targets(y, probed.output_shape)

    def measure_clean(self, model: Model, x: Tensor, y: Tensor) -> CleanBatch:
        probed, y = self._read(model, x, y)
        outputs, blend = probed.logits(x), Objective(y, self._task).with_surrogate(_blend)
        free = free_entries(self._settings.eps, self._settings.space, x)
        own = gradient_norms(probed.unadapted(), x, blend, free)
        followed = gradient_norms(probed, x, blend, free) if probed.is_adapted else own
        records = [
            {"clean": statistics, "has_gradient": bool(norm) and not probed.is_partly_opaque}
            for statistics, norm in zip(self._scores.statistics(outputs, y), followed, strict=True)
        ]
        responses = [[finite(value), norm] for value, norm in zip(blend.loss(outputs).tolist(), own, strict=True)]
        return CleanBatch(probed, y, records, responses)

    def is_worst_so_far(self, record: Row, name: str, row: Row, sections: Mapping[str, Section]) -> bool:
        if isinstance(curve := sections[name], MetricCurveSection):
            return curve.adds_harm(row, record["attacks"]["statistics"])
        return row["worst_by"] != "clean"

    def conclude(self, record: Row, sections: Mapping[str, Section]) -> None:
        record["attacked"], record["worst_by"] = record["attacks"]["statistics"], record["attacks"]["worst_by"]
        if isinstance(curve := sections.get("curve"), MetricCurveSection):
            worst = curve.merge(record["curve"], record["attacked"])
            if worst != record["attacked"]:
                record["attacked"], record["worst_by"] = worst, "The curve's attack"

    def results(self, records: list[Row]) -> Row:
        sides = [[record[side] for record in records] for side in ("clean", "attacked")]
        clean, attacked = map(self._scores.metrics, sides)
        by_class = enumerate(zip(*map(self._scores.by_class, sides), strict=True))
        return {
            "metrics": {name: {"clean": clean[name], "attacked": attacked[name]} for name in clean},
            "worst_by": dict(Counter(record["worst_by"] for record in records).most_common()),
            "classes": [{"label": label, "clean": before, "attacked": after} for label, (before, after) in by_class],
        }

    def doubts(self, records: list[Row], selection: str) -> list[str]:
        if count := sum(None in record["attacked"].values() for record in records):
            return [
                f"The model returned NaN or infinity for {count:,} of {len(records):,} samples, as they are or under "
                "attack, so the error has no bound. Look for a root, a logarithm or a division in the model."
            ]
        return []

    def take_examples(self, records: list[Row], limit: int) -> dict[str, list[Row]]:
        taken = [(record, record["attacks"].pop("pictures", None)) for record in records]
        examples = ({"index": r["index"], "worst_by": r["attacks"]["worst_by"], **shown} for r, shown in taken if shown)
        return {"masks": list(itertools.islice(examples, limit))}


def _refuse(reason: str, *_: object) -> Section:
    raise DoesNotApply(reason)


def _blend(_: Objective, outputs: Tensor) -> Tensor:
    """A mean with uneven weights. Unlike a loss, it has a gradient also where the model is exactly right."""
    values = outputs.reshape(len(outputs), -1)
    return (values * (2 + torch.arange(values.shape[1], device=values.device).sin())).mean(dim=1)
