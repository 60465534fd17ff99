"""What a report records of an attack, so that a reader knows its threat and a comparison can tell it from another."""

import dis
import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_robust.attacks import Attack, Transfer
from lightning_robust.attacks.internal import nested_attacks, threat_model_of
from lightning_robust.audit._digests import digest
from lightning_robust.audit._sections.base import Row
from lightning_robust.audit._settings import Settings
from lightning_robust.core.threat.threat_model import as_plain
from lightning_robust.geometric import GeometricAttack, Transform

_HASH_LENGTH = 16
_DEEPEST = 4


def written(attack: Attack) -> str:
    """The same in every run."""
    return re.sub(r" at 0x\w+", "", repr(attack))


def accounts_of(settings: Settings) -> dict[str, Row]:
    """Of the user's attacks, by name: the `threats`, and a `fingerprint` of the settings that a repr does not show."""
    return {name: _account(attack) for name, attack in ((settings.attacks or {}) | settings.named_extras).items()}


def _account(attack: Attack) -> Row:
    parts = list(nested_attacks(attack))
    hidden = [value for part in parts for value in _hidden_settings(part)]
    threats = [_threat_of(part) for part in parts if not part._inner()]
    return {
        "threats": [threat for place, threat in enumerate(threats) if threat not in threats[:place]],
        "fingerprint": digest(hidden)[:_HASH_LENGTH] if hidden else None,
    }


def ranges_of(transform: Transform) -> list[Row]:
    ranges = zip(transform.names, transform.lower.tolist(), transform.upper.tolist(), strict=True)
    return [{"name": name, "lower": lower, "upper": upper} for name, lower, upper in ranges]


def _threat_of(attack: Attack) -> Row | None:
    if isinstance(attack, GeometricAttack):
        return {"ranges": ranges_of(attack.transform)}
    if (threat := threat_model_of(attack)) is None:
        return None
    space = {name: as_plain(getattr(threat.space, name)) for name in ("bounds", "mask")}
    return {"eps": as_plain(threat.eps), "norm": threat.norm, "space": space}


def _hidden_settings(attack: Attack) -> Iterator[object]:
    if isinstance(attack, Transfer) and isinstance(attack.surrogate, nn.Module):
        yield attack.surrogate
        return
    for name, value in vars(attack).items():
        if isinstance(value, Tensor):  # whose repr leaves entries out
            yield value
        elif name in ("function", "attack") and callable(value) and not isinstance(value, Attack | type):
            yield from _numbers_in(value, _DEEPEST)


def _numbers_in(value: Any, depth: int) -> Iterator[object]:
    """What sets a callable's strength. Lists are left out, since they may be logs, and so are the models it holds."""
    if isinstance(value, np.generic | np.ndarray):
        yield repr(value.tolist())
    elif isinstance(value, int | float | Tensor):
        yield value
    elif isinstance(value, Attack):
        yield written(value)
    elif depth and (depth == _DEEPEST or not isinstance(value, nn.Module)):
        for held in _held_by(value):
            yield from _numbers_in(held, depth - 1)


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, CodeType):
        return list(value.co_consts)
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__func__, *_held_by(value.__self__)]
    if inspect.isfunction(value):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_variables_of(value)]
    if inspect.ismodule(value) or inspect.isclass(value):
        return []
    return [held for name, held in getattr(value, "__dict__", {}).items() if name != "training"]


def _variables_of(function: Any) -> Iterator[Any]:
    """Those from outside. `inspect.getclosurevars` fails on one without a value, and takes attributes for globals."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            yield cell.cell_contents
    names = (step.argval for step in dis.get_instructions(function) if step.opname == "LOAD_GLOBAL")
    yield from map(function.__globals__.get, dict.fromkeys(names))
