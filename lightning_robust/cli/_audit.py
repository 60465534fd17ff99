"""`audit`: from a checkpoint and a data module to a report and an exit status."""

import multiprocessing
import sys
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch import Trainer
from torch.multiprocessing import ProcessExitedException

from lightning_robust.audit import Report, audit
from lightning_robust.audit.internal import Submodule, warnings_into
from lightning_robust.cli._arguments import Arguments, Section, as_words
from lightning_robust.cli._audit_inputs import AuditInputs
from lightning_robust.cli._audit_run import quiet_lightning, trainer_settings, under_trainer
from lightning_robust.cli._failures import FAILED, exit_status_of
from lightning_robust.core.errors import check_number
from lightning_robust.core.threat.space import InputSpace

_Numbers = float | list[Any]

_NOT_PASSED = 1
_ONLY_FOR_TRAINING = ("trainer", "optimizer", "lr_scheduler", "weights_only", "verbose")
_SET_BY_THE_COMMAND = {"model", "loader", "space", "folder", "distributed", "details", "caveats"}


def run_audit(words: list[str]) -> int:
    options, model, data = _parse(words)
    settings = trainer_settings(options.accelerator, options.devices, options.num_nodes, options.precision)
    with quiet_lightning():
        if settings["devices"] > 1:
            # Lightning's spawning launcher stops all ranks when one fails. Each builds its own module, so that
            # nothing of the user's has to be pickled.
            spawning: dict[str, Any] = settings | {"strategy": "ddp_spawn"}
            strategy: Any = Trainer(**spawning).strategy
            if not strategy.cluster_environment.creates_processes_externally:
                try:
                    return strategy.launcher.launch(_run_rank, words, multiprocessing.get_start_method(allow_none=True))
                except ProcessExitedException as error:
                    if error.exit_code != FAILED:  # otherwise the rank has said why
                        raise ChildProcessError(f"A rank of the audit ended early: {error}.") from None
                    return FAILED
        return _audit(options, model, data, settings)


def _run_rank(words: list[str], start_method: str | None) -> int:
    # A spawned process would spawn its loader's workers too, which fails on a lambda among the transforms.
    multiprocessing.set_start_method(start_method, force=True)
    status = exit_status_of("audit", lambda: run_audit(words))
    if status not in (0, _NOT_PASSED):
        sys.exit(FAILED)
    return status


def _parse(words: list[str]) -> tuple[Namespace, Section, Section]:
    arguments = Arguments(words)
    _drop_training_keys(arguments)
    model, data, parser = arguments.take_section("model"), arguments.take_section("data"), _parser()
    options = parser.instantiate(parser.parse_args(as_words(arguments.options)))
    if options.fail_under is not None and check_number("--fail-under", options.fail_under) > 1:
        raise ValueError(f"--fail-under is a share from 0 to 1. Did you mean {options.fail_under / 100:g}?")
    # argparse forgets a config's value for a positional that is absent.
    options.checkpoint = options.checkpoint or arguments.last_value("checkpoint") or options.ckpt_path
    return options, model, data


def _audit(options: Namespace, model: Section, data: Section, trainer: dict[str, Any]) -> int:
    space = InputSpace(options.bounds, options.mean, options.std, options.channel_axis, options.mask)
    path = options.checkpoint
    inputs = AuditInputs(None if path is None else Path(path).expanduser(), model, data)
    module, source = inputs.build(options.split, options.seed_everything)
    raised: set[str] = set()

    def run(loader: Any) -> Report:
        settings = {name: options[name] for name in _audit_settings(ArgumentParser())}
        settings["name"] = settings["name"] or (path and Path(path).name)
        settings["class_names"] = settings["class_names"] or inputs.class_names
        settings |= {"space": space, "folder": options.out, "details": inputs.details, "caveats": inputs.caveats}
        with warnings_into(raised):
            return audit(
                module if options.submodule is None else Submodule(module, options.submodule), loader, **settings
            )

    with inputs.watching_setup(source):
        report, is_first_rank = under_trainer(
            module, source, options.split, trainer, lambda: inputs.load(module, source, options.split), run
        )
    if not is_first_rank:
        return 0
    print(report, *sorted(raised - set(report.warnings)), sep="\n")
    print(f"The report is in {Path(options.out) / 'report.html'}")
    return 0 if options.fail_under is None else _gate(report, options.fail_under)


def _gate(report: Report, threshold: float) -> int:
    if report.task == "regression":
        raise ValueError(
            "--fail-under needs a share, and the results of a regression are errors. Leave it out, and test "
            "metrics.mae.attacked.value in report.json, which has been written."
        )
    name, sides = next(iter(report.metrics.items()))
    title = "Robust accuracy" if report.task == "classification" else f"Attacked {name}"
    reasons = [f"--fail-under does not pass a result in doubt: {doubt}" for doubt in report.doubts]
    if not sides["attacked"] >= threshold:  # an undefined one fails too
        reasons.append(f"{title} {sides['attacked']:.6g} is below {threshold:g}.")
    elif report.task != "classification":
        print(f"--fail-under tests the attacked {name}, and {sides['attacked']:.6g} is not below {threshold:g}.")
    for reason in reasons:
        print(reason, file=sys.stderr)
    return _NOT_PASSED if reasons else 0


def _drop_training_keys(arguments: Arguments) -> None:
    """So that the config of a training run serves its audit. Options may have dashes or underscores."""
    for place, (name, value) in enumerate(arguments.options):
        if name == "--config":
            trained = value.get("trainer") if isinstance(value.get("trainer"), dict) else {}
            value = {"precision": trained["precision"], **value} if trained.get("precision") else value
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
    add(
        "--fail_under",
        "--fail-under",
        type=float | None,
        help="Exit with 1 if robust accuracy (or attacked mIoU or exact match) is below this share, or in doubt.",
    )
    add("--split", choices=("test", "val"), default="test", help="Of the data module.")
    add(
        "--bounds",
        type=tuple[_Numbers, _Numbers] | None,
        default=(0.0, 1.0),
        help="Lowest and highest, each a number or a list, or null for none.",
    )
    add("--mask", type=list[Any] | None, help="True for each entry of a sample that an attack may change.")
    add("--mean", type=float | list[float] | None, help="With --std, the normalisation that batches arrive with.")
    add("--std", type=float | list[float] | None)
    add("--channel_axis", type=int, default=1, help="The axis of a batch that --mean and --std run along.")
    add("--submodule", type=str | None, help="The dotted path of the model, if the step does not show it.")
    add("--precision", type=int | str | None, help="As for a Trainer. By default that of the training run's config.")
    add("--accelerator", type=str, default="auto", help="As for a Trainer.")
    add("--devices", type=int | None, help="The ranks on each machine. By default 1, or those of torchrun.")
    add("--num_nodes", type=int | None, help="The machines. By default 1, or those of torchrun.")
    _audit_settings(parser)
    return parser


def _audit_settings(parser: ArgumentParser) -> list[str]:
    return parser.add_function_arguments(audit, skip=set(_SET_BY_THE_COMMAND), as_group=False)
