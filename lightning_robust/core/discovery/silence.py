"""Running a user's step so that their logs, metrics, optimisers and attributes do not notice."""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lightning_robust._shadowing import shadowed
from lightning_robust._sharding import class_names
from lightning_robust.core.random_state import is_generator

MetricListener = Callable[[Any, tuple[Any, ...], dict[str, Any]], None]

_SILENCED = (
    *("log", "log_dict", "print", "manual_backward", "clip_gradients"),
    *("toggle_optimizer", "untoggle_optimizer"),
)
_MODULE_INTERNALS = frozenset({*vars(nn.Module()), "_trainer", "_fabric"})
_LARGEST_CONTAINER_TO_SEARCH = 64


class Silencer:
    """Building it searches the module, and the globals of its steps, for torchmetrics and for random generators."""

    def __init__(self, module: nn.Module, steps: Iterable[Callable[..., Any]]) -> None:
        self._module = module
        held = [value for part in module.modules() for value in _attributes(part).values()]
        scopes = [getattr(inspect.unwrap(step), "__globals__", {}).values() for step in steps]
        found = {id(value): value for value in _within([*module.modules(), *held], depth=2)}
        found |= {id(value): value for scope in scopes for value in _within(scope, depth=0)}
        self.metrics = [value for value in found.values() if is_torchmetric(value)]
        self.generators = [value for value in found.values() if is_generator(value)]
        self._lightning_modules = [part for part in module.modules() if is_lightning_module(part)]

    @contextmanager
    def silenced(self, on_metric: MetricListener | None = None) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(_attributes_restored(self._module))
            for part in self._lightning_modules:
                for name, replacement in _stand_ins(part).items():
                    stack.enter_context(shadowed(part, name, replacement))
            for metric in self.metrics:
                for name in ("forward", "update", "compute", "reset"):
                    listener = on_metric if name in ("forward", "update") else None
                    stack.enter_context(shadowed(metric, name, partial(_skip_metric, metric, listener)))
            yield


def is_lightning_module(value: object) -> bool:
    return "LightningModule" in class_names(value)


def is_torchmetric(value: object) -> bool:
    return isinstance(value, nn.Module) and bool(class_names(value) & {"Metric", "MetricCollection"})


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
    replacements: dict[str, Any] = dict.fromkeys(_SILENCED, _do_nothing)
    for name in ("optimizers", "lr_schedulers"):
        replacements[name] = partial(_idle_result_of, getattr(module, name))
    replacements["all_gather"] = lambda data, *_, **__: tree_map_only(Tensor, lambda tensor: tensor[None], data)
    if (trainer := module._trainer) is not None:
        loggers = [_Sink() for _ in trainer.loggers]
        replacements["_trainer"] = StandIn(trainer, logger=next(iter(loggers), None), loggers=loggers)
    return replacements


def _idle_result_of(getter: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    def idle(original: Any) -> StandIn:
        return StandIn(original, zero_grad=_do_nothing, step=_run_closure)

    found = getter(*args, **kwargs)
    return list(map(idle, found)) if isinstance(found, list) else found and idle(found)


def _run_closure(closure: Any = None, *_: Any, **__: Any) -> Any:
    return closure() if callable(closure) else None


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


def _skip_metric(metric: Any, listener: MetricListener | None, /, *args: Any, **kwargs: Any) -> Any:
    if listener is not None:
        listener(metric, args, kwargs)
    return {name: torch.zeros(()) for name in metric.keys()} if hasattr(metric, "keys") else torch.zeros(())  # noqa: SIM118


def _attributes(owner: object) -> dict[str, Any]:
    return {name: value for name, value in getattr(owner, "__dict__", {}).items() if name not in _MODULE_INTERNALS}


def _within(values: Iterable[Any], depth: int) -> Iterator[Any]:
    for value in values:
        yield value
        if is_torchmetric(value):
            yield from value.modules()
        elif depth and not isinstance(value, nn.Module | Tensor | type | ModuleType):
            held = value.values() if isinstance(value, Mapping) else value
            held = held if isinstance(value, Mapping | list | tuple) else _attributes(value).values()
            if len(held) <= _LARGEST_CONTAINER_TO_SEARCH:
                yield from _within(held, depth - 1)


@contextmanager
def _attributes_restored(module: nn.Module) -> Iterator[None]:
    """Inside, the module's counters and lists are copies, and what the step adds to it is dropped afterwards."""
    originals = _attributes(module)
    vars(module).update({name: _disposable(value) for name, value in originals.items()})
    try:
        yield
    finally:
        for name in _attributes(module).keys() - originals.keys():
            del vars(module)[name]
        vars(module).update(originals)


def _disposable(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone() if value.ndim <= 2 and value.numel() <= 2**20 else value
    if isinstance(value, dict):
        twin = copy.copy(value)
        for key, entry in value.items() if len(value) <= _LARGEST_CONTAINER_TO_SEARCH else ():
            twin[key] = _disposable(entry)
        return twin
    return copy.copy(value) if isinstance(value, list | set | deque) or "ndarray" in class_names(value) else value
