"""Which layers to limit or to pair, and the limits, when the user does not say."""

import math
from collections.abc import Sequence

from torch import nn

from lightning_robust.spectral._layers import FoundLayer


def without_heads(network: Sequence[FoundLayer]) -> list[FoundLayer]:
    """Without the layers that make the outputs. One that a batch norm follows gives features."""
    last = next((layer for layer in reversed(network) if layer.position is not None and layer.runs), None)
    return [layer for layer in network if not (layer.is_end or layer is last) or layer.follower is not None]


def layers_to_limit(network: Sequence[FoundLayer]) -> list[FoundLayer]:
    """The convolutions, and the linear layers if those are more, as in a transformer.

    A limit on a head keeps the outputs too small to learn, so it gets one only if there is no other layer.
    """
    weighted = [layer for layer in network if layer.position is not None]
    hidden = without_heads(weighted)
    convolutions = [layer for layer in hidden if not isinstance(layer.module, nn.Linear)]
    linear = [layer for layer in hidden if layer.runs and isinstance(layer.module, nn.Linear)]
    return (convolutions + linear if len(linear) > len(convolutions) else convolutions) or weighted


def layers_to_pair(network: Sequence[FoundLayer]) -> list[FoundLayer]:
    """For LOTOS: the convolutions, of which one direction is enough, or else the hidden linear layers."""
    weighted = [layer for layer in network if layer.position is not None]
    return [layer for layer in weighted if not isinstance(layer.module, nn.Linear)] or layers_to_limit(network)


def depths(networks: Sequence[Sequence[FoundLayer]]) -> dict[nn.Module, int]:
    """For each layer, the number of linear layers and convolutions in its network."""
    counts = [sum(layer.position is not None for layer in network) for network in networks]
    return {layer.module: count for network, count in zip(networks, counts, strict=True) for layer in network}


def automatic_limit(first_norm: float, depth: int, has_batch_norm: bool) -> float:
    """A share of the norm that a layer starts with.

    The shares of a network's layers multiply, so one number for all would stop a deep net from learning, and erase a
    pretrained one. These multiply to 1/16 or more at any depth. The floor lets a layer grow that starts near zero. It
    is higher through batch norm, whose outputs are about twice as large as the inputs that a ReLU leaves it.
    """
    share = max(0.5, 1 - 2 / max(depth, 1))
    return max(2.0 if has_batch_norm else 1.0, share * first_norm if math.isfinite(first_norm) else 0.0)
