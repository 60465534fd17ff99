"""What the other packages of this library use beyond the public names. None of it is public."""

from lightning_robust.spectral._clip import deflate_along
from lightning_robust.spectral._defaults import automatic_limit, depths, layers_to_limit, layers_to_pair, without_heads
from lightning_robust.spectral._estimate import refine_together
from lightning_robust.spectral._layers import (
    MERGED,
    FoundLayer,
    LayerChoice,
    check_batch_norm,
    check_layers,
    choose_operators,
    trace_layers,
)
