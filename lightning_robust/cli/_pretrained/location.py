"""Telling a pretrained model from a checkpoint file, and reading its configuration."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from lightning_robust.core.errors import import_extra

_CONFIG = "config.json"
_PREFIX = re.compile("hf[-_]hub:")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE = re.compile(r"\.(ckpt|ckp|chkpt|pt2?|pth|bin|safetensors|tar|gz|zip|pkl|onnx|h5|npz|json|ya?ml)$", re.IGNORECASE)
_USUAL_FOLDERS = {"checkpoint", "checkpoints", "ckpt", "ckpts", "lightning_logs", "logs", "model", "models", "weights"}
_USUAL_FOLDERS |= {"experiments", "out", "output", "outputs", "results", "runs"}


class Location(NamedTuple):
    name: str
    is_local: bool

    @property
    def title(self) -> str:
        return Path(self.name).resolve().name if self.is_local else self.name


def locate(text: str, has_class: bool) -> Location | None:
    """`None` for what can only be a checkpoint. Nothing that looks like a path is sent to the hub.

    Args:
        text: As the user wrote it.
        has_class: Whether `--model` was given, which only a checkpoint needs.
    """
    path = Path(text).expanduser()
    if prefix := _PREFIX.match(text):
        return Location(text[prefix.end() :], is_local=False)
    if (path / _CONFIG).is_file():
        return Location(str(path), is_local=True)
    if inside := [config.parent for config in path.glob(f"*/{_CONFIG}")]:
        last = max(inside, key=lambda folder: (len(folder.name), folder.name))  # checkpoint-10 follows checkpoint-5
        others = f" It is the last of {len(inside)} such folders." if len(inside) > 1 else ""
        raise ValueError(f"{path} has no {_CONFIG}, and {last} has one. Name that folder.{others}")
    if path.exists() or has_class or _FILE.search(text):
        return None
    if not _HUB_NAME.fullmatch(text):
        hint = ", or give a model of the Hugging Face Hub with its owner, as in timm/resnet18.a1_in1k"
    elif path.parent.exists() or path.parent.name.lower() in _USUAL_FOLDERS:
        hint = f", or write hf-hub:{text} for a model of the Hugging Face Hub"
    else:
        return Location(text, is_local=False)
    raise FileNotFoundError(f"There is no checkpoint {text}. Check the path{hint}.")


def refuse_file_of_pretrained(path: Path) -> None:
    """For weights whose class is not known."""
    try:
        read_config(Location(str(path.parent), is_local=True))
    except (OSError, ValueError):
        return
    raise ValueError(
        f"{path} holds only weights, and the {_CONFIG} beside it describes a model. To audit that, name the folder: "
        f"lightning-robust audit {path.parent}. For another model, name its class with --model."
    )


def read_config(location: Location) -> dict[str, Any]:
    path = Path(location.name, _CONFIG) if location.is_local else _download_config(location.name)
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}. Save the model again.") from error
    if not isinstance(config, dict) or not {"architecture", "model_type"} & config.keys():
        raise ValueError(
            f"The {_CONFIG} of {location.name} is neither timm's nor that of transformers. For another kind of model, "
            "name its file of weights, and its class with --model."
        )
    return config


def _download_config(name: str) -> Path:
    hub = import_extra("huggingface_hub", "pretrained")
    try:
        return Path(hub.hf_hub_download(name, _CONFIG))
    except Exception as error:  # the kind depends on the hub's version and on its HTTP client
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"There is no checkpoint {name}, and the Hugging Face Hub gave no model of that name. Check the spelling "
            f"and the connection, and for a private model run: hf auth login. The hub's client said: {reason}"
        ) from error
