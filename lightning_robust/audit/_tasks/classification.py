"""The audit of a classifier, in which each sample is robust or not."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from torch import Tensor

from lightning_robust.attacks.internal import Objective
from lightning_robust.audit._data_checks import check_first_samples, check_labels
from lightning_robust.audit._examples import take_examples
from lightning_robust.audit._gradient_norms import gradient_norms
from lightning_robust.audit._intervals import share
from lightning_robust.audit._sections.attacks import AttacksSection
from lightning_robust.audit._sections.base import Row, Section, as_rows
from lightning_robust.audit._sections.curve import CurveSection
from lightning_robust.audit._sections.ensemble import DiversitySection, TransferSection
from lightning_robust.audit._sections.masking import MaskingSection
from lightning_robust.audit._sections.symmetry import EquivarianceSection, GeometricSection
from lightning_robust.audit._settings import Settings
from lightning_robust.audit._tasks.base import CleanBatch, TaskAudit
from lightning_robust.core.labels import hard_classes
from lightning_robust.core.logits import Model, is_correct, other_logits
from lightning_robust.core.precision import in_float64
from lightning_robust.core.probe.probed_model import ProbedModel


class ClassifierAudit(TaskAudit):
    def __init__(self, settings: Settings, model: Model, x: Tensor) -> None:
        self.probed, self._labels = ProbedModel(model, x), settings.labels
        self.num_classes = self.probed.num_classes
        self.builders = {
            "attacks": AttacksSection,
            "curve": CurveSection,
            "masking": MaskingSection,
            "equivariance": EquivarianceSection,
            "geometric": GeometricSection,
            "transfer": TransferSection,
            "diversity": DiversitySection,
        }

    def measure_clean(self, model: Model, x: Tensor, y: Tensor) -> CleanBatch:
        if self._labels != "predicted":
            classes = self._classes_of(y, len(x))
            probed = ProbedModel(model, x, classes)
        else:
            probed = ProbedModel(model, x)
            classes = probed.logits(x).argmax(dim=1)
        records, norms = _clean_records(probed, x, classes), gradient_norms(probed.unadapted(), x, Objective(classes))
        responses = [[record["margin"], norm] for record, norm in zip(records, norms, strict=True)]
        return CleanBatch(probed, classes, records, responses)

    def _classes_of(self, y: Tensor, count: int) -> Tensor:
        try:
            return hard_classes(y, count, self.probed.num_classes)
        except ValueError as error:
            if self.probed.num_classes != 2:  # as a single output counts
                raise
            raise ValueError(f"{error} If the model predicts a number, give the audit task=Regression().") from None

    def _broken_by(self, record: Row, sections: Mapping[str, Section]) -> str | None:
        """A random model has only one verdict, since each further one would be another chance to err by luck."""
        judges = [name for name in (["attacks"] if self.probed.is_random else sections) if name in record]
        attacks = (sections[name].broken_by(record[name]) for name in judges)
        return next(filter(None, attacks), None) if record["correct"] else "clean"

    def is_worst_so_far(self, record: Row, name: str, row: Row, sections: Mapping[str, Section]) -> bool:
        return self._broken_by(record, sections) != self._broken_by(record | {name: row}, sections)

    def evidence(self, probed: ProbedModel, inputs: Tensor, y: Tensor, rows: list[Row]) -> dict[str, Tensor]:
        """The verdict's own answers come first, since a random model would not give them again."""
        is_known = "prediction" in rows[0]
        answers = y.new_tensor([row["prediction"] for row in rows]) if is_known else probed.logits(inputs).argmax(dim=1)
        return super().evidence(probed, inputs, y, rows) | {"prediction": answers}

    def conclude(self, record: Row, sections: Mapping[str, Section]) -> None:
        """A sample is robust only if no attack of any section broke it within eps."""
        record["broken_by"] = self._broken_by(record, sections)
        record["robust"] = record["broken_by"] is None
        if isinstance(curve := sections.get("curve"), CurveSection) and not record["robust"]:
            curve.count_as_broken(record["curve"])

    def results(self, records: list[Row]) -> Row:
        by_class, overall = defaultdict(list), _accuracies(records)
        for record in records:
            by_class[record["label"]].append(record)
        broken_by = Counter(record["broken_by"] for record in records if not record["robust"])
        return {
            "metrics": {"accuracy": {"clean": overall["clean_accuracy"], "attacked": overall["robust_accuracy"]}},
            **overall,
            "broken_by": dict(broken_by.most_common()),
            "classes": [{"label": label, **_accuracies(by_class[label])} for label in sorted(by_class)],
        }

    def doubts(self, records: list[Row], selection: str) -> list[str]:
        doubts = check_labels(records, may_be_misnumbered=self._labels == "given")
        return doubts + (check_first_samples(records) if selection == "first" else [])

    def take_examples(self, records: list[Row], limit: int) -> dict[str, list[Row]]:
        return {section: take_examples(records, section, limit) for section in ("attacks", "geometric")}


def _clean_records(probed: ProbedModel, x: Tensor, classes: Tensor) -> list[Row]:
    logits = in_float64(probed.logits(x))
    classes = classes.to(logits.device)
    margins = logits.gather(1, classes.unsqueeze(1)).squeeze(1) - other_logits(logits, classes).amax(dim=1)
    columns = {"label": classes, "prediction": logits.argmax(dim=1), "margin": margins}
    return as_rows({**columns, "correct": is_correct(logits, classes)})


def _accuracies(records: list[Row]) -> Row:
    return {
        "clean_accuracy": share(record["correct"] for record in records),
        "robust_accuracy": share(record["robust"] for record in records),
    }
