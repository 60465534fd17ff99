"""Choosing among the sets of weights that one file holds."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.cli._state_dict import AVERAGED_COUNT, are_equal, without_wrappers
from lightning_robust.core.errors import warn

Keys = tuple[str | int, ...]
"""The way to a set of weights through nested dicts, lists and tuples."""

_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")
_NAMES_AN_AVERAGE = re.compile(r"(?<![a-z])(ema|swa)|EMA|SWA|[Aa]verag")
_DEEPEST = 4


def is_from_lightning(content: Mapping[str, Any]) -> bool:
    return "pytorch-lightning_version" in content and isinstance(content.get("state_dict"), Mapping)


def only_weights(content: Any, path: Path) -> tuple[Keys, Mapping[str, Any]]:
    """For a file that Lightning did not write, where nothing says which of two sets is the one in use."""
    sets = dict(_weight_sets(content))
    nested = [keys for keys in sets if keys and isinstance(_at(content, keys), Mapping)]
    # Tensors beside a state_dict are a loss, a random state or the like.
    likely = (
        [keys for keys in nested if set(keys) <= set(_USUAL_KEYS)]
        or [keys for keys in nested if all(isinstance(key, str) for key in keys)]  # a list may be a history of results
        or [keys for keys in sets if not keys and isinstance(content, Mapping)]
        or nested
    )
    if not likely and sets:
        raise ValueError(
            f"{path} holds tensors without names, in a list or tuple. If they are the weights, put them into the "
            "model, and save it with torch.save(model.state_dict(), path)."
        )
    if not likely:
        found = f"the keys {list(content)[:5]}" if isinstance(content, Mapping) else f"a {type(content).__name__}"
        raise ValueError(
            f'{path} holds no weights, but {found}. Save the state_dict by itself, or under the key "state_dict".'
        )
    first, weights = likely[0], sets[likely[0]]
    plausible = (keys for keys in sets if keys in likely or _are_alike(sets[keys], weights))
    if rivals := [keys for keys in plausible if keys != first and not _are_same(sets[keys], weights)]:
        raise ValueError(
            f"{path} holds different sets of weights, under {' and '.join(map(written, [first, *rivals]))}. Save the "
            f"one that you deploy by itself: {_extraction(path, first)}."
        )
    return first, weights


def note_on_averaging(checkpoint: Mapping[str, Any], module: nn.Module, path: Path) -> str:
    """Says what the `state_dict` of a Lightning checkpoint is, which `load_from_checkpoint` would deploy."""
    weights, note = checkpoint["state_dict"], ""
    if checkpoint.get("current_model_state", weights) is not weights:  # the module's hook may have put it there
        if checkpoint.get("averaging_state", {}).get(AVERAGED_COUNT) == 0:
            raise ValueError(
                f"{path} was saved before WeightAveraging's first update, so its state_dict is from before training. "
                f"Take a later checkpoint, or the trained weights: {_extraction(path, ('current_model_state',))}."
            )
        note = "The averaged weights were audited, and not those under ['current_model_state']."
    buffers = {without_wrappers(name) for name, _ in module.named_buffers()}
    others = []
    for keys, other in _weight_sets(checkpoint):
        is_average = bool(_NAMES_AN_AVERAGE.search(written(keys)))
        # Callbacks keep copies for other reasons too, such as to roll back.
        if keys[:1] in (("state_dict",), ("current_model_state",)) or (keys[:1] == ("callbacks",) and not is_average):
            continue
        holder = _at(checkpoint, keys[:-1])
        holder = holder if isinstance(holder, Mapping) else {}
        if not keys or holder.get(AVERAGED_COUNT) == 0 or not _are_alike(other, weights):
            continue
        # StochasticWeightAveraging leaves the buffers out of its average.
        if not (_is_past_averaging(checkpoint, holder) or _are_same(other, weights, buffers)):
            others.append(written(keys))
        elif is_average:
            note = "The averaged weights were audited."
    if others:
        note = (
            f"{note} The weights under ['state_dict'] were audited, which load_from_checkpoint gives, and not the "
            f"different ones under {' and '.join(others)}."
        ).strip()
        warn(f"{note} To audit an average, save the module while it holds it, as after fit() with Lightning's own.")
    return note


def _is_past_averaging(checkpoint: Mapping[str, Any], swa_state: Mapping[str, Any]) -> bool:
    """The module gets the average for one more epoch, which gives batch norm its statistics and may take a step."""
    try:
        begun = checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]["started"]
        return AVERAGED_COUNT in swa_state and begun > swa_state["latest_update_epoch"] + 1
    except KeyError:
        return False


def written(keys: Keys) -> str:
    return "".join(f"[{key!r}]" for key in keys) or "no key"


def _extraction(path: Path, keys: Keys) -> str:
    option = ", weights_only=False"  # by now the file is known to name nothing but inert types
    with suppress(Exception):  # it cannot list those of an older file
        option *= bool(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    return f"torch.save(torch.load({str(path)!r}, 'cpu'{option}){written(keys) if keys else ''}, 'weights.pt')"


def _weight_sets(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Mapping[str, Any]]]:
    if isinstance(value, list | tuple):
        for place, item in enumerate(value if len(keys) < _DEEPEST else ()):
            if isinstance(item, Mapping | list | tuple):
                yield from _weight_sets(item, (*keys, place))
        # Some averagers keep the parameters without their names.
        value = {str(place): item for place, item in enumerate(value) if isinstance(item, Tensor)}
    if not isinstance(value, Mapping) or "param_groups" in value or not all(isinstance(key, str) for key in value):
        return
    tensors = [item for item in value.values() if isinstance(item, Tensor)]
    # Single numbers alone are results such as a loss, unless nothing else is beside them.
    if any(tensor.ndim for tensor in tensors) or (tensors and not keys and len(tensors) == len(value)):
        yield keys, value
    for key, item in value.items():
        if len(keys) < _DEEPEST and not key.endswith("_extra_state"):
            yield from _weight_sets(item, (*keys, key))


def _at(content: Any, keys: Keys) -> Any:
    for key in keys:
        content = content[key]
    return content


def _are_alike(other: Mapping[str, Any], weights: Mapping[str, Any]) -> bool:
    """Whether `other` could stand for most of `weights`. By shapes, since averagers rename their copies."""
    theirs, ours = (Counter(v.shape for v in state.values() if isinstance(v, Tensor)) for state in (other, weights))
    shared, total = (sum(map(math.prod, shapes.elements())) for shapes in (theirs & ours, ours))
    return 2 * shared > total


def _are_same(other: Mapping[str, Any], weights: Mapping[str, Any], ignored: Collection[str] = ()) -> bool:
    ours = {without_wrappers(name): value for name, value in weights.items()}
    theirs = ((without_wrappers(name), value) for name, value in other.items() if isinstance(value, Tensor))
    return all(are_equal(value, ours.get(name)) for name, value in theirs if name not in (*ignored, AVERAGED_COUNT))
