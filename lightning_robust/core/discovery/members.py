"""Finding the members of an ensemble in a user's module."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lightning_robust.core.discovery.item_reads import ItemReads
from lightning_robust.core.discovery.model import has_forward, has_parameters, refuse_call_into_shard, submodule_at
from lightning_robust.core.discovery.module_calls import Arguments, arguments_of, around_calls
from lightning_robust.core.discovery.replay.step_model import StepModel
from lightning_robust.core.ensemble import Ensemble, output_kind_of
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.logits import class_logits, find_logits, with_batch_axis
from lightning_robust.core.probe.output_kind import OutputForm, OutputKind
from lightning_robust.core.rows import first_rows, in_passes_of_distinct_rows, own_rows, runs_whole_batch
from lightning_robust.core.torch_calls import tensors_in

# What layers that are no classifiers raise when they get the inputs.
_FAILURES_OF_LAYERS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_OVER_CLASSES = ("probabilities", "vote")


class NoEnsembleError(ValueError):
    """For callers to whom an ensemble is optional."""


def find_members(
    module: nn.Module, x: Tensor, path: str | None = None, *, as_logits: bool = False, form: OutputForm = "classes"
) -> list[nn.Module]:
    """The members at `path`; else those of the only `Ensemble`; else those of the only `ModuleList` of such networks.

    Each returned module maps a batch's inputs to scores. If the module's `forward` or step prepares the inputs before
    its members see them, gives them further ones, or takes one item of what they return, the returned modules do too.

    Args:
        module: The user's module, or a `StepModel` of it.
        x: Inputs, of which a few tell networks from lists of layers.
        path: The dotted path of an `Ensemble`, `ModuleList` or `ModuleDict`.
        as_logits: Undo a member's final softmax or sigmoid, unless it gives plain values.
        form: What the members give.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"Members can only be found in an nn.Module, got {module!r}. Pass the module itself.")
    candidates = {path: submodule_at(module, path, "members")} if path is not None else member_containers(module)
    accepted: dict[str, list[nn.Module]] = {}
    rejected = ""
    for name, container in candidates.items():
        try:
            with first_rows(x) as example:
                accepted[name] = _as_members(module, container, example, path is not None, as_logits, form)
        except _FAILURES_OF_LAYERS as error:
            rejected += f" {name!r} does not qualify: {error}"
    if len(accepted) > 1:
        raise ValueError(f"Found several ensembles, {list(accepted)}. Choose one with members=.")
    if not accepted:
        raise NoEnsembleError(
            f"Found no ensemble in {type(_scope_of(module)).__name__}. Keep its members in a "
            "lightning_robust.Ensemble or an nn.ModuleList, and if need be name that with "
            f'members="dotted.path".{rejected}'
        )
    ((name, members),) = accepted.items()
    if as_logits and form in ("labels", "values") and getattr(candidates[name], "combine", None) in _OVER_CLASSES:
        raise ValueError(
            f"The Ensemble has combine={candidates[name].combine!r}, which takes a softmax over classes, and its "
            'members give real numbers or a logit for each label. Use combine="logits", which takes their mean.'
        )
    return members


def bare_member(member: nn.Module) -> nn.Module:
    """The user's own network behind a result of `find_members`."""
    return member.member if isinstance(member, _PreparedMember) else member


def logits_in_output(member: nn.Module, output: Any) -> Tensor:
    """In what the network behind a result of `find_members` returned."""
    item = member.item if isinstance(member, _PreparedMember) else None
    return find_logits(output) if item is None else list(tensors_in(output))[item]


def _scope_of(module: nn.Module) -> nn.Module:
    return module.scope if isinstance(module, StepModel) else module


def member_containers(
    module: nn.Module, kinds: tuple[type[nn.Module], ...] = (Ensemble, nn.ModuleList)
) -> dict[str, nn.Module]:
    """By path, the outermost modules of the first of these kinds that there is."""
    for kind in kinds:
        found: dict[str, nn.Module] = {}
        for name, child in _scope_of(module).named_modules():
            nested = any(outer == "" or name.startswith(f"{outer}.") for outer in found)
            if isinstance(child, kind) and has_parameters(child) and not nested:
                found[name] = child
        if found:
            return found
    return {}


