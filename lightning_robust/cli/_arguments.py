"""The command line as jsonargparse gets it: files read by our rules, and fractions turned into numbers."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lightning_robust.cli._text_settings import full_path, may_take_text
from lightning_robust.cli._yaml import FRACTION, as_argument, parse_yaml, read_number, read_yaml

_SECTIONS = ("model", "data", "trainer")
_CONFIG_FILES = (".yaml", ".yml", ".json")
_FLAGS = ("--keep-adversarial", "--keep_adversarial")
IMAGE_FOLDER = full_path("data", "ImageFolderDataModule")

Option = tuple[str, Any]
"""A word without a name has the name `""`, and a name without a value the value `None`."""


class Section(NamedTuple):
    """What the user gave for `model` or `data`, since its class last changed.

    `is_named` says that the class was written out, and does not come from `--data FOLDER`.
    """

    class_path: str | None
    settings: dict[str, Any]
    flags: list[Option]
    is_named: bool = False

    @property
    def keys(self) -> set[str]:
        return {*self.settings, *(name.split(".")[1].rstrip("+") for name, _ in self.flags)}


class _Folder(dict[str, Any]):
    """What `--data FOLDER` is short for."""


class Arguments:
    def __init__(self, words: list[str]) -> None:
        self.options: list[Option] = [_read(name, value) for name, value in _pairs(words)]

    def last_value(self, key: str) -> Any:
        """Of a top-level key, in the options and the config files."""
        given = [
            value.get(key) if name == "--config" else value for name, value in self.options if _may_hold(name, key)
        ]
        return next((value for value in reversed(given) if value is not None), None)

    def take_section(self, key: str) -> Section:
        """Remove all that concerns `key` from the options."""
        section, others = Section(None, {}, []), []
        for name, value in self.options:
            if name.startswith(f"--{key}.") and not name.endswith(".help"):
                section.flags.append((name.replace(".init_args.", ".", 1), value))
                continue
            if _may_hold(name, key):
                section = _merged(section, value.pop(key, None) if name == "--config" else value)
            if name != f"--{key}" and value != {}:
                others.append((name, value))
        self.options = others
        return section


def _may_hold(name: str, key: str) -> bool:
    return name in ("--config", f"--{key}")


def _merged(section: Section, entry: Any) -> Section:
    is_short = isinstance(entry, _Folder)
    entry = dict(entry) if isinstance(entry, dict) else {"class_path": entry}
    is_named = bool(entry.get("class_path")) and not is_short
    class_path = entry.pop("class_path", None) or section.class_path
    if section.class_path not in (None, class_path):
        section = Section(None, {}, [])
    settings = {**(entry.pop("init_args", None) or {}), **(entry.pop("dict_kwargs", None) or {}), **entry}
    flags = [(name, value) for name, value in section.flags if name.split(".")[1] not in settings]
    return Section(class_path, section.settings | settings, flags, section.is_named or is_named)


def as_words(options: list[Option]) -> list[str]:
    texts = ((name, as_argument(value) if isinstance(value, dict | list) else value) for name, value in options)
    return [name if text is None else f"{name}={text}" if name else text for name, text in texts]


def _pairs(words: list[str]) -> Iterator[Option]:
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
        elif name in _FLAGS:
            yield name, remaining.pop() if remaining and remaining[-1].lower() in ("true", "false") else "true"
        else:
            takes_next = remaining and not _is_option(remaining[-1]) and name not in ("-h", "--help")
            yield name, remaining.pop() if takes_next else None


def _is_option(word: str) -> bool:
    return word.startswith("--") or word in ("-c", "-h") or word.startswith("-c=")


def _read(name: str, text: str | None) -> Option:
    if text is None and name == "--config":
        raise ValueError("--config needs the path of a YAML file.")
    if text is None or not name:
        return name, text
    if name.endswith(("class_names", "class-names")) and text.lstrip().startswith("["):
        return name, parse_yaml(text, name, key="class_names")
    if name == "--data" and _is_folder(text):
        return name, _prepared("data", text, Path())
    if may_take_text(name):
        return name, text
    if FRACTION.match(text):
        return name, repr(read_number(text))
    value = parse_yaml(text, name) if text.lstrip().startswith(("{", "[")) else text
    if name == "--config":
        path = Path() if isinstance(value, dict) else Path(text).expanduser()
        config = value if isinstance(value, dict) else read_yaml(path)
        return name, {key: _prepared(key, entry, path.parent) for key, entry in config.items()}
    if name == "--trainer.callbacks" and value not in ([], "null"):
        return f"{name}+", value
    return name, _prepared(name.removeprefix("--"), value, Path())


def _prepared(key: str, value: Any, folder: Path) -> Any:
    if key == "data" and isinstance(value, str) and _is_folder(value):
        return _Folder(class_path=IMAGE_FOLDER, init_args={"root": value})
    if key in _SECTIONS and isinstance(value, str) and value.lower().endswith(_CONFIG_FILES):
        value = read_yaml(folder / Path(value).expanduser())
    if key in ("model", "data") and isinstance(value, dict) and "class_path" in value:
        return {**value, "class_path": full_path(key, value["class_path"])}
    return _stacking(value) if key == "trainer" else full_path(key, value)


def _is_folder(text: str) -> bool:
    """A mistyped path counts too, so that its error speaks of a folder. The names of our classes never do."""
    if not text or text.lstrip().startswith("{") or text.lower().endswith(_CONFIG_FILES):
        return False
    return full_path("data", text) == text and (
        "/" in text or os.sep in text or os.path.isdir(os.path.expanduser(text))
    )


def _stacking(trainer: Any) -> Any:
    """A file adds its callbacks to those before it, with or without the plus. A defence is never dropped unnoticed."""
    if not isinstance(trainer, dict):
        return trainer
    given = [trainer.pop(key, None) or [] for key in ("callbacks", "callbacks+")]
    callbacks = [entry for entries in given for entry in (entries if isinstance(entries, list) else [entries])]
    return {**trainer, "callbacks+": callbacks} if callbacks else trainer
