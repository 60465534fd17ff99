"""The command line as jsonargparse gets it: files read by our rules, and fractions turned into numbers."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_robust import modules
from lightning_robust.cli._yaml import FRACTION, as_argument, parse_yaml, read_number, read_yaml

_SECTIONS = ("model", "data", "trainer")
_NAMES_A_PLACE = re.compile(r"(dir|root|path|name|file|out|version|folder)$")


class Arguments:
    """Attributes: `options`, the `(name, value)` pairs in order, where a word without a name has the name `""`."""

    def __init__(self, words: list[str]) -> None:
        self.options: list[tuple[str, Any]] = [(name, _read(name, value)) for name, value in _pairs(words)]

    def values_of(self, key: str) -> list[Any]:
        """What the options and the config files give for a top-level key, in order."""
        found = [value.get(key) if name == "--config" else value for name, value in self._naming(key)]
        return [value for value in found if value is not None]

    def _naming(self, key: str) -> Iterator[tuple[str, Any]]:
        return ((name, value) for name, value in self.options if name in ("--config", f"--{key}"))

    def words(self) -> list[str]:
        words = []
        for name, value in self.options:
            text = as_argument(value) if isinstance(value, dict) else value
            words.append(name if text is None else f"{name}={text}" if name else text)
        return words


def _pairs(words: list[str]) -> Iterator[tuple[str, str | None]]:
    remaining = list(reversed(words))
    while remaining:
        word = remaining.pop()
        if not _is_option(word):
            yield "", word
            continue
        name, equals, value = word.partition("=")
        name = "--config" if name == "-c" else name
        if equals:
            yield name, value
        else:
            takes_next = remaining and not _is_option(remaining[-1]) and name not in ("-h", "--help")
            yield name, remaining.pop() if takes_next else None


def _is_option(word: str) -> bool:
    return word.startswith("--") or word in ("-c", "-h") or word.startswith("-c=")


def _read(name: str, value: str | None) -> Any:
    if value is None:
        if name == "--config":
            raise ValueError("--config needs the path of a YAML file.")
        return None
    if name == "--config":
        return _read_config(value)
    if name.removeprefix("--") in _SECTIONS:
        section = parse_yaml(value, name) if value.lstrip().startswith("{") else _read_section(value, Path())
        return _prepared(name.removeprefix("--"), section)
    if name and FRACTION.match(value) and not _NAMES_A_PLACE.search(name):
        return repr(read_number(value))
    return value


def _read_config(value: str) -> dict[str, Any]:
    is_inline = value.lstrip().startswith("{")
    config = parse_yaml(value, "--config") if is_inline else read_yaml(Path(value).expanduser())
    for key in config.keys() & _SECTIONS:
        config[key] = _read_section(config[key], Path() if is_inline else Path(value).expanduser().parent)
    return {key: _prepared(key, entry) for key, entry in config.items()}


def _prepared(key: str, section: Any) -> Any:
    return _stacking(section) if key == "trainer" else with_full_path(section) if key == "model" else section


def with_full_path(model: Any) -> Any:
    """Our modules' names are theirs, even if another library has a ResNet too."""
    if isinstance(model, dict) and "class_path" in model:
        return {**model, "class_path": with_full_path(model["class_path"])}
    return f"{modules.__name__}.{model}" if model in modules.__all__ else model


def _read_section(value: Any, folder: Path) -> Any:
    is_file = isinstance(value, str) and value.lower().endswith((".yaml", ".yml", ".json"))
    return read_yaml(folder / Path(value).expanduser()) if is_file else value


def _stacking(trainer: Any) -> Any:
    """A file adds its callbacks to those before it, with or without the plus. A defence is never dropped unnoticed."""
    if not isinstance(trainer, dict):
        return trainer
    given = [trainer.pop(key, None) or [] for key in ("callbacks", "callbacks+")]
    callbacks = [entry for entries in given for entry in (entries if isinstance(entries, list) else [entries])]
    return {**trainer, "callbacks+": callbacks} if callbacks else trainer
