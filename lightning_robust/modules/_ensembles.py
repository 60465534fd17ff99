"""Ensembles that bring their own training method."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from lightning.pytorch import Callback
from torch import nn

from lightning_robust import nets
from lightning_robust.attacks import PGD
from lightning_robust.callbacks import LOTOS, AdvEOAP
from lightning_robust.callbacks.internal import callbacks_of
from lightning_robust.core.errors import check_choice, check_count
from lightning_robust.core.threat.space import PerChannel
from lightning_robust.modules._classifier import EnsembleClassifier, settings_in

_CNNS: dict[str, Callable[..., nn.Module]] = {
    "cnn": nets.standard_cnn,
    "parallel": nets.parallel_gcnn,
    "cascaded": nets.cascaded_gcnn,
    "weighted": nets.weighted_parallel_gcnn,
    "equivariant": nets.equivariant_cnn,
    "scale_equivariant": nets.scale_equivariant_cnn,
}
_ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {
    "resnet18": nets.resnet18,
    "resnet20": nets.resnet20,
    "resnet34": nets.resnet34,
    "resnet50": nets.resnet50,
    "dla": nets.dla,
    **{f"{name}{depth}": partial(build, depth=depth) for name, build in _CNNS.items() for depth in (4, 10)},
    **{f"group_resnet{depth}": partial(nets.group_resnet, depth=depth) for depth in (18, 50)},
}


class _MethodEnsemble(EnsembleClassifier):
    """Brings one callback, unless the Trainer has one of that class."""

    _training_settings = (
        *EnsembleClassifier._training_settings,
        *("eps", "steps", "step_size", "logdet_weight", "entropy_weight", "task_weight"),
        *("weight", "mal", "relative_mal", "k", "max_norm"),
    )

    def _use_method(self, method: type[Callback], *settings: Any, **keywords: Any) -> None:
        self._method, self._build_method = method, partial(method, *settings, **keywords)
        self._build_method()  # a wrong setting fails here rather than in fit

    def configure_callbacks(self) -> list[Callback]:
        given = any(isinstance(callback, self._method) for callback in callbacks_of(self.trainer))
        return [] if given else [self._build_method()]


def _builder(architecture: str, batch_norm: bool = True) -> Callable[..., nn.Module]:
    name = check_choice("architecture", architecture, _ARCHITECTURES)
    if batch_norm is True:
        return _ARCHITECTURES[name]
    if not name.startswith("resnet"):
        raise ValueError(
            f"Only the ResNets come without batch norm, and not {name!r}. Choose one, or drop batch_norm=."
        )
    return partial(_ARCHITECTURES[name], batch_norm=batch_norm)


class AdvEOAPEnsemble(_MethodEnsemble):
    """Independently initialised members that average their logits, trained with the `AdvEOAP` callback.

    An `AdvEOAP` given to the Trainer is used instead of the module's own, for another attack or norm.

    Args:
        num_classes: The number of logits.
        in_channels: The channels of the input.
        num_members: The size of the ensemble.
        architecture: A name with its depth, such as `"resnet18"`, `"cnn4"` or `"equivariant10"`; or `"dla"`.
        eps: The radius of the linf PGD that is trained against, for pixels in [0, 1].
        steps: Its steps.
        step_size: Its step size. By default as for `PGD`.
        logdet_weight: As for `AdvEOAP`.
        entropy_weight: As for `AdvEOAP`.
        task_weight: A factor on the members' clean cross-entropy. The default, 0, is the paper's objective.
        mean: With `std`, the normalisation that each member applies to its input.
        std: See `mean`.
        training: `optimizer`, `lr`, `weight_decay` and `scheduler`, as for `Classifier`.
    """

    def __init__(
        self,
        num_classes: int = 10,
        in_channels: int = 3,
        *,
        num_members: int = 3,
        architecture: str = "resnet20",
        eps: float = 8 / 255,
        steps: int = 10,
        step_size: float | None = None,
        logdet_weight: float = 0.5,
        entropy_weight: float = 10.0,
        task_weight: float = 0.0,
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        **training: Any,
    ) -> None:
        build = _builder(architecture)
        count = check_count("num_members", num_members)
        super().__init__([build(num_classes, in_channels, mean=mean, std=std) for _ in range(count)], **training)
        self._use_method(AdvEOAP, PGD(eps, steps, step_size), logdet_weight, entropy_weight, task_weight)
        self._remember(**settings_in(locals()))


class LOTOSEnsemble(_MethodEnsemble):
    """Independently initialised members, trained on their own cross-entropies with the `LOTOS` callback.

    A `LOTOS` given to the Trainer is used instead of the module's own, for its other settings.

    Args:
        num_classes: The number of logits.
        in_channels: The channels of the input.
        num_members: The size of the ensemble. By default 3, or the length of a list of architectures.
        architecture: A name as for `AdvEOAPEnsemble`, or a list with one for each member.
        batch_norm: `False` gives ResNets without batch norm, as in the paper.
        combine: As for `Ensemble`. The default is the paper's.
        weight: As for `LOTOS`.
        mal: As for `LOTOS`.
        relative_mal: As for `LOTOS`.
        k: As for `LOTOS`.
        max_norm: As for `LOTOS`.
        mean: With `std`, the normalisation that each member applies to its input.
        std: See `mean`.
        training: `optimizer`, `lr`, `weight_decay` and `scheduler`, as for `Classifier`.
    """

    def __init__(
        self,
        num_classes: int = 10,
        in_channels: int = 3,
        *,
        num_members: int | None = None,
        architecture: str | Sequence[str] = "resnet18",
        batch_norm: bool = True,
        combine: str = "probabilities",
        weight: float | None = None,
        mal: float | None = None,
        relative_mal: float = 0.05,
        k: int | None = None,
        max_norm: float | Literal["auto"] | None = "auto",
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        **training: Any,
    ) -> None:
        count = 3 if num_members is None else check_count("num_members", num_members, at_least=2)
        names = [architecture] * count if isinstance(architecture, str) else list(architecture)
        if len(names) < 2 or num_members not in (None, len(names)):
            raise ValueError(f"architecture must name each of two or more members, got {names} for {num_members=}.")
        members = [_builder(name, batch_norm)(num_classes, in_channels, mean=mean, std=std) for name in names]
        super().__init__(members, combine, **training)
        self._use_method(LOTOS, weight, mal, k, max_norm, relative_mal=relative_mal)
        self._remember(**settings_in(locals()))
