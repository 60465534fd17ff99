"""Reading a checkpoint without running any of it, and loading its weights."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from lightning_robust.cli._file_formats import is_safetensors, refuse_other_formats
from lightning_robust.cli._state_dict import AVERAGED_COUNT, load_whole
from lightning_robust.cli._weight_sets import is_from_lightning, note_on_averaging, only_weights, written

_FOUND_UNDER = "lightning_robust_found_under"


def read_checkpoint(path: Path) -> dict[str, Any]:
    """The weights come back under `"state_dict"`, wherever the file has them."""
    if path.is_dir():
        raise ValueError(
            f"{path} is a folder. Name a checkpoint file, or join a sharded checkpoint with: "
            f"python -m lightning.pytorch.utilities.consolidate_checkpoint {path}"
        )
    if not path.exists():
        raise FileNotFoundError(f"There is no checkpoint {path}. Check the path.")
    if is_safetensors(path):
        return {"state_dict": _read_safetensors(path)}
    refuse_other_formats(path)
    content = _read_torch_file(path)
    if isinstance(content, Mapping) and is_from_lightning(content):
        return dict(content)
    keys, weights = only_weights(content, path)
    beside = {key: value for key, value in content.items() if keys and key != "pytorch-lightning_version"}
    return beside | {"state_dict": weights, _FOUND_UNDER: keys}


def load_weights(module: nn.Module, checkpoint: dict[str, Any], path: Path) -> str:
    """Returns what the report should say of which weights were taken and how renamed, which may be nothing."""
    if is_from_lightning(checkpoint):
        if hasattr(module, "on_load_checkpoint"):
            module.on_load_checkpoint(checkpoint)  # type: ignore[operator]
        source = note_on_averaging(checkpoint, module, path)
    else:
        source = _note_on_source(checkpoint)
    renaming = load_whole(module, checkpoint["state_dict"], path)
    return f"{source} {renaming}".strip()


def note_on_float_type(module: nn.Module, checkpoint: dict[str, Any]) -> str:
    saved, loaded = (_float_types(weights) for weights in (checkpoint["state_dict"], module.state_dict()))
    return "" if saved == loaded else f"The checkpoint's weights are {saved}, and were audited as {loaded}."


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is a damaged safetensors file ({error}). Copy or save it again.") from error


def _read_torch_file(path: Path) -> Any:
    with path.open("rb") as file:  # given a path, torch would go by the suffix
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # damage shows as almost any kind
            if found := re.search(r"GLOBAL (\S+)", str(error)):
                raise ValueError(
                    f"{path} holds a {_object_in(path, found[1])}, and loading that could run code. Save only tensors "
                    "and plain values, as torch.save(model.state_dict(), path) does."
                ) from error
            raise ValueError(
                f"{path} is damaged, or is no PyTorch checkpoint with the default pickle_protocol. Copy or save it "
                "again."
            ) from error


def _object_in(path: Path, first_class: str) -> str:
    classes = [first_class]
    with suppress(Exception):  # it cannot list those of an older or a damaged file
        classes += torch.serialization.get_unsafe_globals_in_checkpoint(path)
    has_layers = any(name.startswith("torch.nn.modules.") for name in classes)
    return f"whole pickled module ({first_class})" if has_layers else first_class


def _note_on_source(checkpoint: Mapping[str, Any]) -> str:
    keys, is_average = checkpoint.get(_FOUND_UNDER, ()), AVERAGED_COUNT in checkpoint["state_dict"]
    place = "" if keys in ((), ("state_dict",)) else f" under {written(keys)}"
    return f"The {'averaged ' * is_average}weights{place} were audited." if place or is_average else ""


def _float_types(state: Mapping[str, Any]) -> str:
    tensors = (value for value in state.values() if isinstance(value, Tensor) and value.is_floating_point())
    return " and ".join(sorted({str(tensor.dtype).removeprefix("torch.") for tensor in tensors}))
