"""The LOTOS penalty: no member should amplify the directions that another member amplifies most."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_robust.core.errors import check_choice, check_number
from lightning_robust.spectral import LayerOperator

REDUCTIONS = ("sum", "mean")


def lotos_penalty(
    layers: Sequence[Sequence[LayerOperator]],
    vectors: Sequence[Sequence[Tensor]],
    mal: float = 0.8,
    *,
    vector_weights: Sequence[float] | None = None,
    reduction: str = "sum",
    skip_frozen: bool = False,
    relative: bool = False,
) -> Tensor:
    """The sum over groups, and over members `a != b` in each, of `sum_i w_i relu(|A_a v_bi| - mal)`.

    Each layer is called once, on the vectors of all the others in its group.

    Args:
        layers: Groups of layers with the same input shape, one from each of two or more members.
        vectors: For each of those layers, its top `(k, *input_shape)` right singular vectors. They get no gradient.
        mal: The gain that goes unpunished.
        vector_weights: The `w_i`, which are scaled to sum to 1. By default 1, 0.99, 0.98 and so on, down to 0.01.
        reduction: `"mean"` divides by the number of ordered pairs of layers.
        skip_frozen: Leave out the terms of layers whose weight needs no gradient. Their vectors still count.
        relative: Divide each `|A_a v_bi|` by the layer's own norm `|A_a v_a1|`, if that is above 1. The norm and a
            batch norm's weight get no gradient. A layer with its batch norm then gains nothing by shrinking.
    """
    check_number("mal", mal)
    reduction = check_choice("reduction", reduction, REDUCTIONS)
    sizes = [len(group) for group in layers]
    if not sizes or min(sizes) < 2 or sizes != [len(group) for group in vectors]:
        raise ValueError("Give groups of at least two layers, and vectors for each layer, as [group][member].")
    k = len(vectors[0][0])
    weights = tuple(normalised_weights(k, vector_weights))
    total = vectors[0][0].new_zeros(())
    for group, group_vectors in zip(layers, vectors, strict=True):
        shapes = {tuple(v.shape) for v in group_vectors} | {(k, *layer.input_shape) for layer in group}
        if len(shapes) > 1:
            raise ValueError(f"The layers and vectors of a group need one shape (k, *input_shape), got {shapes}.")
        for index, layer in enumerate(group):
            if skip_frozen and is_frozen(layer):
                continue
            own = [group_vectors[index][:1]] if relative else []
            probes = torch.cat([*own, *group_vectors[:index], *group_vectors[index + 1 :]]).detach()
            gains = torch.linalg.vector_norm(layer(probes, detach_batch_norm=relative).flatten(1), dim=1)
            if relative:
                # With a gradient, the norm would grow in a direction that the data lacks, and hide the other gains.
                gains = gains[1:] / gains[0].detach().clamp(min=1)
            total = total + ((gains.view(-1, k) - mal).relu() * _like(gains, weights)).sum()
    return total / sum(size * (size - 1) for size in sizes) if reduction == "mean" else total


def pair_layers(members: Sequence[Mapping[str, LayerOperator]]) -> list[dict[int, str]]:
    """Group each member's n-th layer of one input shape with the n-th of every other member that has one.

    Args:
        members: Each member's operators by name, as from `spectral.find_operators`.

    Returns:
        For each group of two or more, the layer's name by the member's index. Layers that members share are in none.
    """
    owners = Counter(operator.layer for operators in members for operator in operators.values())
    groups: dict[tuple[tuple[int, ...], int], dict[int, str]] = {}
    for index, operators in enumerate(members):
        seen: Counter[tuple[int, ...]] = Counter()
        for name, operator in operators.items():
            if owners[operator.layer] == 1:
                groups.setdefault((operator.input_shape, seen[operator.input_shape]), {})[index] = name
                seen[operator.input_shape] += 1
    return [group for group in groups.values() if len(group) > 1]


def normalised_weights(k: int, vector_weights: Sequence[float] | None) -> list[float]:
    if vector_weights is None:
        vector_weights = [max(1 - 0.01 * index, 0.01) for index in range(k)]
    weights = [check_number("Each of vector_weights", weight) for weight in vector_weights]
    if len(weights) != k or not any(weights):
        raise ValueError(f"vector_weights needs k={k} numbers that are not all 0, got {weights}. Change it or k.")
    total = sum(weights)
    return [weight / total for weight in weights]


def _like(gains: Tensor, weights: tuple[float, ...]) -> Tensor:
    """Kept, since a copy to a GPU waits for it. The compiler would warn of the cache."""
    return gains.new_tensor(weights) if torch.compiler.is_compiling() else _kept(weights, gains.dtype, gains.device)


@functools.lru_cache(maxsize=8)
def _kept(weights: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(weights, dtype=dtype, device=device)


def is_frozen(operator: LayerOperator) -> bool:
    return operator.parameter is None or not operator.parameter.requires_grad
