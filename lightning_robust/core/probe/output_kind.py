"""Telling logits from probabilities.

Numbers between 0 and 1 may well be logits. A probability is an output that could not have been negative, which shows in
the calls that made it, whether or not they kept a gradient.
"""

import enum
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_robust.core.logits import find_logits, within_zero_and_one
from lightning_robust.core.sharding import is_sharded
from lightning_robust.core.speculation import expecting, outside_speculation
from lightning_robust.core.torch_calls import COPIES, RESHAPES, Function, argument, is_metadata, name_of, tensors_in

Range = tuple[float, float]
OutputForm = Literal["classes", "maps", "labels", "values"]
"""What a task reads: `(B, K)` logits, logits for each pixel, a logit for each label, or the outputs as they are."""

_ANY: Range = (-math.inf, math.inf)
_OWN_RANGES: dict[str, Range] = {
    **dict.fromkeys(("sigmoid", "special_expit", "hardsigmoid", "softmax", "softmin", "special_ndtr"), (0.0, 1.0)),
    **dict.fromkeys(("tanh", "erf", "special_erf"), (-1.0, 1.0)),
    "exp": (0.0, math.inf),
}
_SUM_TO_ONE = ("softmax", "softmin", "exp")  # as a rule
_KEEP_RANGE = (
    COPIES
    | RESHAPES
    | {"as_tensor", "requires_grad", "dropout", "expand", "permute", "t", "T", "transpose"}
    | {"chunk", "getitem", "index_select", "narrow", "select", "slice", "split", "unbind"}
    | {"amax", "amin", "max", "mean", "median", "min"}
)
_WEIGHTED_SUMS = frozenset({"addmm", "bmm", "conv1d", "conv2d", "einsum", "linear", "matmul", "mm", "mv"})
_FAR_INPUT_FACTORS = (-100.0, 100.0)


class OutputKind(enum.Enum):
    """What a model's outputs are."""

    LOGITS = enum.auto()
    DISTRIBUTIONS = enum.auto()
    SEPARATE_PROBABILITIES = enum.auto()

    def to_logits(self, outputs: Tensor) -> Tensor:
        if self is OutputKind.LOGITS:
            return outputs
        tiny = torch.finfo(outputs.dtype).tiny
        log = outputs.clamp(min=tiny).log()
        return log if self is OutputKind.DISTRIBUTIONS else log - (1 - outputs).clamp(min=tiny).log()


