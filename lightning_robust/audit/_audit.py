"""The audit from its arguments to its report."""

import importlib.metadata
import platform
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torchmetrics import Metric

from lightning_robust import __version__
from lightning_robust.attacks import Attack
from lightning_robust.attacks.internal import AttackFunction, by_name
from lightning_robust.audit._data_checks import check_data
from lightning_robust.audit._digests import digest
from lightning_robust.audit._extra_metrics import checked_metrics
from lightning_robust.audit._intervals import CONFIDENCE
from lightning_robust.audit._kept_inputs import assemble
from lightning_robust.audit._ranks import Ranks, joined_ranks
from lightning_robust.audit._report.page import require_page_libraries
from lightning_robust.audit._report.report import FORMAT_VERSION, Report
from lightning_robust.audit._resume_log import ResumeLog
from lightning_robust.audit._runner import AuditRunner, warnings_into
from lightning_robust.audit._samples import Samples
from lightning_robust.audit._sections.base import Row, findings_of
from lightning_robust.audit._sections.budget import WithinBudget, replacing_attacks
from lightning_robust.audit._settings import OPTIONAL_SECTIONS, PRESETS, LabelSource, Settings
from lightning_robust.audit._tasks.choice import auditable
from lightning_robust.core.discovery.batch_reader import BatchReader
from lightning_robust.core.discovery.follower import StepFollower
from lightning_robust.core.discovery.model import find_model
from lightning_robust.core.discovery.silence import is_lightning_module
from lightning_robust.core.discovery.transfer_hooks import TransferHooks
from lightning_robust.core.errors import check_choice, check_count, warn
from lightning_robust.core.frameworks import is_lightning
from lightning_robust.core.logits import Model
from lightning_robust.core.random_state import forked_random_state
from lightning_robust.core.sharding import is_sharded, owning_module
from lightning_robust.core.threat.norms import norm_name
from lightning_robust.core.threat.per_feature import Values
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.core.threat.threat_model import ThreatModel, as_plain, checked_eps, checked_space
from lightning_robust.geometric import Search, Transform
from lightning_robust.symmetry import Group, as_group
from lightning_robust.tasks import Classification, Task
from lightning_robust.tasks.internal import KINDS

_LIBRARIES = ("torch", "lightning", "torchmetrics", "numpy", "scipy")


class Submodule(NamedTuple):
    """What the command line passes as the model for `--submodule`."""

    module: nn.Module
    path: str


class LoaderOfFolder(NamedTuple):
    """What the command line passes as the loader, to say where the labels come from."""

    loader: Iterable[Any]
    labels: LabelSource


