"""The class and the settings of a module and of its data: those of its checkpoint, with the user's on top."""

import argparse
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from enum import Enum
from importlib.util import find_spec
from os import PathLike
from pathlib import Path, PurePath
from types import NoneType
from typing import Any, Literal, get_args, get_origin, get_type_hints

import numpy as np
from jsonargparse import ArgumentParser

from lightning_robust import data, modules
from lightning_robust.cli._arguments import Section, as_words
from lightning_robust.cli._changed_settings import is_harmless, names_a_class
from lightning_robust.cli._text_settings import full_path
from lightning_robust.core.discovery.transfer_hooks import own_hook
from lightning_robust.core.errors import is_ours
from lightning_robust.data.internal import read_entry, read_record

_OUR_DATA = {full_path("data", name) for name in data.__all__}
_PLAIN = bool | int | float | str | list | tuple | np.generic | np.ndarray
_READ_AS_DATA = (int, float, NoneType, Sequence, Mapping, PathLike, Enum)


def with_saved_class(section: Section, checkpoint: dict[str, Any]) -> Section:
    saved = read_entry(checkpoint)["module"]
    if section.class_path is None and saved not in modules.__all__:  # importing what a file names would run code
        raise ValueError(
            "No checkpoint names a module of this library. Name the class, as in --model StandardCNN or "
            "--model my_package.MyModule, or give the --config that it was trained with."
        )
    return section._replace(class_path=section.class_path or full_path("model", saved))


