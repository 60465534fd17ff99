"""Reading a checkpoint without running any of it, and loading its weights."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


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


def load_weights(module: nn.Module, checkpoint: dict[str, Any], path: Path) -> str:
    """Returns a sentence if the weights changed their type, and otherwise nothing."""
    if hasattr(module, "on_load_checkpoint") and "pytorch-lightning_version" in checkpoint:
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
    saved, loaded = (_float_types(weights) for weights in (state, module.state_dict()))
    return "" if saved == loaded else f"The checkpoint's weights are {saved}, and were audited as {loaded}."


def _float_types(state: Mapping[str, Any]) -> str:
    tensors = (value for value in state.values() if isinstance(value, Tensor) and value.is_floating_point())
    return " and ".join(sorted({str(tensor.dtype).removeprefix("torch.") for tensor in tensors}))


def _uncompiled(name: str) -> str:
    return name.replace("_orig_mod.", "")
