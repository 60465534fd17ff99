"""`audit`: from a model and its data to a report and an exit status."""

import multiprocessing
import sys
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Trainer
from torch.multiprocessing import ProcessExitedException

from lightning_robust.audit import Report, audit
from lightning_robust.audit.internal import LoaderOfFolder, Submodule, warnings_into
from lightning_robust.cli._arguments import Section
from lightning_robust.cli._audit_inputs import AuditInputs
from lightning_robust.cli._audit_options import audit_settings, parse_options
from lightning_robust.cli._audit_run import quiet_lightning, trainer_settings, under_trainer
from lightning_robust.cli._failures import FAILED, exit_status_of
from lightning_robust.core.threat.space import InputSpace

_NOT_PASSED = 1


def run_audit(words: list[str]) -> int:
    options, model, data = parse_options(words)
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


def _audit(options: Namespace, model: Section, data: Section, trainer: dict[str, Any]) -> int:
    space = InputSpace(options.bounds, options.mean, options.std, options.channel_axis, options.mask)
    inputs = AuditInputs(options, model, data)
    module, source = inputs.build()
    raised: set[str] = set()

    def run(loader: Any) -> Report:
        settings = audit_settings(options)
        settings["name"] = settings["name"] or inputs.name
        settings["class_names"] = settings["class_names"] or inputs.class_names
        settings |= {"space": space, "folder": options.out, "details": inputs.details, "caveats": inputs.caveats}
        loader = LoaderOfFolder(loader, inputs.labels)
        with warnings_into(raised):
            return audit(
                module if options.submodule is None else Submodule(module, options.submodule), loader, **settings
            )

    with inputs.watching_setup(source):
        report, is_first_rank = under_trainer(
            module, source, options.split, trainer, lambda: inputs.load(module, source), run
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
    is_stability = report.to_dict().get("labels") == "predicted"
    title = "Stability" if is_stability else title
    reasons = [f"--fail-under does not pass a result in doubt: {doubt}" for doubt in report.doubts]
    if not sides["attacked"] >= threshold:  # an undefined one fails too
        reasons.append(f"{title} {sides['attacked']:.6g} is below {threshold:g}.")
    elif is_stability or report.task != "classification":
        tested = "stability, since the images have no labels" if is_stability else f"the attacked {name}"
        print(f"--fail-under tests {tested}, and {sides['attacked']:.6g} is not below {threshold:g}.")
    for reason in reasons:
        print(reason, file=sys.stderr)
    return _NOT_PASSED if reasons else 0
