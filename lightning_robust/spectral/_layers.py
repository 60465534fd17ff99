"""Finding a model's layers, the shapes that they get, and the ones that a user chose."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_robust.core.discovery.model import module_paths
from lightning_robust.core.errors import check_choice, warn
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.logits import Model
from lightning_robust.core.shadowing import shadowed
from lightning_robust.nets import GroupConv
from lightning_robust.spectral._last_layers import LastLayers
from lightning_robust.spectral._operator import WEIGHTED_LAYERS, LayerOperator

LayerChoice = str | int | Sequence[str | int]
MERGED = "merged"  # a batch_norm for choose_operators: each pair takes the place of its layer


@dataclass
class FoundLayer:
    module: nn.Module
    name: str
    """The dotted path in its network."""
    path: str
    """The dotted path in the module that holds the network."""
    runs: bool = False
    input_shape: tuple[int, ...] | None = None
    position: int | None = None
    """Among the linear layers and convolutions, in the order of their first calls."""
    follower: "FoundLayer | None" = None
    """The batch norm that gets this layer's output."""
    is_end: bool = False
    """Its output leaves the network, or is detached, without passing another linear layer or convolution."""

    @property
    def can_merge(self) -> bool:
        """Whether a batch norm follows that is a fixed map, and whose weight is trained or frozen as this layer is."""
        norm: Any = self.follower and self.follower.module
        if norm is None or norm.running_var is None or norm._parameters.get("weight") is None:
            return False
        return norm.weight.requires_grad == any(p.requires_grad for p in self.module.parameters())

    def matches(self, pattern: str | int) -> bool:
        if isinstance(pattern, int):
            return pattern == self.position
        if any(kind.__name__ == pattern for kind in type(self.module).__mro__):
            return True
        return any(fnmatchcase(f"{name}.", f"{pattern}.*") for name in (self.name, self.path))


def find_operators(
    model: nn.Module, example: Tensor, layers: LayerChoice | None = None, *, batch_norm: str | None = None
) -> dict[str, LayerOperator]:
    """The model's linear layers and convolutions by dotted path, at the sizes that they get from `example`.

    Args:
        model: It runs once, in eval mode and without a trace.
        example: A batch of inputs.
        layers: Dotted paths of layers or their containers, with `*` as a wildcard; class names such as `"Conv2d"`; or
            positions in the order of the calls, from 0. By default all.
        batch_norm: `"alone"` adds each batch norm. `"paired"` adds it together with the layer before it, named
            `"layer+norm"`, and alone where there is none.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 2))
        >>> list(find_operators(model, torch.rand(2, 1, 4, 4), batch_norm="paired"))
        ['0', '0+1', '3']
    """
    networks = [trace_layers(model, model, model, example)]
    return choose_operators(networks, check_layers("layers", layers), check_batch_norm(batch_norm))[0]


def check_layers(keyword: str, layers: LayerChoice | None) -> list[str | int] | None:
    if layers is None:
        return None
    given: Iterable[Any] = layers if isinstance(layers, list | tuple | range) else [layers]
    patterns = [pattern.__name__ if isinstance(pattern, type) else pattern for pattern in given]
    if not patterns or not all(type(pattern) in (str, int) for pattern in patterns):
        raise TypeError(
            f'{keyword}= takes dotted paths, class names or positions, such as ["features.*", "Linear", 0]; '
            f"got {layers!r}."
        )
    return patterns


def check_batch_norm(batch_norm: str | None) -> str | None:
    return None if batch_norm is None else check_choice("batch_norm", batch_norm, ("alone", "paired"))


