"""Fitting an image folder to the audited model: its preprocessing, its channels and its classes."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from torch import Tensor, nn
from torch.utils.data import default_collate

from lightning_robust.cli._pretrained.model import Pretrained
from lightning_robust.core.discovery.batch_reader import BatchReader
from lightning_robust.core.discovery.follower import StepFollower
from lightning_robust.core.discovery.model import find_model
from lightning_robust.core.discovery.silence import is_lightning_module
from lightning_robust.core.discovery.transfer_hooks import TransferHooks, own_hook
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.logits import class_logits
from lightning_robust.data.internal import AuditedFolder, DataRecord, ModelClasses, centre_square
from lightning_robust.nets import Normalize

_TRANSFER_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")


def set_preprocessing(
    folder: AuditedFolder, module: nn.Module, pretrained: Pretrained | None, options: Namespace
) -> Sequence[int]:
    """Returns the shape of an image."""
    if pretrained is not None:
        folder.preprocess = pretrained.preprocessing
        return pretrained.preprocessing.shape
    is_grey = getattr(module, "hparams", {}).get("in_channels") == 1
    # --mean and --std say how batches reach the model. Without a hook of the module's, nothing else would do it.
    normalises = options.mean is not None and not any(own_hook(module, name) for name in _TRANSFER_HOOKS)
    if is_grey or normalises:
        layer = Normalize(options.mean, options.std) if normalises else nn.Identity()
        folder.preprocess = functools.partial(_preprocess, size=folder.image_size, is_grey=is_grey, layer=layer)
    return 1 if is_grey else 3, folder.image_size, folder.image_size


def _preprocess(image: Any, size: int, is_grey: bool, layer: nn.Module) -> Tensor:
    return layer(centre_square(image.convert("L") if is_grey else image, size).unsqueeze(0))[0]


def classes_of(
    module: nn.Module,
    folder: AuditedFolder,
    pretrained: Pretrained | None,
    record: DataRecord | None,
    options: Namespace,
) -> ModelClasses:
    if pretrained is not None:
        classes = pretrained.classes
    elif record is not None and record.classes:
        classes = ModelClasses(len(record.classes), record.classes, are_folders=True, may_differ=not record.is_ours)
    else:
        classes = ModelClasses(_count_outputs(module, folder, options))
    if not (given := options.class_names):
        return classes
    if classes.names is not None:
        return classes._replace(ids=given) if len(given) == classes.outputs else classes
    if classes.outputs not in (None, len(given)):
        raise ValueError(f"There are {len(given)} class names for a model with {classes.outputs} classes.")
    return ModelClasses(len(given), given, may_differ=True)  # they may be only the names to show


def _count_outputs(module: nn.Module, folder: AuditedFolder, options: Namespace) -> int | None:
    """`None` if the model fails, which the audit then explains."""
    images = getattr(folder, f"{options.split}_dataloader")().dataset
    batch = default_collate([images[0], images[len(images) - 1]])
    path = options.submodule if is_lightning_module(module) else None
    try:
        model = module if is_lightning_module(module) else find_model(module, options.submodule)
        hooks = TransferHooks(model)
        with hooks.as_in_a_test():
            view = StepFollower(model, hooks.step, BatchReader(), path).follow(hooks(batch), 0)
            with evaluation_guard(module):
                return class_logits(view.model(view.inputs), len(view.inputs)).shape[1]
    except Exception:
        return None


def training_paths(*settings: Any) -> list[Path]:
    """The folders among a training run's settings that may hold its training images."""
    found: list[Path] = []
    for entries in (entry for entry in settings if isinstance(entry, Mapping)):
        for key, value in entries.items():
            words = str(key).lower().split("_")
            if not any(word.startswith(("val", "test", "eval", "log", "out", "default", "save")) for word in words):
                is_folder = isinstance(value, str) and os.path.isdir(os.path.expanduser(value))
                found += [Path(value).expanduser()] if is_folder else training_paths(value)
    return found
