"""LOTOS: members whose layers are sensitive to different directions, so that attacks transfer less."""

from collections.abc import Sequence
from typing import Literal

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from lightning_robust.callbacks._base import callbacks_of
from lightning_robust.callbacks._hooks.training_step import TrainingStep
from lightning_robust.callbacks._spectral import SpectralCallback, form_of_members
from lightning_robust.callbacks._spectral_clip import SpectralClip
from lightning_robust.core.discovery.batch_inputs import BatchInputs
from lightning_robust.core.discovery.members import bare_member, find_members
from lightning_robust.core.discovery.replay.step_model import StepModel
from lightning_robust.core.errors import check_choice, check_count, check_number, warn
from lightning_robust.core.step_task import StepTask
from lightning_robust.ensembles import lotos_penalty, pair_layers
from lightning_robust.ensembles.internal import REDUCTIONS, is_frozen, normalised_weights
from lightning_robust.spectral import LayerOperator
from lightning_robust.spectral.internal import (
    MERGED,
    LayerChoice,
    check_layers,
    choose_operators,
    layers_to_pair,
    trace_layers,
)

_MOST_VECTORS = 100_000
_VECTORS_OF_LINEAR_LAYERS = 16
_FEWEST_TARGETS = 8
_USUAL_LOSSES = (0.01, 100)


