"""A layer without its bias, as the linear map that it is on inputs of one shape."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from lightning_robust.core.determinism import must_be_deterministic
from lightning_robust.core.errors import check_count
from lightning_robust.core.precision import without_tf32
from lightning_robust.core.sharding import overwrite, whole
from lightning_robust.core.threat.space import along_channels, at_least_float32
from lightning_robust.nets import GroupBatchNorm, GroupConv

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
WEIGHTED_LAYERS = (nn.Linear, *CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS)


class Snapshot(NamedTuple):
    """An operator's present values, gathered once. `apply(vectors, weight)` is linear in each argument."""

    weight: Tensor
    apply: Callable[[Tensor, Tensor], Tensor]


class LayerOperator:
    """The map `v -> layer(v) - layer(0)`, always with the layer's current weights, in float32 or wider.

    The layer's hooks do not fire, and its mode does not matter: batch norm uses its running statistics.

    Args:
        layer: A linear layer, a convolution (also a transposed or a group one) or a batch norm.
        input_shape: The shape of one sample. Only convolutions need it, since their norm depends on it.
        batch_norm: A batch norm that follows `layer`. The operator is then the two together.

    Example:
        >>> operator = LayerOperator(nn.Conv2d(3, 8, 3, stride=2, padding=1), (3, 32, 32))
        >>> operator(torch.rand(5, 3, 32, 32)).shape
        torch.Size([5, 8, 16, 16])
    """

    def __init__(
        self, layer: nn.Module, input_shape: Sequence[int] | None = None, *, batch_norm: nn.Module | None = None
    ) -> None:
        layer = layer.norm if isinstance(layer, GroupBatchNorm) else layer
        batch_norm = batch_norm.norm if isinstance(batch_norm, GroupBatchNorm) else batch_norm
        self.layer: Any = layer
        self.batch_norm: Any = batch_norm
        _check_layer(layer, (*WEIGHTED_LAYERS, _BatchNorm))
        if batch_norm is not None:
            _check_layer(layer, WEIGHTED_LAYERS)
            _check_layer(batch_norm, (_BatchNorm,))
        self.input_shape = _checked_shape(layer, input_shape)
        if batch_norm is not None:
            is_linear = isinstance(layer, nn.Linear)
            channels = self.layer.out_features if is_linear else self.layer.out_channels
            sizes = (channels, layer.out_fields) if isinstance(layer, GroupConv) else (channels,)
            if self.norm_layer.num_features not in sizes or (is_linear and len(self.input_shape) > 1):
                raise ValueError(f"batch_norm must act on the layer's {channels} outputs, and find them on axis 1.")
        if not self.is_stock:
            self._check_is_bilinear()

    @property
    def input_size(self) -> int:
        return math.prod(self.input_shape)

    @property
    def is_stock(self) -> bool:
        """Whether the layer computes what torch's own class does, so that its attributes describe it."""
        stock = next((kind for kind in WEIGHTED_LAYERS if isinstance(self.layer, kind)), None)
        methods = ("forward", "_conv_forward")
        return stock is None or all(getattr(type(self.layer), m, None) is getattr(stock, m, None) for m in methods)

    @property
    def is_matrix(self) -> bool:
        """Whether the operator is the layer's weight matrix itself."""
        is_alone = self.batch_norm is None and len(self.input_shape) == 1
        return isinstance(self.layer, nn.Linear) and self.is_stock and is_alone

    @property
    def norm_layer(self) -> Any:
        """The batch norm in this operator, if there is one."""
        return self.layer if isinstance(self.layer, _BatchNorm) else self.batch_norm

    @property
    def parameter(self) -> nn.Parameter | None:
        """What clipping changes. For a pair it is the batch norm's weight, as training undoes a smaller kernel."""
        return (self.layer if self.batch_norm is None else self.batch_norm).weight

    def __call__(self, vectors: Tensor, *, detach_batch_norm: bool = False) -> Tensor:
        """The images of `(n, *input_shape)` vectors. Gradients reach the weights, or in a pair only the layer's."""
        weight, apply = self._gather(lambda tensor: tensor)
        weight = weight.detach() if detach_batch_norm and self.batch_norm is not None else weight
        with torch.autocast(weight.device.type, enabled=False):
            return apply(vectors.to(weight), weight)

    @contextmanager
    def snapshot(self) -> Iterator[Snapshot]:
        """The operator with constant weights. Inside, autograd works in any mode, and autocast is off."""
        with torch.inference_mode(False):
            with torch.no_grad():
                snapshot = self._gather(lambda tensor: tensor.clone() if tensor.is_inference() else tensor.detach())
            with torch.enable_grad(), torch.autocast(snapshot.weight.device.type, enabled=False):
                yield snapshot

    def assign(self, weight: Tensor) -> None:
        """Write a changed `Snapshot.weight` back."""
        assert self.parameter is not None
        overwrite(self.parameter, weight)

    def _gather(self, prepare: Callable[[Tensor], Tensor]) -> Snapshot:
        def read(tensor: Tensor) -> Tensor:
            return prepare(at_least_float32(whole(tensor)))

        norm = self.norm_layer
        if norm is None:
            return Snapshot(read(self.layer.weight), self._run_layer)
        inverse_std = (read(norm.running_var) + norm.eps).rsqrt()
        kernel = None if norm is self.layer else read(self.layer.weight).to(inverse_std)

        def apply(vectors: Tensor, gamma: Tensor) -> Tensor:
            outputs = vectors if kernel is None else self._run_layer(vectors, kernel)
            scales = (gamma * inverse_std).repeat_interleave(outputs.shape[1] // len(gamma))  # over a field's channels
            return outputs * along_channels(scales, outputs)

        return Snapshot(torch.ones_like(inverse_std) if norm.weight is None else read(norm.weight), apply)

    def _run_layer(self, vectors: Tensor, weight: Tensor) -> Tensor:
        # The class's own forward on a shallow copy covers every padding mode and subclass, and leaves the layer alone.
        twin: Any = object.__new__(type(self.layer))
        parameters = {**self.layer._parameters, "weight": weight, "bias": None}
        vars(twin).update(vars(self.layer), _parameters=parameters)
        if getattr(twin, "padding_mode", None) == "reflect" and must_be_deterministic(vectors):
            with _ReflectionByFlips():
                return type(self.layer).forward(twin, vectors)
        return type(self.layer).forward(twin, vectors)

    def _check_is_bilinear(self) -> None:
        problem = f"{type(self.layer).__name__} has its own forward(), which is not linear in its input and its weight."
        with without_tf32(), self.snapshot() as (weight, apply), torch.no_grad():
            generator = torch.Generator().manual_seed(0)
            first, second = torch.randn(2, 1, *self.input_shape, generator=generator, device="cpu").to(weight)
            try:
                combined = apply(first - 2 * second, 3 * weight)
                expected = 3 * (apply(first, weight) - 2 * apply(second, weight))
            except (AttributeError, RuntimeError, TypeError) as error:
                raise ValueError(problem) from error
        if not (combined - expected).norm() <= 0.01 * expected.norm():
            raise ValueError(problem)


class _ReflectionByFlips(TorchFunctionMode):
    """CUDA has no deterministic backward pass for torch's own reflection. Training a first layer never needs one."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is not nn.functional.pad or (kwargs or {}).get("mode") != "reflect":
            return func(*args, **(kwargs or {}))
        x, widths = args
        for axis, before, after in zip(range(-1, -x.ndim, -1), widths[::2], widths[1::2], strict=False):
            first, last = x.narrow(axis, 1, before), x.narrow(axis, -1 - after, after)
            x = torch.cat([first.flip(axis), x, last.flip(axis)], axis)
        return x


def _check_layer(layer: Any, kinds: tuple[type, ...]) -> None:
    name = type(layer).__name__
    if not isinstance(layer, kinds):
        raise TypeError(f"Expected one of {', '.join(kind.__name__.lstrip('_') for kind in kinds)}; got a {name}.")
    checked: Any = layer
    if "weight" not in checked._parameters:
        raise ValueError(f"The weight of this {name} is computed from other tensors. Remove the parametrisation.")
    if nn.parameter.is_lazy(checked.weight):
        raise ValueError(f"This {name} has no weights yet. Run one forward pass on it first.")
    if isinstance(checked, _BatchNorm) and checked.running_var is None:
        raise ValueError(f"This {name} keeps no running statistics, so it is no fixed map. Set track_running_stats.")


def _checked_shape(layer: Any, input_shape: Sequence[int] | None) -> tuple[int, ...]:
    shape = () if input_shape is None else tuple(check_count("Each size in input_shape", n) for n in input_shape)
    if isinstance(layer, nn.Linear):
        shape = shape or (layer.in_features,)
        fits, wanted = shape[-1] == layer.in_features, f"(..., {layer.in_features})"
    elif isinstance(layer, _BatchNorm):
        shape = shape or (layer.num_features,)
        fits, wanted = shape[0] == layer.num_features, f"({layer.num_features}, ...)"
    else:
        fits = len(shape) == 1 + len(layer.kernel_size) and shape[0] == layer.in_channels
        wanted = f"({layer.in_channels}{', size' * len(layer.kernel_size)})"
    if not fits:
        raise ValueError(f"This {type(layer).__name__} needs input_shape={wanted}, without a batch; got {input_shape}.")
    return shape
