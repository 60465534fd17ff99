"""Loading a state_dict into a module, whole or not at all, whatever wrappers either had."""

import itertools
import re
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

AVERAGED_COUNT = "n_averaged"  # what torch's AveragedModel saves beside its "module."
_WRAPPERS = re.compile(r"((module|model|net)\.)*")
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")
_KEYS_SHOWN = 3


def load_whole(module: nn.Module, saved: Mapping[str, Any], path: Path) -> str:
    """Returns a sentence if the names had to change."""
    own = module.state_dict()
    old, new = _best_prefixes(saved, own)
    own_names = {_uncompiled(name): name for name in own}
    state: Any = OrderedDict()
    strays = []
    for name, value in saved.items():
        plain = _uncompiled(name)
        renamed = new + plain.removeprefix(old)
        renamed = own_names.get(renamed, renamed)
        if plain.startswith(old) and renamed not in state:
            state[renamed] = value
        elif not _is_count_of_wrapper(plain, old):
            strays.append(name)
    clashes = _complete_ties(state, own)
    if state.keys() == own.keys():  # without the versions of its layers, a quantised one expects older names
        state._metadata = getattr(own, "_metadata", None)
    # Only the module can tell whether a difference matters, since its hooks may convert older names.
    if (problem := "" if strays or clashes else _problem_in_loading(module, state)) is not None:
        fix = "Give --model the class and settings that it was trained with."
        if state.keys() != own.keys():
            fix = _advice_on_prefix(saved, own) or fix
        raise ValueError(
            f"The weights in {path} do not fit this {type(module).__name__}. {fix} "
            f"{_differences(state, own, strays, clashes) or problem}"
        )
    return "" if old == new else f"The file's {old + '*'!r} were loaded as the module's {new + '*'!r}."


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", _uncompiled(name), count=1)


def are_equal(first: Any, second: Any) -> bool:
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return False
    return (first.dtype, first.layout) == (second.dtype, second.layout) and first.to_dense().equal(second.to_dense())


def _uncompiled(name: str) -> str:
    """`torch.compile` may wrap a part at any depth."""
    return _COMPILED.sub("", name)


def _is_count_of_wrapper(name: str, prefix: str) -> bool:
    """Whether it belongs to an `AveragedModel` that goes with the prefix."""
    return name.endswith(AVERAGED_COUNT) and prefix.startswith(f"{name.removesuffix(AVERAGED_COUNT)}module.")


def _best_prefixes(saved: Collection[str], own: Collection[str]) -> tuple[str, str]:
    """The prefix to take off and the one to put on. All names change alike, so no two tensors can swap places."""
    theirs, ours = _names_by_prefix(saved), _names_by_prefix(own)
    return max(itertools.product(theirs, ours), key=lambda pair: len(theirs[pair[0]] & ours[pair[1]]))


def _names_by_prefix(names: Collection[str]) -> dict[str, set[str]]:
    """Shorter prefixes come first, and win a tie."""
    found: dict[str, set[str]] = defaultdict(set, {"": set()})
    for name in map(_uncompiled, names):
        wrappers = name.removesuffix(without_wrappers(name)).split(".")[:-1]
        for prefix in itertools.accumulate((f"{wrapper}." for wrapper in wrappers), initial=""):
            found[prefix].add(name.removeprefix(prefix))
    return found


def _advice_on_prefix(saved: Collection[str], own: Collection[str]) -> str | None:
    """An unusual prefix is left to the user, since what held the net may have done more than call it."""
    for (old, theirs), (new, ours) in itertools.product(_by_common_prefix(saved), _by_common_prefix(own)):
        if theirs == ours:
            renamed = (f"{new!r} + " if new else "") + (f"name.removeprefix({old!r})" if old else "name")
            return (
                f"All names match but for a prefix: the file has {old + '*'!r} and the module {new + '*'!r}. Give "
                "--model the class that was saved. Or, if both compute the same, save the weights renamed: "
                f"{{{renamed}: value for name, value in state_dict.items()}}."
            )
    return None


def _by_common_prefix(names: Collection[str]) -> list[tuple[str, set[str]]]:
    """Each prefix that all names have, the shortest first, with what it leaves of them."""
    parts = next(iter(names), "").split(".")[:-1]
    prefixes = itertools.accumulate((f"{part}." for part in parts), initial="")
    common = (prefix for prefix in prefixes if all(name.startswith(prefix) for name in names))
    return [(prefix, {_uncompiled(name.removeprefix(prefix)) for name in names}) for prefix in common]


def _complete_ties(state: dict[str, Any], own: Mapping[str, Any]) -> list[str]:
    """safetensors keeps one name of a shared tensor. Returns those that the module ties and the file does not."""
    groups = defaultdict(list)
    for name, value in own.items():
        if type(value) is Tensor and value.layout == torch.strided and value.data_ptr():
            groups[value.untyped_storage().data_ptr()].append(name)
    clashes = []
    for names in groups.values():
        for given, other in itertools.permutations(names, 2):
            if given not in state or state[given] is own[given]:
                continue
            is_same_view = own[given].is_set_to(own[other])
            if other not in state and (is_same_view or own[given].nbytes == own[given].untyped_storage().nbytes()):
                state[other] = own[other]  # copied onto itself, so it keeps what `given` puts there
            elif is_same_view and given < other and state[other] is not own[other]:
                clashes += [f"{given} and {other}"] * (not are_equal(state[given], state[other]))
    return clashes


def _problem_in_loading(module: nn.Module, state: Mapping[str, Any]) -> str | None:
    try:
        result = module.load_state_dict(state)
    except (KeyError, RuntimeError) as error:
        return " ".join(str(error).split())[:300]
    # An override may have turned `strict` off, or return nothing.
    return str(result) if getattr(result, "missing_keys", None) else None


def _differences(state: Mapping[str, Any], own: Mapping[str, Any], strays: list[str], clashes: list[str]) -> str:
    shapes = ((name, _shape(state[name]), _shape(value)) for name, value in own.items() if name in state)
    kinds = {
        "Missing from the file": [name for name in own if name not in state],
        "Not in the module": [*strays, *(name for name in state if name not in own)],
        "Of another shape": [
            f"{name} is {saved} in the file and {wanted} in the module"
            for name, saved, wanted in shapes
            if wanted is not None and saved != wanted
        ],
        "Tied in the module, and different in the file": clashes,
    }
    return " ".join(f"{kind}: {_first_of(names)}." for kind, names in kinds.items() if names)


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) else None


def _first_of(names: list[str]) -> str:
    more = len(names) - _KEYS_SHOWN
    return ", ".join(names[:_KEYS_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