class LOTOS(SpectralCallback):
    """Clips each member's layers as `SpectralClip` does, and adds `weight * lotos_penalty` to the module's loss.

    Members may differ in architecture. A layer with `requires_grad=False` is never changed, and the others avoid it.

    Args:
        weight: The factor on the penalty. By default the terms of each member have weights that add up to 2: for three
            members, that is 0.5 with two layers each and 0.05 with twenty. That suits a loss of about 1, so a
            regressor whose targets are on a far other scale has to give it.
        mal: The gain that a layer may have on another member's top vectors without a penalty. If it is given, it takes
            the place of `relative_mal`, and the penalty leaves batch norm out.
        k: The number of top singular vectors of each layer, up to 100,000. By default 1, or up to 16 if neither
            `layers` nor `vector_weights` is given and the members have no convolutions.
        max_norm: As for `SpectralClip`, or `None` for no clipping.
        relative_mal: That gain as a share of the layer's own norm, both with the batch norm after it.
        vector_weights: `k` weights for those vectors. By default 1, 0.99, 0.98 and so on.
        reduction: `"sum"` over all ordered pairs of layers, or their `"mean"`.
        layers: The layers in the penalty, chosen within each member as for `SpectralClip`. By default its convolutions,
            or without any its hidden linear layers.
        clip_layers: The layers that are clipped. By default those of the members that `SpectralClip` would clip.
        every_n_steps: The most optimiser steps between two full clips.
        batch_norm: As for `SpectralClip`.
        push_up: As for `SpectralClip`.
        log_layers: Log each layer's norm, and not only the largest and the mean.
        members: The dotted path of the `Ensemble` or `ModuleList`, if there are several.
        input_key: Where the inputs are in a batch.

    Attributes:
        paired_layers: From the first batch on, the dotted paths of each group of layers in the penalty.
        unpaired_layers: The chosen layers for which no other member has a partner.
    """

    name = "lotos"
    _PAPER_SETTINGS = "weight=0.05, mal=0.8 and max_norm=1.0"

    def __init__(
        self,
        weight: float | None = None,
        mal: float | None = None,
        k: int | None = None,
        max_norm: float | Literal["auto"] | None = "auto",
        *,
        relative_mal: float = 0.05,
        vector_weights: Sequence[float] | None = None,
        reduction: str = "sum",
        layers: LayerChoice | None = None,
        clip_layers: LayerChoice | None = None,
        every_n_steps: int = 100,
        batch_norm: str | None = None,
        push_up: bool = False,
        log_layers: bool = False,
        members: str | None = None,
        input_key: str | int | None = None,
    ) -> None:
        super().__init__(max_norm, every_n_steps, batch_norm, push_up, log_layers, input_key)
        self.weight = None if weight is None else check_number("weight", weight)
        self.mal = None if mal is None else check_number("mal", mal)
        self.relative_mal = check_number("relative_mal", relative_mal, at_most=1)
        self.k = None if k is None else check_count("k", k, at_most=_MOST_VECTORS)
        normalised_weights(self.k or 1, vector_weights)  # a wrong setting fails here rather than in fit
        self.vector_weights = None if vector_weights is None else [float(value) for value in vector_weights]
        self.reduction = check_choice("reduction", reduction, REDUCTIONS)
        self.layers = check_layers("layers", layers)
        self.clip_layers = check_layers("clip_layers", clip_layers)
        self._members_path = members
        self.paired_layers: list[tuple[str, ...]] = []
        self.unpaired_layers: list[str] = []
        if max_norm is None and (clip_layers is not None or batch_norm is not None or push_up):
            raise ValueError("clip_layers, batch_norm and push_up need clipping. Remove them, or give a max_norm.")
        if isinstance(self.max_norm, float) and self.mal is not None and self.mal >= self.max_norm:
            warn(f"mal={mal:g} is not below max_norm={max_norm:g}, so clipped layers get no penalty. Lower mal.")

    @property
    def _mal(self) -> float | None:
        return 0.8 if self._has_paper_defaults and self.mal is None else self.mal

    def _find_layers(self, pl_module: LightningModule, step: StepModel | None, example: Tensor) -> None:
        members = find_members(pl_module if step is None else step, example, self._members_path, form=form_of_members())
        if len(members) == 1:
            raise ValueError("LOTOS found one member, and needs two or more. For one network, use SpectralClip.")
        networks = [trace_layers(pl_module, bare_member(member), member, example) for member in members]
        offered = networks if self.layers else list(map(layers_to_pair, networks))
        chosen = choose_operators(offered, self.layers, MERGED if self._mal is None else None)
        groups = pair_layers(chosen)
        operators = {name: operator for member in chosen for name, operator in member.items()}
        self.paired_layers = [tuple(group.values()) for group in groups]
        paired = [name for names in self.paired_layers for name in names]
        self.unpaired_layers = [name for name in operators if name not in paired]
        if not groups:
            shapes = {name: operator.input_shape for name, operator in operators.items()}
            raise ValueError(
                f"LOTOS pairs layers that get the same input shape in different members, and found none in {shapes}. "
                "Choose others with layers=."
            )
        if all(is_frozen(operators[name]) for name in paired):
            raise ValueError("All layers that LOTOS can pair are frozen. Let one member train, or change layers=.")
        if left_out := [index for index in range(len(members)) if not any(index in group for group in groups)]:
            warn(f"LOTOS found no layer to pair in the members {left_out}. Choose other layers with layers=.")
        rank_zero_info(self._describe_pairs(len(members)))
        k = self.k or self._default_k([operators[name] for name in paired], len(members))
        for name in paired:
            self._follow(name, operators[name], k)
        if self.max_norm is not None:
            self._clip_layers(networks, self.clip_layers, "clip_layers")
            _warn_of_layers_before_members(pl_module, members, example)

    def _find_layers_on_list(self, pl_module: LightningModule, inputs: BatchInputs) -> None:
        raise ValueError(
            "LOTOS needs members that take one tensor and return scores, and the batch's inputs are a list with a "
            "tensor for each sample, as a detector's are. SpectralClip limits the layers of such a model."
        )

    def _check_real_targets(self, y: Tensor, task: StepTask) -> None:
        """On another scale than a cross-entropy's, the default penalty would swamp the loss, or do nothing."""
        if self.weight is not None or y.numel() < _FEWEST_TARGETS:
            return
        errors = y.float() - y.float().mean()
        loss = float((errors.square() if task.loss == "squared" else errors.abs()).mean())
        if 0 < loss < _USUAL_LOSSES[0] or loss > _USUAL_LOSSES[1]:
            raise ValueError(
                f"The default weight of LOTOS suits a loss of about 1, and on these targets a constant has one of "
                f"{loss:.2g}. Standardise the targets, or give weight={loss * self._default_weight():.2g}."
            )

    def _default_k(self, operators: list[LayerOperator], members: int) -> int:
        """One direction of a linear layer is little. All members' vectors together leave half of its inputs free."""
        if self.layers or self.vector_weights or not all(isinstance(one.layer, nn.Linear) for one in operators):
            return 1
        room = min(one.input_size for one in operators) // (2 * members)
        return max(1, min(room, _VECTORS_OF_LINEAR_LAYERS))

    def _default_weight(self) -> float:
        """A member has one cross-entropy, however many layers and partners it has."""
        if self._has_paper_defaults:
            return 0.05
        sizes = [len(names) for names in self.paired_layers]
        return 2 * max(sizes) / (1 if self.reduction == "mean" else sum(size * (size - 1) for size in sizes))

    def _describe_pairs(self, members: int) -> str:
        lines = [f"LOTOS pairs {len(self.paired_layers)} groups of layers from {members} members:"]
        lines += [f"  {', '.join(names)}" for names in self.paired_layers]
        if self.unpaired_layers:
            lines.append(f"  Without a partner: {', '.join(self.unpaired_layers)}")
        return "\n".join(lines)

    def loss_term(self, step: TrainingStep) -> Tensor:
        penalty = lotos_penalty(
            [[self._operators[name] for name in names] for names in self.paired_layers],
            [[self._estimates[name].vectors for name in names] for names in self.paired_layers],
            self.relative_mal if self._mal is None else self._mal,
            vector_weights=self.vector_weights,
            reduction=self.reduction,
            skip_frozen=True,
            relative=self._mal is None,
        )
        self._log(step.pl_module, penalty=penalty)
        return (self._default_weight() if self.weight is None else self.weight) * penalty


def _warn_of_layers_before_members(pl_module: LightningModule, members: list[nn.Module], example: Tensor) -> None:
    if bare_member(members[0]) is members[0] or any(
        isinstance(c, SpectralClip) for c in callbacks_of(pl_module.trainer)
    ):
        return
    inside = {module for member in members for module in bare_member(member).modules()}
    layers = trace_layers(pl_module, pl_module, members[0], example)
    if paths := [
        layer.path for layer in layers if layer.runs and layer.position is not None and layer.module not in inside
    ]:
        warn(f"LOTOS clips only the members, and not {paths} before them. Add SpectralClip(layers={paths}).")
