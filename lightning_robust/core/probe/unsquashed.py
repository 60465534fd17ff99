"""The scores that a model would give without the saturating steps after its last weights.

They are no longer the model's function, so they may steer a further attack, and never replace one.
"""

from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from lightning_robust.core.torch_calls import COPIES, Function, argument, is_in_place, name_of, tensors_in

SQUASHES = frozenset({"hardsigmoid", "one_hot", "sigmoid", "softmax", "softsign", "special_expit", "tanh"})
_LEFT_OUT = COPIES | {"clamp", "clamp_min", "clip", "log"}


class Unsquashed(TorchFunctionMode):
    """Repeats the calls of one forward pass that follow a squash, on that squash's input."""

    def __init__(self) -> None:
        super().__init__()
        self._scores: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._choices: WeakIdKeyDictionary = WeakIdKeyDictionary()  # the logits behind an argmax

    def behind(self, output: Tensor, _kind: object) -> Tensor | None:
        scores = self._scores.get(output)
        return scores if scores is not None and scores.shape == output.shape else None

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name, scores = kwargs or {}, name_of(func), None
        with suppress(Exception):  # as where a call needs the integers that it got
            scores = self._scores_after(func, name, args, kwargs)
        result = func(*args, **kwargs)
        if name in ("argmax", "max") and isinstance(dim := argument(args, kwargs, 1, "dim"), int):
            self._choices[result if name == "argmax" else result[1]] = argument(args, kwargs, 0, "input"), dim
        if isinstance(result, Tensor) and isinstance(scores, Tensor) and scores.is_floating_point():
            self._scores[result] = scores
        return result

    def _scores_after(self, func: Function, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        first = argument(args, kwargs, 0, "input")
        if name == "one_hot":
            logits, dim = self._choices[first]
            return self._scores.get(logits, logits).movedim(dim, -1).log_softmax(dim=-1)
        if name == "softmax":
            return self._scores.get(first, first).log_softmax(argument(args, kwargs, 1, "dim", -1))
        if name in SQUASHES:
            return self._scores.get(first, first).clone()
        tensors = list(tensors_in((args, kwargs)))
        if not any(t in self._scores for t in tensors) or any(isinstance(t, nn.Parameter) for t in tensors):
            return None
        if name in _LEFT_OUT:
            return self._scores.get(first)
        args, kwargs = tree_map_only(Tensor, lambda tensor: self._scores.get(tensor, tensor), (args, kwargs))
        return func(args[0].clone(), *args[1:], **kwargs) if is_in_place(func) else func(*args, **kwargs)
