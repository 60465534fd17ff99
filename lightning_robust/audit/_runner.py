"""Running the sections of an audit on batch after batch."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_robust.attacks import Attack
from lightning_robust.attacks.internal import GradientOracle, Objective, check_for_evaluation, takes_slabs
from lightning_robust.audit._digests import digest
from lightning_robust.audit._intervals import finite
from lightning_robust.audit._ranks import Ranks
from lightning_robust.audit._resume_log import ResumeLog, SampleFingerprint
from lightning_robust.audit._samples import Batch, Samples
from lightning_robust.audit._sections.attacks import AttacksSection, MaskingSection
from lightning_robust.audit._sections.base import DoesNotApply, Row, Section, as_rows
from lightning_robust.audit._sections.curve import CurveSection
from lightning_robust.audit._sections.ensemble import DiversitySection, TransferSection
from lightning_robust.audit._sections.symmetry import EquivarianceSection, GeometricSection
from lightning_robust.audit._settings import Settings
from lightning_robust.core.discovery.batch_view import BatchView, Rows
from lightning_robust.core.discovery.follower import StepFollower
from lightning_robust.core.errors import RobustnessWarning
from lightning_robust.core.guard import guard_without_copies, seed_global_generators
from lightning_robust.core.labels import hard_classes
from lightning_robust.core.logits import Model, is_correct, other_logits
from lightning_robust.core.precision import in_float64
from lightning_robust.core.probe.cache import ProbeCache
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.progress import listen_to_progress, progress_of_part, report_progress
from lightning_robust.core.random_state import RandomState, generators_of
from lightning_robust.core.rows import first_rows, on_rows
from lightning_robust.core.slabs import map_slabs, slabs_of
from lightning_robust.core.threat.noise import derive_seed

_SECTIONS: dict[str, Callable[[Settings, ProbedModel, Tensor], Section]] = {
    "attacks": AttacksSection,
    "curve": CurveSection,
    "masking": MaskingSection,
    "equivariance": EquivarianceSection,
    "geometric": GeometricSection,
    "transfer": TransferSection,
    "diversity": DiversitySection,
}
_BAR = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
_BAR_OF_A_STREAM = "{desc}: {n:.0f} samples, {elapsed}{postfix}"


class AuditRunner:
    """Runs each section on each batch. Building it decides, from a few samples, which sections apply.

    Attributes:
        sections: Those that run, by name.
        skipped: The reason for each of the others.
        notes: The texts of the `RobustnessWarning`s so far, which are held back.
        resumed: How many outcomes came from the resume log.
    """

    def __init__(self, follower: StepFollower, settings: Settings, samples: Samples, ranks: Ranks) -> None:
        self._follower, self._samples, self._ranks = follower, samples, ranks
        self._space, self._seed = settings.space, settings.seed
        extras = settings.extra_attacks.values()
        self._has_foreign_attacks = not all(isinstance(extra, Attack) and takes_slabs(extra) for extra in extras)
        self.sections: dict[str, Section] = {}
        self.skipped: dict[str, str] = {}
        self.notes: set[str] = set()
        self.resumed = self._batches = 0
        self._probes = ProbeCache()
        view = self._view(samples.probe(self._has_labels))
        self.device = view.inputs.device
        with self._guarded(view, view.labelled_rows()) as (x, _), warnings_into(self.notes):
            check_for_evaluation(settings.pgd(), x)
            self._choose_sections(view.model, settings, x)

    def _choose_sections(self, model: Model, settings: Settings, x: Tensor) -> None:
        with first_rows(x) as first:
            probed = ProbedModel(model, x := first.clone())
            self.num_classes, self._is_random = probed.num_classes, probed.is_random
            for name, build in _SECTIONS.items():
                try:
                    if name in settings.skip:
                        raise DoesNotApply("It was left out on request.")
                    self.sections[name] = build(settings, probed, x)
                except DoesNotApply as reason:
                    self.skipped[name] = str(reason)

    def run(self, resume_log: ResumeLog, progress: bool) -> list[Row]:
        """Every rank's records, one for each labelled sample, by index. `notes` and `resumed` then cover all ranks."""
        own: list[Row] = []
        total, hidden = self._samples.own_count, not progress or self._ranks.rank > 0
        layout = _BAR_OF_A_STREAM if total is None else _BAR
        with tqdm(desc="Audit", total=total, bar_format=layout, miniters=0, smoothing=0, disable=hidden) as bar:

            def show(section: str, share_done: float) -> None:
                self._ranks.raise_if_another_failed()
                if not hidden:
                    bar.set_postfix_str(section, refresh=False)
                    bar.update(max(0, finished + int(len(batch.indices) * share_done) - bar.n))

            finished = 0
            for batch in self._samples:
                own += self._measure_batch(batch, resume_log, show)
                show("", 1)
                finished += len(batch.indices)
        records, notes, resumed = zip(*self._ranks.gather((own, self.notes, self.resumed)), strict=True)
        self.notes, self.resumed = set().union(*notes), sum(resumed)
        return sorted(itertools.chain(*records), key=lambda record: record["index"])

    def _measure_batch(self, batch: Batch, resume_log: ResumeLog, show: Callable[[str, float], None]) -> list[Row]:
        """`show` gets the section at work, and the share of the batch done."""
        view = self._view(batch)
        self._batches += 1
        if not view.count(rows := view.labelled_rows()):
            return []
        with self._guarded(view, rows) as (x, y):
            classes = hard_classes(y, len(x), self.num_classes)
            indices = torch.tensor(batch.indices, device=x.device)[rows]
            # A random model gets new draws in each batch, and every section judges it on the same ones.
            seed_global_generators(derive_seed(self._seed, batch.indices[0]), x.device)
            draws = RandomState({x.device}, generators_of(view.model) if self._is_random else ())
            with warnings_into(self.notes):
                probed = ProbedModel(view.model, x, classes)
                records, norms = _clean_records(probed, indices, x, classes), _gradient_norms(probed, x, classes)
            fingerprints = [
                SampleFingerprint(record["index"], digest(sample, record["label"]), [record["margin"], norm])
                for record, sample, norm in zip(records, x, norms, strict=True)
            ]
            for number, name in enumerate(self.sections):
                draws.restore()
                with listen_to_progress(partial(show, name)), progress_of_part(number, len(self.sections)):
                    report_progress(0)
                    outcomes = self._rows(name, probed, x, classes, fingerprints, resume_log)
                for record, row in zip(records, outcomes, strict=True):
                    record[name] = row
        for record in records:
            self._add_verdict(record)
        return records

    def _has_labels(self, batch: Batch) -> bool:
        view = self._view(batch)
        return view.count(view.labelled_rows()) > 0

    def _view(self, batch: Batch) -> BatchView:
        with warnings_into(self.notes):
            view = self._follower.follow(batch.content, self._batches)
        view.require()
        return view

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
        classes: Tensor,
        fingerprints: list[SampleFingerprint],
        resume_log: ResumeLog,
    ) -> list[Row]:
        rows: dict[int, Row] = {}
        for place, fingerprint in enumerate(fingerprints):
            if (logged := resume_log.find(name, fingerprint)) is not None:
                rows[place] = logged[0]
                self.notes.update(logged[1])
        self.resumed += len(rows)
        if missing := [place for place in range(len(x)) if place not in rows]:
            notes: set[str] = set()
            with warnings_into(notes):
                measured = self._measure(name, probed, x, classes, missing)
            resume_log.append(name, [fingerprints[place] for place in missing], measured, sorted(notes))
            rows.update(zip(missing, measured, strict=True))
            self.notes |= notes
        return [rows[place] for place in range(len(x))]

    def _measure(self, name: str, probed: ProbedModel, x: Tensor, classes: Tensor, places: list[int]) -> list[Row]:
        def measure(slab: slice) -> list[Row]:
            return self.sections[name].measure(probed.model, x[places[slab]], classes[places[slab]])

        may_split = probed.divisible and not (name == "attacks" and self._has_foreign_attacks)
        with on_rows(places):
            return list(itertools.chain(*map_slabs(measure, slabs_of(x[: len(places)], may_split))))

    def _add_verdict(self, record: Row) -> None:
        """A sample is robust only if no attack of any section broke it within eps.

        A random model has only one verdict, since each further one would be another chance to err by luck.
        """
        judges = ["attacks"] if self._is_random else self.sections
        attacks = (self.sections[name].broken_by(record[name]) for name in judges)
        record["broken_by"] = next(filter(None, attacks), None) if record["correct"] else "clean"
        record["robust"] = record["broken_by"] is None
        if isinstance(curve := self.sections.get("curve"), CurveSection) and not record["robust"]:
            curve.count_as_broken(record["curve"])


def _clean_records(probed: ProbedModel, indices: Tensor, x: Tensor, classes: Tensor) -> list[Row]:
    logits = in_float64(probed.logits(x))
    classes = classes.to(logits.device)
    margins = logits.gather(1, classes.unsqueeze(1)).squeeze(1) - other_logits(logits, classes).amax(dim=1)
    columns = {"index": indices, "label": classes, "prediction": logits.argmax(dim=1)}
    return as_rows({**columns, "margin": margins, "correct": is_correct(logits, classes)})


def _gradient_norms(probed: ProbedModel, x: Tensor, classes: Tensor) -> list[float | None]:
    """They change when the user fixes a masked gradient, which leaves every output as it was."""
    oracle = GradientOracle(probed.unadapted())

    def norms(slab: slice) -> Tensor:
        _, gradient = oracle.logits_and_gradient(x[slab], Objective(classes[slab]))
        return in_float64(gradient.reshape(len(gradient), -1).abs()).sum(dim=1)

    return list(map(finite, torch.cat(map_slabs(norms, slabs_of(x, probed.divisible))).tolist()))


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
