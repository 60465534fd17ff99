"""The sections that look inside an ensemble."""

from collections.abc import Mapping
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from lightning_robust.attacks.internal import is_ensemble
from lightning_robust.audit._intervals import mean, mean_of_rates, share
from lightning_robust.audit._sections.base import DoesNotApply, Findings, Row, Section, as_rows
from lightning_robust.audit._settings import Settings
from lightning_robust.core.discovery.members import find_members
from lightning_robust.core.logits import Model
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.sharding import owning_module
from lightning_robust.core.threat.per_feature import PerFeature
from lightning_robust.metrics import DiversityDecomposition, TransferRate
from lightning_robust.metrics.internal import PAIRS_LEFT_OUT


def has_members(settings: Settings, probed: ProbedModel, x: Tensor) -> bool:
    if settings.members is None:
        return is_ensemble(probed, x)
    return len(find_members(cast(nn.Module, probed.model), x, settings.members)) > 1


def _require_members(settings: Settings, probed: ProbedModel, x: Tensor) -> None:
    if owning_module(probed.model) is None:
        raise DoesNotApply("The model is a plain function. Pass the module of an ensemble to measure its members.")
    if not has_members(settings, probed, x):
        raise DoesNotApply("The model is no ensemble of two or more members.")


class TransferSection(Section):
    def __init__(self, settings: Settings, probed: ProbedModel, x: Tensor) -> None:
        _require_members(settings, probed, x)
        self._metric = TransferRate(settings.pgd(), members=settings.members)
        self._size = len(find_members(cast(nn.Module, probed.model), x, settings.members))

    def measure(self, model: Model, x: Tensor, classes: Tensor) -> list[Row]:
        pairs = ~torch.eye(self._size, dtype=torch.bool, device=x.device)
        outcomes = self._metric.measure(model, x, classes)
        return as_rows({name: (masks & pairs).int() for name, masks in outcomes.items()})

    def summarise(self, rows: list[Row]) -> Row:
        hits, chances = (np.array([row[name] for row in rows], dtype=bool) for name in ("transferred", "fooled"))
        members = range(self._size)
        return {
            "mean": mean_of_rates(hits.reshape(len(rows), -1), chances.reshape(len(rows), -1)),
            "matrix": [[share(hits[chances[:, i, j], i, j]) for j in members] for i in members],
        }

    def findings(self, records: list[Row], sections: Mapping[str, Section]) -> Findings:
        rated = int(np.any([record["transfer"]["fooled"] for record in records], axis=0).sum())
        return Findings([], [PAIRS_LEFT_OUT] if 0 < rated < self._size * (self._size - 1) else [])


class DiversitySection(Section):
    def __init__(self, settings: Settings, probed: ProbedModel, x: Tensor) -> None:
        _require_members(settings, probed, x)
        if isinstance(settings.eps, PerFeature) or settings.space.mask is not None:
            raise DoesNotApply("The decomposition holds for a whole ball with one radius, and no mask.")
        self._metric = DiversityDecomposition(
            settings.eps, settings.norm, space=settings.space, members=settings.members
        )
        try:
            self._metric._checked_members(probed.model, x)
        except ValueError as refusal:
            raise DoesNotApply(str(refusal)) from refusal

    def measure(self, model: Model, x: Tensor, classes: Tensor) -> list[Row]:
        return as_rows(self._metric.measure(model, x, classes))

    def summarise(self, rows: list[Row]) -> Row:
        return {name: mean(row[name] for row in rows) for name in rows[0]}
