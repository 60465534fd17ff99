"""`audit`: from a checkpoint and a data module to a report and an exit status."""

import logging
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from jsonargparse import ArgumentParser, Namespace
from lightning.fabric import Fabric
from lightning.pytorch import LightningDataModule
from torch import nn

# A class can go by its bare name once it is imported.
from lightning_robust import data  # noqa: F401
from lightning_robust._discovery import find_model
from lightning_robust._errors import RobustnessWarning, check_count, check_number
from lightning_robust._space import InputSpace
from lightning_robust.audit import audit
from lightning_robust.cli._arguments import Arguments
from lightning_robust.cli._checkpoints import load_weights, read_checkpoint, start_from_saved_module

_BELOW_THRESHOLD = 1
_ONLY_FOR_TRAINING = ("trainer", "seed_everything", "optimizer", "lr_scheduler", "ckpt_path", "weights_only", "verbose")
_SET_BY_THE_COMMAND = {"model", "loader", "space", "folder", "distributed"}


def run_audit(words: list[str]) -> int:
    arguments = Arguments(words)
    path, checkpoint = _find_checkpoint(arguments), None
    if path is not None:
        checkpoint = read_checkpoint(path)
        start_from_saved_module(arguments, checkpoint)
    _drop_training_keys(arguments)
    parser = _parser()
    options = parser.parse_args(arguments.words())
    if options.fail_under is not None and check_number("--fail-under", options.fail_under) > 1:
        raise ValueError(f"--fail-under is a share from 0 to 1. Did you mean {options.fail_under / 100:g}?")
    space = InputSpace(options.bounds, options.mean, options.std)
    torch.manual_seed(check_count("seed", options.seed, at_least=0))  # so that the ranks build and split alike
    options = (getattr(parser, "instantiate", None) or parser.instantiate_classes)(options)  # renamed in 4.49
    if path is not None and checkpoint is not None:
        load_weights(options.model, checkpoint, path)
    del checkpoint  # it may hold an optimiser's state too
    fabric = _launch(options)
    source = options.model if options.get("data") is None else options.data
    loader = _loader_of(source, options.split, fabric)
    settings = {name: options[name] for name in _audit_settings(ArgumentParser())}
    settings["name"] = settings["name"] or (path and path.name)
    settings["class_names"] = settings["class_names"] or getattr(source, "classes", None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RobustnessWarning)  # the summary has them
        model = find_model(options.model.to(fabric.device), options.submodule)
        report = audit(model, loader, space=space, folder=options.out, **settings)
    if not fabric.is_global_zero:  # Lightning kills the first rank when another exits with a failure
        return 0
    print(f"{report}\nThe report is in {Path(options.out) / 'report.html'}")
    if options.fail_under is not None and report.robust_accuracy < options.fail_under:
        print(f"Robust accuracy {report.robust_accuracy:.6g} is below {options.fail_under:g}.", file=sys.stderr)
        return _BELOW_THRESHOLD
    return 0


def _find_checkpoint(arguments: Arguments) -> Path | None:
    paths = [value for name, value in arguments.options if name == ""]
    return Path(paths[0]).expanduser() if paths else None


def _drop_training_keys(arguments: Arguments) -> None:
    """So that the config of a training run serves its audit. Options may have dashes or underscores."""
    for place, (name, value) in enumerate(arguments.options):
        if name == "--config":
            value = {key.replace("-", "_"): entry for key, entry in value.items() if key not in _ONLY_FOR_TRAINING}
        head, dot, rest = name[2:].partition(".")
        arguments.options[place] = name[:2] + head.replace("-", "_") + dot + rest, value


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="lightning-robust audit",
        description="Measure a checkpoint's robustness, and write report.html and report.json. Run it again to resume.",
        exit_on_error=False,
    )
    add = parser.add_argument
    add(
        "checkpoint", nargs="?", help="A Lightning checkpoint or a state_dict. Without one, --model brings its weights."
    )
    add("--config", action="config", help="A YAML file with these options, or that of the training run.")
    add("--out", type=str, default="audit", help="The folder for the progress and the report.")
    add("--fail_under", "--fail-under", type=float | None, help="Exit with 1 if robust accuracy is below this share.")
    add("--split", choices=("test", "val"), default="test", help="Of the data module.")
    add("--bounds", type=tuple[float, float] | None, default=(0.0, 1.0), help="Of the pixels, or null for none.")
    add("--mean", type=float | list[float] | None, help="With --std, the normalisation that batches arrive with.")
    add("--std", type=float | list[float] | None)
    add("--submodule", type=str | None, help="The dotted path of the classifier, if it is not the module's forward.")
    add("--accelerator", type=str, default="auto", help="As for a Trainer.")
    add("--devices", type=int | None, help="The ranks on each machine. By default 1, or those of torchrun.")
    add("--num_nodes", type=int | None, help="The machines. By default 1, or those of torchrun.")
    _audit_settings(parser)
    parser.add_subclass_arguments(nn.Module, "model", required=True, fail_untyped=False, help="A class or its path.")
    parser.add_subclass_arguments(LightningDataModule, "data", fail_untyped=False, help="By default the model's own.")
    return parser


def _audit_settings(parser: ArgumentParser) -> list[str]:
    return parser.add_function_arguments(audit, skip=set(_SET_BY_THE_COMMAND), as_group=False)


def _launch(options: Namespace) -> Fabric:
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    on_each_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    nodes = int(os.environ.get("WORLD_SIZE", 1)) // on_each_node if "LOCAL_WORLD_SIZE" in os.environ else 1
    devices, nodes = options.devices or on_each_node, options.num_nodes or nodes
    strategy = "ddp" if devices * nodes > 1 else "auto"
    fabric = Fabric(accelerator=options.accelerator, strategy=strategy, devices=devices, num_nodes=nodes)
    fabric.launch()
    return fabric


def _loader_of(source: Any, split: str, fabric: Fabric) -> Any:
    hook = getattr(source, f"{split}_dataloader", None)
    if hook is None or getattr(hook, "__qualname__", "").startswith("DataHooks."):
        raise ValueError(
            f"{type(source).__name__} has no {split}_dataloader(). Give --data a LightningDataModule that has one, "
            "such as DigitsDataModule, or choose another --split."
        )
    if fabric.local_rank == 0:
        source.prepare_data()
    fabric.barrier()
    source.setup("test" if split == "test" else "validate")
    loader = hook()
    if isinstance(loader, list | tuple | dict):
        raise ValueError(f"{split}_dataloader() gives a {type(loader).__name__}, and an audit takes one DataLoader.")
    return loader
