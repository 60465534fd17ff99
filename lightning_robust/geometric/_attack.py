"""The search as an attack."""

from typing import Any

import torch
from torch import Tensor

from lightning_robust.attacks import Attack
from lightning_robust.attacks.internal import Outcome
from lightning_robust.core.errors import check_count
from lightning_robust.core.labels import main_classes, read_labels
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.geometric._search.base import Search
from lightning_robust.geometric._search.search_run import Verdict
from lightning_robust.geometric._transforms.base import Transform, checked_transform
from lightning_robust.geometric._validate import Validator


class GeometricAttack(Attack):
    """Gives each image under the worst transform that the search found.

    A metric never counts an unknown image as robust under it. `GeometricRobustness` and `validate` show those
    apart, which the returned inputs cannot.

    Args:
        transform: The range, such as `Affine(degrees=20)`.
        search: By default `BoxSearch()`. For training, give it a small `max_queries`.
        space: Replaces that of the transform.
        seed: Has no effect, since the searches draw no random numbers.
        max_memory_mb: For the tensors of one forward pass.
        batch_size: The inputs in one pass, if the memory limit is not to decide that.
    """

    _needs_follow_up = False
    _needs_classes = True

    def __init__(
        self,
        transform: Transform,
        search: Search | None = None,
        *,
        space: InputSpace | None = None,
        seed: int = 0,
        max_memory_mb: float = 1024,
        batch_size: int | None = None,
    ) -> None:
        self.transform, self.search = checked_transform(transform, space), search
        self.max_memory_mb, self.batch_size = max_memory_mb, batch_size
        self.seed = check_count("seed", seed, at_least=0)
        self.early_stop, self.strength = True, 1.0
        self._validator()  # wrong settings fail here, and not at the first batch

    def _validator(self) -> Validator:
        return Validator(self.transform, self.search, None, None, self.max_memory_mb, self.batch_size)

    def _check_inputs(self, x: Tensor) -> None:
        self.transform._check_inputs(x)

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        classes = main_classes(read_labels(y, len(x), probed.num_classes))
        result = self._validator().run(probed, x, classes, share=self.strength, early_stop=self.early_stop)
        if result.interrupted:
            raise KeyboardInterrupt
        undecided = torch.tensor([verdict is Verdict.UNKNOWN for verdict in result.verdicts], device=x.device)
        return Outcome(self.transform._apply(x, result.parameters), undecided=undecided)

    def _replace(self, strength: float = 1, space: InputSpace | None = None, **settings: Any) -> "GeometricAttack":
        attack = super()._replace(transform=checked_transform(self.transform, space), **settings)
        attack.strength = self.strength * strength
        return attack
