"""Reading a checkpoint without running any of it, and rebuilding its module."""

import inspect
import pkgutil
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust import modules
from lightning_robust.cli._arguments import Arguments, with_full_path
from lightning_robust.modules._classifier import CHECKPOINT_KEY


def read_checkpoint(path: Path) -> dict[str, Any]:
    """A file that holds nothing but weights comes back under `"state_dict"` too."""
    if path.is_dir():
        raise ValueError(
            f"{path} is a folder. Name a checkpoint file, or join a sharded checkpoint with: "
            f"python -m lightning.pytorch.utilities.consolidate_checkpoint {path}"
        )
    if not path.exists():
        raise FileNotFoundError(f"There is no checkpoint {path}. Check the path.")
    with path.open("rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # damage shows as almost any kind
            if found := re.search(r"GLOBAL (\S+)", str(error)):
                raise ValueError(
                    f"{path} holds a {found[1]}, and loading that could run code. Save only tensors and plain "
                    "values, as torch.save(model.state_dict(), path) does."
                ) from error
            raise ValueError(f"{path} is damaged, or is no PyTorch checkpoint. Copy or save it again.") from error
    if isinstance(content, Mapping) and isinstance(content.get("state_dict"), Mapping):
        return dict(content)
    if isinstance(content, Mapping) and any(isinstance(value, Tensor) for value in content.values()):
        return {"state_dict": content}
    raise ValueError(f'{path} holds no weights. Save the state_dict by itself, or under the key "state_dict".')


def start_from_saved_module(arguments: Arguments, checkpoint: dict[str, Any]) -> None:
    """Put the checkpoint's class and settings first, so that the user's own come on top."""
    given = arguments.values_of("model")
    names = [entry.get("class_path") if isinstance(entry, dict) else entry for entry in given]
    saved_name = checkpoint.get(CHECKPOINT_KEY, {}).get("module")
    name = next(filter(None, reversed(names)), with_full_path(saved_name) if saved_name in modules.__all__ else None)
    if name is None:  # importing a class that a file names would run code
        raise ValueError(
            "The checkpoint does not name a module of this library. Name its class, as in --model StandardCNN or "
            "--model my_package.MyModule, or give the --config that it was trained with."
        )
    accepted = inspect.signature(_find_class(name)).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    saved = {
        key: value
        for key, value in checkpoint.get("hyper_parameters", {}).items()
        if key in accepted or (takes_any and not key.startswith("_"))
    }
    plain = {key: value for key, value in saved.items() if _is_plain(value)}
    if missing := [key for key in saved if key not in plain and not _gives_setting(arguments, key)]:
        raise ValueError(
            f"The checkpoint's settings {missing} are objects, which are never built from a checkpoint. Give the "
            "--config that it was trained with."
        )
    arguments.options.insert(0, ("--model", {"class_path": name, "init_args": plain}))


def _gives_setting(arguments: Arguments, key: str) -> bool:
    sections = [
        entry.get("init_args", entry) or {} for entry in arguments.values_of("model") if isinstance(entry, dict)
    ]
    flags = (f"--model.{key}", f"--model.init_args.{key}")
    return any(key in section for section in sections) or any(name in flags for name, _ in arguments.options)


def _find_class(name: Any) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot import the model {name!r}: {error}. Give a path such as my_package.MyModule, or one of "
            f"{', '.join(modules.__all__)}."
        ) from error


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return "class_path" not in value and all(map(_is_plain, (*value, *value.values())))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def load_weights(module: nn.Module, checkpoint: dict[str, Any], path: Path) -> None:
    if hasattr(module, "on_load_checkpoint") and "pytorch-lightning_version" in checkpoint:
        module.configure_model()  # type: ignore[operator]
        module.on_load_checkpoint(checkpoint)  # type: ignore[operator]
    own = {_uncompiled(name): name for name in module.state_dict()}
    state = {own.get(_uncompiled(name), name): value for name, value in checkpoint["state_dict"].items()}
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        first_problem = " ".join(str(error).splitlines()[1:2]).strip()[:200]
        raise ValueError(
            f"The weights in {path} do not fit this {type(module).__name__}. Give --model the class and settings "
            f"that it was trained with. {first_problem}"
        ) from error


def _uncompiled(name: str) -> str:
    return name.replace("_orig_mod.", "")
