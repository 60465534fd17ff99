"""Reading an attack's settings from its repr."""

import re

from lightning_robust.audit._sections.base import Row

_PLAIN = r"[^()\[\]]"
_DEEPEST = 6
_BRACKETED = rf"[(\[]{_PLAIN}*[)\]]"
for _ in range(_DEEPEST):
    _BRACKETED = rf"[(\[](?:{_PLAIN}|{_BRACKETED})*[)\]]"
_VALUE = rf"(?:[^,()\[\]]|{_BRACKETED})*"


def without_settings(written: str, names: tuple[str, ...]) -> str:
    """Without these keywords, or any that is `None`."""
    shorter = re.sub(rf"\b(?:(?:{'|'.join(names)})={_VALUE}|\w+=None)(?:, |(?=\)))", "", written)
    return shorter.replace(", )", ")")


def without_normalisation(written: str) -> str:
    """Elsewhere than in an `InputSpace`, `std` may be an attack's strength."""
    names = ("mean", "std", "channel_axis")
    return re.sub(rf"InputSpace{_BRACKETED}", lambda space: without_settings(space[0], names), written)


def is_a_function(turn: Row) -> bool:
    """Or another callable that shows no settings."""
    return turn["settings"].startswith("<") or any(
        sign in turn["settings"] for sign in ("_FunctionAttack(", "<function")
    )
