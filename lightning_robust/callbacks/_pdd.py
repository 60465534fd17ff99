"""PDD: a dropout that leaves each member other features."""

from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_robust.callbacks._ensemble_callback import EnsembleCallback, Term
from lightning_robust.core.errors import check_count, check_number
from lightning_robust.ensembles import pdd_terms
from lightning_robust.ensembles.internal import MOST_BINS, layer_at, pdd_layer


class PDD(EnsembleCallback):
    """Adds the loss of `pdd_terms`: the members' cross-entropy under the dropout, and their gradients' alignment.

    Args:
        alignment_weight: On the cosines between the members' input gradients, which the paper calls DEG and
            weighs by 0.01.
        layer: The dotted path, within a member, of the layer whose input is dropped. By default its last linear layer
            or convolution.
        bins: Of each sample's histogram, up to 10,000. By default 10 for up to three members, and else 4 for each.
        seed: Of the dropout.
        task_weight: A factor on the module's own loss. 0 gives the paper's objective.
        start_epoch: Before this epoch, counted from 0, the module trains as it would alone.
        members: The dotted path of the `Ensemble` or `ModuleList`, if there are several.
        input_key: Where the inputs are in a batch.
        target_key: Where the labels are in a batch.
    """

    name = "pdd"

    def __init__(
        self,
        alignment_weight: float = 0.1,
        *,
        layer: str | None = None,
        bins: int | None = None,
        seed: int = 0,
        task_weight: float = 1.0,
        start_epoch: int = 0,
        members: str | None = None,
        input_key: str | int | None = None,
        target_key: str | int | None = None,
    ) -> None:
        super().__init__(task_weight, start_epoch, members, input_key, target_key)
        self.alignment_weight = check_number("alignment_weight", alignment_weight)
        self.layer, self.bins = layer, None if bins is None else check_count("bins", bins, at_most=MOST_BINS)
        self.seed = check_count("seed", seed, at_least=0)
        self._needs_second_derivative = self.alignment_weight > 0
        self._heads: list[str] = []

    def _inspect_members(self, example: Tensor) -> None:
        self._heads = [pdd_layer(member, example) if self.layer is None else self.layer for member in self._members]
        for member, path in zip(self._members, self._heads, strict=True):
            layer_at(member, path, "layer")
        if self.bins is not None and self.bins < len(self._members):
            raise ValueError(
                f"Each of the {len(self._members)} members needs a bin of its own. Raise bins={self.bins}."
            )

    def _plan_term(self, pl_module: LightningModule, batch_idx: int, x: Tensor, y: Tensor) -> Term:
        seed, with_alignment = self._step_seed(self.seed, pl_module, batch_idx), self.alignment_weight > 0

        def term() -> tuple[Tensor, dict[str, Tensor]]:
            terms = pdd_terms(self._members, x, y, self._heads, self.bins, with_alignment=with_alignment, seed=seed)
            parts = terms._asdict() if with_alignment else {"cross_entropy": terms.cross_entropy}
            return terms.loss(self.alignment_weight), parts

        return term
