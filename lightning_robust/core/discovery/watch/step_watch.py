"""Watching one silent run of a step, for as long as it takes to see its scores meet its labels."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_robust.core.discovery.batch_items import items_of
from lightning_robust.core.discovery.batch_reader import Path
from lightning_robust.core.discovery.model import has_parameters
from lightning_robust.core.discovery.module_calls import Arguments, around_calls
from lightning_robust.core.discovery.python_state import WeightMemory
from lightning_robust.core.discovery.silence import files_left_alone, is_torchmetric
from lightning_robust.core.discovery.step_runner import (
    CannotFollowError,
    Point,
    Site,
    StepRun,
    StepRunner,
    caller_frame,
    frames_of_step,
    results_of,
    site_of,
)
from lightning_robust.core.discovery.watch.clues import Clues
from lightning_robust.core.discovery.watch.dataflow import INPUT, Dataflow, Origin, Scores
from lightning_robust.core.discovery.watch.mixed_labels import MixedLosses
from lightning_robust.core.discovery.watch.score_uses import Use, use_in_call, use_in_metric
from lightning_robust.core.random_state import RandomState
from lightning_robust.core.sharding import is_shard_unit
from lightning_robust.core.torch_calls import Function, is_in_place, is_metadata, name_of, reads_values, tensors_in
from lightning_robust.core.user_code import has_branched


@dataclass(eq=False)
class ModuleCall:
    """A call that the step itself makes, or one of the module that `model=` names."""

    module: nn.Module
    is_network: bool
    arguments: Arguments
    takes_inputs_alone: bool
    """Whether it got the batch's inputs, unchanged, and nothing else."""
    output: Any
    items: list[Scores]
    """The floats in its output that depend on the inputs. What is made from one has its point among its sources."""


class Sites(NamedTuple):
    """Calls in the step's own code that a replay may have to leave out, or to guard against later changes."""

    weight_changes: set[Site]
    no_grads: set[Site]
    detaches: set[Site]
    changes_in_place: set[Site]
    on_inputs: set[Site]


