"""A user's own regulariser as a callback."""

import inspect
from collections.abc import Callable
from functools import partial

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_robust.callbacks._ensemble_callback import EnsembleCallback, Term
from lightning_robust.callbacks._training import checked_term
from lightning_robust.core.discovery.batch_view import BatchView
from lightning_robust.core.errors import check_number


class EnsemblePenalty(EnsembleCallback):
    """Adds `weight * function(members, x, y)` to the module's loss.

    Args:
        function: Gets a list of the members and the clean batch, and returns a tensor of one number.
        weight: The factor on it.
        name: It logs under `train/NAME/`, and tells several of these apart. By default the function's name.
        task_weight: A factor on the module's own loss.
        start_epoch: Before this epoch, counted from 0, the module trains as it would alone.
        members: The dotted path of the `Ensemble` or `ModuleList`, if there are several.
        input_key: Where the inputs are in a batch.
        target_key: Where the labels are in a batch.
    """

    name: str
    _needs_classes = False

    def __init__(
        self,
        function: Callable[[list[nn.Module], Tensor, Tensor], Tensor],
        weight: float = 1.0,
        *,
        name: str | None = None,
        task_weight: float = 1.0,
        start_epoch: int = 0,
        members: str | None = None,
        input_key: str | int | None = None,
        target_key: str | int | None = None,
    ) -> None:
        super().__init__(task_weight, start_epoch, members, input_key, target_key)
        try:
            inspect.signature(function).bind("members", "x", "y")
        except TypeError:
            raise TypeError(f"EnsemblePenalty needs a function (members, x, y), got {function!r}.") from None
        self.function, self.weight = function, check_number("weight", weight)
        named = function.func if isinstance(function, partial) else function
        self.name = name or getattr(named, "__name__", type(named).__name__).strip("<>")

    def _check_first_batch(self, view: BatchView, x: Tensor, y: Tensor) -> None:
        """The function may have a use for any labels."""

    def _plan_term(self, pl_module: LightningModule, batch_idx: int, x: Tensor, y: Tensor) -> Term:
        def term() -> tuple[Tensor, dict[str, Tensor]]:
            penalty = checked_term(self.function(list(self._members), x, y), self.name)
            return self.weight * penalty, {"penalty": penalty}

        return term