def saved_settings(section: Section, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint's arguments for the class, less those that the user gave."""
    accepted = inspect.signature(_find_class(section, "model")).parameters
    takes_any = _takes_any(_find_class(section, "model"))
    saved = {key: value for key, value in checkpoint.get("hyper_parameters", {}).items() if not key.startswith("_")}
    whole = accepted.get(checkpoint.get("hparams_name", ""))
    if whole is not None and whole.kind is not whole.VAR_KEYWORD:  # from save_hyperparameters(config)
        saved = {whole.name: saved}
    saved = {key: value for key, value in saved.items() if (takes_any or key in accepted) and key not in section.keys}
    if objects := [key for key, value in saved.items() if _names_a_class(value)]:
        raise _refusal_of_objects(objects)
    return saved


def with_saved_data(section: Section, checkpoint: dict[str, Any], model: Section, split: str) -> Section:
    """Without a class, that of training if it is ours, unless the module has a loader of its own."""
    record = read_record(checkpoint)
    if section.class_path is not None or record is None or record.source not in _OUR_DATA or record.settings is None:
        return section
    has_loader = own_hook(_find_class(model, "model"), f"{split}_dataloader") is not None
    return section if has_loader and not section.keys else section._replace(class_path=record.source)


def saved_data_settings(section: Section, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint's arguments for the data's class, less those that the user gave."""
    record, hparams = read_record(checkpoint), checkpoint.get("datamodule_hyper_parameters", {})
    is_same_class = section.class_path in {record and record.source, hparams.get("_class_path")} - {None}
    if section.class_path not in _OUR_DATA and not is_same_class:
        return {}
    accepted = inspect.signature(_find_class(section, "data")).parameters
    if section.class_path in _OUR_DATA:
        saved = dict(record.settings or {}) if record else {}
        size = {"image_size": saved.pop("image_size")} if "image_size" in saved else {}
        saved = (saved if is_same_class else {}) | (size if "image_size" in accepted else {})
        if "root" in saved and not Path(saved["root"]).exists() and isinstance(accepted["root"].default, str):
            del saved["root"]  # on this machine the files may be in their default place
    else:
        saved = {
            key: value
            for key, value in hparams.items()
            if key in accepted and not is_harmless(key) and isinstance(value, _PLAIN)
        }
        saved = {key: value for key, value in saved.items() if not _names_a_class(value)}
    return {key: value for key, value in saved.items() if key not in section.keys}


def build(key: str, section: Section, saved: dict[str, Any]) -> Any:
    """Saved values are passed as they are. Only the user's are parsed."""
    kind, parser = _find_class(section, key), ArgumentParser(exit_on_error=False)
    parser.add_argument("--config", action="config")
    settings: dict[str, Any] = {"skip": set(saved), "fail_untyped": False}
    if inspect.isclass(kind):
        known = parser.add_class_arguments(kind, key, instantiate=False, **settings)
    else:
        known = parser.add_function_arguments(kind, key, **settings)
    if _takes_any(kind) and not is_ours(kind):  # the parser cannot follow **kwargs through a registry such as timm's
        for name in section.keys - {argument.split(".")[1] for argument in known}:
            parser.add_argument(f"--{key}.{name}", type=Any)
    config = [("--config", {key: section.settings})] if section.settings else []
    given = parser.instantiate(parser.parse_args(as_words([*config, *section.flags])))
    return _called(kind, saved, {name: given[key][name] for name in section.keys}, section, key)


def for_the_parser(key: str, section: Section, saved: dict[str, Any]) -> dict[str, Any]:
    """Lightning's commands parse saved settings too, and the parser imports what a text names if the type asks it."""
    hints: dict[str, Any] = {}
    for owner in reversed(getattr(_find_class(section, key), "__mro__", ())):
        hints |= _hints_of(owner.__init__)
    for name, value in saved.items():
        types = set(_types_in(hints.get(name, Any))) - {Any, object}
        if argparse.Namespace in types:
            raise ValueError(
                f"Lightning's command line cannot fill in {name!r}, since it is annotated with argparse.Namespace. "
                "Remove that annotation, or call the Trainer in Python."
            )
        takes_objects = any(not (inspect.isclass(one) and issubclass(one, _READ_AS_DATA)) for one in types)
        texts = _texts_in(as_written(value, namespace_class=False))
        if any(
            "class_path" in text or (takes_objects and (str not in types or _may_be_imported(text))) for text in texts
        ):
            raise _refusal_of_objects([name])
    return as_written(saved)


def as_written(value: Any, namespace_class: bool = True) -> Any:
    """A saved setting as a config file would have it. Without `namespace_class`, a `Namespace` is only its dict."""
    if isinstance(value, argparse.Namespace):
        entries = as_written(vars(value), namespace_class)
        return {"class_path": "argparse.Namespace", "dict_kwargs": entries} if namespace_class else entries
    if isinstance(value, dict):
        return {_as_key(key): as_written(entry, namespace_class) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [as_written(entry, namespace_class) for entry in value]
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return str(value) if isinstance(value, PurePath) else value


def _as_key(key: Any) -> Any:
    return key if isinstance(key, tuple) else as_written(key)


def _may_be_imported(text: str) -> bool:
    """As the path of a class, or by way of a config file. Looking for a top-level module does not run it."""
    package, dot, rest = text.strip().partition(".")
    is_a_config = rest.lower().endswith(("yaml", "yml", "json")) or os.path.isfile(text)
    is_a_package = package.isidentifier() and (package in sys.modules or find_spec(package) is not None)
    return is_a_config or (bool(dot) and is_a_package)


def _names_a_class(value: Any) -> bool:
    return names_a_class(as_written(value, namespace_class=False))


def _refusal_of_objects(names: list[str]) -> ValueError:
    return ValueError(
        f"The checkpoint's settings {names} are objects, which are never built from a checkpoint. Give the "
        "--config that it was trained with."
    )


def _types_in(hint: Any, around: tuple[Any, ...] = ()) -> Iterator[Any]:
    """A dataclass stands for its fields."""
    origin = get_origin(hint)
    if origin is Literal:
        yield str
    elif is_dataclass(hint):
        fields = () if hint in around else _hints_of(hint).values()
        yield from (one for field in fields for one in _types_in(field, (*around, hint)))
    elif origin in (type, Callable) or not get_args(hint):
        yield origin or hint
    else:
        yield from (one for part in get_args(hint) if part is not ... for one in _types_in(part, around))


def _hints_of(owner: Any) -> dict[str, Any]:
    try:
        return get_type_hints(owner)
    except (NameError, TypeError):  # a type that is imported only for checking
        return {}


def _texts_in(value: Any) -> list[str]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] if isinstance(value, str) else [text for item in items for text in _texts_in(item)]


def _takes_any(kind: Any) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in inspect.signature(kind).parameters.values())


def _called(kind: Any, saved: dict[str, Any], given: dict[str, Any], section: Section, key: str) -> Any:
    """Only the call shows which names `**kwargs` takes."""
    try:
        return kind(**saved, **given)
    except TypeError as error:
        found = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if found is None or found[1] not in (saved | given).keys() - inspect.signature(kind).parameters.keys():
            raise
        if found[1] in given:
            raise ValueError(
                f"{section.class_path} has no setting {found[1]!r}. Correct --{key}.{found[1]}, or leave it out."
            ) from error
    # Such as the learning rate of the LightningModule that held this net.
    return _called(kind, {name: value for name, value in saved.items() if name != found[1]}, given, section, key)


def _find_class(section: Section, key: str) -> Any:
    try:
        return pkgutil.resolve_name(str(section.class_path))
    except (AttributeError, ImportError, ValueError) as error:
        folder = " There is no folder of that name either." if key == "data" else ""
        raise ValueError(
            f"Cannot import the {key} {section.class_path!r}: {error}. Give the name of a class of this library, or a "
            f"path such as my_package.MyClass.{folder}"
        ) from error