@torch.compiler.disable
def audit(
    model: Model,
    loader: Iterable[Any],
    eps: Values,
    *,
    norm: str = "linf",
    preset: str = "quick",
    space: InputSpace | None = None,
    task: Task | None = None,
    folder: str | Path | None = None,
    max_samples: int | None = None,
    skip: Sequence[str] | str = (),
    attacks: Sequence[Attack | AttackFunction] | Mapping[str, Attack | AttackFunction] | None = None,
    extra_attacks: Sequence[Attack | AttackFunction] | Mapping[str, Attack | AttackFunction] = (),
    metrics: Sequence[Metric] | Mapping[str, Metric] | None = None,
    keep_adversarial: bool = False,
    group: Group | str | None = None,
    transform: Transform | None = None,
    search: Search | None = None,
    name: str | None = None,
    class_names: Sequence[str] | None = None,
    details: Mapping[str, object] | None = None,
    caveats: Sequence[str] = (),
    examples: int = 6,
    seed: int = 0,
    progress: bool = True,
    distributed: bool = True,
    members: str | None = None,
    input_key: str | int | None = None,
    target_key: str | int | None = None,
) -> Report:
    """Measure a model's robustness in every way that applies to it. The model is left as it was.

    Args:
        model: A LightningModule, whose test step and batch-transfer hooks are followed, or anything that maps inputs to
            logits or predictions. Batches are moved to its device.
        loader: A `DataLoader` or anything else that gives batches; or a `LightningDataModule`, for its test set.
        eps: The radius of the attacks, in pixel units. In linf, each feature may have its own.
        norm: `"linf"`, `"l2"` or `"l1"`.
        preset: `"quick"`, or `"thorough"` for results to publish.
        space: The input bounds, the mask of what may change, and the normalisation that batches arrive with.
        task: `Classification`, `Segmentation`, `Regression` or `MultiLabel`. By default that of the step, and without
            one that which the outputs and targets show.
        folder: Where to keep the progress, so that the same call resumes after a kill, and then to save the report.
            Another report that is there is moved into a subfolder.
        max_samples: Audit a random choice of this many. Of a stream, the first.
        skip: Sections to leave out: `"curve"`, `"masking"`, `"equivariance"`, `"geometric"`, `"transfer"` or
            `"diversity"`.
        attacks: They replace the preset's, and may have a threat of their own, such as another norm or a transform.
        extra_attacks: They join the preset's in the worst case, such as a `BPDA` or `Transfer` made for this model.
            One that returns an input outside `eps`, the bounds or the mask is refused.
        metrics: More to measure: metrics with `update(model, x, y)`, or any of torchmetrics, which is measured both
            clean and under attack. The audit works on copies.
        keep_adversarial: Save the input that broke each sample, in safetensors files under `folder`.
        group: For the equivariance error. By default `"C4"`, for images.
        transform: The range of the geometric verdicts, in place of the preset's.
        search: Their search, in place of the preset's.
        name: The report's title. By default the model's class.
        class_names: One for each class or label.
        details: Facts for the report to show, such as the data set or a commit.
        caveats: Your own reasons for doubt, which join the report's `doubts`.
        examples: The most inputs that each of the report's galleries shows. With 0 it holds none of the data.
        seed: Of the attacks, and of the choice of samples.
        progress: Show a bar.
        distributed: Share the work among the ranks of `torch.distributed`, which then all have to make this call.
        members: The dotted path of the `Ensemble` or `ModuleList`, if there are several.
        input_key: Where the inputs are in a batch.
        target_key: Where the labels are in a batch.

    Example:
        >>> x, y = torch.tensor([[0.9, 0.1], [0.55, 0.45]]), torch.tensor([0, 0])
        >>> report = audit(lambda x: 5 * x, [(x, y)], eps=0.1, progress=False)
        >>> report.clean_accuracy, report.robust_accuracy
        (1.0, 0.5)
    """
    started, submodule = time.monotonic(), None
    if isinstance(model, Submodule):
        model, submodule = model
    loader, labels = loader if isinstance(loader, LoaderOfFolder) else LoaderOfFolder(loader, "given")
    task = (task or Classification()) if labels == "predicted" else task
    if labels == "predicted" and not isinstance(task, Classification):
        raise ValueError("Data without labels can only test a classifier's stability. Give it targets.")
    model = _whole_model(model, submodule)
    if is_sharded(model):
        raise ValueError("An audit needs the whole model on each rank. Load the checkpoint without fully_shard.")
    threat = ThreatModel(checked_eps(eps, norm, positive=True), norm_name(norm), checked_space(space))
    if keep_adversarial and folder is None:
        raise ValueError('keep_adversarial needs a place for its files. Give the audit a folder, as in folder="audit".')
    settings = Settings(
        eps=threat.eps,
        norm=threat.norm,
        preset=check_choice("preset", preset, PRESETS),
        space=threat.space,
        seed=check_count("seed", seed, at_least=0),
        attacks=None if attacks is None else replacing_attacks(_named(attacks), threat.space),
        extra_attacks={key: WithinBudget(extra, key, threat) for key, extra in _named(extra_attacks).items()},
        group=None if group is None else as_group(group),
        transform=transform,
        search=search,
        members=members,
        skip=sorted({check_choice("A section to skip", entry, OPTIONAL_SECTIONS) for entry in _listed(skip)}),
        examples=check_count("examples", examples, at_least=0),
        keep_adversarial=bool(keep_adversarial),
        labels=labels,
    )
    task = None if task is None else auditable(task)
    extra_metrics = {} if metrics is None else checked_metrics(_named(metrics))
    limit = None if max_samples is None else check_count("max_samples", max_samples)
    names = None if class_names is None else [str(entry) for entry in class_names]
    if folder is not None:
        require_page_libraries()  # now, and not after hours of work
        folder = Path(folder).expanduser()
    module = owning_module(model)
    weights = None if module is None else digest(module)
    trainer, after_saving = getattr(module, "_trainer", None), set[str]()
    datamodule = loader if is_lightning(loader, "core", "LightningDataModule") else None
    hooks, reader = TransferHooks(model, datamodule), BatchReader(input_key, target_key)
    default_device = torch.empty(0).device  # a DataLoader draws its seed there
    with joined_ranks(distributed) as ranks, forked_random_state({default_device}), hooks.as_in_a_test():
        if not ranks.agree_on(weights):
            raise ValueError("The ranks hold different weights or buffers. Load the same checkpoint on each.")
        loader = loader if datamodule is None else _test_loader_of(datamodule, ranks)
        if (record := getattr(module, "_trained_on", None)) is not None:  # one of our modules, from a checkpoint
            record.check_loader(trainer.datamodule if trainer and trainer.evaluating else datamodule, loader)
            caveats = [*dict.fromkeys([*_listed(caveats), *record.doubts_about(getattr(loader, "dataset", None))])]
        samples = Samples(loader, reader, hooks, ranks, limit, settings.seed)
        follower = StepFollower(model, hooks.step, reader, submodule if is_lightning_module(model) else None)
        runner = AuditRunner(follower, settings, task, extra_metrics, samples, ranks)
        settings, of_task = runner.settings, runner.of_task
        names = None if of_task.num_classes is None else names
        if names is not None and len(names) != of_task.num_classes:
            raise ValueError(f"There are {len(names)} class names for a model with {of_task.num_classes} classes.")
        resume_log = ResumeLog(folder, digest(__version__, FORMAT_VERSION, weights, settings, submodule))
        records = runner.run(resume_log, progress)
        doubts = [*map(str, _listed(caveats)), *of_task.doubts(records, samples.selection)]
        doubts += check_data(records, samples, trainer, ranks)
        galleries = of_task.take_examples(records, settings.examples)
        with warnings_into(runner.notes):
            parts = {key: part.summarise([record[key] for record in records]) for key, part in runner.sections.items()}
            findings, measured = findings_of(records, runner.sections), runner.metrics.results(ranks)
        kept = None
        if settings.keep_adversarial:
            kept = assemble(resume_log.inputs_folder, runner.kept, ranks, _describe(settings))
            kept["repeatable"] = of_task.probed.repeatable
        doubts += findings.doubts
        class_name = getattr(model, "__name__", "model") if module is None else type(module).__name__
        report = Report(
            {
                "format_version": FORMAT_VERSION,
                "name": class_name if name is None else str(name),
                "task": KINDS[type(settings.task)],
                "labels": "predicted" if labels == "predicted" else "given",
                "settings": {**_describe(settings), "max_samples": limit, "selection": samples.selection},
                "model": {"class": class_name, "weights_sha256": weights},
                "details": {str(key): str(value) for key, value in (details or {}).items()},
                "versions": _versions(),
                "run": {
                    "finished": datetime.now(timezone.utc).isoformat(timespec="seconds"),
                    "seconds": round(time.monotonic() - started, 1),
                    "device": runner.device.type,
                    "ranks": ranks.world_size,
                    "resumed_outcomes": runner.resumed,
                },
                **of_task.results(records),
                "extra_metrics": measured,
                "adversarial": kept,
                "class_names": names,
                "parts": parts,
                "skipped": runner.skipped,
                "doubts": doubts,
                "warnings": [*doubts, *sorted(runner.notes), *findings.notes],
                "examples": galleries,
                "samples": records,
            }
        )
        if folder is not None:
            if ranks.rank == 0:
                report._folder = resume_log.inputs_folder
                with warnings_into(after_saving):
                    report.save(folder)
            report._folder = folder.absolute()
            ranks.gather(None)  # the progress stays until the report is safe
            resume_log.discard()
    for message in (*report.warnings, *after_saving):
        warn(message)
    return report


