"""Modules from `torch.export`, which refuse `eval()` and may take only one batch size."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from lightning_robust.core.shadowing import shadowed


@contextmanager
def like_ordinary_modules(root: nn.Module) -> Iterator[None]:
    """Inside, the exported parts of `root` keep the mode that they were exported in, and take any batch size."""
    with ExitStack() as stack:
        for module in root.modules():
            if isinstance(module, torch.fx.GraphModule) and "train" in vars(module):
                stack.enter_context(shadowed(module, "train", partial(nn.Module.train, module)))
                stack.enter_context(shadowed(module, "eval", partial(nn.Module.train, module, False)))
                if (sizes := _batch_sizes(module)) is not None:
                    # Its own check of the inputs' shapes is a hook, which comes before forward.
                    stack.enter_context(shadowed(module, "_call_impl", partial(_in_parts, module._call_impl, *sizes)))
        yield


def _batch_sizes(module: torch.fx.GraphModule) -> tuple[int, int | None] | None:
    """The smallest and the largest that it takes."""
    example = next((node.meta.get("val") for node in module.graph.nodes if node.op == "placeholder"), None)
    if not isinstance(example, Tensor) or not example.ndim:
        return None
    size: Any = example.shape[0]
    if isinstance(size, int):
        return size, size
    allowed = getattr(module, "range_constraints", {}).get(size.node.expr)
    return None if allowed is None else (int(allowed.lower), int(allowed.upper) if allowed.upper.is_Integer else None)


def _in_parts(call: Callable[..., Any], smallest: int, largest: int | None, *args: Any, **kwargs: Any) -> Any:
    first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    count, device = len(first), first.device
    if smallest <= count <= (largest or count):
        return call(*args, **kwargs)
    outputs = []
    for rows in torch.arange(count, device=device).split(largest or count):
        padded = rows[torch.arange(max(len(rows), smallest), device=device) % len(rows)]
        part_args, part_kwargs = tree_map_only(Tensor, partial(_take, padded, count), (args, kwargs))
        outputs.append(
            tree_map_only(Tensor, partial(_take, slice(len(rows)), len(padded)), call(*part_args, **part_kwargs))
        )
    return tree_map(lambda *parts: torch.cat(parts) if getattr(parts[0], "ndim", 0) else parts[0], *outputs)


def _take(rows: Tensor | slice, batch_size: int, tensor: Tensor) -> Tensor:
    return tensor[rows] if tensor.shape[:1] == (batch_size,) else tensor
