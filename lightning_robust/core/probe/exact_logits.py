"""The logits behind a softmax or a sigmoid, whose own outputs round to 0 and 1 and then have no gradient."""

import math
from collections.abc import Callable, Set
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from lightning_robust.core.logits import find_logits
from lightning_robust.core.probe.output_kind import OutputKind
from lightning_robust.core.threat.space import at_least_float32
from lightning_robust.core.torch_calls import COPIES, RESHAPES, Function, argument, is_in_place, name_of, tensors_in

_Lazy = Callable[[], Tensor]

_SIGMOIDS = frozenset({"sigmoid", "special_expit"})
_SOURCES = _SIGMOIDS | {"exp", "softmax"}
_REARRANGEMENTS = RESHAPES | {"T", "expand", "getitem", "narrow", "permute", "select", "slice", "t", "transpose"}
_REARRANGEMENTS |= {"flip", "gather", "index_select"}
_COMBINATIONS: dict[str, Function] = {
    **dict.fromkeys(("add", "iadd", "radd"), torch.logaddexp),
    **dict.fromkeys(("imul", "mul", "rmul"), torch.add),
    **dict.fromkeys(("div", "itruediv", "truediv"), torch.sub),
}
# A number this small, added or used as a floor, is there only to keep a logarithm finite.
_LARGEST_GUARD = 1e-4


class _Logs(NamedTuple):
    """Of a tensor `p`, computed only if the output needs them."""

    of_value: _Lazy
    of_complement: _Lazy | None = None

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "_Logs":
        value, complement = self
        return _Logs(lambda: change(value()), complement and (lambda: change(complement())))


@torch.no_grad()
def may_saturate(model: Callable[[Tensor], Any], x: Tensor, kind: OutputKind, called: Set[str]) -> bool:
    """Whether a model that makes these torch calls returns probabilities, or their logarithm, that can be undone."""
    takes_logarithm = "log" in called and not called.isdisjoint(_SIGMOIDS | {"softmax"})
    if called.isdisjoint(_SOURCES) or (kind is OutputKind.LOGITS and not takes_logarithm):
        return False
    with ExactLogits() as logarithms:
        output = find_logits(model(x.clone()))
    return logarithms.behind(output, kind) is not None


