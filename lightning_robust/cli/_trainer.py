"""`fit`, `validate` and `test`, which are Lightning's own."""

import itertools
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback

# A class can go by its bare name once it is imported.
from lightning_robust import callbacks, geometric, metrics  # noqa: F401
from lightning_robust._errors import warn
from lightning_robust.cli._arguments import Arguments, as_words
from lightning_robust.cli._checkpoints import read_checkpoint
from lightning_robust.cli._rebuilding import changed_settings, saved_settings, with_saved_class

_LEFT_TO_LIGHTNING = ("best", "last", "hpc", "null")


def run_trainer(command: str, words: list[str]) -> None:
    arguments = Arguments(words)
    path, checkpoint = str(arguments.last_value("ckpt_path") or "null"), {}
    if path not in _LEFT_TO_LIGHTNING and "://" not in path and not Path(path).is_dir():
        checkpoint = read_checkpoint(Path(path).expanduser())
        model = with_saved_class(arguments.take_section("model"), checkpoint)
        settings = saved_settings(model, checkpoint) | model.settings
        arguments.options[:0] = [("--model", {"class_path": model.class_path, "init_args": settings}), *model.flags]
    saved = checkpoint.get("hyper_parameters", {})
    del checkpoint  # Lightning reads the weights itself
    _RobustCLI([command, *as_words(arguments.options)], saved)


class _SaveEachConfig(SaveConfigCallback):
    """Takes a new name where Lightning would refuse to run: after a resume, or beside the user's own config.yaml."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder = Path(trainer.log_dir or "")
        names = (f"config-{number}.yaml" if number else "config.yaml" for number in itertools.count())
        self.config_filename = next(name for name in names if not (folder / name).exists())
        super().setup(trainer, pl_module, stage)


class _RobustCLI(LightningCLI):
    def __init__(self, args: list[str], saved: dict[str, Any]) -> None:
        self._saved = saved
        settings = {"prog": "lightning-robust", "exit_on_error": False}
        super().__init__(args=args, parser_kwargs=settings, save_config_callback=_SaveEachConfig)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)  # Lightning would warn that these are not the process's own

    def _parse_ckpt_path(self) -> None:
        """The checkpoint's settings are among the arguments already, where they do not override the user's."""

    def before_instantiate_classes(self) -> None:
        self.config[self.config.subcommand].weights_only = True

    def after_instantiate_classes(self) -> None:
        for message in changed_settings(self.model, self._saved):
            warn(message)

    def after_fit(self) -> None:
        if self.trainer.limit_train_batches and self.trainer.num_training_batches == 0:
            raise ValueError("The training set is empty, so nothing was trained. Check its path and any filter.")

    def after_validate(self) -> None:
        _check_measured(self.trainer.num_val_batches, "validation")

    def after_test(self) -> None:
        _check_measured(self.trainer.num_test_batches, "test")


def _check_measured(batches: Any, split: str) -> None:
    if not any(batches):
        raise ValueError(f"The {split} set is empty, so nothing was measured. Check its path and any filter.")
