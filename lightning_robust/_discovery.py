"""Finding the model and the ensemble members in a user's module."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust._ensemble import Ensemble
from lightning_robust._guard import evaluation_guard
from lightning_robust._logits import class_logits
from lightning_robust._sharding import is_shard_unit, is_sharded

Model = Callable[[Tensor], Any]

_PLACEHOLDER_FORWARDS = ("_forward_unimplemented", "LightningModule.forward")


def find_model(module: Model, path: str | None = None) -> Model:
    """The submodule at `path`; else the module itself if it has a `forward`; else its only child with parameters."""
    if not callable(module):
        raise TypeError(f"Expected a model, got a {type(module).__name__}. The arguments are (model, x, y).")
    if not isinstance(module, nn.Module):
        return module
    if path is not None:
        found = _submodule(module, path, "model")
    elif _has_forward(module):
        found = module
    else:
        names = [name for name, child in module.named_children() if _has_parameters(child)]
        if len(names) != 1:
            raise ValueError(
                f"{type(module).__name__} has no forward(), and its children with parameters are {names}. "
                'Add a forward() that returns logits, or name the classifier with model="dotted.path".'
            )
        found = module.get_submodule(path := names[0])
    if not _has_forward(found):
        raise ValueError(
            f"{path!r} is a {type(found).__name__}, which has no forward(). Add a forward() that returns logits to "
            f"{type(module).__name__}, keep members in a lightning_robust.Ensemble, or name a classifier with model=."
        )
    _refuse_call_into_shard(module, found)
    return found


def find_members(module: nn.Module, example: Tensor, path: str | None = None) -> list[nn.Module]:
    """The members at `path`; else those of the only `Ensemble`; else those of the only `ModuleList` of classifiers.

    Each returned module maps a batch's inputs to logits. If the module's `forward` prepares the inputs before its
    members see them, for instance by normalising, the returned modules do that too.

    Args:
        module: The user's module.
        example: A few inputs, which tell classifiers from lists of layers.
        path: The dotted path of an `Ensemble`, `ModuleList` or `ModuleDict`.
    """
    candidates = {path: _submodule(module, path, "members")} if path is not None else _member_containers(module)
    accepted: dict[str, list[nn.Module]] = {}
    rejected = ""
    for name, container in candidates.items():
        try:
            accepted[name] = _as_classifiers(module, container, example)
        except (RuntimeError, TypeError, ValueError) as error:
            rejected += f" {name!r} does not qualify: {error}"
    if len(accepted) > 1:
        raise ValueError(f"Found several ensembles, {list(accepted)}. Choose one with members=.")
    if not accepted:
        raise ValueError(
            f"Found no ensemble in {type(module).__name__}. Keep its classifiers in a lightning_robust.Ensemble or an "
            f'nn.ModuleList, and if need be name that with members="dotted.path".{rejected}'
        )
    return next(iter(accepted.values()))


def _member_containers(module: nn.Module) -> dict[str, nn.Module]:
    for kind in (Ensemble, nn.ModuleList):
        found: dict[str, nn.Module] = {}
        for name, child in module.named_modules():
            nested = any(outer == "" or name.startswith(f"{outer}.") for outer in found)
            if isinstance(child, kind) and _has_parameters(child) and not nested:
                found[name] = child
        if found:
            return found
    return {}


def _as_classifiers(module: nn.Module, container: nn.Module, example: Tensor) -> list[nn.Module]:
    container = getattr(container, "_orig_mod", container)  # behind torch.compile
    if not isinstance(container, Ensemble | nn.ModuleList | nn.ModuleDict):
        raise TypeError(f"it is a {type(container).__name__}, not an Ensemble, ModuleList or ModuleDict.")
    holder = container.members if isinstance(container, Ensemble) else container
    members = list(holder.values() if isinstance(holder, nn.ModuleDict) else holder)
    if len(set(members)) < len(members):
        raise ValueError("it holds one network several times. Build each member by a call of its own.")
    for member in members:
        _refuse_call_into_shard(module, member)
    with evaluation_guard(module, example) as (x,), torch.no_grad():
        caller = _caller(module, holder)
        first, inputs = _watch_inputs(caller, members, x) if caller is not None else (None, x)
        widths = {class_logits(member(inputs.clone()), len(x)).shape[1] for member in members}
        if len(widths) != 1:
            raise ValueError(f"its entries return different numbers of logits, {sorted(widths)}.")
        if caller is None or first is None:
            return members
        if inputs.dtype == x.dtype and torch.equal(inputs, x):
            return members
        return [_PreparedMember(caller, first, member) for member in members]


def _caller(module: nn.Module, holder: nn.Module) -> nn.Module | None:
    """The outermost module with a `forward` that contains the members."""
    return next((m for m in module.modules() if _has_forward(m) and holder in set(m.modules())), None)


def _watch_inputs(caller: nn.Module, members: Sequence[nn.Module], x: Tensor) -> tuple[nn.Module | None, Tensor]:
    """The member that `caller` runs first, and the input that all members get from it."""
    calls: list[tuple[nn.Module, tuple[Any, ...]]] = []

    def note(member: nn.Module, args: tuple[Any, ...]) -> None:
        calls.append((member, tuple(arg.clone() if isinstance(arg, Tensor) else arg for arg in args)))

    with ExitStack() as stack:
        for member in members:
            stack.enter_context(member.register_forward_pre_hook(note, prepend=True))
        caller(x.clone())
    if not calls or not calls[0][1]:
        return None, x
    first, (inputs, *_) = calls[0]
    if not all(len(args) == 1 and torch.equal(args[0], inputs) for _, args in calls):
        raise ValueError(
            f"{type(caller).__name__}.forward does not give its entries one and the same input. If they are "
            "classifiers, move what differs between them into each one."
        )
    return first, inputs


class _InputsReady(BaseException):
    """Stops a forward pass once the members' input exists. Not an Exception, so that user code lets it through."""


