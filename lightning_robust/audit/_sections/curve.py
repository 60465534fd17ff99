"""The section that gives the accuracy at several radii."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_robust.attacks import Triage, WorstCase
from lightning_robust.attacks.internal import unbounded_radius
from lightning_robust.audit._intervals import share
from lightning_robust.audit._sections.base import Row, Section, as_rows, require_the_audits_ball
from lightning_robust.audit._sections.found_errors import with_adversarial_inputs
from lightning_robust.audit._settings import Settings
from lightning_robust.core.logits import Model
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.per_feature import PerFeature, Radius, largest
from lightning_robust.metrics import AccuracyCurve, AdversarialDistance
from lightning_robust.metrics.internal import survivors_among

# With these steps MinimumNorm is as strong as Triage, and costs about as much as Triage at three radii above 0.
_STEPS, _FEWEST_RADII_FOR_DISTANCES = 50, 6
_CLOSE = 1.03


class Radii:
    """Those of the preset that these inputs allow.

    Attributes:
        values: In pixel units or, if each feature has its own eps, as multiples of that.
        unit: What they are multiples of.
        at_eps: The place of eps among them.
    """

    unit: Radius

    def __init__(self, settings: Settings, x: Tensor) -> None:
        require_the_audits_ball(settings)
        threat = settings.threat
        self.unit, own = (threat.eps, 1.0) if isinstance(threat.eps, PerFeature) else (1.0, threat.eps)
        values = [factor * own for factor in settings.budget.radii]
        values = [r for r in values if largest(r * self.unit) <= unbounded_radius(threat, x)]
        # With room to spare, since other samples may be rounded more coarsely than these.
        self.values = [
            r for r in values if r >= own or not threat._replace(eps=r / 2 * self.unit).is_lost_in_rounding(x)
        ]
        self.at_eps, self.are_multiples = self.values.index(own), isinstance(self.unit, PerFeature)

    def points(self, name: str, results: Iterable[object]) -> Row:
        key = "multiple" if self.are_multiples else "eps"
        return {"points": [{key: value, name: result} for value, result in zip(self.values, results, strict=True)]}


class CurveSection(Section):
    """Triage at each of a few radii. With many, distances decide, and Triage gets those just above a radius.

    Attacks of the user's that replace the preset's run at every radius.
    """

    def __init__(self, settings: Settings, probed: ProbedModel, x: Tensor) -> None:
        self._radii = radii = Radii(settings, x)
        self._triage = Triage(settings.eps, settings.norm, space=settings.space, seed=settings.seed)
        attack = self._triage if settings.attacks is None else WorstCase(settings.attacks)
        self._metric, self._distance, self._settings = AccuracyCurve(attack, radii.values), None, settings
        # Elsewhere MinimumNorm would refuse, or try more radii with Triage than the curve has.
        is_smooth = not (probed.is_partly_opaque or probed.makes_choices)
        is_ordinary = probed.repeatable and is_smooth and torch.finfo(x.dtype).bits >= 32 and settings.attacks is None
        if is_ordinary and not radii.are_multiples and len(radii.values) >= _FEWEST_RADII_FOR_DISTANCES:
            self._distance = AdversarialDistance(settings.norm, steps=_STEPS, space=settings.space, seed=settings.seed)
            self._distance.attack._searches_radii = False

    def measure(self, model: Model, x: Tensor, classes: Tensor) -> list[Row]:
        return with_adversarial_inputs(lambda: self._measure(model, x, classes), self._settings, x, classes)

    def _measure(self, model: Model, x: Tensor, classes: Tensor) -> list[Row]:
        if self._distance is None:
            return as_rows(self._metric.measure(model, x, classes))
        distances, probed = self._distance.measure(model, x, classes)["distance"], ProbedModel(model, x)
        survives, clean, columns = distances != 0, probed.logits(x), []
        for radius in self._metric.radii:
            survives = survives & ~(distances <= radius)
            is_close = survives & ~(distances > _CLOSE * radius)  # or NaN, for want of a gradient
            if len(probed.rows_to_run(is_close)):
                held = survivors_among(self._triage._replace(eps=radius), probed, x, classes, is_close, clean)
                survives = survives & (held | ~is_close)
            columns.append(survives)
        return as_rows({"correct": torch.stack(columns, dim=1)})

    def broken_by(self, row: Row) -> str | None:
        return None if row["correct"][self._radii.at_eps] else "The curve's attack"

    def count_as_broken(self, row: Row) -> None:
        """An error that any attack found within eps is one at each larger radius too."""
        first = self._radii.at_eps
        row["correct"] = [survives and place < first for place, survives in enumerate(row["correct"])]

    def summarise(self, rows: list[Row]) -> Row:
        return self._radii.points("accuracy", map(share, zip(*(row["correct"] for row in rows), strict=True)))
