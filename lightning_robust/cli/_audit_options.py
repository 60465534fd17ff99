"""The options of `audit`. `_audit_help.py` describes them."""

from typing import Any

from jsonargparse import ArgumentParser, Namespace

from lightning_robust.audit import audit
from lightning_robust.cli._arguments import Arguments, Section, as_words
from lightning_robust.core.errors import check_number

_Numbers = float | list[Any]

_ONLY_FOR_TRAINING = ("trainer", "optimizer", "lr_scheduler", "weights_only", "verbose")
_LISTS_OF_CLASSES = ("attacks", "extra_attacks", "metrics")
_SET_BY_THE_COMMAND = {"model", "loader", "space", "folder", "distributed", "details", "caveats"}


def parse_options(words: list[str]) -> tuple[Namespace, Section, Section]:
    """The options, and what was given for `--model` and `--data`."""
    arguments = Arguments(words)
    configs = [value for name, value in arguments.options if name == "--config"]
    training_data = [config.get("data") for config in configs if "trainer" in config]
    _drop_training_keys(arguments)
    arguments.options = [(name, _with_lists(name.removeprefix("--"), value)) for name, value in arguments.options]
    model, data, parser = arguments.take_section("model"), arguments.take_section("data"), make_parser()
    options = parser.instantiate(parser.parse_args(as_words(arguments.options)))
    if options.fail_under is not None and check_number("--fail-under", options.fail_under) > 1:
        raise ValueError(f"--fail-under is a share from 0 to 1. Did you mean {options.fail_under / 100:g}?")
    if options.class_order and options.class_map:
        raise ValueError("--class-order and --class-map both give the folders their labels. Leave one out.")
    # argparse forgets a config's value for a positional that is absent.
    options.checkpoint = options.checkpoint or arguments.last_value("checkpoint") or options.ckpt_path
    options.training_data = training_data
    return options, model, data


def audit_settings(options: Namespace) -> dict[str, Any]:
    """Those that are arguments of `audit`."""
    return {name: options[name] for name in _add_audit_settings(ArgumentParser())}


def _drop_training_keys(arguments: Arguments) -> None:
    """So that the config of a training run serves its audit. Options may have dashes or underscores."""
    for place, (name, value) in enumerate(arguments.options):
        if name == "--config":
            trained = value.get("trainer") if isinstance(value.get("trainer"), dict) else {}
            value = {"precision": trained["precision"], **value} if trained.get("precision") else value
            value = {key.replace("-", "_"): entry for key, entry in value.items() if key not in _ONLY_FOR_TRAINING}
        head, dot, rest = name[2:].partition(".")
        arguments.options[place] = name[:2] + head.replace("-", "_") + dot + rest, value


def _with_lists(key: str, value: Any) -> Any:
    """One class, where there may be several, needs no brackets."""
    if key == "config":
        return {name: _with_lists(name, entry) for name, entry in value.items()}
    is_one = "class_path" in value if isinstance(value, dict) else isinstance(value, str) and value != "null"
    return [value] if key in _LISTS_OF_CLASSES and is_one else value


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="lightning-robust audit", exit_on_error=False)
    add = parser.add_argument
    add("checkpoint", nargs="?")
    add("--config", action="config")
    add("--ckpt_path", type=str | None)
    add("--model")
    add("--data")
    add("--class_map", type=str | None)
    add("--class_order", choices=("numeric", "sorted"))
    add("--seed_everything", type=bool | int | None)
    add("--out", type=str, default="audit")
    add("--fail_under", type=float | None)
    add("--split", choices=("test", "val"), default="test")
    add("--bounds", type=tuple[_Numbers, _Numbers] | None, default=(0.0, 1.0))
    add("--mask", type=list[Any] | None)
    add("--mean", type=float | list[float] | None)
    add("--std", type=float | list[float] | None)
    add("--channel_axis", type=int, default=1)
    add("--submodule", type=str | None)
    add("--precision", type=int | str | None)
    add("--accelerator", type=str, default="auto")
    add("--devices", type=int | None)
    add("--num_nodes", type=int | None)
    _add_audit_settings(parser)
    return parser


def _add_audit_settings(parser: ArgumentParser) -> list[str]:
    return parser.add_function_arguments(audit, skip=set(_SET_BY_THE_COMMAND), as_group=False)
