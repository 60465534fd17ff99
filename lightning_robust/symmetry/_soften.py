"""Projecting a model's weights towards a symmetry, and reporting what that did."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_robust.core.errors import warn
from lightning_robust.core.sharding import overwrite, reshard, whole
from lightning_robust.symmetry._bound import ErrorBound
from lightning_robust.symmetry._group import Group, as_group
from lightning_robust.symmetry._projector import Projector
from lightning_robust.symmetry._schedule import ProjectionSetting, Schedule, Setting, best_match
from lightning_robust.symmetry._targets import Target, Targets, find_targets

_NEGLIGIBLE = 0.05

_error_bound = functools.lru_cache(maxsize=16)(ErrorBound)
_projector = functools.lru_cache(maxsize=16)(Projector)


@dataclass(frozen=True)
class LayerReport:
    """`bound` is at least the weight's relative error under every element, and infinite if there is no such bound.

    `caveat` is empty, or says why the layer's error on real images can be higher.
    """

    kind: str
    mapping: str
    setting: float
    bound: float
    caveat: str


@dataclass(frozen=True)
class SoftenReport:
    """What was projected and what was skipped, by dotted path. Print it for a table.

    `dial` names the setting that was given: `"softness"`, `"cutoff"` or `"max_error"`.
    """

    group: str
    dial: str
    layers: dict[str, LayerReport]
    skipped: dict[str, str]

    def __str__(self) -> str:
        lines = [f"Soft equivariance to {self.group}: {len(self.layers)} projected, {len(self.skipped)} skipped."]
        width = max(map(len, self.layers), default=0)
        for path, layer in self.layers.items():
            bound = f"bound {layer.bound:.3g}" if math.isfinite(layer.bound) else "no bound"
            bound += f" ({layer.caveat})" if layer.caveat else ""
            lines.append(f"  {path:{width}}  {layer.kind}, {layer.mapping}, {self.dial} {layer.setting:g}, {bound}")
        for reason in dict.fromkeys(self.skipped.values()):
            paths = [path for path in self.skipped if self.skipped[path] == reason]
            more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
            lines.append(f"  Skipped {', '.join(paths[:3])}{more}: {reason}")
        return "\n".join([*lines, "Each bound covers one layer, not the network."])


class SoftWeight:
    """One weight, and its projection in the present epoch."""

    def __init__(self, target: Target, setting_name: str, schedule: Schedule, smooth: bool) -> None:
        self.target, self._setting_name, self.schedule, self._smooth = target, setting_name, schedule, smooth
        self._bound = _error_bound(target.rep_in, target.rep_out)
        if setting_name == "max_error" and not self._bound.exists:
            raise ValueError(
                f"max_error needs a bound, and {target.path} has none: an infinite group needs a radius and orthogonal "
                "representations. Give the Group a radius, or use softness."
            )
        self._was_too_coarse: Tensor | bool = False  # read only for a report
        self.use(schedule.start)

    def use(self, setting: float) -> None:
        self.setting = setting
        self._filter = None
        if self._setting_name != "max_error":
            softness, cutoff = (setting, None) if self._setting_name == "softness" else (None, setting)
            self._filter = _projector(self.target.rep_in, self.target.rep_out, softness, cutoff, self._smooth, "auto")

    def read(self) -> Tensor:
        return whole(self.target.parameter).detach()

    def write(self, value: Tensor) -> None:
        overwrite(self.target.parameter, value)

    def softened(self, tensor: Tensor) -> Tensor:
        if self._filter is not None:
            return self.target.changed(tensor, self._filter)
        if self.target.kind == "bias":  # any other bias would leave eta unbounded for small inputs
            return self.target.changed(tensor, self._bound.strict)
        return self.target.changed(tensor, self._shrunk)

    def _shrunk(self, matrix: Tensor) -> Tensor:
        shrunk, is_too_coarse = self._bound.shrunk(matrix, self.setting)
        self._was_too_coarse = self._was_too_coarse | is_too_coarse
        return shrunk

    def bound(self) -> float:
        return self._bound(self.target.as_matrix(self.read()))

    def report(self) -> LayerReport:
        target, bound = self.target, self.bound()
        if self._was_too_coarse:
            self._was_too_coarse, dtype = False, target.parameter.dtype
            warn(f"{dtype} weights are too coarse for this max_error. Raise it, or keep the weights in float32.")
        return LayerReport(target.kind, f"{target.rep_in} -> {target.rep_out}", self.setting, bound, target.caveat)

    def keeps_nothing(self) -> bool:
        gains = (self._filter or self._bound.strict).gains
        return self.target.kind != "bias" and bool(gains.max() < _NEGLIGIBLE)

    def keeps_only_centre(self) -> bool:
        if self.target.kind != "kernel" or (self._filter is None and self.setting > _NEGLIGIBLE):
            return False
        size = self.target.rep_in.size
        kept = (self._filter or self._bound.strict)(torch.eye(size, device="cpu"))
        kept[size // 2, size // 2] -= 1
        return bool(torch.linalg.matrix_norm(kept, 2) < _NEGLIGIBLE)


def plan_weights(
    model: nn.Module, group: Group, setting: ProjectionSetting, smooth: bool, targets: Targets | None
) -> tuple[list[SoftWeight], dict[str, str]]:
    """Everything that can fail happens here, before any weight changes."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected an nn.Module, got {model!r}. The arguments are (model, group, ...).")
    found, skipped = find_targets(model, group, targets)
    if not found:
        reasons = " ".join(f"{path}: {reason}" for reason, path in {r: p for p, r in skipped.items()}.items())
        raise ValueError(
            f"Found no kernel or position table on which {group} acts. For linear layers, give their representations, "
            f'as in targets={{"layers.0": "V -> V"}}. {reasons}'.strip()
        )
    for pattern in setting.schedules:
        if not any(best_match(target.path, [pattern]) is not None for target in found):
            paths = [target.path for target in found]
            raise ValueError(f"{setting.name} has the key {pattern!r}, which matches no layer. Choose from {paths}.")
    weights = []
    for target in found:
        if (schedule := setting.schedule_for(target.path)) is None:
            skipped[target.path] = f"No key of {setting.name} matches it."
        else:
            weights.append(SoftWeight(target, setting.name, schedule, smooth))
    return weights, skipped


