"""`audit`: from a checkpoint and a data module to a report and an exit status."""

import logging
import os
import sys
import warnings
from pathlib import Path

from jsonargparse import ArgumentParser, Namespace
from lightning.fabric import Fabric

from lightning_robust._discovery import find_model
from lightning_robust._errors import RobustnessWarning, check_number
from lightning_robust._space import InputSpace
from lightning_robust.audit import audit
from lightning_robust.cli._arguments import Arguments, as_words
from lightning_robust.cli._audit_inputs import AuditInputs

_BELOW_THRESHOLD = 1
_ONLY_FOR_TRAINING = ("trainer", "optimizer", "lr_scheduler", "weights_only", "verbose")
_SET_BY_THE_COMMAND = {"model", "loader", "space", "folder", "distributed", "details", "caveats"}


def run_audit(words: list[str]) -> int:
    arguments = Arguments(words)
    _drop_training_keys(arguments)
    model, data, parser = arguments.take_section("model"), arguments.take_section("data"), _parser()
    options = parser.instantiate(parser.parse_args(as_words(arguments.options)))
    if options.fail_under is not None and check_number("--fail-under", options.fail_under) > 1:
        raise ValueError(f"--fail-under is a share from 0 to 1. Did you mean {options.fail_under / 100:g}?")
    space = InputSpace(options.bounds, options.mean, options.std)
    # argparse forgets a config's value for a positional that is absent.
    path = options.checkpoint or arguments.last_value("checkpoint") or options.ckpt_path
    inputs = AuditInputs(None if path is None else Path(path).expanduser(), model, data)
    fabric = _launch(options)
    module, loader = inputs.prepare(fabric, options.split, options.seed_everything)
    settings = {name: options[name] for name in _audit_settings(ArgumentParser())}
    settings["name"] = settings["name"] or (path and Path(path).name)
    settings["class_names"] = settings["class_names"] or inputs.class_names
    settings |= {"space": space, "folder": options.out, "details": inputs.details, "caveats": inputs.caveats}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RobustnessWarning)  # the summary has them
        report = audit(find_model(module.to(fabric.device), options.submodule), loader, **settings)
    if not fabric.is_global_zero:  # Lightning kills the first rank when another exits with a failure
        return 0
    print(f"{report}\nThe report is in {Path(options.out) / 'report.html'}")
    if options.fail_under is not None and report.robust_accuracy < options.fail_under:
        print(f"Robust accuracy {report.robust_accuracy:.6g} is below {options.fail_under:g}.", file=sys.stderr)
        return _BELOW_THRESHOLD
    return 0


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
    add("--ckpt_path", type=str | None, help="The checkpoint, as fit and test name it.")
    add("--model", help="A class of this library, or the path of yours. Set its arguments with --model.NAME VALUE.")
    add("--data", help="The same for a LightningDataModule. By default the model's own loader is used.")
    add("--seed_everything", type=bool | int | None, help="That of the training run, if the data's split needs it.")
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
