"""Which settings take text, so that `2024` or `1/2` stays as it was typed."""

import inspect
import pkgutil
import re
from typing import Any

from lightning_robust import data, modules

_OUR_CLASSES = {"model": modules, "data": data}
_NAMES_A_PLACE = re.compile(r"(dir|root|path|names?|file|(?<![a-z])out|version|folder|class.map)$")
_OF_THE_AUDIT = ("name", "out", "checkpoint", "ckpt_path", "data", "class_map")
# Annotations are read as words, since they may be strings.
_TEXT = {"str", "Path", "PathLike"}
_AROUND_A_TYPE = {"class", "typing", "collections", "abc", "os", "pathlib", "_local", "None", "NoneType"}
_AROUND_A_TYPE |= {"Optional", "Union", "Sequence", "List", "Tuple", "list", "tuple"}


def full_path(key: str, name: Any) -> Any:
    """Our classes' names are theirs, even if another library has a ResNet too."""
    package = _OUR_CLASSES.get(key)
    return f"{package.__name__}.{name}" if package and name in package.__all__ else name


def may_take_text(key: str) -> bool:
    return _NAMES_A_PLACE.search(key) is not None


def takes_only_text(key: str, class_path: str | None, is_top_level: bool) -> bool:
    """`class_path` is of the class whose argument `key` is, if that is known."""
    key = key.replace("-", "_")
    if key == "class_names" or (is_top_level and key in _OF_THE_AUDIT):
        return True
    try:
        parameter = inspect.signature(pkgutil.resolve_name(class_path or "")).parameters.get(key)
    except (AttributeError, ImportError, TypeError, ValueError):  # the parser will find the class, or say why not
        return False
    types = set(re.findall(r"\w+", str(parameter.annotation))) if parameter else set()
    return bool(types & _TEXT) and types <= _TEXT | _AROUND_A_TYPE
