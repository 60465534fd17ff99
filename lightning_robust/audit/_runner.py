"""Running the sections of an audit on batch after batch."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, cast

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_robust.attacks.internal import check_for_evaluation, takes_slabs
from lightning_robust.audit._batch_size import BatchSplitter
from lightning_robust.audit._digests import digest
from lightning_robust.audit._extra_metrics import ExtraMetrics
from lightning_robust.audit._kept_inputs import KEPT, Kept, keep
from lightning_robust.audit._progress_bar import ProgressBar
from lightning_robust.audit._ranks import Ranks
from lightning_robust.audit._resume_log import ResumeLog, SampleFingerprint
from lightning_robust.audit._sample_identity import identify
from lightning_robust.audit._samples import Batch, Samples
from lightning_robust.audit._sections.attacks import AttacksSection
from lightning_robust.audit._sections.base import ADVERSARIAL, DoesNotApply, Row, Section
from lightning_robust.audit._sections.by_metrics import MetricAttacksSection
from lightning_robust.audit._settings import Settings
from lightning_robust.audit._tasks.base import TaskAudit
from lightning_robust.audit._tasks.by_metrics import MetricAudit
from lightning_robust.audit._tasks.choice import confirm_task, find_task, in_terms_of_the_audit, labels_for
from lightning_robust.audit._tasks.classification import ClassifierAudit
from lightning_robust.core.discovery.batch_view import BatchView, Rows
from lightning_robust.core.discovery.follower import StepFollower
from lightning_robust.core.errors import RobustnessWarning, is_ours
from lightning_robust.core.guard import guard_without_copies, seed_global_generators
from lightning_robust.core.logits import Model
from lightning_robust.core.probe.cache import ProbeCache
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.random_state import RandomState, generators_of
from lightning_robust.core.rows import first_rows, on_rows
from lightning_robust.core.slabs import map_slabs, slabs_of
from lightning_robust.core.threat.noise import derive_seed
from lightning_robust.tasks import Classification, Task
from lightning_robust.tasks.internal import with_default_task


class AuditRunner:
    """Runs each section on each batch. Building it decides, from the first, the task and which sections apply.

    Attributes:
        settings: With the task.
        of_task: What is done differently for it.
        sections: Those that run, by name.
        skipped: The reason for each of the others.
        notes: The texts of the `RobustnessWarning`s so far, which are held back.
        resumed: How many outcomes came from the resume log.
        metrics: The user's.
        kept: Where this rank's adversarial inputs are, by the index of their sample.
    """

    of_task: TaskAudit

    def __init__(
        self,
        follower: StepFollower,
        settings: Settings,
        task: Task | None,
        metrics: Mapping[str, Metric],
        samples: Samples,
        ranks: Ranks,
    ) -> None:
        self._follower, self._given_task, self._samples, self._ranks = follower, task, samples, ranks
        self._space, self._seed = settings.space, settings.seed
        users = [*(settings.attacks or {}).values(), *settings.extra_attacks.values()]
        self._has_foreign_attacks = not all(map(takes_slabs, users))
        self._split = BatchSplitter(
            self._has_foreign_attacks, any(not is_ours(type(each)) for each in metrics.values())
        )
        self.kept: dict[int, Kept] = {}
        self.sections: dict[str, Section] = {}
        self.skipped: dict[str, str] = {}
        self.notes: set[str] = set()
        self.resumed = self._batches = 0
        self._probes = ProbeCache()
        view = self._view(samples.probe(self._has_labels))
        self.device = view.inputs.device
        with self._guarded(view, view.labelled_rows()) as (x, y), warnings_into(self.notes):
            with with_default_task(settings.task), in_terms_of_the_audit():  # the step's may be in doubt
                check_for_evaluation(settings.pgd(), x)
            self.settings = dataclasses.replace(settings, task=task or find_task(view, x, y))
            with with_default_task(self.settings.task):
                self._choose_sections(view.model, self.settings, x, y)
            attacks = cast(AttacksSection | MetricAttacksSection, self.sections["attacks"])
            self.metrics = ExtraMetrics(metrics, attacks.for_metrics, task, self._space, x.device)

    def _choose_sections(self, model: Model, settings: Settings, x: Tensor, y: Tensor) -> None:
        with first_rows(x) as first:
            x, y, is_classifier = first.clone(), y[: len(first)], type(settings.task) is Classification
            self.of_task = ClassifierAudit(settings, model, x) if is_classifier else MetricAudit(settings, model, x, y)
            for name, build in self.of_task.builders.items():
                try:
                    if name in settings.skip:
                        raise DoesNotApply("It was left out on request.")
                    self.sections[name] = build(settings, self.of_task.probed, x)
                except DoesNotApply as reason:
                    self.skipped[name] = str(reason)

    def run(self, resume_log: ResumeLog, progress: bool) -> list[Row]:
        """Every rank's records, one for each labelled sample, by index. `notes` and `resumed` then cover all ranks."""
        own: list[Row] = []
        self._resume_log = resume_log
        with closing(ProgressBar(self._samples.own_count, progress, self._ranks)) as bar:
            for batch in self._samples:
                with bar.of_batch(len(batch.indices)):
                    own += self._measure_batch(batch, bar)
        records, notes, resumed = zip(*self._ranks.gather((own, self.notes, self.resumed)), strict=True)
        self.notes, self.resumed = set().union(*notes), sum(resumed)
        return sorted(itertools.chain(*records), key=lambda record: record["index"])

    def _measure_batch(self, batch: Batch, bar: ProgressBar) -> list[Row]:
        """Each slab goes through all sections before the next, so that the first shows how long the audit will take."""
        view = self._view(batch)
        self._batches += 1
        if not view.count(rows := view.labelled_rows()):
            return []
        with self._guarded(view, rows) as (x, y), with_default_task(self.settings.task):
            indices = torch.tensor(batch.indices, device=x.device)[rows].tolist()
            with warnings_into(self.notes):
                if self._given_task is None:
                    confirm_task(self.settings.task, view, x, y)
                slabs = self._split(ProbedModel(view.model, x, form=self.settings.task._output_form), x)
            # A random model, whose batches stay whole, gets new draws in each.
            seed_global_generators(derive_seed(self._seed, batch.indices[0]), x.device)
            measured = map_slabs(lambda slab: self._measure_slab(view, indices[slab], x[slab], y[slab], bar), slabs)
        return list(itertools.chain(*measured))

    def _measure_slab(self, view: BatchView, indices: list[int], x: Tensor, y: Tensor, bar: ProgressBar) -> list[Row]:
        # Every section judges a random model on the same draws.
        draws = RandomState({x.device}, generators_of(view.model) if self.of_task.probed.is_random else ())
        with warnings_into(self.notes):
            probed, targets, clean, responses = self.of_task.measure_clean(view.model, x, y)
        records = [
            {"index": index, **identify(self._samples.dataset, index, x[row : row + 1], self.settings), **clean[row]}
            for row, index in enumerate(indices)
        ]
        fingerprints = list(map(SampleFingerprint, indices, map(digest, x, targets.cpu()), responses))
        count = len(self.sections) + bool(self.metrics)
        if self.metrics:  # first, so that one that does not fit the model fails at once
            draws.restore()
            with bar.of_section("metrics", 0, count), warnings_into(self.notes):
                self.metrics.update(view, x, targets if self.settings.labels == "predicted" else y)
        for number, name in enumerate(self.sections, start=bool(self.metrics)):
            draws.restore()
            with bar.of_section(name, number, count):
                outcomes = self._rows(name, probed, x, targets, records, fingerprints)
            for record, row in zip(records, outcomes, strict=True):
                record[name] = row
                if KEPT in row:
                    self.kept[record["index"]] = Kept(*row.pop(KEPT))
        for record in records:
            self.of_task.conclude(record, self.sections)
        return records

    def _has_labels(self, batch: Batch) -> bool:
        view = self._view(batch)
        return view.count(view.labelled_rows()) > 0

    def _view(self, batch: Batch) -> BatchView:
        with warnings_into(self.notes):
            view = self._follower.follow(batch.content, self._batches)
        view.require(classes=False)
        return dataclasses.replace(view, labels=labels_for(self._given_task, view))

    @contextmanager
    def _guarded(self, view: BatchView, rows: Rows) -> Iterator[tuple[Tensor, ...]]:
        """The inputs are still the loader's own, so a section only ever gets a copy of them."""
        with (
            view.samples(rows, self._space) as (x, y),
            guard_without_copies(view.model, x),
            self._probes.in_use(),
        ):
            yield x.clone() if x.is_inference() else x.detach(), y.detach().to(x.device, copy=True)

    def _rows(
        self,
        name: str,
        probed: ProbedModel,
        x: Tensor,
        y: Tensor,
        records: list[Row],
        fingerprints: list[SampleFingerprint],
    ) -> list[Row]:
        rows: dict[int, Row] = {}
        for place, fingerprint in enumerate(fingerprints):
            if (logged := self._resume_log.find(name, fingerprint)) is not None:
                rows[place] = logged[0]
                self.notes.update(logged[1])
        self.resumed += len(rows)
        if missing := [place for place in range(len(x)) if place not in rows]:
            notes: set[str] = set()
            with warnings_into(notes):
                measured = self._measure(name, probed, x, y, missing)
                self._keep_inputs(name, probed, y, records, dict(zip(missing, measured, strict=True)))
            self._resume_log.append(name, [fingerprints[place] for place in missing], measured, sorted(notes))
            rows.update(zip(missing, measured, strict=True))
            self.notes |= notes
        return [rows[place] for place in range(len(x))]

    def _measure(self, name: str, probed: ProbedModel, x: Tensor, y: Tensor, places: list[int]) -> list[Row]:
        def measure(slab: slice) -> list[Row]:
            return self.sections[name].measure(probed.model, x[places[slab]], y[places[slab]])

        may_split = probed.divisible and not (name == "attacks" and self._has_foreign_attacks)
        with on_rows(places):
            return list(itertools.chain(*map_slabs(measure, slabs_of(x[: len(places)], may_split))))

    def _keep_inputs(self, name: str, probed: ProbedModel, y: Tensor, records: list[Row], rows: dict[int, Row]) -> None:
        """Takes the adversarial inputs out of these rows, which are by their place in the slab."""
        found = {place: inputs for place, row in rows.items() if (inputs := row.pop(ADVERSARIAL, None)) is not None}
        places = [
            place
            for place in (found if self.settings.keep_adversarial else ())
            if self.of_task.is_worst_so_far(records[place], name, rows[place], self.sections)
        ]
        if places:
            stacked = torch.stack([found[place] for place in places])
            with on_rows(places):
                tensors = self.of_task.evidence(probed, stacked, y[places], [rows[place] for place in places])
            for place, kept in zip(places, keep(self._resume_log.inputs_folder, tensors), strict=True):
                rows[place][KEPT] = kept


@contextmanager
def warnings_into(notes: set[str]) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("always", RobustnessWarning)
        show_other = warnings.showwarning

        def divert(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> None:
            if issubclass(category, RobustnessWarning):
                notes.add(str(message))
            else:
                show_other(message, category, *args, **kwargs)

        warnings.showwarning = divert
        yield
