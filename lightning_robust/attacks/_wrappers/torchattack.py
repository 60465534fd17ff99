"""Other people's attacks, held to this library's contracts."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_robust.attacks._attacked_model import AttackedModel, checked_result, run_on_attacked_model
from lightning_robust.attacks._base import Attack, Outcome, early_stop_inside, held_to_budget, threat_model_of
from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._windows import free_image, image_shape
from lightning_robust.core.errors import (
    MOST_QUERIES,
    MOST_RESTARTS,
    MOST_STEPS,
    check_count,
    import_extra,
)
from lightning_robust.core.labels import main_classes
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.rows import UnknownRowsError
from lightning_robust.core.threat.feasible_set import FeasibleSet
from lightning_robust.core.threat.free_entries import free_entries
from lightning_robust.core.threat.norms import NORMS, norm_name
from lightning_robust.core.threat.per_feature import PerFeature, Values, largest, read_values
from lightning_robust.core.threat.space import InputSpace, at_least_float32
from lightning_robust.core.threat.threat_model import check_radius_fits, checked_eps, checked_space, refuse_short_steps
from lightning_robust.tasks import Task
from lightning_robust.tasks.internal import checked_task

_RADIUS_NAMES = ("eps", "epsilon", "max_epsilon")
_PEER_LIMITS = {"steps": MOST_STEPS, "n_restarts": MOST_RESTARTS, "n_queries": MOST_QUERIES}
_PEER_NORMS = {"linf": "Linf", "l2": "L2", "l1": "L1"}


class TorchAttack(Attack):
    """An attack of torchattacks, or any callable, run inside the guard on plain pixels and checked afterwards.

    The result must lie within the input bounds and, if there is an `eps`, within that ball. Otherwise it is an error.
    With a mask, or bounds or radii for each feature, a function has to keep to them. A class is shown only the entries
    that may change, in units where they have one radius, and gets one sample at a time if it leaves samples out.

    Args:
        attack: The name of a class of torchattacks, such as `"CW"`; a class or factory `(model, **settings)` that gives
            a function `(x, y)`; or a function `(model, x, y, **settings)`. The first two get float32 images in [0, 1].
        eps: The budget in pixel units, by default the attack's own. It is passed on if the attack takes it. An attack
            of torchattacks that takes none, such as CW, has its result projected onto this ball.
        norm: That of the budget. By default the attack's own, or `"linf"`.
        space: The input bounds, mask and normalisation.
        seed: For the global generators during the attack, and for the attack's own `seed` if it has one.
        task: For a function. The attacks of torchattacks need classes.
        settings: For the attack. `alpha`, a step size, is in pixel units. `n_classes` is filled in.

    Example:
        >>> darken = TorchAttack(lambda model, x, y: x - 0.25, eps=0.25, space=InputSpace(mean=0.5, std=0.25))
        >>> darken(lambda x: 3 * x, torch.zeros(1, 2), torch.tensor([0]))
        tensor([[-1., -1.]])
    """

    def __init__(
        self,
        attack: str | Callable[..., Any],
        *,
        eps: Values | None = None,
        norm: str | None = None,
        space: InputSpace | None = None,
        seed: int = 0,
        task: Task | None = None,
        **settings: Any,
    ) -> None:
        # Through a copy, jsonargparse does not take the settings for those of the base class.
        self.attack, self.settings = attack, dict(settings)
        self.space = checked_space(space)
        self.seed = check_count("seed", seed, at_least=0)
        defaults = self._defaults()
        self._check_settings()
        radius_name = next((name for name in _RADIUS_NAMES if name in defaults), "")
        eps = self.settings.pop(radius_name, eps)
        self._has_default_eps = eps is None and defaults.get(radius_name) is not None
        eps = defaults[radius_name] * self._unit() if self._has_default_eps else eps
        aims_by_default = defaults.get("targeted") or getattr(attack, "targeted", False)
        self.targeted = bool(self.settings.get("targeted", aims_by_default))
        own_norm = defaults.get("norm") or ("l2" if self.name.endswith("L2") else "linf")
        self.norm = norm_name(norm or own_norm)
        self.eps = None if eps is None else checked_eps(eps, self.norm)
        if self._is_peer and radius_name and "norm" not in defaults and self.norm != own_norm:
            raise ValueError(f"torchattacks' {self.name} works in {own_norm}. Choose another attack for {self.norm}.")
        if self._is_peer and not radius_name and eps is not None and norm is None:
            raise ValueError(f"{self.name} has no budget of its own, so say which norm eps is in, with norm=.")
        if isinstance(self.eps, float) and self.norm == "linf":
            check_radius_fits("eps", self.eps, self.norm, self.space, dimensions=1)
        if task is not None:
            self.task = checked_task(task)
            self._check_task()

    @property
    def _needs_classes(self) -> bool:  # type: ignore[override]
        return self._is_peer

    @property
    def name(self) -> str:
        callee = self._callee()
        return getattr(getattr(callee, "func", callee), "__name__", type(callee).__name__)

    @property
    def _is_peer(self) -> bool:
        callee = self._callee()
        return getattr(getattr(callee, "func", callee), "__module__", "").startswith("torchattacks.")

    @property
    def _is_factory(self) -> bool:
        callee = self._callee()
        parameters = inspect.signature(callee).parameters.values()
        positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        required = [p for p in positional if p.default is p.empty]
        return isinstance(callee, type) or (
            0 < len(required) < 3 and all(p.kind != p.VAR_POSITIONAL for p in parameters)
        )

    @property
    def _is_per_feature(self) -> bool:
        return isinstance(self.eps, PerFeature) or self.space._is_per_feature

    def _callee(self) -> Callable[..., Any]:
        if not isinstance(self.attack, str):
            if not callable(self.attack) or isinstance(self.attack, Attack) or hasattr(self.attack, "supported_mode"):
                raise TypeError(
                    f'TorchAttack needs a name such as "CW", a class or a function, got {self.attack!r}. An attack '
                    "that is already built holds its own model; one of this library needs no wrapper."
                )
            return self.attack
        peers = vars(import_extra("torchattacks", "torchattacks"))
        classes = {n: c for n, c in peers.items() if isinstance(c, type) and ".attacks." in c.__module__}
        for name, found in classes.items():
            if name.lower() == self.attack.strip().lower():
                return found
        raise ValueError(f"torchattacks has no attack {self.attack!r}. It has {', '.join(sorted(classes))}.")

    def _defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self._callee()).parameters
        return {name: None if p.default is p.empty else p.default for name, p in parameters.items()}

    def _check_settings(self) -> None:
        signature = inspect.signature(self._callee())
        try:
            signature.bind_partial(*range(1 if self._is_factory else 3), **self.settings)
        except TypeError as error:
            raise TypeError(f"{self.name} does not take these settings: {error}. It takes {signature}.") from error
        for name in _PEER_LIMITS.keys() & self.settings if self._is_peer else ():
            check_count(name, self.settings[name], at_least=0, at_most=_PEER_LIMITS[name])

    def _unit(self) -> float:
        """The pixel distance that the attack sees as 1."""
        if not self._is_factory:
            return 1.0
        low, high = self.space._bounds
        widths = read_values("bounds", high - low)
        if self._is_per_feature:  # the widest range of a feature that may change, in the units of a FeasibleSet
            shares = read_values("eps", self.eps / largest(self.eps) if self.eps else 1)
            widths = (widths / shares).where((shares > 0) & read_values("mask", self.space.mask or 1).bool(), 0)
        if math.isinf(unit := widths.max().item()):
            raise ValueError(f"{self.name} clips inputs to a range. Give space= finite bounds, or use PGD or APGD.")
        return unit

    def _arguments(self, num_classes: int) -> dict[str, Any]:
        defaults, unit = self._defaults(), self._unit()
        norm = _PEER_NORMS[self.norm] if self._is_peer else self.norm
        known: dict[str, Any] = {"norm": norm, "seed": self.seed % 2**32, "n_classes": num_classes}
        if self.eps is not None:
            known |= dict.fromkeys(_RADIUS_NAMES, largest(self.eps) / unit if self._is_factory else self.eps)
        arguments = {name: value for name, value in known.items() if name in defaults} | self.settings
        return arguments | ({"alpha": arguments["alpha"] / unit} if "alpha" in arguments and unit != 1 else {})

    def _check_inputs(self, x: Tensor) -> None:
        self.space.check(x)
        check_radius_fits("eps", self.eps or 0, self.norm, self.space, x.shape[1:])
        free_entries(self.eps, self.space, x)  # checks the shapes

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        objective = Objective.reading(y, probed, self.task)
        objective = Objective(main_classes(objective.y)) if objective.has_soft_labels else objective
        if self.eps == 0:
            return Outcome(x)
        on_free_entries, threat = self._is_per_feature and self._is_factory, threat_model_of(self)
        run = partial(self._run_on_free_entries if on_free_entries else self._run, self._arguments(probed.num_classes))
        with early_stop_inside(self.early_stop):
            inputs, stuck = run_on_attacked_model(run, self.name, probed, x, objective, self.seed, threat)
        return Outcome(inputs, stuck=stuck)

    def _run(self, arguments: dict[str, Any], model: AttackedModel, x: Tensor, classes: Tensor) -> Tensor:
        unit, shown = self._unit(), self.space.to_pixels(at_least_float32(x))
        low = self.space._limits[0] if self._is_factory else 0.0
        model.to_inputs = lambda seen: self.space.from_pixels(
            at_least_float32(seen).reshape(len(seen), *x.shape[1:]) * unit + low
        )
        if self._is_factory:
            shown = ((shown - low) / unit).float().clamp(0, 1).reshape(len(x), *image_shape(x.shape)).contiguous()
            result = self._callee()(model, **arguments)(shown.clone(), classes)
        else:
            result = self._callee()(model, shown.clone(), classes, **arguments)
        result = checked_result(result, shown, self.name).to(shown)
        if self._is_per_feature:
            return held_to_budget(self, x, self.space.from_pixels(result))
        delta = (result - shown).reshape(len(x), -1) * unit
        rounding = 4 * torch.finfo(shown.dtype).eps * max(shown.abs().max().item(), 1.0) * unit
        return self._within_budget(x, delta, rounding)

    def _run_on_free_entries(
        self, arguments: dict[str, Any], model: AttackedModel, x: Tensor, classes: Tensor
    ) -> Tensor:
        feasible, unit = self._feasible_set(x), self._unit()
        shown = (-feasible.lower / unit).float().clamp(0, 1).view(len(x), *free_image(x.shape, feasible.free)[0])

        def offset_of(seen: Tensor) -> Tensor:
            if len(x) not in (1, len(seen)):
                raise UnknownRowsError
            delta = (seen - shown).flatten(1).to(feasible.lower) * unit
            # The attack knows only the widest range. Past a narrower one, it still gets a gradient to come back by.
            return delta.detach().clamp(feasible.lower, feasible.upper) + (delta - delta.detach())

        model.to_inputs = lambda seen: feasible.rough_inputs(offset_of(seen))
        result = checked_result(self._callee()(model, **arguments)(shown.clone(), classes), shown, self.name)
        return self._within_budget(x, offset_of(result), 4 * torch.finfo(shown.dtype).eps * unit)

    def _feasible_set(self, x: Tensor) -> FeasibleSet:
        return FeasibleSet.around(x, self.eps or math.inf, NORMS[self.norm if self.eps else "linf"], self.space)

    def _check_reach(self, dimensions: float) -> None:
        used = self._defaults() | self._arguments(num_classes=2)
        if self._is_peer and self.eps and used.keys() >= {"alpha", "steps", "eps"} and used["steps"]:
            refuse_short_steps(self.name, "alpha", used["alpha"] * self._unit(), used["steps"], largest(self.eps))

    def _within_budget(self, x: Tensor, delta: Tensor, rounding: float) -> Tensor:
        feasible = self._feasible_set(x)
        delta = delta.to(feasible.lower)
        if (delta - delta.clamp(feasible.lower, feasible.upper)).abs().max() > rounding:
            raise ValueError(f"{self.name} left the input bounds {self.space.bounds}. Make it clamp its result.")
        promises_budget = not self._is_peer or any(name in self._defaults() for name in _RADIUS_NAMES)
        size = feasible.size(delta).max().item()
        slack = 1e-4 * feasible.eps + rounding * delta.shape[1] ** (1 / feasible.norm.order)
        if promises_budget and size > feasible.eps + slack:
            raise ValueError(
                f"{self.name} moved an input by {size:.4g} in {self.norm}, past its budget eps={self.eps:g}, so a "
                "result would mean nothing. Check eps= and norm=."
            )
        return feasible.inputs(feasible.project(delta))

    def _replace(self, strength: float = 1, **settings: Any) -> "TorchAttack":
        attack = super()._replace(strength, **settings)
        if "space" in settings and self.eps is not None and self._has_default_eps:
            attack.eps = self.eps * (attack._unit() / self._unit())
        if "eps" in settings:
            if not self.eps:
                raise ValueError(f"{self!r} has no eps to change. Give TorchAttack an eps above 0.")
            if not self._is_peer and not self._defaults().keys() & _RADIUS_NAMES:
                raise ValueError(f"{self.name} cannot be told another radius. Give it a parameter named eps.")
            if (default := self._defaults().get("alpha")) is not None and self._is_peer and "eps" in self._defaults():
                alpha = self.settings.get("alpha", default * self._unit())
                attack.settings = self.settings | {"alpha": alpha * largest(attack.eps or 0) / largest(self.eps)}
            attack._has_default_eps = False
        return attack
