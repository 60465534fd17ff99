"""Keeping the scores of a step's real run, so that a term of the loss need not compute them again."""

from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_robust.core.discovery.module_calls import around_calls
from lightning_robust.core.discovery.step_runner import results_of, site_of
from lightning_robust.core.discovery.watch.dataflow import Scores
from lightning_robust.core.logits import find_logits, with_batch_axis
from lightning_robust.core.torch_calls import Function, tensors_in


class ScoreTap:
    """For one batch of `size` samples. It keeps what is made at the place where a watched run had its `scores`."""

    def __init__(self, scores: Scores, size: int) -> None:
        self._scores, self._size = scores, size
        self._calls = 0
        self._kept: Tensor | None = None

    def listening(self, module: nn.Module) -> AbstractContextManager[Any]:
        """Around one run of the module's step."""
        self._calls, self._kept, callee = 0, None, self._scores.point.site.callee
        if _would_be_compiled(callee, module):  # a listener that is new in each step could use up the recompilations
            return nullcontext()
        return around_calls(callee, after=self._note_return) if isinstance(callee, nn.Module) else _CallListener(self)

    @property
    def heard_nothing(self) -> bool:
        """After a run. Then the place is in compiled code, where it does not listen."""
        return not self._calls

    def logits_behind(self, loss: Tensor) -> Tensor | None:
        """With a row for each sample of the batch, or `None` if the run made no such scores on its way to `loss`."""
        kept, self._kept = self._kept, None
        # Other scores may have no gradient, or a graph that the step has used up.
        if kept is None or kept.grad_fn is None or not _leads_to(kept.grad_fn.next_functions[0][0], loss):
            return None
        logits, order = self._scores.to_logits(with_batch_axis(kept, self._size)), self._scores.origin.rows
        if logits.shape[:1] != (self._size if order is None else len(order),):
            return None
        if order is None:
            return logits
        return logits.new_zeros(self._size, *logits.shape[1:]).index_copy(0, order.to(logits.device), logits)

    def _note_return(self, _module: nn.Module, _arguments: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            self._note(output, list(tensors_in(output)))

    def _note(self, result: Any, items: list[Tensor]) -> None:
        point = self._scores.point
        if self._calls == point.ordinal and (point.item or 0) < len(items):
            # A copy, since the step may go on to change them in place.
            self._kept = (find_logits(result) if point.item is None else items[point.item]).clone()
        self._calls += 1


class _CallListener(TorchFunctionMode):
    def __init__(self, tap: ScoreTap) -> None:
        super().__init__()
        self._tap, self._site = tap, tap._scores.point.site

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and func == self._site.callee and site_of(func) == self._site:
            self._tap._note(result, results_of(func, args, result))
        return result


def _would_be_compiled(callee: nn.Module | Function, module: nn.Module) -> bool:
    """Whether a listener for `callee` would run inside a part of the module that `torch.compile` has."""
    for part in module.modules():
        in_place = any(vars(part).get(mark) is not None for mark in ("_compiler_ctx", "_compiled_call_impl"))
        compiled = part if in_place else getattr(part, "_orig_mod", None)
        if compiled is not None and (not isinstance(callee, nn.Module) or callee in compiled.modules()):
            return True
    return False


def _leads_to(node: Any, loss: Tensor) -> bool:
    """Breadth first, since scores are near their loss."""
    queue: deque[Any] = deque([loss.grad_fn])
    seen = {None}
    while queue:
        if (current := queue.popleft()) in seen:
            continue
        if current is node:
            return True
        seen.add(current)
        queue.extend(earlier for earlier, _ in current.next_functions)
    return False
