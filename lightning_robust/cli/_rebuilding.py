"""The class and the settings of a module and of its data: those of its checkpoint, with the user's on top."""

import inspect
import pkgutil
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

from lightning_robust import data, modules
from lightning_robust.cli._arguments import Section, as_words
from lightning_robust.cli._changed_settings import is_harmless, names_a_class
from lightning_robust.cli._text_settings import full_path
from lightning_robust.core.discovery.transfer_hooks import own_hook
from lightning_robust.data.internal import read_entry, read_record

_OUR_DATA = {full_path("data", name) for name in data.__all__}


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
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    saved = {key: value for key, value in checkpoint.get("hyper_parameters", {}).items() if not key.startswith("_")}
    whole = accepted.get(checkpoint.get("hparams_name", ""))
    if whole is not None and whole.kind is not whole.VAR_KEYWORD:  # from save_hyperparameters(config)
        saved = {whole.name: saved}
    saved = {key: value for key, value in saved.items() if (takes_any or key in accepted) and key not in section.keys}
    if objects := [key for key, value in saved.items() if names_a_class(value)]:
        raise ValueError(
            f"The checkpoint's settings {objects} are objects, which are never built from a checkpoint. Give the "
            "--config that it was trained with."
        )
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
            if key in accepted and not is_harmless(key) and isinstance(value, bool | int | float | str | list | tuple)
        }
        saved = {key: value for key, value in saved.items() if not names_a_class(value)}
    return {key: value for key, value in saved.items() if key not in section.keys}


def build(key: str, section: Section, saved: dict[str, Any]) -> Any:
    """Saved values are passed as they are. Only the user's are parsed."""
    kind, parser = _find_class(section, key), ArgumentParser(exit_on_error=False)
    parser.add_argument("--config", action="config")
    settings: dict[str, Any] = {"skip": set(saved), "fail_untyped": False}
    if inspect.isclass(kind):
        parser.add_class_arguments(kind, key, instantiate=False, **settings)
    else:
        parser.add_function_arguments(kind, key, **settings)
    config = [("--config", {key: section.settings})] if section.settings else []
    given = parser.instantiate(parser.parse_args(as_words([*config, *section.flags])))
    return kind(**saved, **{name: given[key][name] for name in section.keys})


def _find_class(section: Section, key: str) -> Any:
    try:
        return pkgutil.resolve_name(str(section.class_path))
    except (AttributeError, ImportError, ValueError) as error:
        folder = " There is no folder of that name either." if key == "data" else ""
        raise ValueError(
            f"Cannot import the {key} {section.class_path!r}: {error}. Give the name of a class of this library, or a "
            f"path such as my_package.MyClass.{folder}"
        ) from error
