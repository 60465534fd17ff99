"""Finding the members of an ensemble in a user's module."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust._discovery import has_forward, has_parameters, refuse_call_into_shard, submodule_at
from lightning_robust._ensemble import Ensemble
from lightning_robust._guard import evaluation_guard
from lightning_robust._logits import class_logits
from lightning_robust._shadowing import shadowed


class NoEnsembleError(ValueError):
    """For callers to whom an ensemble is optional."""


def find_members(module: nn.Module, example: Tensor, path: str | None = None) -> list[nn.Module]:
    """The members at `path`; else those of the only `Ensemble`; else those of the only `ModuleList` of classifiers.

    Each returned module maps a batch's inputs to logits. If the module's `forward` prepares the inputs before its
    members see them, for instance by normalising, the returned modules do that too.

    Args:
        module: The user's module.
        example: A few inputs, which tell classifiers from lists of layers.
        path: The dotted path of an `Ensemble`, `ModuleList` or `ModuleDict`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"Members can only be found in an nn.Module, got {module!r}. Pass the module itself.")
    candidates = {path: submodule_at(module, path, "members")} if path is not None else _member_containers(module)
    accepted: dict[str, list[nn.Module]] = {}
    rejected = ""
    for name, container in candidates.items():
        try:
            accepted[name] = _as_classifiers(module, container, example, named=path is not None)
        except (RuntimeError, TypeError, ValueError) as error:
            rejected += f" {name!r} does not qualify: {error}"
    if len(accepted) > 1:
        raise ValueError(f"Found several ensembles, {list(accepted)}. Choose one with members=.")
    if not accepted:
        raise NoEnsembleError(
            f"Found no ensemble in {type(module).__name__}. Keep its classifiers in a lightning_robust.Ensemble or an "
            f'nn.ModuleList, and if need be name that with members="dotted.path".{rejected}'
        )
    return next(iter(accepted.values()))


def bare_member(member: nn.Module) -> nn.Module:
    """The user's own network behind a result of `find_members`."""
    return member.member if isinstance(member, _PreparedMember) else member


def _member_containers(module: nn.Module) -> dict[str, nn.Module]:
    for kind in (Ensemble, nn.ModuleList):
        found: dict[str, nn.Module] = {}
        for name, child in module.named_modules():
            nested = any(outer == "" or name.startswith(f"{outer}.") for outer in found)
            if isinstance(child, kind) and has_parameters(child) and not nested:
                found[name] = child
        if found:
            return found
    return {}


def _as_classifiers(module: nn.Module, container: nn.Module, example: Tensor, named: bool) -> list[nn.Module]:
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
        first, inputs, output = _watch_inputs(caller, members, x) if caller is not None else (None, x, None)
        widths = {class_logits(member(inputs.clone()), len(x)).shape[1] for member in members}
        if len(widths) != 1:
            raise ValueError(f"its entries return different numbers of logits, {sorted(widths)}.")
        classes = None
        with suppress(TypeError, ValueError):  # forward may return something else, such as all members' logits
            classes = class_logits(output, len(x)).shape[1]
        if not named and classes is not None and classes not in widths:
            raise ValueError(f"its entries return {min(widths)} features, where the model has {classes} classes.")
        if caller is None or first is None or (inputs.dtype == x.dtype and torch.equal(inputs, x)):
            return members
        prepared: list[nn.Module] = [_PreparedMember(caller, first, member) for member in members]
        prepared[0](x)  # raises now if the preparation cannot be reached
        return prepared


def _caller(module: nn.Module, holder: nn.Module) -> nn.Module | None:
    """The outermost module with a `forward` that contains the members."""
    return next((m for m in module.modules() if has_forward(m) and holder in set(m.modules())), None)


def _watch_inputs(caller: nn.Module, members: Sequence[nn.Module], x: Tensor) -> tuple[nn.Module | None, Tensor, Any]:
    """The member that `caller` runs first, the input that all members get from it, and its output."""
    calls: list[tuple[nn.Module, list[Tensor]]] = []
    with ExitStack() as stack:
        for member in members:
            stack.enter_context(_noting_calls(member, calls))
        output = caller(x.clone())
    if not calls:
        return None, x, output
    first, tensors = calls[0]
    if not all(len(others) == 1 and torch.equal(others[0], tensors[0]) for _, others in calls):
        raise ValueError(
            f"{type(caller).__name__}.forward does not give its entries one and the same input. If they are "
            "classifiers, move what differs between them into each one."
        )
    return first, tensors[0], output


@contextmanager
def _noting_calls(member: nn.Module, calls: list[tuple[nn.Module, list[Tensor]]]) -> Iterator[None]:
    """Replaces `forward`, since a hook would miss a direct call of it."""
    forward = member.forward

    def note(*args: Any, **kwargs: Any) -> Any:
        calls.append((member, [tensor.clone() for tensor in _tensor_arguments(args, kwargs)]))
        return forward(*args, **kwargs)

    with shadowed(member, "forward", note):
        yield


def _tensor_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    return [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]


class _InputsReady(BaseException):
    """Stops a forward pass once the members' input exists. Not an Exception, so that user code lets it through."""


class _PreparedMember(nn.Module):
    """A member, behind the part of the user's `forward` that comes before the members."""

    def __init__(self, caller: nn.Module, first: nn.Module, member: nn.Module) -> None:
        super().__init__()
        self.caller, self.first, self.member = caller, first, member

    def forward(self, x: Tensor) -> Any:
        def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            raise _InputsReady(*_tensor_arguments(args, kwargs))

        try:
            hook = self.first.register_forward_pre_hook(stop, prepend=True, with_kwargs=True)
            with hook, torch.compiler.set_stance("force_eager"):
                self.caller(x)
        except _InputsReady as ready:
            inputs = ready.args[0]
        else:
            raise ValueError(
                "forward() has to call every member on each pass, as member(x) rather than member.forward(x)."
            )
        return self.member(inputs)
