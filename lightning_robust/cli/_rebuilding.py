"""The class and the settings of a module: those of its checkpoint, with the user's on top."""

import inspect
import pkgutil
from typing import Any

from jsonargparse import ArgumentParser

from lightning_robust import modules
from lightning_robust.cli._arguments import Section, as_words, full_path
from lightning_robust.modules._classifier import CHECKPOINT_KEY


def with_saved_class(section: Section, checkpoint: dict[str, Any]) -> Section:
    saved = checkpoint.get(CHECKPOINT_KEY, {}).get("module")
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
    if objects := [key for key, value in saved.items() if _names_a_class(value)]:
        raise ValueError(
            f"The checkpoint's settings {objects} are objects, which are never built from a checkpoint. Give the "
            "--config that it was trained with."
        )
    return saved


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


def changed_settings(built: object, saved: dict[str, Any]) -> list[str]:
    """A sentence if the module or data module now has other hyperparameters than in training."""
    own = getattr(built, "hparams", {})
    changes = [
        f"{key}={own[key]!r} in place of {value!r}"
        for key, value in saved.items()
        if key in own and not key.startswith("_") and not _names_a_class(value) and _plain(own[key]) != _plain(value)
    ]
    return [f"{type(built).__name__} has other settings than in training: {', '.join(changes)}."] if changes else []


def _find_class(section: Section, key: str) -> Any:
    try:
        return pkgutil.resolve_name(str(section.class_path))
    except (AttributeError, ImportError, ValueError) as error:
        raise ValueError(
            f"Cannot import the {key} {section.class_path!r}: {error}. Give the name of a class of this library, or a "
            "path such as my_package.MyClass."
        ) from error


def _names_a_class(value: Any) -> bool:
    if isinstance(value, dict):
        return "class_path" in value or any(map(_names_a_class, value.values()))
    return isinstance(value, list | tuple) and any(map(_names_a_class, value))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value
