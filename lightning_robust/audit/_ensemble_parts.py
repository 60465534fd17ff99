"""The parts that look inside an ensemble."""

from collections.abc import Mapping
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from lightning_robust._discovery import Model
from lightning_robust._members import find_members
from lightning_robust._sharding import owning_module
from lightning_robust.attacks._member_tap import is_ensemble
from lightning_robust.attacks._subject import Subject
from lightning_robust.audit._intervals import mean, mean_of_rates, share
from lightning_robust.audit._part import DoesNotApply, Findings, Part, Row, as_rows
from lightning_robust.audit._settings import Settings
from lightning_robust.metrics import DiversityDecomposition, TransferRate
from lightning_robust.metrics._transfer import PAIRS_LEFT_OUT


def has_members(settings: Settings, subject: Subject, x: Tensor) -> bool:
    if settings.members is None:
        return is_ensemble(subject, x)
    return len(find_members(cast(nn.Module, subject.model), x, settings.members)) > 1


def _require_members(settings: Settings, subject: Subject, x: Tensor) -> None:
    if owning_module(subject.model) is None:
        raise DoesNotApply("The model is a plain function. Pass the module of an ensemble to measure its members.")
    if not has_members(settings, subject, x):
        raise DoesNotApply("The model is no ensemble of two or more members.")


class Transfers(Part):
    def __init__(self, settings: Settings, subject: Subject, x: Tensor) -> None:
        _require_members(settings, subject, x)
        self._metric = TransferRate(settings.pgd(), members=settings.members)
        self._size = len(find_members(cast(nn.Module, subject.model), x, settings.members))

    def measure(self, model: Model, x: Tensor, classes: Tensor) -> list[Row]:
        pairs = ~torch.eye(self._size, dtype=torch.bool, device=x.device)
        outcomes = self._metric._outcomes(model, x, classes)
        return as_rows({name: (masks & pairs).int() for name, masks in outcomes.items()})

    def summarise(self, rows: list[Row]) -> Row:
        hits, chances = (np.array([row[name] for row in rows], dtype=bool) for name in ("transferred", "fooled"))
        members = range(self._size)
        return {
            "mean": mean_of_rates(hits.reshape(len(rows), -1), chances.reshape(len(rows), -1)),
            "matrix": [[share(hits[chances[:, i, j], i, j]) for j in members] for i in members],
        }

    def findings(self, records: list[Row], parts: Mapping[str, Part]) -> Findings:
        rated = int(np.any([record["transfer"]["fooled"] for record in records], axis=0).sum())
        return Findings([], [PAIRS_LEFT_OUT] if 0 < rated < self._size * (self._size - 1) else [])


class Diversity(Part):
    def __init__(self, settings: Settings, subject: Subject, x: Tensor) -> None:
        _require_members(settings, subject, x)
        self._metric = DiversityDecomposition(
            settings.eps, settings.norm, space=settings.space, members=settings.members
        )
        try:
            self._metric._checked_members(subject.model, x)
        except ValueError as refusal:
            raise DoesNotApply(str(refusal)) from refusal

    def measure(self, model: Model, x: Tensor, classes: Tensor) -> list[Row]:
        return as_rows(self._metric._outcomes(model, x, classes))

    def summarise(self, rows: list[Row]) -> Row:
        return {name: mean(row[name] for row in rows) for name in rows[0]}
