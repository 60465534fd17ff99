"""Running a user's step so that their logs, metrics, optimisers and attributes do not notice."""

import builtins
import inspect
import io
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lightning_robust.core.discovery.python_state import LARGEST_CONTAINER_TO_SEARCH, attributes_of, state_restored
from lightning_robust.core.frameworks import is_instance, is_lightning
from lightning_robust.core.random_state import is_generator
from lightning_robust.core.shadowing import do_nothing, shadowed
from lightning_robust.core.user_code import users_functions

MetricListener = Callable[[Any, tuple[Any, ...], dict[str, Any]], None]

_SILENCED = (
    *("log", "log_dict", "print", "manual_backward", "clip_gradients"),
    *("toggle_optimizer", "untoggle_optimizer"),
)


class Silencer:
    """Building it searches the module, and the globals of its steps, for torchmetrics and for random generators."""

    def __init__(self, module: nn.Module, steps: Collection[Callable[..., Any]]) -> None:
        self._module = module
        self.lent_attributes: dict[str, Any] = {}
        """The module has them only in these runs."""
        self._functions = set().union(*(users_functions(step, module) for step in steps))
        held = [value for part in module.modules() for value in attributes_of(part).values()]
        scopes = [getattr(inspect.unwrap(step), "__globals__", {}).values() for step in steps]
        found = {id(value): value for value in _within([*module.modules(), *held], depth=2)}
        found |= {id(value): value for scope in scopes for value in _within(scope, depth=0)}
        self.metrics = [value for value in found.values() if is_torchmetric(value)]
        self.generators = [value for value in found.values() if is_generator(value)]
        self._lightning_modules = [part for part in module.modules() if is_lightning_module(part)]

    @contextmanager
    def silenced(self, on_metric: MetricListener | None = None) -> Iterator[None]:
        """A run that listens for metrics may pass the loss, so the variables of the step's code are restored too."""
        with ExitStack() as stack:
            for name, value in self.lent_attributes.items():
                stack.enter_context(shadowed(self._module, name, value))
            stack.enter_context(state_restored(self._module, () if on_metric is None else self._functions))
            for part in self._lightning_modules:
                for name, replacement in _stand_ins(part).items():
                    stack.enter_context(shadowed(part, name, replacement))
            for metric in self.metrics:
                for name in ("forward", "update", "compute", "reset"):
                    listener = on_metric if name in ("forward", "update") else None
                    stack.enter_context(shadowed(metric, name, partial(_skip_metric, metric, listener)))
            yield


@contextmanager
def files_left_alone(applies: Callable[[], bool]) -> Iterator[None]:
    """What this thread writes while `applies()` is dropped, since a step may save its predictions."""
    thread, real_open, real_save = threading.get_ident(), builtins.open, torch.save

    def is_dropped() -> bool:
        return threading.get_ident() == thread and applies()

    def open_(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, str | os.PathLike) and set(mode) & set("wax") and is_dropped():
            file, mode = os.devnull, mode.replace("x", "w")
        return real_open(file, mode, *args, **kwargs)

    def save(*args: Any, **kwargs: Any) -> None:
        if not is_dropped():
            real_save(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(shadowed(torch, "save", save))
        for owner in (builtins, io, getattr(Path, "_accessor", io)):  # in Python 3.10, Path holds its own `open`
            stack.enter_context(shadowed(owner, "open", open_))
        yield


def is_lightning_module(value: object) -> bool:
    return is_lightning(value, "core", "LightningModule")


def is_torchmetric(value: object) -> bool:
    return is_instance(value, "torchmetrics", "Metric", "MetricCollection")


class StandIn:
    """Answers for `original`, but for the attributes that it is given."""

    def __init__(self, original: object, **attributes: Any) -> None:
        vars(self).update(attributes, _original=original)

    def __getattr__(self, name: str) -> Any:
        if self._original is None:
            raise AttributeError(f"There is no Trainer here, so self.trainer has no {name!r}")
        return getattr(self._original, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return StandIn if self._original is None else type(self._original)


class _Sink:
    """Takes any call of any attribute."""

    def __getattr__(self, name: str) -> "_Sink":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_Sink":
        return self


def _stand_ins(module: Any) -> dict[str, Any]:
    replacements: dict[str, Any] = dict.fromkeys(_SILENCED, do_nothing)
    for name in ("optimizers", "lr_schedulers"):
        replacements[name] = partial(_idle_result_of, getattr(module, name))
    replacements["all_gather"] = lambda data, *_, **__: tree_map_only(Tensor, lambda tensor: tensor[None], data)
    if (trainer := module._trainer) is not None:
        loggers = [_Sink() for _ in trainer.loggers]
        replacements["_trainer"] = StandIn(trainer, logger=next(iter(loggers), None), loggers=loggers)
    return replacements


def _idle_result_of(getter: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    def idle(original: Any) -> StandIn:
        return StandIn(original, zero_grad=do_nothing, step=_run_closure)

    found = getter(*args, **kwargs)
    return list(map(idle, found)) if isinstance(found, list) else found and idle(found)


def _run_closure(closure: Any = None, *_: Any, **__: Any) -> Any:
    return closure() if callable(closure) else None


def _skip_metric(metric: Any, listener: MetricListener | None, /, *args: Any, **kwargs: Any) -> Any:
    if listener is not None:
        listener(metric, args, kwargs)
    return {name: torch.zeros(()) for name in metric.keys()} if hasattr(metric, "keys") else torch.zeros(())  # noqa: SIM118


def _within(values: Iterable[Any], depth: int) -> Iterator[Any]:
    for value in values:
        yield value
        if is_torchmetric(value):
            yield from value.modules()
        elif depth and not isinstance(value, nn.Module | Tensor | type | ModuleType):
            held = list(value.values()) if isinstance(value, Mapping) else value
            held = held if isinstance(value, Mapping | list | tuple) else attributes_of(value).values()
            if len(held) <= LARGEST_CONTAINER_TO_SEARCH:
                yield from _within(held, depth - 1)