def warn_of_lost_weights(weights: list[SoftWeight]) -> None:
    if paths := [weight.target.path for weight in weights if weight.keeps_nothing()]:
        warn(
            f"There is no equivariant linear map for {paths}, so this setting makes them zero. Choose another "
            "group or other representations, or use a softness that keeps some directions."
        )
    if paths := [weight.target.path for weight in weights if weight.keeps_only_centre()]:
        warn(
            f"This setting leaves only the centre pixel of {paths}, which makes them 1x1 convolutions. Raise it for "
            'these layers, or use "C4", "D4" or "SO(2)", which keep more.'
        )


def soften(
    model: nn.Module,
    group: Group | str,
    softness: Setting | None = None,
    cutoff: Setting | None = None,
    max_error: Setting | None = None,
    smooth: bool = True,
    targets: Targets | None = None,
) -> SoftenReport:
    """Project a model's weights once, in place. The settings are those of the `SoftEquivariance` callback.

    Frozen weights are projected too, and a schedule counts with its end. A second call damps a smooth cut again.
    Batch norm keeps the statistics of the old weights, until `torch.optim.swa_utils.update_bn` or training renews them.

    Example:
        >>> report = soften(nn.Sequential(nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 1)), "C4", max_error=0.1)
        >>> round(report.layers["0.weight"].bound, 4), list(report.skipped)
        (0.1, ['1.weight'])
    """
    group, setting = as_group(group), ProjectionSetting(softness, cutoff, max_error)
    weights, skipped = plan_weights(model, group, setting, smooth, targets)
    reshard(model)
    for weight in weights:
        weight.use(weight.schedule.end)
    warn_of_lost_weights(weights)
    for weight in weights:
        weight.write(weight.softened(weight.read()))
    return SoftenReport(group.name, setting.name, {weight.target.path: weight.report() for weight in weights}, skipped)
