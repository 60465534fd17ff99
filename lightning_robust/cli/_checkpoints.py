"""Reading a checkpoint without running any of it, and loading its weights."""

import argparse
import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from lightning_robust.cli._file_formats import is_safetensors, refuse_other_formats
from lightning_robust.cli._state_dict import AVERAGED_COUNT, load_whole
from lightning_robust.cli._weight_sets import is_from_lightning, note_on_averaging, only_weights, written

_FOUND_UNDER = "lightning_robust_found_under"
_TYPE_CODES = "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "SUMm"


class _UnsafeArrayError(ValueError):
    """Its text names the array."""


def allowing_inert_types() -> AbstractContextManager[None]:
    """Lets `weights_only=True` read the mere data that training scripts save beside their weights."""
    # NumPy's own constructors could make arrays of objects, so a file gets narrower ones under their names.
    named: dict[str, Any] = {"argparse.Namespace": argparse.Namespace, "numpy.dtype": _dtype}
    named |= {"numpy.ndarray": _empty_array, "builtins.bytes": _no_bytes}
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):  # NumPy 1 and 2
        named |= {f"{module}._reconstruct": _empty_array, f"{module}.scalar": _scalar}
    for module in ("pathlib", "pathlib._local"):  # the second is Python 3.13's
        for system, pure in (("Posix", PurePosixPath), ("Windows", PureWindowsPath)):
            is_native = (system == "Windows") == (os.name == "nt")
            named |= {f"{module}.Pure{system}Path": pure, f"{module}.{system}Path": Path if is_native else pure}
    # torch fills in only instances of listed types. No file can call these, since a name that it gives has a dot.
    named |= {"ndarray": np.ndarray} | {f"dtype {code}": type(np.dtype(code)) for code in _TYPE_CODES}
    return torch.serialization.safe_globals([(value, name) for name, value in named.items()])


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
    entries = content.items() if keys and isinstance(content, Mapping) else ()
    beside = {
        key: vars(value) if isinstance(value, argparse.Namespace) else value  # settings are read as dicts
        for key, value in entries
        if key != "pytorch-lightning_version"
    }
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
    with path.open("rb") as file, allowing_inert_types():  # given a path, torch would go by the suffix
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # damage shows as almost any kind
            found = re.search(r"GLOBAL (\S+)", str(error))
            if found or isinstance(error, _UnsafeArrayError):
                raise ValueError(
                    f"{path} holds a {_object_in(path, found[1]) if found else error}, and loading that could run "
                    "code. Save only tensors and plain values, as torch.save(model.state_dict(), path) does."
                ) from error
            raise ValueError(
                f"{path} is damaged, or is no PyTorch checkpoint with the default pickle_protocol. Copy or save it "
                "again."
            ) from error


def _dtype(code: str, *_: Any) -> np.dtype:
    dtype = np.dtype(code, copy=True)
    if dtype.char not in _TYPE_CODES:
        raise _UnsafeArrayError(f"NumPy array of {'objects' if dtype.hasobject else 'records'}")
    return dtype


def _empty_array(*_: Any) -> np.ndarray:
    return np.empty(0)


def _scalar(dtype: np.dtype, data: bytes = b"") -> np.generic:
    dtype = _dtype(dtype.str)
    return np.frombuffer(data, dtype)[0] if data else dtype.type()


def _no_bytes() -> bytes:
    """How pickle writes the data of an empty array."""
    return b""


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
