"""SpectralClip: a limit on how much each layer can stretch its input."""

from contextlib import suppress
from typing import Literal, cast

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_robust.callbacks._spectral import SpectralCallback, check_max_norm, form_of_members
from lightning_robust.core.discovery.batch_inputs import BatchInputs
from lightning_robust.core.discovery.members import bare_member, find_members
from lightning_robust.core.discovery.model import find_model, has_forward
from lightning_robust.core.discovery.replay.step_model import StepModel
from lightning_robust.spectral.internal import FoundLayer, LayerChoice, check_layers, trace_layers


class SpectralClip(SpectralCallback):
    """Clips the spectral norm of convolutions and linear layers, as the operators that they are at their input size.

    After each optimiser step it deflates the top direction. It clips in full after the first step, every
    `every_n_steps`, before each validation and at each epoch's end, and then measures batch norm's statistics anew.

    Args:
        max_norm: The limit. `"auto"` gives each layer a share of the norm that it starts with, from a half in a shallow
            net to nearly all in a deep one, and limits it together with the batch norm after it.
        layers: Dotted paths of layers or their containers, with `*` as a wildcard; class names such as `"Conv2d"`; or
            positions in the order of the calls, from 0. By default all if `max_norm` is a number or `batch_norm` is
            given. Otherwise the convolutions, and the linear layers if those are more, but never a head.
        every_n_steps: The most optimiser steps between two full clips.
        batch_norm: `"alone"` also clips each batch norm. `"paired"` also clips it together with the layer before it.
        push_up: Also scale smaller layers up to the limit.
        log_layers: Log each layer's norm, and not only the largest and the mean.
        model: The dotted path of the network, if it is not the module's `forward`.
        input_key: Where the inputs are in a batch.
    """

    name = "spectral"

    def __init__(
        self,
        max_norm: float | Literal["auto"] = "auto",
        *,
        layers: LayerChoice | None = None,
        every_n_steps: int = 100,
        batch_norm: str | None = None,
        push_up: bool = False,
        log_layers: bool = False,
        model: str | None = None,
        input_key: str | int | None = None,
    ) -> None:
        super().__init__(check_max_norm(max_norm), every_n_steps, batch_norm, push_up, log_layers, input_key)
        self.layers = check_layers("layers", layers)
        self._model_path = model

    def _find_layers(self, pl_module: LightningModule, step: StepModel | None, example: Tensor) -> None:
        if step is None:
            runs = [(bare_member(run), run) for run in self._runs(pl_module, example)]
        else:
            runs = [(step.scope, step)]
        networks = [trace_layers(pl_module, network, run, example) for network, run in runs]
        if self._max_norm == "auto" and len(runs) == 1:
            networks = _by_member(networks[0], runs[0][1], example)
        self._clip_layers(networks, self.layers, "layers")

    def _find_layers_on_list(self, pl_module: LightningModule, inputs: BatchInputs) -> None:
        network = cast(nn.Module, find_model(pl_module, self._model_path))
        layers = trace_layers(pl_module, network, lambda x: network(inputs.unstacked(x)), inputs.stacked())
        self._clip_layers([layers], self.layers, "layers")

    def _runs(self, pl_module: LightningModule, example: Tensor) -> list[nn.Module]:
        try:
            return [cast(nn.Module, find_model(pl_module, self._model_path))]
        except ValueError as error:
            if self._model_path is not None or has_forward(pl_module):
                raise
            try:  # an ensemble that only its training_step runs
                return find_members(pl_module, example, form=form_of_members())
            except ValueError:
                raise error from None


def _by_member(layers: list[FoundLayer], run: nn.Module, example: Tensor) -> list[list[FoundLayer]]:
    """Each member of an ensemble has a depth and a head of its own. Layers outside the members count for each."""
    with suppress(ValueError):
        found = find_members(run, example, form=form_of_members())
        members = [set(bare_member(member).modules()) for member in found]
        inside = set().union(*members)
        return [[layer for layer in layers if layer.module in own or layer.module not in inside] for own in members]
    return [layers]