class Watch(StepRun):
    """Attributes are what the run showed. `is_enough` is asked after each use of scores whether to end it there."""

    def __init__(self, runner: StepRunner, named: nn.Module | None, size: int, is_enough: Callable[["Watch"], bool]):
        super().__init__()
        self.size, self.flow = size, Dataflow(size)
        self.uses: list[Use] = []
        self.uses_seen = 0
        self.calls: list[ModuleCall] = []
        self.named_call: ModuleCall | None = None
        self.modules_run: set[nn.Module] = set()
        self.clues = Clues(self.flow, size)
        self.sites = Sites(set(), set(), set(), set(), set())
        self.step_draws = self.network_draws = self.ran_a_network = self.has_branched = False
        self.error: Exception | None = None
        self._runner, self._named, self._is_enough = runner, named, is_enough
        self._open_calls: list[tuple[bool, bool]] = []
        self._is_busy, self._mixed = False, MixedLosses()
        self._weights = WeightMemory(runner.module)
        self._item_shapes: dict[Path, torch.Size] = {}

    def run_step(self, batch: Any, input_path: Path, indices: tuple[int, ...], has_graph: bool = False) -> None:
        """The step gets `batch` itself, and may change it."""
        no_files = files_left_alone(lambda: bool(self.calls) and not self._in_network)
        with self._watching(batch, input_path), no_files, torch.set_grad_enabled(has_graph):
            try:
                self._runner.run(self, batch, indices, self._note_metric)
            except CannotFollowError:
                raise
            except Exception as error:  # late in the step it may stem from what is silenced, and does no harm
                self.error = error
        self.uses_seen, self.uses = len(self.uses), self._mixed.merged(self.uses)

    def shapes_of(self, origin: Origin) -> list[torch.Size]:
        """Those of the batch's items that a tensor was made from."""
        return [self._item_shapes[path] for path in origin.items]

    @contextmanager
    def _watching(self, batch: Any, input_path: Path) -> Iterator[None]:
        self._input_path, items = input_path, items_of(batch, self.size)
        self._inputs = items[input_path]
        for path, item in items.items():
            if isinstance(item, Tensor):
                self.flow[item] = Origin(frozenset({INPUT if path == input_path else path}), path)
                self._item_shapes[path] = item.shape
        self._random_state = self._snapshot()
        with ExitStack() as stack:
            for module in _callable_parts(self._runner.module):
                stack.enter_context(around_calls(module, self._enter, self._leave))
            yield

    @property
    def _in_network(self) -> bool:
        return any(is_network for is_network, _ in self._open_calls)

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if self._is_busy or self.is_over or (is_metadata(func) and name not in ("data", "T", "mT")):
            return func(*args, **kwargs)
        site = site_of(func)
        point = Point(site, self.count_call(site), None)
        if not self._in_network and self._is_left_out(site, name, args):
            return args[0]
        if reads_values(func):
            self.flow.read_in_python |= self.flow[args[0]].items
        frame = caller_frame(sys._getframe())
        in_torchmetrics = frame.f_globals.get("__name__", "").startswith("torchmetrics.")
        use = (
            self._use_in_torchmetrics(frame)
            if in_torchmetrics
            else use_in_call(self.flow, name, args, kwargs, self._in_network)
        )
        if use is not None:
            self._note_use(use, may_stop=not self._mixed.takes(use))
        result = self._compute(func, args, kwargs, None if in_torchmetrics else use)
        if self._mixed.is_complete(result) and self._is_enough(self):
            self.stop()
        results = results_of(func, args, result)
        if not self._in_network and results:
            self._note_arguments(site, args, kwargs)
        self.flow.note_call(name, args, kwargs, results, point, self._in_network)
        if not self._in_network:
            self.clues.note_results(results)
            self.clues.note_loss(name, args, result, use)
        return result

    def _compute(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any], use: Use | None) -> Any:
        return self._mixed.compute(func, args, kwargs, use if use is not None and self._mixed.takes(use) else None)

    def _is_left_out(self, site: Site, name: str, args: tuple[Any, ...]) -> bool:
        if name in ("backward", "grad") and not is_metadata(site.callee):
            if name == "grad" and not self.uses:
                raise CannotFollowError("takes gradients itself before it reaches its loss")
            if name == "grad":
                self.stop()
            return True
        if name == "set_grad_enabled":
            self.sites.no_grads.add(site)
        if name in ("detach", "data") and self.flow.is_from_input(args[0]):
            self.sites.detaches.add(site)
        if is_in_place(site.callee) and any(map(self._weights.holds, tensors_in(args[:1]))):
            self.sites.weight_changes.add(site)  # such as the update of an averaged copy
            return True
        return False

    def _note_arguments(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for tensor in filter(self.flow.is_from_input, tensors_in((args, kwargs))):
            self.sites.on_inputs.add(site)
            if is_in_place(site.callee):
                self.sites.changes_in_place.add(site)
            self.clues.note_argument(tensor)

    def _note_use(self, use: Use, may_stop: bool = True) -> None:
        self._note_draws()
        if not self.uses:
            self.has_branched = has_branched(frames_of_step(), self._runner.module)
        # The step may go on to change them in place.
        self.uses.append(
            replace(use, scores=replace(use.scores, value=use.scores.value.clone()), labels=use.labels.clone())
        )
        if may_stop and self._is_enough(self):
            self.stop()

    def _note_metric(self, metric: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        metric = (
            next(iter(metric.values()), metric) if hasattr(metric, "values") and hasattr(metric, "keys") else metric
        )
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        outputs = next(filter(self.flow.is_from_input, tensors), None)
        labels = next((tensor for tensor in tensors if not self.flow.is_from_input(tensor)), None)
        with self._busy():
            if use := use_in_metric(self.flow, type(metric).__module__, outputs, labels, vars(metric)):
                self._note_use(use)
            else:
                self.clues.note_unexplained(outputs, labels)

    def _use_in_torchmetrics(self, frame: FrameType) -> Use | None:
        """Its functions show their arguments only in their frames. The outermost has the user's own."""
        while frame.f_back and frame.f_back.f_globals.get("__name__", "").startswith("torchmetrics."):
            frame = frame.f_back
        names = frame.f_locals
        if is_torchmetric(names.get("self")):
            raise CannotFollowError("updates a metric that is no attribute of the module, and would count twice")
        use = use_in_metric(self.flow, frame.f_globals["__name__"], names.get("preds"), names.get("target"), names)
        return None if use and self.uses and self.uses[-1].scores.point == use.scores.point else use

    def _enter(self, module: nn.Module, arguments: Arguments) -> None:
        args, kwargs = arguments
        is_network = not self._in_network and (
            module is self._runner.module or has_parameters(module) or isinstance(module, torch.jit.ScriptModule)
        )
        is_alone = len(args) == 1 and not kwargs and args[0] is self._inputs
        if is_network:
            self._note_draws()
        self.ran_a_network |= is_network
        self.modules_run.add(module)
        self._open_calls.append((is_network, is_alone and self.flow[self._inputs].point == self._input_path))

    def _leave(self, module: nn.Module, arguments: Arguments, output: Any) -> None:
        (is_network, is_alone), ordinal = self._open_calls[-1], self.count_call(Site(module))
        if is_network:
            self._note_draws()
        self._open_calls.pop()
        sources = self.flow.sources_of(arguments)
        is_named = module is self._named and self.named_call is None and INPUT in sources
        is_listed, items = is_named or not self._open_calls, []
        with self._busy():
            for item, tensor in enumerate(tensors_in(output)):
                origin, point = self.flow[tensor], Point(Site(module), ordinal, item)
                if INPUT not in origin.sources and not origin.items:  # made out of sight, as by TorchScript or numpy
                    origin = Origin(sources)
                if INPUT in origin.sources:
                    if is_shard_unit(module):  # its backward pass has to start from its own outputs
                        origin = replace(origin, behind=None, link=None)
                    marks = {point} if is_listed else set()
                    origin = replace(origin, point=point, sources=origin.sources | marks, is_picked=False)
                    items += [Scores(point, tensor, origin)] if tensor.is_floating_point() and tensor.ndim else []
                self.flow[tensor] = origin
        call = ModuleCall(module, is_network, arguments, is_alone, output, items)
        if is_named:
            self.named_call = call
        if not self._open_calls and INPUT in sources:
            self.calls.append(call)

    def _note_draws(self) -> None:
        with self._busy():
            if self._random_state.has_advanced():
                self.network_draws |= self._in_network
                self.step_draws |= not self._in_network
                self._random_state = self._snapshot()

    def _snapshot(self) -> RandomState:
        return RandomState({self._inputs.device}, self._runner.silencer.generators)

    @contextmanager
    def _busy(self) -> Iterator[None]:
        was_busy, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = was_busy


def _callable_parts(root: nn.Module) -> list[nn.Module]:
    sealed = (part for part in root.modules() if isinstance(part, torch.jit.ScriptModule) or is_torchmetric(part))
    hidden = {inner for part in sealed for inner in part.modules() if inner is not part or is_torchmetric(part)}
    return [part for part in root.modules() if part not in hidden]