def trace_layers(root: nn.Module, network: nn.Module, run: Model, example: Tensor) -> list[FoundLayer]:
    """The layers of `network`, which is part of `root`, in the order in which `run(example)` calls them."""
    names, paths = module_paths(network), module_paths(root)
    kinds = (*WEIGHTED_LAYERS, _BatchNorm)
    found = {module: FoundLayer(module, names[module], paths[module]) for module in names if isinstance(module, kinds)}
    called: dict[nn.Module, FoundLayer] = {}
    outputs: list[tuple[Tensor, int, FoundLayer]] = []
    last = LastLayers()

    def record_call(layer: FoundLayer, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        x = (*args, *kwargs.values())[0]
        called.setdefault(layer.module, layer).runs = True
        if isinstance(layer.module, _BatchNorm):
            for output, version, source in outputs:
                # An in-place ReLU returns the same tensor, with a new version.
                if _is_same(x, output, source.module) and version == x._version:
                    source.follower = layer
            return forward(*args, **kwargs)
        output = forward(*args, **kwargs)
        last.note_call(layer.module, x, output)
        if not isinstance(layer.module, nn.Linear):
            shape = x.shape[-1 - len(layer.module.kernel_size) :]  # type: ignore[arg-type]
            if layer.input_shape is None or shape.numel() > math.prod(layer.input_shape):
                layer.input_shape = tuple(shape)
        if isinstance(output, Tensor) and (output.ndim == 2 or not isinstance(layer.module, nn.Linear)):
            outputs.append((output, output._version, layer))
        return output

    with evaluation_guard(root, example) as (x,), torch.no_grad(), ExitStack() as stack:
        # A transformer's fused kernel would not call its linear layers.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        for module, layer in found.items():
            stack.enter_context(shadowed(module, "forward", partial(record_call, layer, module.forward)))
        with last:
            result = run(x)
    for end in last.behind(result):
        called[end].is_end = True
    layers = list((called | found).values())
    for position, layer in enumerate(layer for layer in layers if not isinstance(layer.module, _BatchNorm)):
        layer.position = position
    return layers


def _is_same(x: Tensor, output: Tensor, source: nn.Module) -> bool:
    """Whether `x` is the layer's output, which a group batch norm sees field by field."""
    if isinstance(source, GroupConv) and x._base is output:
        return x.is_set_to(output.unflatten(1, (source.out_fields, -1)))
    return x is output


def choose_operators(
    networks: Sequence[Sequence[FoundLayer]],
    patterns: list[str | int] | None,
    batch_norm: str | None = None,
    keyword: str = "layers",
) -> list[dict[str, LayerOperator]]:
    """For each network, the chosen operators by path. A chosen layer that is no operator gives a warning."""
    with_norms = batch_norm not in (None, MERGED)
    offered = [
        [layer for layer in layers if with_norms or not isinstance(layer.module, _BatchNorm)] for layers in networks
    ]
    everything = [layer for layers in offered for layer in layers]
    for pattern in patterns or ():
        if not any(layer.matches(pattern) for layer in everything):
            names = {layer.name: type(layer.module).__name__ for layer in everything}
            raise ValueError(f"{keyword}= has {pattern!r}, which matches no layer. Choose from {names}.")
    skipped: dict[str, list[str]] = {}
    if patterns is not None:
        offered = [[layer for layer in layers if any(map(layer.matches, patterns))] for layers in offered]
    chosen = [_build(layers, batch_norm, skipped) for layers in offered]
    reasons = " ".join(f"Skipped {paths}: {reason}" for reason, paths in skipped.items())
    if not any(chosen):
        raise ValueError(f"Found no linear layer or convolution to work on. {reasons}".strip())
    if skipped:
        warn(f"{reasons} To silence this, choose the other layers with {keyword}=.")
    return chosen


def _build(layers: list[FoundLayer], batch_norm: str | None, skipped: dict[str, list[str]]) -> dict[str, LayerOperator]:
    operators: dict[str, LayerOperator] = {}

    def add(name: str, layer: FoundLayer, norm: nn.Module | None = None) -> None:
        try:
            if layer.input_shape is None and not isinstance(layer.module, nn.Linear | _BatchNorm):
                raise ValueError("A pass in eval mode does not call it, so its input size is unknown.")
            operator = LayerOperator(layer.module, layer.input_shape, batch_norm=norm)
            if operator.parameter is None:
                raise ValueError("A batch norm with affine=False has no weight to clip.")
            operators[name] = operator
        except ValueError as error:
            skipped.setdefault(str(error), []).append(name)

    for layer in layers:
        if batch_norm == "paired" and any(operator.batch_norm is layer.module for operator in operators.values()):
            continue
        merges = batch_norm == MERGED and layer.can_merge
        if not merges:
            add(layer.path, layer)
        if (merges or batch_norm == "paired") and layer.follower is not None:
            add(f"{layer.path}+{layer.follower.path}", layer, layer.follower.module)
    return operators
