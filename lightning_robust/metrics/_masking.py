"""Checks for masked gradients (Athalye et al., 2018; Carlini et al., 2019)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.attacks import Attack
from lightning_robust.attacks.internal import (
    as_seen_by,
    check_inputs,
    direct_signs,
    is_ensemble,
    may_index_by_fixed_features,
    member_attack,
    require_misclassification,
    untargeted_attack,
    weaker_attacks,
    without_limit,
)
from lightning_robust.core.errors import check_number, warn
from lightning_robust.core.labels import hard_classes
from lightning_robust.core.logits import Model, is_correct
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.progress import progress_of_part
from lightning_robust.metrics._accuracy import budget_of, survivors_among
from lightning_robust.metrics._base import RobustnessMetric

_SIGNS = ("zero_gradients", "saturated", "random_outputs")
_FINDINGS = {
    "only_one_step": "One gradient step breaks samples that the attack's many steps miss. Check its step size, or use "
    "Triage.",
    "only_black_box": "A black-box search breaks samples that the white-box attack misses. Use Triage, and to "
    "publish AutoAttack too.",
    "only_transfer": "Inputs made on the surrogate break samples that the white-box attack misses. Put Transfer and "
    "Triage in a WorstCase.",
    "only_members": "An attack through the ensemble's members breaks samples that the white-box attack misses. "
    "Use Triage, or add MORA.",
    "unbounded": "Accuracy stays above zero with an unbounded eps, so the attack is not following a useful gradient.",
    "zero_gradients": "The model's own input gradients are zero for some samples. The other metrics of this library "
    "get past that, but other code will overrate this model.",
    "saturated": "The logits are so large that the cross-entropy has no gradient. The attacks of this library avoid "
    "that, but other code will overrate this model.",
    "random_outputs": "The outputs are random in eval mode. The other metrics of this library average over that, but "
    "other code will misjudge this model.",
}


class MaskingChecks(RobustnessMetric):
    """Looks for signs that a model misleads gradient attacks. `compute` gives a dict, and warns about each finding.

    The checks take the model's gradients as they are, without what other metrics do to get past them. So `white_box`
    is a diagnosis, and `AdversarialAccuracy` gives the result to report.

    Every value but `flags`, the number of findings, is a share of all samples:

    - `clean`, `white_box`, `one_step`, `black_box`, `transfer`, `members`, `unbounded`: accuracies. The last
      leaves out the mask too.
    - `only_one_step`, `only_black_box`, `only_transfer`, `only_members`: broken by that attack and not by `attack`.
    - `zero_gradients`, `saturated`, `random_outputs`: showing that sign at the clean input.

    The `members` keys, from a short `MORA` or in l1 from `SummedLogits`, are there only for an ensemble.
    No finding does not prove that the result is right.

    Args:
        attack: The white-box attack that is in question.
        queries: Of the black-box attack, `Square`.
        surrogate: Another trained model. Without one, the transfer check is left out.
        members: The dotted path of the `Ensemble` or `ModuleList`, if there are several.
        tolerance: The largest `only_...` share that is no finding. The other signs are findings at any share.
        kwargs: For `torchmetrics.Metric`.

    Example:
        >>> from lightning_robust.attacks import PGD
        >>> checks = MaskingChecks(PGD(eps=0.1), queries=20)
        >>> checks.update(lambda x: 5 * x, torch.tensor([[0.9, 0.1], [0.55, 0.45]]), torch.tensor([0, 0]))
        >>> checks.compute()["white_box"], checks.findings()
        (tensor(0.5000), {})
    """

    in_ensemble: Tensor
    _spares_broken_samples = False
    """The weaker attacks get only what survives `attack`. That changes their own accuracies, and no finding."""

    def __init__(
        self,
        attack: Attack,
        *,
        queries: int = 1000,
        surrogate: nn.Module | None = None,
        members: str | None = None,
        tolerance: float = 0.01,
        **kwargs: Any,
    ) -> None:
        attack = require_misclassification(untargeted_attack(attack, type(self).__name__), type(self).__name__)
        threat = budget_of(attack, type(self).__name__)
        if threat.eps == 0:
            raise ValueError(f"MaskingChecks needs an attack with eps above 0, got {attack!r}.")
        weaker = weaker_attacks(threat, queries, surrogate, attack.seed)
        weaker["members"] = member_attack(threat, members, attack.seed)
        shares = ("clean", "white_box", *weaker, "unbounded", *(f"only_{name}" for name in weaker), *_SIGNS)
        super().__init__(dict.fromkeys((*shares, "in_ensemble"), torch.tensor(0)), **kwargs)
        self.attack, self._threat, self._weaker, self._shares = attack, threat, weaker, shares
        self._members_path = members
        self.tolerance = check_number("tolerance", tolerance, at_most=1)

    def measure(self, model: Model, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        check_inputs(self.attack, x)
        with as_seen_by(self.attack, ProbedModel(model, x, y).unadapted(), x) as probed:
            return self._check(probed, x, y)

    def _check(self, probed: ProbedModel, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        if may_index_by_fixed_features(probed, self._threat, x):
            raise ValueError(
                "MaskingChecks' unbounded run would move fixed features, which this model may use as indices. Compare "
                "AdversarialAccuracy under your attack with that under Square instead."
            )
        classes = hard_classes(y, len(x), probed.num_classes)
        masks = {"clean": is_correct(probed.logits(x), classes), **direct_signs(probed, x, classes)}
        unbounded = without_limit(self.attack, self._threat, x)
        attacks = {"white_box": self.attack, **self._weaker, "unbounded": unbounded}
        if self._members_path is None and not is_ensemble(probed, x):
            del attacks["members"]
        for number, (name, attack) in enumerate(attacks.items()):
            among = "white_box" if self._spares_broken_samples and name in self._weaker else "clean"
            with progress_of_part(number, len(attacks)):
                masks[name] = survivors_among(attack, probed, x, classes, masks[among])
        masks |= {f"only_{name}": masks["white_box"] & ~masks[name] for name in self._weaker if name in masks}
        return masks | {"in_ensemble": torch.full_like(masks["clean"], "members" in masks)}

    def _add(self, measured: Any, count: int) -> None:
        """A model without members has no values for their checks."""
        super()._add(dict.fromkeys(self._sums, torch.zeros_like(measured["clean"])) | measured, count)

    def compute(self) -> dict[str, Tensor]:
        """NaN if there were no samples."""
        names = [name for name in self._shares if self.in_ensemble or "members" not in name]
        shares = {name: getattr(self, name) / self.total for name in names}
        findings = self._findings(shares)
        for name, message in findings.items():
            warn(f"Masking check {name!r}: {message}")
        return shares | {"flags": torch.where(self.total > 0, float(len(findings)), torch.nan)}

    def findings(self) -> dict[str, str]:
        """What each failed check means, by its key. Like `compute`, every rank has to call it."""
        return self._findings(self.compute())

    def _findings(self, shares: Mapping[str, Tensor | float]) -> dict[str, str]:
        limits = {name: self.tolerance if name.startswith("only_") else 0 for name in _FINDINGS if name in shares}
        return {name: _FINDINGS[name] for name, limit in limits.items() if shares[name] > limit}
