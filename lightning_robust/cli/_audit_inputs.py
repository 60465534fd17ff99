"""The module and the loader of an audit, set up in the order in which a Trainer would."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric, seed_everything
from torch import nn

from lightning_robust.attacks._subject import random_state
from lightning_robust.cli._arguments import Section
from lightning_robust.cli._checkpoints import load_weights, read_checkpoint
from lightning_robust.cli._rebuilding import build, changed_settings, saved_settings, with_saved_class

_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class AuditInputs:
    """Building it reads the checkpoint, so that a bad one fails before any rank starts.

    Attributes:
        details: What was audited, for the report.
        caveats: Ways in which that may differ from what was trained.
    """

    def __init__(self, path: Path | None, model: Section, data: Section) -> None:
        self._path, self._data = path, data
        self._checkpoint = {} if path is None else read_checkpoint(path)
        self._model = with_saved_class(model, self._checkpoint)
        self._saved = saved_settings(self._model, self._checkpoint)
        if data.class_path is None and data.keys:
            raise ValueError(f"The data's settings {sorted(data.keys)} have no class. Name one with --data.")
        self.details = {"Checkpoint": "None" if path is None else path.name}
        self.caveats = [] if path else ["No checkpoint was given, so the weights are those that the class starts with."]
        self.class_names: list[str] | None = None

    def prepare(self, fabric: Fabric, split: str, seed: bool | int | None) -> tuple[nn.Module, Any]:
        checkpoint, self._checkpoint = self._checkpoint, {}  # it may hold an optimiser's state too
        is_seeded = seed is not None and not isinstance(seed, bool)
        seed_everything(seed if is_seeded else 0, workers=True, verbose=False)  # the ranks have to split alike
        module = build("model", self._model, self._saved)
        if not isinstance(module, nn.Module):
            raise TypeError(f"--model has to give an nn.Module, and {self._model.class_path} gave {module!r}.")
        before = random_state(torch.device("cpu"))
        source = module if self._data.class_path is None else build("data", self._data, {})
        make_loader = _loader_hook(source, split)
        owners = [source] if source is module else [source, module]
        if fabric.local_rank == 0:
            for owner in owners:
                _call(owner, "prepare_data")
        fabric.barrier()
        stage = "test" if split == "test" else "validate"
        _call(source, "setup", stage)
        if not is_seeded and random_state(torch.device("cpu")) != before:
            self.caveats.append(
                "Setting up the data drew global random numbers. If they split it, training samples are among those "
                "audited. Give the split a generator of its own, or give the training run's --seed_everything."
            )
        if source is not module:
            _call(module, "setup", stage)
            self.caveats += changed_settings(source, checkpoint.get("datamodule_hyper_parameters", {}))
        _call(module, "configure_model")
        if self._path is not None:
            self.caveats += load_weights(module, checkpoint, self._path)
        self.caveats += changed_settings(module, checkpoint.get("hyper_parameters", {}))
        self._describe(owners, split)
        loader = make_loader()
        if isinstance(loader, list | tuple | dict):
            raise ValueError(
                f"{split}_dataloader() gives a {type(loader).__name__}, and an audit takes one DataLoader."
            )
        return module, loader

    def _describe(self, owners: list[Any], split: str) -> None:
        self.details["Module"] = _written(self._model, self._saved)
        self.details["Data"] = f"The {split} set of {_written(self._data, {}) if len(owners) > 1 else 'the module'}"
        self.caveats += [
            f"{type(owner).__name__}.{hook} was not applied. If it changes test inputs, move that into forward()."
            for owner in owners
            for hook in _BATCH_HOOKS
            if _defines(owner, hook)
        ]
        names = getattr(owners[0], "classes", None)
        if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
            self.class_names = list(names)


def _loader_hook(source: Any, split: str) -> Callable[[], Any]:
    if not _defines(source, f"{split}_dataloader"):
        raise ValueError(
            f"{type(source).__name__} has no {split}_dataloader(). Give --data a LightningDataModule that has one, "
            "such as DigitsDataModule, or choose another --split."
        )
    return getattr(source, f"{split}_dataloader")


def _defines(owner: Any, hook: str) -> bool:
    return hasattr(owner, hook) and not getattr(getattr(owner, hook), "__qualname__", "").startswith("DataHooks.")


def _call(owner: Any, hook: str, *arguments: str) -> None:
    if hasattr(owner, "prepare_data"):  # a plain nn.Module has no hooks, whatever its methods are called
        getattr(owner, hook, lambda *_: None)(*arguments)


def _written(section: Section, saved: dict[str, Any]) -> str:
    flags = {name.partition(".")[2]: value for name, value in section.flags}
    return f"{section.class_path}({', '.join(f'{k}={v}' for k, v in (saved | section.settings | flags).items())})"
