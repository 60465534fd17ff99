"""TRS: members whose input gradients are short, and orthogonal to one another."""

from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_robust.callbacks._ensemble_callback import EnsembleCallback, Term
from lightning_robust.core.errors import MOST_STEPS, check_count, check_number
from lightning_robust.core.threat.per_feature import Values, read_values
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.ensembles import trs_inputs, trs_terms
from lightning_robust.ensembles.internal import checked_radius, linf_feasible_set


class TRS(EnsembleCallback):
    """Adds the penalty of `trs_terms` to the module's loss.

    Args:
        similarity_weight: On the absolute cosine between the members' input gradients. The paper's is 10.
        smoothness_weight: On their squared length. The paper's is 0.0012, at a batch of 128.
        eps: Above 0, the smoothness of half of each batch is taken where it is worst within this linf radius. Each
            feature may have its own.
        steps: Of the search for those inputs, up to 1,000,000.
        start_eps: With `warmup_epochs`, the radius at `start_epoch`.
        warmup_epochs: The radius rises linearly to `eps` over this many epochs.
        space: The input bounds, mask and normalisation, for that search.
        seed: Of its random start.
        task_weight: A factor on the module's own loss.
        start_epoch: Before this epoch, counted from 0, the module trains as it would alone.
        members: The dotted path of the `Ensemble` or `ModuleList`, if there are several.
        input_key: Where the inputs are in a batch.
        target_key: Where the labels are in a batch.
    """

    name = "trs"
    _needs_second_derivative = True

    def __init__(
        self,
        similarity_weight: float = 2.0,
        smoothness_weight: float = 0.3,
        eps: Values = 0.0,
        *,
        steps: int = 6,
        start_eps: Values = 0.0,
        warmup_epochs: int = 0,
        space: InputSpace | None = None,
        seed: int = 0,
        task_weight: float = 1.0,
        start_epoch: int = 0,
        members: str | None = None,
        input_key: str | int | None = None,
        target_key: str | int | None = None,
    ) -> None:
        super().__init__(task_weight, start_epoch, members, input_key, target_key)
        self.similarity_weight = check_number("similarity_weight", similarity_weight)
        self.smoothness_weight = check_number("smoothness_weight", smoothness_weight)
        self.eps, self.space = checked_radius("eps", eps, space), space
        self.start_eps = checked_radius("start_eps", start_eps, space)
        start, end = read_values("start_eps", self.start_eps), read_values("eps", self.eps)
        if start.shape not in ((), end.shape) or (start > end).any():
            raise ValueError(
                f"start_eps must be at most {self.eps:g}, as one number or in eps's shape; got {self.start_eps:g}."
            )
        self.warmup_epochs = check_count("warmup_epochs", warmup_epochs, at_least=0)
        self.steps = check_count("steps", steps, at_most=MOST_STEPS)
        self.seed = check_count("seed", seed, at_least=0)
        check_number("task_weight", task_weight, positive=True)
        if (self.start_eps and not warmup_epochs) or (warmup_epochs and not self.eps):
            raise ValueError("The radius rises from start_eps to eps over warmup_epochs. Give both of the last two.")

    def _inspect_members(self, example: Tensor) -> None:
        if self.eps:
            linf_feasible_set(example, self.eps, self.space)

    def _plan_term(self, pl_module: LightningModule, batch_idx: int, x: Tensor, y: Tensor) -> Term:
        done = min((pl_module.current_epoch - self.start_epoch) / self.warmup_epochs, 1) if self.warmup_epochs else 1
        eps, seed = (
            self.start_eps + done * (self.eps - self.start_eps),
            self._step_seed(self.seed, pl_module, batch_idx),
        )
        steep = trs_inputs(self._members, x, y, eps, self.steps, space=self.space, seed=seed) if eps else None

        def term() -> tuple[Tensor, dict[str, Tensor]]:
            terms = trs_terms(self._members, x, y, steep)
            return terms.penalty(self.similarity_weight, self.smoothness_weight), terms._asdict()

        return term
