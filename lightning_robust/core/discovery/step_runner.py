"""One silent run of a user's step, and the places in it at which a run can end."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torch.overrides import TorchFunctionMode

from lightning_robust.core.discovery.model import has_parameters
from lightning_robust.core.discovery.module_calls import around_calls
from lightning_robust.core.discovery.silence import MetricListener, Silencer
from lightning_robust.core.shadowing import shadowed
from lightning_robust.core.sharding import is_shard_unit
from lightning_robust.core.torch_calls import Function, is_in_place, tensors_in

Step = Callable[..., Any]
Line = tuple[CodeType, int]

_GO_BETWEENS = frozenset(
    {"torch._jit_internal", "torch._tensor", "torch.autograd.grad_mode", "torch.functional", "torch.nn.functional"}
    | {"torch.overrides", "torch.utils._contextlib", "torch.utils._device", __name__, f"{__package__}.watch.survey"}
)


class Site(NamedTuple):
    """A module, or a torch function as one line of code calls it."""

    callee: nn.Module | Function
    line: Line | None = None


class Point(NamedTuple):
    """A tensor of a run: the `item`-th result of call number `ordinal` at a site. With no item, the whole result."""

    site: Site
    ordinal: int
    item: int | None


class CannotFollowError(ValueError):
    """Its first argument says what the step does, as in "draws random numbers"."""


class _Stop(BaseException):
    """Not an Exception, so that user code lets it through."""


class StepRun(TorchFunctionMode):
    """Sees the torch calls of one run, and can end it."""

    def __init__(self) -> None:
        super().__init__()
        self._calls_at: Counter[Site] = Counter()
        self.is_over = False
        self._open_shard_units = 0
        self.losses: list[Any] = []
        """What the step gave to its backward passes, or else what it returned."""

    def note_backward(self, loss: Any, *_: Any, **__: Any) -> None:
        self.losses.append(loss)

    def count_call(self, site: Site) -> int:
        self._calls_at[site] += 1
        return self._calls_at[site] - 1

    def stop(self) -> None:
        """Under FSDP2 the run goes on to the end of the sharded module, which could not go backward otherwise."""
        self.is_over = True
        if not self._open_shard_units:
            raise _Stop

    def enter_shard_unit(self, *_: Any) -> None:
        self._open_shard_units += 1

    def leave_shard_unit(self, *_: Any) -> None:
        self._open_shard_units -= 1
        if self.is_over:
            self.stop()


class StepRunner:
    """Calls a step as Lightning does. Build it outside the guard.

    With `as_in_training`, the step's own code and its augmentation layers find the modes that they have now, even
    inside the guard. Networks, and all that `forward` runs, stay in the guard's mode.
    """

    def __init__(self, module: nn.Module, kind: str, step: Step, silencer: Silencer, as_in_training: bool) -> None:
        self.module, self.kind, self.step, self.silencer = module, kind, step, silencer
        self._signature = inspect.signature(step)
        self._shard_units = [part for part in module.modules() if is_shard_unit(part)]
        layers = [part for child in module.children() if not has_parameters(child) for part in child.modules()]
        layers = [part for part in layers if not isinstance(part, _DropoutNd | _NormBase)]
        self._in_training = [part for part in (module, *layers) if as_in_training and part.training]

    @property
    def name(self) -> str:
        return f"{type(self.module).__name__}.{self.kind}"

    def run(self, run: StepRun, batch: Any, indices: tuple[int, ...], on_metric: MetricListener | None = None) -> None:
        """`indices` are `batch_idx`, and `dataloader_idx` if there are several loaders."""
        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self.silencer.silenced(on_metric))
            stack.enter_context(shadowed(self.module, "manual_backward", run.note_backward))
            stack.enter_context(self._training_modes())
            for unit in self._shard_units:
                stack.enter_context(around_calls(unit, run.enter_shard_unit, run.leave_shard_unit))
            with suppress(_Stop), run:
                returned = _call(self.step, batch, *self._accepted(indices))
                run.losses = run.losses or ([] if returned is None else [returned])

    def _accepted(self, indices: tuple[int, ...]) -> tuple[int, ...]:
        for candidate in (indices, (*indices, 0), indices[:1]):
            with suppress(TypeError):
                self._signature.bind("batch", *candidate)
                return candidate
        return ()

    @contextmanager
    def _training_modes(self) -> Iterator[None]:
        changed = [part for part in self._in_training if not part.training]

        def set_modes(training: bool) -> None:
            for part in changed:
                part.training = training

        set_modes(True)
        try:
            with around_calls(self.module, lambda *_: set_modes(False), lambda *_: set_modes(True)):
                yield
        finally:
            set_modes(False)


def _call(step: Step, *args: Any) -> Any:
    return step(*args)


def caller_frame(handler: FrameType) -> FrameType:
    """Of the code that called a torch function, from the frame of a mode's `__torch_function__`."""
    frame = handler.f_back or handler
    while frame.f_back and frame.f_globals.get("__name__") in _GO_BETWEENS and frame.f_code is not _call.__code__:
        frame = frame.f_back
    return frame


def frames_of_step() -> Iterator[FrameType]:
    """From the caller's up to the step's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _call.__code__:
        yield frame
        frame = frame.f_back


def site_of(func: Function) -> Site:
    """Call it from `__torch_function__` itself."""
    frame = caller_frame(sys._getframe(1))
    return Site(func, (frame.f_code, frame.f_lineno))


def results_of(func: Function, args: tuple[Any, ...], result: Any) -> list[Tensor]:
    """What a call made or changed."""
    if is_in_place(func) and args and isinstance(args[0], Tensor):
        return [args[0]] if args[0]._base is None else [args[0], args[0]._base]
    return list(tensors_in(result))