def _as_members(
    module: nn.Module, container: nn.Module, example: Tensor, named: bool, as_logits: bool, form: OutputForm
) -> list[nn.Module]:
    container = getattr(container, "_orig_mod", container)  # behind torch.compile
    if not isinstance(container, Ensemble | nn.ModuleList | nn.ModuleDict):
        raise TypeError(f"it is a {type(container).__name__}, not an Ensemble, ModuleList or ModuleDict.")
    holder = container.members if isinstance(container, Ensemble) else container
    members = list(holder.values() if isinstance(holder, nn.ModuleDict) else holder)
    if len(set(members)) < len(members):
        raise ValueError("it holds one network several times. Build each member by a call of its own.")
    for member in members:
        refuse_call_into_shard(module, member)
    with evaluation_guard(module, example) as (x,), torch.no_grad():
        caller = _caller(module, holder)
        calls, output, items = ([], None, {}) if caller is None else _watch_members(caller, members, x)
        if isinstance(caller, StepModel) and not calls:  # the step leaves them out, so their inputs are the batch's
            return _as_members(caller.users_module, container, example, named, as_logits, form)
        # A step that needs the whole batch may draw its augmentation, and have left the inputs alone by chance.
        if calls and _are_inputs_alone(calls[0][1], x) and not runs_whole_batch():
            caller = None
        first = calls[0][0] if calls and caller is not None else None
        prepared = [
            _PreparedMember(None if first is None else caller, first, member, items.get(member)) for member in members
        ]
        shapes = {_sample_shape(member(x.clone()), len(x), form) for member in prepared}
        if len(shapes) != 1:
            raise ValueError(f"its entries return different numbers of logits, {sorted(map(math.prod, shapes))}.")
        own = joint = shapes.pop()
        with suppress(TypeError, ValueError):  # forward may return something else, such as all members' logits
            joint = _sample_shape(output, len(x), form)
        # The model may reshape or upsample what its members return.
        if not named and own[0] != joint[0] and math.prod(own) != math.prod(joint):
            what = "classes" if form == "classes" else "outputs"
            raise ValueError(f"its entries return {own[0]} features, where the model has {joint[0]} {what}.")
        for member in prepared if as_logits and form != "values" else ():
            member.output_kind = output_kind_of(member, x)
    return [member if member.changes_anything else member.member for member in prepared]


def _sample_shape(output: Any, size: int, form: OutputForm) -> tuple[int, ...]:
    scores = class_logits(output, size) if form == "classes" else with_batch_axis(find_logits(output), size)
    if scores.shape[:1] != (size,):
        raise ValueError(f"its entries return the shape {tuple(scores.shape)} for {size} inputs.")
    return tuple(scores.shape[1:]) or (1,)


def _caller(module: nn.Module, holder: nn.Module) -> nn.Module | None:
    """The outermost module with a `forward` that contains the members."""
    return next((m for m in module.modules() if has_forward(m) and holder in set(m.modules())), None)


def _are_inputs_alone(arguments: Arguments, x: Tensor) -> bool:
    values = [*arguments[0], *arguments[1].values()]
    return len(values) == 1 and isinstance(values[0], Tensor) and values[0].dtype == x.dtype and values[0].equal(x)


def _watch_members(
    caller: nn.Module, members: Sequence[nn.Module], x: Tensor
) -> tuple[list[tuple[nn.Module, Arguments]], Any, dict[nn.Module, int]]:
    """The members' calls, the output of `caller`, and the item that it takes from each member that returns several."""
    calls: list[tuple[nn.Module, Arguments]] = []
    reads = ItemReads()

    def note_call(member: nn.Module, arguments: Arguments) -> None:
        calls.append((member, tree_map_only(Tensor, Tensor.clone, arguments)))

    with ExitStack() as stack:
        for member in members:
            stack.enter_context(around_calls(member, note_call, reads.note_output))
        with reads:
            output = caller(x.clone())
    inputs = [list(tensors_in(arguments)) for _, arguments in calls]
    if not all(len(others) == len(inputs[0]) and all(map(torch.equal, others, inputs[0])) for others in inputs):
        raise ValueError(
            "its entries do not all get one and the same input. If they are members, move what differs between "
            "them into each one."
        )
    return calls, output, reads.items_like(output)


class _PreparedMember(nn.Module):
    """A member, behind the part of `caller` that comes before its `first` member."""

    def __init__(self, caller: nn.Module | None, first: nn.Module | None, member: nn.Module, item: int | None) -> None:
        super().__init__()
        self.caller, self.first, self.member, self.item = caller, first, member, item
        self.output_kind = OutputKind.LOGITS

    @property
    def changes_anything(self) -> bool:
        return self.caller is not None or self.item is not None or self.output_kind is not OutputKind.LOGITS

    def forward(self, x: Tensor) -> Any:
        return in_passes_of_distinct_rows(self._one_pass, x)

    def _one_pass(self, x: Tensor) -> Tensor:
        arguments: Arguments | None = (x,), {}
        if self.caller is not None and self.first is not None:
            arguments = arguments_of(self.first, partial(self.caller, x))
        if arguments is None:
            raise ValueError("forward() or the step has to call every member on each pass.")
        args, kwargs = tree_map_only(Tensor, own_rows, arguments) if self.caller is not None else arguments
        return self.output_kind.to_logits(logits_in_output(self, self.member(*args, **kwargs)))