class ExactLogits(TorchFunctionMode):
    """Follows the logarithms of probabilities through one forward pass, which it does not change."""

    def __init__(self) -> None:
        super().__init__()
        self._logs: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._exact: WeakIdKeyDictionary = WeakIdKeyDictionary()  # for what is computed from a logarithm of them

    def behind(self, output: Tensor, kind: OutputKind) -> Tensor | None:
        """`kind.to_logits(output)` without the saturation, if the calls that made `output` show it."""
        if kind is OutputKind.LOGITS:
            return self._exact.get(output)
        if (logs := self._logs.get(output)) is None:
            return None
        if kind is OutputKind.DISTRIBUTIONS:
            return logs.of_value()
        if logs.of_complement is not None:
            return logs.of_value() - logs.of_complement()
        return logs.of_value() - OutputKind.DISTRIBUTIONS.to_logits(1 - at_least_float32(output))

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if not args and "input" in kwargs:
            args, kwargs = (kwargs["input"],), {key: value for key, value in kwargs.items() if key != "input"}
        tensors = list(tensors_in((args, kwargs))) if self._logs or self._exact else []
        is_followed = name in _SOURCES or any(tensor in self._logs for tensor in tensors)
        if not (is_followed or any(tensor in self._exact for tensor in tensors)) or not args:
            return func(*args, **kwargs)
        before = (self._copy_of(args[0]), *args[1:]) if is_in_place(func) else args
        result = func(*args, **kwargs)
        if isinstance(made := args[0] if is_in_place(func) else result, Tensor) and made.is_floating_point():
            logs = self._logs_after(func, name, before, kwargs) if is_followed else None
            exact = self._exact_after(func, name, before, kwargs)
            for records, found in ((self._logs, logs), (self._exact, exact)):
                if found is None:
                    records.pop(made, None)
                else:
                    records[made] = found
        return result

    def _copy_of(self, tensor: Tensor) -> Tensor:
        copy = tensor.clone()
        for records in (self._logs, self._exact):
            if tensor in records:
                records[copy] = records[tensor]
        return copy

    def _exact_after(self, func: Function, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        if name == "log" and args[0] in self._logs:
            return self._logs[args[0]].of_value()
        if not any(tensor in self._exact for tensor in tensors_in((args, kwargs))):
            return None
        args, kwargs = tree_map_only(Tensor, lambda tensor: self._exact.get(tensor, tensor), (args, kwargs))
        with suppress(RuntimeError):  # as where the model mixes them with weights of a narrower type
            return func(args[0].clone(), *args[1:], **kwargs) if is_in_place(func) else func(*args, **kwargs)
        return None

    def _logs_after(self, func: Function, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Logs | None:
        first = args[0]
        if name in _SOURCES:
            return _logs_of_source(name, self._exact.get(first, first), argument(args, kwargs, 1, "dim"))
        if name in ("cat", "stack"):
            return self._joined(lambda parts: func(parts, *args[1:], **kwargs), first)
        if name in _COMBINATIONS and len(args) == 2 and not kwargs:
            return self._combined(_COMBINATIONS[name], *args)
        if name == "sub" and _is_one(first):
            name, args = "rsub", args[::-1]
        if not isinstance(args[0], Tensor) or (logs := self._logs.get(args[0])) is None:
            return None
        if name == "rsub" and _is_one(args[1]) and logs.of_complement is not None:
            return _Logs(logs.of_complement, logs.of_value)
        if _keeps_values(name, args, kwargs):
            return logs
        if name in _REARRANGEMENTS and not is_in_place(func):
            return logs.mapped(lambda log: func(log, *args[1:], **kwargs))
        if name in ("mean", "sum") and (dim := argument(args, kwargs, 1, "dim", kwargs.get("axis"))) is not None:
            summed = logs.mapped(partial(_reduced, name, dim, argument(args, kwargs, 2, "keepdim", False)))
            return summed if name == "mean" else _Logs(summed.of_value)
        return None

    def _joined(self, join: Callable[[list[Tensor]], Tensor], parts: Any) -> _Logs | None:
        if not all(part in self._logs for part in parts):
            return None
        values, complements = zip(*(self._logs[part] for part in parts), strict=True)

        def lazily(logs: tuple[_Lazy, ...]) -> _Lazy:
            return lambda: join([log() for log in logs])

        return _Logs(lazily(values), lazily(complements) if all(complements) else None)

    def _combined(self, combine: Function, first: Tensor, second: Any) -> _Logs | None:
        if combine is torch.logaddexp and _is_guard(second):
            return self._logs.get(first)

        def log_of(operand: Any) -> _Lazy:
            if isinstance(operand, Tensor) and operand in self._logs:
                return self._logs[operand].of_value
            constant = operand if isinstance(operand, Tensor) else torch.as_tensor(operand, device="cpu")
            return lambda: at_least_float32(constant).log()

        left, right = log_of(first), log_of(second)
        return _Logs(lambda: combine(left(), right()))


def _logs_of_source(name: str, logits: Tensor, dim: Any) -> _Logs:
    given = _Logs(lambda: at_least_float32(logits))
    if name == "exp":
        return given
    if name in _SIGMOIDS:
        return _Logs(lambda: logsigmoid(given.of_value()), lambda: logsigmoid(-given.of_value()))
    dim = dim if isinstance(dim, int) else -1
    return _Logs(lambda: given.of_value().log_softmax(dim), lambda: _log_of_the_others(given.of_value(), dim))


def _log_of_the_others(logits: Tensor, dim: int) -> Tensor:
    """`log(1 - softmax)`. Only the largest probability can round to 1."""
    logs = logits.log_softmax(dim)
    is_top = torch.zeros_like(logs, dtype=torch.bool).scatter_(dim, logs.argmax(dim, keepdim=True), True)
    rest = logs.masked_fill(is_top, -math.inf)
    return torch.where(is_top, rest.logsumexp(dim, keepdim=True), torch.log1p(-rest.exp()))


def _reduced(name: str, dim: Any, keepdim: bool, logs: Tensor) -> Tensor:
    total = logs.logsumexp(dim, keepdim)
    return total - math.log(logs.numel() / total.numel()) if name == "mean" else total


def _keeps_values(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name not in ("clamp", "clamp_min", "clip"):
        return name in COPIES or name == "nan_to_num" or (name == "dropout" and not kwargs.get("training", True))
    least, most = argument(args, kwargs, 1, "min"), argument(args, kwargs, 2, "max")
    return (least is None or _is_guard(least)) and (
        most is None or (isinstance(most, int | float) and _is_guard(1 - most))
    )


def _is_guard(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value <= _LARGEST_GUARD


def _is_one(value: Any) -> bool:
    return isinstance(value, int | float) and value == 1