class _PreparedMember(nn.Module):
    """A member, behind the part of the user's `forward` that comes before the members."""

    def __init__(self, caller: nn.Module, first: nn.Module, member: nn.Module) -> None:
        super().__init__()
        self.caller, self.first, self.member = caller, first, member

    def forward(self, x: Tensor) -> Any:
        def stop(_: nn.Module, args: tuple[Any, ...]) -> None:
            raise _InputsReady(args[0])

        try:
            with self.first.register_forward_pre_hook(stop, prepend=True), torch.compiler.set_stance("force_eager"):
                self.caller(x)
        except _InputsReady as ready:
            inputs = ready.args[0]
        else:
            raise ValueError("forward() did not call the ensemble's first member. It has to call every member.")
        return self.member(inputs)


def _refuse_call_into_shard(module: nn.Module, part: nn.Module) -> None:
    if part is module or not is_sharded(module):
        return
    for name, outer in module.named_modules():
        if outer is not part and is_shard_unit(outer) and part in set(outer.modules()):
            raise ValueError(
                f"FSDP2 shards {name or type(module).__name__!r} as a unit, so the networks inside it cannot be called "
                "one by one. Apply fully_shard to each of those networks and not to their container."
            )


def _submodule(module: nn.Module, path: str, keyword: str) -> nn.Module:
    if not isinstance(path, str):
        raise TypeError(f'{keyword}= takes a dotted path such as "net.backbone", got a {type(path).__name__}.')
    try:
        return module.get_submodule(path)
    except AttributeError as error:
        names = [name for name, _ in module.named_modules() if name and name.count(".") <= path.count(".")]
        raise ValueError(
            f"{keyword}={path!r} is not a submodule of {type(module).__name__}: it has {names}."
        ) from error


def _has_forward(module: nn.Module) -> bool:
    # torch.compile and DDP put wrappers on the instance, which keep the name of what they wrap.
    return getattr(module.forward, "__qualname__", "") not in _PLACEHOLDER_FORWARDS


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