class ValueRanges(TorchFunctionMode):
    """Follows, for the tensors made inside its `with` block from `x`, the range that they have for any input."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        # `None` stands for a tensor that was made out of sight, as by TorchScript or numpy.
        self._ranges: WeakIdKeyDictionary = WeakIdKeyDictionary({x: _ANY})
        self._latest_squash = ""

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) or not is_metadata(func):
            found = self._range_after(name_of(func), args, kwargs)
            for tensor in tensors_in(args[:1] if func is Tensor.__setitem__ else result):
                self._ranges[tensor] = found
        return result

    def kind_of(
        self, output: Tensor, model: Callable[[Tensor], Any], x: Tensor, form: OutputForm = "classes"
    ) -> OutputKind:
        """`output` is `model(x)`. If it was made out of sight, inputs far from the data show whether it is bounded."""
        rows = output.detach().reshape(len(x), -1)
        if form == "values" or not rows.is_floating_point():
            return OutputKind.LOGITS
        known, is_within = self._ranges.get(output), ((rows >= 0) & (rows <= 1)).all()
        is_never_negative = known is not None and known[0] >= 0
        by_class = output.detach() if form == "maps" and output.ndim > 2 else rows
        if by_class.shape[1] > 1 and form != "labels":
            tolerance = 4 * max(torch.finfo(rows.dtype).eps, 1e-6)
            sums_to_one = ((by_class.float().sum(dim=1) - 1).abs() <= tolerance).all()
            if expecting(is_never_negative and self._latest_squash in _SUM_TO_ONE, is_within & sums_to_one):
                return OutputKind.DISTRIBUTIONS
        if known:
            is_probability = is_never_negative and expecting(True, is_within)
        else:
            has_thresholds = form != "classes" or rows.shape[1] == 1
            is_probability = has_thresholds and bool(is_within) and _stays_within_zero_and_one(model, x)
        return OutputKind.SEPARATE_PROBABILITIES if is_probability else OutputKind.LOGITS

    def _range_after(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Range | None:
        if name in _OWN_RANGES:
            self._latest_squash = name
            return _OWN_RANGES[name]
        first = argument(args, kwargs, 0, "tensors" if name in ("cat", "stack") else "input")
        if name in ("tensor", "from_numpy", "setitem") or name.startswith("new") or name.endswith("_like"):
            return None
        if name in _KEEP_RANGE:
            return self._ranges.get(first) if isinstance(first, Tensor) else None
        if name in ("cat", "stack"):
            parts = [self._ranges.get(part) for part in first]
            return None if None in parts else (min(low for low, _ in parts), max(high for _, high in parts))
        low, high = (self._ranges.get(first) if isinstance(first, Tensor) else None) or _ANY
        if name in ("clamp", "clip", "hardtanh"):
            least, most = argument(args, kwargs, 1, "min"), argument(args, kwargs, 2, "max")
            is_closed = isinstance(least, int | float) and isinstance(most, int | float)
            return (least, most) if is_closed else (low, high)
        if name == "sum":
            return (0.0, math.inf) if low >= 0 else _ANY
        if name in ("neg", "reciprocal"):
            return (-high, -low) if name == "neg" else _inverse((low, high))
        if name in _ARITHMETIC and len(args) == 2 and not kwargs:
            known = [self._ranges.get(tensor) for tensor in tensors_in(args)]
            if not any(known):
                return None
            return _ANY if _ANY in known else _ARITHMETIC[name](*map(self._range_of_operand, args))
        # Any other call may keep probabilities what they are, unless it brings in free values or weights.
        floats = [tensor for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()]
        if any(isinstance(tensor, nn.Parameter) or self._ranges.get(tensor) == _ANY for tensor in floats):
            return _ANY
        # Values are read only here, since other calls may get tensors whose memory FSDP2 has freed.
        weights = (tensor for tensor in floats if name in _WEIGHTED_SUMS and self._ranges.get(tensor) is None)
        is_a_layer = self._latest_squash not in _SUM_TO_ONE  # and no mean of members
        return _ANY if any(expecting(is_a_layer, (tensor < 0).any()) for tensor in weights) else None

    def _range_of_operand(self, value: Any) -> Range:
        """Beside a bounded tensor, one that was made out of sight is a constant, such as a member's weight."""
        if not isinstance(value, Tensor):
            return value, value
        if (known := self._ranges.get(value)) or not value.numel():
            return known or _ANY
        low, high = torch.stack([value.min(), value.max()]).tolist()
        return low, high


def probe_output_kind(model: Callable[[Tensor], Any], x: Tensor) -> OutputKind:
    """Use it inside the guard."""
    with outside_speculation():
        with torch.no_grad(), ValueRanges(x) as ranges:
            output = find_logits(model(x.clone()))
        return ranges.kind_of(output, model, x)


@torch.no_grad()
def _stays_within_zero_and_one(model: Callable[[Tensor], Any], x: Tensor) -> bool:
    # Under FSDP2, passes that depend on the outputs would put the ranks out of step.
    for factor in _FAR_INPUT_FACTORS if x.is_floating_point() and not is_sharded(model) else ():
        with suppress(Exception):  # the model may refuse such inputs
            if not within_zero_and_one(find_logits(model(factor * x.detach())).nan_to_num(0.5)):
                return False
    return True


def _sum(first: Range, second: Range) -> Range:
    return first[0] + second[0], first[1] + second[1]


def _difference(first: Range, second: Range) -> Range:
    return _sum(first, (-second[1], -second[0]))


def _product(first: Range, second: Range) -> Range:
    corners = [a * b if a and b else 0.0 for a in first for b in second]
    return min(corners), max(corners)


def _inverse(values: Range) -> Range:
    low, high = values
    return (1 / high, 1 / low if low else math.inf) if low >= 0 and high > 0 else _ANY


def _quotient(first: Range, second: Range) -> Range:
    return _product(first, _inverse(second))


_ARITHMETIC: dict[str, Callable[[Range, Range], Range]] = {
    **dict.fromkeys(("add", "radd"), _sum),
    **dict.fromkeys(("mul", "rmul"), _product),
    **dict.fromkeys(("div", "truediv"), _quotient),
    "sub": _difference,
    "rsub": lambda first, second: _difference(second, first),
    "rdiv": lambda first, second: _quotient(second, first),
}
