"""Ensembles that bring their own training method."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Callback
from torch import nn

from lightning_robust import nets
from lightning_robust._errors import check_choice, check_count
from lightning_robust._space import PerChannel
from lightning_robust.attacks import PGD
from lightning_robust.callbacks import AdvEOAP
from lightning_robust.callbacks._base import callbacks_of
from lightning_robust.modules._classifier import EnsembleClassifier

_ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {
    "resnet18": nets.resnet18,
    "resnet20": nets.resnet20,
    "resnet34": nets.resnet34,
    "resnet50": nets.resnet50,
    "cnn4": partial(nets.standard_cnn, depth=4),
    "cnn10": partial(nets.standard_cnn, depth=10),
}


class AdvEOAPEnsemble(EnsembleClassifier):
    """Independently initialised members that average their logits, trained with the `AdvEOAP` callback.

    An `AdvEOAP` given to the Trainer is used instead of the module's own, for another attack or norm.

    Args:
        num_classes: The number of logits.
        in_channels: The channels of the input.
        num_members: The size of the ensemble.
        architecture: `"resnet18"`, `"resnet20"`, `"resnet34"`, `"resnet50"`, `"cnn4"` or `"cnn10"`.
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
        build = _ARCHITECTURES[check_choice("architecture", architecture, _ARCHITECTURES)]
        count = check_count("num_members", num_members)
        super().__init__([build(num_classes, in_channels, mean=mean, std=std) for _ in range(count)], **training)
        self._build_method = partial(AdvEOAP, PGD(eps, steps, step_size), logdet_weight, entropy_weight, task_weight)
        self._build_method()  # a wrong setting fails here rather than in fit
        self._remember(
            num_classes=num_classes,
            in_channels=in_channels,
            num_members=num_members,
            architecture=architecture,
            eps=eps,
            steps=steps,
            step_size=step_size,
            logdet_weight=logdet_weight,
            entropy_weight=entropy_weight,
            task_weight=task_weight,
            mean=mean,
            std=std,
        )

    def configure_callbacks(self) -> list[Callback]:
        given = any(isinstance(callback, AdvEOAP) for callback in callbacks_of(self.trainer))
        return [] if given else [self._build_method()]
