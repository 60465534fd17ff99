"""What autograd's graph shows of the way to a tensor."""

from collections.abc import Collection
from typing import Any

from torch import Tensor


def nodes_behind(output: Tensor | None, barriers: Collection[Any] = ()) -> set[Any]:
    """Those that a backward pass from `output` would reach without crossing one of the `barriers`."""
    seen: set[Any] = set()
    waiting = [] if output is None else [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen and node not in barriers:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return seen


def reaches(output: Tensor | None, leaf: Tensor, barriers: Collection[Any] = ()) -> bool:
    return any(getattr(node, "variable", None) is leaf for node in nodes_behind(output, barriers))
