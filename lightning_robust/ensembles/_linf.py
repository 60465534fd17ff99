"""The linf ball of the defences that move inputs by a search of their own."""

from torch import Tensor

from lightning_robust.core.threat.feasible_set import FeasibleSet
from lightning_robust.core.threat.norms import NORMS
from lightning_robust.core.threat.per_feature import Radius, Values
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.core.threat.threat_model import check_radius_fits, checked_eps, checked_space


def checked_radius(name: str, eps: Values, space: InputSpace | None) -> Radius:
    check_radius_fits(name, radius := checked_eps(eps, "linf", name), "linf", checked_space(space))
    return radius


def linf_feasible_set(x: Tensor, eps: Values, space: InputSpace | None) -> FeasibleSet:
    checked_space(space).check(x, holder="defence")
    return FeasibleSet.around(x, checked_radius("eps", eps, space), NORMS["linf"], checked_space(space))