def _whole_model(model: Model, submodule: str | None) -> Model:
    """A LightningModule stays whole, since its step and its hooks are followed."""
    module = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
    module = getattr(module, "_orig_mod", module)  # behind torch.compile
    return module if is_lightning_module(module) else find_model(model, submodule)


def _test_loader_of(datamodule: Any, ranks: Ranks) -> Any:
    if ranks.rank == 0:
        datamodule.prepare_data()
    ranks.gather(None)
    datamodule.setup("test")
    return datamodule.test_dataloader()


def _listed(values: Any) -> list[Any]:
    return [values] if isinstance(values, str) or callable(values) else list(values)


def _named(values: Any) -> dict[str, Any]:
    """Attacks or metrics: one, a list, or by name."""
    if hasattr(values, "items"):
        return {str(name): value for name, value in values.items()}
    return by_name(_listed(values))


def _describe(settings: Settings) -> Row:
    given = settings.space
    space = {name: as_plain(getattr(given, name)) for name in ("bounds", "mean", "std")}
    space |= {} if given.channel_axis == 1 else {"channel_axis": given.channel_axis}
    space |= {} if given.mask is None else {"mask": as_plain(given.mask)}
    plain = {name: getattr(settings, name) for name in ("norm", "preset", "seed", "members", "skip", "examples")}
    plain |= {"attacks": settings.attacks and list(settings.attacks), "own_threat": settings.has_own_threat}
    task = repr(settings.task)
    return {"eps": as_plain(settings.eps), **plain, "task": task, "space": space, "confidence": CONFIDENCE}


def _versions() -> dict[str, str]:
    others = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"lightning_robust": __version__, "python": platform.python_version(), **others}
