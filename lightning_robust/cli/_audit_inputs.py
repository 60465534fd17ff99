"""The module, the data and the weights of an audit, and how they may differ from what was trained."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import seed_everything
from torch import nn

from lightning_robust._shadowing import shadowed
from lightning_robust.cli._arguments import Section
from lightning_robust.cli._checkpoints import load_weights, read_checkpoint
from lightning_robust.cli._rebuilding import build, changed_settings, saved_settings, with_saved_class
from lightning_robust.core.discovery.transfer_hooks import own_hook
from lightning_robust.core.random_state import RandomState


class AuditInputs:
    """Building it reads the checkpoint, so that a bad one fails before the data is set up.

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
        self._is_seeded = self._data_drew = False

    def build(self, split: str, seed: bool | int | None) -> tuple[nn.Module, Any]:
        """The module, and whatever has the data loader: a data module, or the module again."""
        self._is_seeded = seed is not None and not isinstance(seed, bool)
        seed_everything(seed if self._is_seeded else 0, workers=True, verbose=False)  # the ranks have to split alike
        module = build("model", self._model, self._saved)
        if not isinstance(module, nn.Module):
            raise TypeError(f"--model has to give an nn.Module, and {self._model.class_path} gave {module!r}.")
        before = RandomState(())
        source = module if self._data.class_path is None else build("data", self._data, {})
        self._data_drew = before.has_advanced()
        if own_hook(source, f"{split}_dataloader") is None:
            raise ValueError(
                f"{type(source).__name__} has no {split}_dataloader(). Give --data a LightningDataModule that has "
                "one, such as DigitsDataModule, or choose another --split."
            )
        return module, source

    @contextmanager
    def watching_setup(self, source: Any) -> Iterator[None]:
        """Notes whether the data's own hooks draw global random numbers."""

        def watched(hook: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(hook)
            def run(*args: Any, **kwargs: Any) -> None:
                before = RandomState(())
                hook(*args, **kwargs)
                self._data_drew |= before.has_advanced()

            return run

        with ExitStack() as stack:
            for name in ("prepare_data", "setup") if hasattr(source, "prepare_data") else ():
                if (hook := own_hook(source, name)) is not None:
                    stack.enter_context(shadowed(source, name, watched(hook)))
            yield

    def load(self, module: nn.Module, source: Any, split: str) -> None:
        """After the Trainer has set both up, since a module may make its layers only then."""
        checkpoint, self._checkpoint = self._checkpoint, {}  # it may hold an optimiser's state too
        if self._data_drew and not self._is_seeded:
            self.caveats.append(
                "Setting up the data drew global random numbers. If they split it, training samples are among those "
                "audited. Give the split a generator of its own, or give the training run's --seed_everything."
            )
        if source is not module:
            self.caveats += changed_settings(source, checkpoint.get("datamodule_hyper_parameters", {}))
        if self._path is not None:
            self.caveats += load_weights(module, checkpoint, self._path)
        self.caveats += changed_settings(module, checkpoint.get("hyper_parameters", {}))
        self.details["Module"] = _written(self._model, self._saved)
        self.details["Data"] = f"The {split} set of {'the module' if source is module else _written(self._data, {})}"
        names = getattr(source, "classes", None)
        if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
            self.class_names = list(names)


def _written(section: Section, saved: dict[str, Any]) -> str:
    flags = {name.partition(".")[2]: value for name, value in section.flags}
    return f"{section.class_path}({', '.join(f'{k}={v}' for k, v in (saved | section.settings | flags).items())})"
