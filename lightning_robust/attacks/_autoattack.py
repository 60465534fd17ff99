"""AutoAttack (Croce and Hein, 2020; in l1, 2021), in its standard version."""

from typing import Any

from torch import Tensor

from lightning_robust.attacks._apgd import APGD
from lightning_robust.attacks._base import Attack
from lightning_robust.attacks._fab import FAB
from lightning_robust.attacks._losses import CLASSES_FOR_DLR
from lightning_robust.attacks._square import SquareOfAutoAttack
from lightning_robust.attacks._wrappers.worst_case import AttackSeries
from lightning_robust.core.errors import MOST_QUERIES, MOST_STEPS, check_count, warn
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.norms import norm_name
from lightning_robust.core.threat.per_feature import Radius, Values
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.core.threat.threat_model import checked_eps, checked_space

_TARGETS, _L1_APGD_TARGETS, _L1_RESTARTS = 9, 5, 5


class AutoAttack(AttackSeries):
    """The worst case of APGD on the cross-entropy, targeted APGD on DLR, targeted FAB and Square.

    The defaults are the published settings. A random model gets the published version for those: APGD on the
    cross-entropy and on DLR, with averaged gradients. `run(model, x, y)` also says which part broke each sample. Where
    a part does not apply as published, a warning names those that run.

    Args:
        eps: The radius of the ball, in pixel units. In linf, each feature may have its own.
        norm: `"linf"`, `"l2"` or `"l1"`.
        steps: Of each run of APGD and FAB.
        targets: How many wrong classes the targeted parts try. By default 9, but 5 for APGD in l1, where the
            cross-entropy gets 5 runs.
        queries: Of Square.

    The other arguments are those of `PGD`.
    """

    eps: Radius
    _needs_classes = True

    def __init__(
        self,
        eps: Values,
        norm: str = "linf",
        *,
        steps: int = 100,
        targets: int | None = None,
        queries: int = 5000,
        space: InputSpace | None = None,
        seed: int = 0,
        tuned: bool = True,
    ) -> None:
        self.eps = checked_eps(eps, norm)
        self.norm = norm_name(norm)
        self.steps = check_count("steps", steps, at_most=MOST_STEPS)
        self.targets = None if targets is None else check_count("targets", targets)
        self.queries = check_count("queries", queries, at_most=MOST_QUERIES)
        self.space = checked_space(space)
        self.seed = check_count("seed", seed, at_least=0)
        self.tuned = tuned
        self._first_part()  # checks the radius

    def _shared(self) -> dict[str, Any]:
        return {"eps": self.eps, "norm": self.norm, "space": self.space, "seed": self.seed, "tuned": self.tuned}

    def _first_part(self, restarts: int = 1) -> APGD:
        return APGD(steps=self.steps, restarts=restarts, **self._shared())

    def _last_part(self) -> SquareOfAutoAttack:
        return SquareOfAutoAttack(queries=self.queries, **self._shared())

    def _inner(self) -> list[Attack]:
        return [self._first_part(), self._last_part()]

    def _parts(self, probed: ProbedModel, x: Tensor) -> dict[str, Attack]:
        num_classes = probed.num_classes
        if probed.is_random:
            name, loss = ("APGD-DLR", "dlr") if num_classes > 2 else ("APGD (margin)", "margin")
            return {"APGD-CE": self._first_part(), name: APGD(steps=self.steps, loss=loss, **self._shared())}
        shared, has_dlr, are_images = self._shared(), num_classes >= CLASSES_FOR_DLR, x.ndim == 4
        restarts, targets = (_L1_RESTARTS, _L1_APGD_TARGETS) if self.norm == "l1" else (1, _TARGETS)
        aimed = APGD(steps=self.steps, loss="dlr" if has_dlr else "margin", targets=self.targets or targets, **shared)
        parts: dict[str, Attack] = {
            "APGD-CE": self._first_part(restarts),
            "APGD-T" if has_dlr else "APGD-T (margin)": aimed,
            "FAB-T": FAB(steps=self.steps, targets=self.targets or _TARGETS, **shared),
            "Square" if are_images else "Square (reshaped)": self._last_part(),
        }
        reasons = [] if has_dlr else [f"the targeted DLR loss needs 4 classes and the model has {num_classes}"]
        reasons += [] if are_images else ["Square is made for images of shape (B, C, H, W)"]
        if reasons:
            warn(f"AutoAttack departs from its published form, since {', and '.join(reasons)}. It runs {list(parts)}.")
        return parts
