"""A classifier behind a learned canonicaliser."""

from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from lightning_robust.core.errors import check_number
from lightning_robust.core.threat.space import PerChannel
from lightning_robust.modules._classifier import Classifier, StepOutputs
from lightning_robust.nets.internal import Canonicalized, check_module, normalised
from lightning_robust.symmetry import Group, as_group


class CanonicalizedClassifier(Classifier):
    """Turns each image into the pose that a small net rates most upright, and then runs `model` once.

    It is exactly invariant to the group's quarter turns and flips, and approximately to its other rotations. Train it
    on upright images. Beside `loss` and `accuracy` it logs `prior_loss`, and as `identity_share` the share of images
    that it leaves as they are.

    Args:
        model: Maps images to logits or probabilities, which may be in `.logits` or the first item. It is kept as
            `.model.net`.
        group: A finite group of the plane, such as `"C4"`, `"D4"`, `"flip"` or `"C8"`.
        prior_weight: Of the cross-entropy between the poses' scores and the identity, which training adds to the loss.
        mean: With `std`, a normalisation to put in front of the model, after the image is turned.
        std: See `mean`.
        training: `optimizer`, `lr`, `weight_decay` and `scheduler`, as for `Classifier`.
    """

    model: Canonicalized
    _training_settings = (*Classifier._training_settings, "prior_weight")

    def __init__(
        self,
        model: nn.Module,
        group: Group | str,
        *,
        prior_weight: float = 100.0,
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        **training: Any,
    ) -> None:
        super().__init__(Canonicalized(normalised(check_module(model), mean, std), group), **training)
        self.prior_weight = check_number("prior_weight", prior_weight)
        self._remember(prior_weight=prior_weight, mean=mean, std=std)
        with suppress(ValueError):  # a group without a name has to be given again, as the model has
            if as_group(self.model.group.name) == self.model.group:
                self._remember(group=group if isinstance(group, str) else group.name)

    def _outputs(self, x: Tensor) -> StepOutputs:
        # The weight sets the prior's share in the scorer's gradient, but not its size, which SGD would not survive.
        logits, scores = self.model.logits_and_scores(x, damping=max(self.prior_weight, 1.0))
        prior = -scores.log_softmax(dim=1)[:, 0]
        logged = {"prior_loss": prior, "identity_share": (scores[:, 0] == scores.amax(dim=1)).float()}
        return StepOutputs(logits, [logits], self.prior_weight * prior.mean(), logged)
