"""`fit`, `validate` and `test`, which are Lightning's own."""

import copy
import itertools
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback
from lightning.pytorch.strategies import Strategy

# A class can go by its bare name once it is imported.
from lightning_robust import callbacks, geometric, metrics  # noqa: F401
from lightning_robust.cli._arguments import Arguments, Section, as_words
from lightning_robust.cli._changed_settings import changed_settings
from lightning_robust.cli._checkpoints import allowing_inert_types, read_checkpoint
from lightning_robust.cli._rebuilding import (
    as_written,
    for_the_parser,
    saved_data_settings,
    saved_settings,
    with_saved_class,
    with_saved_data,
)
from lightning_robust.cli._weight_sets import is_from_lightning
from lightning_robust.core.errors import warn
from lightning_robust.data.internal import DataRecord, ImageDataModule, read_record

_LEFT_TO_LIGHTNING = ("best", "last", "hpc", "null")
_SPLITS = {"fit": "train", "validate": "val", "test": "test"}


def run_trainer(command: str, words: list[str]) -> None:
    arguments = Arguments(words)
    path, checkpoint = str(arguments.last_value("ckpt_path") or "null"), {}
    if path not in _LEFT_TO_LIGHTNING and "://" not in path and not Path(path).is_dir():
        checkpoint = read_checkpoint(Path(path).expanduser())
        if not is_from_lightning(checkpoint):
            raise ValueError(
                f"{path} holds weights, but is no Lightning checkpoint, which --ckpt_path needs. Measure them with: "
                f"lightning-robust audit {path} --model my_package.MyNet. To {command} with them, load them in the "
                "module's __init__, and leave out --ckpt_path."
            )
        model = with_saved_class(arguments.take_section("model"), checkpoint)
        settings = for_the_parser("model", model, saved_settings(model, checkpoint)) | model.settings
        arguments.options[:0] = [("--model", {"class_path": model.class_path, "init_args": settings}), *model.flags]
        _add_saved_data(arguments, checkpoint, model, _SPLITS[command])
    saved = [as_written(checkpoint.get(key, {})) for key in ("hyper_parameters", "datamodule_hyper_parameters")]
    record = read_record(checkpoint)
    del checkpoint  # Lightning reads the weights itself
    _RobustCLI([command, *as_words(arguments.options)], saved, record)


def _add_saved_data(arguments: Arguments, checkpoint: dict[str, Any], model: Section, split: str) -> None:
    given = copy.deepcopy(arguments).take_section("data")
    data = with_saved_data(given, checkpoint, model, split)
    if saved := saved_data_settings(data, checkpoint):
        saved = for_the_parser("data", data, saved)
        # A class has to come before its settings, and a change of class would drop them.
        place = 0 if given.class_path is None else len(arguments.options)
        arguments.options.insert(place, ("--data", {"class_path": data.class_path, "init_args": saved}))


def _load_checkpoint(strategy: Strategy, *args: Any, **kwargs: Any) -> dict[str, Any]:
    with allowing_inert_types():
        return type(strategy).load_checkpoint(strategy, *args, **kwargs)


class _SaveEachConfig(SaveConfigCallback):
    """Takes a new name where Lightning would refuse to run: after a resume, or beside the user's own config.yaml."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder = Path(trainer.log_dir or "")
        names = (f"config-{number}.yaml" if number else "config.yaml" for number in itertools.count())
        self.config_filename = next(name for name in names if not (folder / name).exists())
        super().setup(trainer, pl_module, stage)


class _RefuseEmptySet(Callback):
    """A callback, since only the processes that a strategy spawns know how many batches there were."""

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        split, batches = (
            ("test", trainer.num_test_batches) if stage == "test" else ("validation", trainer.num_val_batches)
        )
        if not any(batches):
            raise ValueError(f"The {split} set is empty, so nothing was measured. Check its path and any filter.")


class _RobustCLI(LightningCLI):
    def __init__(self, args: list[str], saved: list[dict[str, Any]], record: DataRecord | None) -> None:
        self._saved, self._record = saved, record
        settings = {"prog": "lightning-robust", "exit_on_error": False}
        super().__init__(args=args, parser_kwargs=settings, save_config_callback=_SaveEachConfig)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)  # Lightning would warn that these are not the process's own
        # Lightning would put the settings of that checkpoint over the user's. They are among the arguments already.
        self._ckpt_path = self.config[self.config.subcommand].pop("ckpt_path", None)

    def before_instantiate_classes(self) -> None:
        config = self.config[self.config.subcommand]
        config.ckpt_path, config.weights_only = self._ckpt_path, True

    def after_instantiate_classes(self) -> None:
        # Lightning reads the file again, perhaps in a spawned process, which gets the strategy and not our context.
        vars(self.trainer.strategy)["load_checkpoint"] = partial(_load_checkpoint, self.trainer.strategy)
        if self.subcommand != "fit":
            self.trainer.callbacks.append(_RefuseEmptySet())  # type: ignore[attr-defined]
        if isinstance(self.datamodule, ImageDataModule):  # Lightning restores only the class that was saved
            self.datamodule._restored = self._record
        for built, saved in zip((self.model, self.datamodule), self._saved, strict=True):
            changes = changed_settings(built, saved)
            for message in filter(None, changes if self.subcommand == "fit" else [changes.of_result]):
                warn(message)  # the user asked for them, so the result is right

    def after_fit(self) -> None:
        if self.trainer.limit_train_batches and self.trainer.num_training_batches == 0:
            raise ValueError("The training set is empty, so nothing was trained. Check its path and any filter.")
