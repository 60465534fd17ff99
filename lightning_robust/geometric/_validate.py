"""Is a model right on every transform in a range? One search for each image, all sharing the model's passes."""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_robust.core.discovery.batch_reader import check_batch
from lightning_robust.core.discovery.model import find_model
from lightning_robust.core.errors import check_count, check_number, warn
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.labels import hard_classes
from lightning_robust.core.lockstep import lockstep
from lightning_robust.core.logits import Model
from lightning_robust.core.precision import float64_on_cpu, without_tf32
from lightning_robust.core.probe.output_kind import OutputKind
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.progress import listen_to_progress, report_progress
from lightning_robust.core.rows import current_rows, on_rows
from lightning_robust.core.threat.space import InputSpace
from lightning_robust.geometric._margins import MarginFunction
from lightning_robust.geometric._result import Validation
from lightning_robust.geometric._search.base import Search
from lightning_robust.geometric._search.batching import run_batched
from lightning_robust.geometric._search.box import Box
from lightning_robust.geometric._search.box_search import BoxSearch
from lightning_robust.geometric._search.lipschitz_bound import LipschitzBound
from lightning_robust.geometric._search.search_run import SearchRun, Verdict
from lightning_robust.geometric._sound.half_precision import refuse_half_precision
from lightning_robust.geometric._sound.network_bound import margin_bounds
from lightning_robust.geometric._transforms.base import Transform, checked_transform

_SECONDS_BEFORE_BAR = 2
_TF32_IN_ALLOWANCES = 32  # the rounding tolerance of its 10 bits, over that of float32


@torch.compiler.disable
def validate(
    model: Model,
    x: Tensor,
    y: Tensor,
    transform: Transform,
    search: Search | None = None,
    *,
    lipschitz: float | str | None = None,
    space: InputSpace | None = None,
    max_memory_mb: float = 1024,
    batch_size: int | None = None,
    progress: bool = True,
) -> Validation:
    """Search each image's whole range for a transform on which the model errs, with forward passes only.

    The model runs in eval mode, and is left as it was. Ctrl-C returns what was found so far, with a warning.

    Args:
        model: Maps inputs to logits.
        x: Images or videos.
        y: Their classes. A tie with another class, and a NaN, count as errors.
        transform: The range, such as `Affine(degrees=20)`.
        search: By default `BoxSearch()`. It holds the budgets.
        lipschitz: Switches on sound mode. An upper bound on the l2 Lipschitz constant from the model's inputs to its
            logits, or `"auto"` to compute one for a plain feed-forward net. The proof is for the model without TF32.
        space: Replaces that of the transform, in the copy that the result holds.
        max_memory_mb: For the tensors of one forward pass. A pass has at least one input.
        batch_size: The inputs in one pass, if the memory limit is not to decide that.
        progress: Show a bar once the call has taken two seconds.

    Example:
        >>> from lightning_robust.geometric import Brightness
        >>> def model(x):  # class 1 is bright
        ...     return 5 * (x.mean(dim=(1, 2, 3)) - 0.5)
        >>> x = torch.tensor([0.9, 0.6]).view(2, 1, 1, 1).expand(2, 1, 4, 4)
        >>> [str(verdict) for verdict in validate(model, x, torch.tensor([1, 1]), Brightness(0.2)).verdicts]
        ['safe', 'unsafe']
    """
    validator = Validator(transform, search, lipschitz, space, max_memory_mb, batch_size)
    model = find_model(model)
    with lockstep(model):
        check_batch(x, y)
        with (
            tqdm(desc="Validating", total=len(x), unit="image", disable=not progress, delay=_SECONDS_BEFORE_BAR) as bar,
            listen_to_progress(lambda share_done: _advance(bar, round(share_done * len(x)))),
            evaluation_guard(model, x, y.to(x.device)) as (x, y),
        ):
            result = validator.measure(model, x, y)
    if result.interrupted:
        warn("The validation was interrupted. Images that it had not decided are unknown.")
    return result


def _advance(bar: tqdm, done: int) -> None:
    bar.miniters = 0  # so that the clock runs on while one image takes long
    bar.update(done - getattr(bar, "n", 0))


class Validator:
    """The checked settings of `validate`, for callers that are inside the guard already."""

    def __init__(
        self,
        transform: Transform,
        search: Search | None,
        lipschitz: float | str | None = None,
        space: InputSpace | None = None,
        max_memory_mb: float = 1024,
        batch_size: int | None = None,
    ) -> None:
        self.transform, self.search = checked_transform(transform, space), BoxSearch() if search is None else search
        if not isinstance(self.search, Search):
            raise TypeError(f"search must be BoxSearch() or HolderSearch(), got {search!r}.")
        if isinstance(lipschitz, str) and lipschitz.strip().lower() != "auto":
            raise ValueError(f'lipschitz must be a number, "auto" or None, got {lipschitz!r}.')
        self.lipschitz = (
            lipschitz if lipschitz is None or isinstance(lipschitz, str) else check_number("lipschitz", lipschitz)
        )
        self.max_memory_mb = check_number("max_memory_mb", max_memory_mb, positive=True)
        self.batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self.search._check_size(len(self.transform.names), self.is_sound)

    @property
    def is_sound(self) -> bool:
        return self.lipschitz is not None

    def _arithmetic(self) -> AbstractContextManager[None]:
        """TF32 moves margins by more than a proof allows for. Without one, the user's own setting holds."""
        return without_tf32() if self.is_sound else nullcontext()

    def measure(self, model: Model, x: Tensor, y: Tensor) -> Validation:
        self.transform._check_inputs(x)
        if not len(x):
            return self._result([], [], interrupted=False)
        # Two inputs that differ, even in a batch of one, show whether outputs depend on the rest of the batch.
        probe = torch.cat([x[:1], self.transform._apply(x[-1:], self.transform.upper[None])])
        current_rows(len(x))  # refuses a part of the batch whose rows are unknown
        with on_rows([0, -1]), self._arithmetic():
            probed = ProbedModel(model, probe, forward_only=True)
        probed.check_output_items(x, y)
        return self.run(probed, x, hard_classes(y, len(x), probed.num_classes))

    def run(
        self, probed: ProbedModel, x: Tensor, classes: Tensor, *, share: float = 1.0, early_stop: bool = True
    ) -> Validation:
        """Search this share of each parameter's range. Without `early_stop`, errors are followed all the way down."""
        with self._arithmetic():
            margin_constants = self._margin_bounds(probed, x, classes) if self.is_sound else None
            margins = MarginFunction(probed, x, classes, self.transform, self.max_memory_mb, self.batch_size)
            identities = self.transform.identity.expand(len(x), -1).numpy()
            clean, rounding = margins.with_rounding(np.arange(len(x)), identities)
            runs = self._start_runs(x, clean, rounding, margin_constants, share, early_stop)
            interrupted = run_batched(runs, margins, margins.pass_size, lambda done: report_progress(done / len(x)))
        confirmed = partial(_confirmed, runs, margins, rounding, probed.repeatable, self.is_sound)
        try:
            verdicts = confirmed(may_replay=not interrupted)
            if not interrupted:
                margins.finish()
        except KeyboardInterrupt:
            verdicts, interrupted = confirmed(may_replay=False), True
        return self._result(runs, verdicts, interrupted)

    def _start_runs(
        self,
        x: Tensor,
        clean: np.ndarray,
        rounding: np.ndarray,
        margin_constants: Tensor | None,
        share: float,
        early_stop: bool,
    ) -> list[SearchRun]:
        """One for each image, which knows its `clean` margin."""
        transform, search, identity = self.transform, self.search, self.transform.identity
        box = Box(*(identity.lerp(corner, share) for corner in (transform.lower, transform.upper)))
        runs = []
        for image in range(len(x)):
            bound = None
            if margin_constants is not None and clean[image] > 0:
                constants = np.array(transform._lipschitz_constants(x[image : image + 1]))[box.free]
                bound = LipschitzBound(margin_constants[image].item() * constants * box.widths, rounding[image])
            budgets, depth = (search.max_queries, search.max_seconds), rounding[image] if early_stop else math.inf
            run = SearchRun(search._steps(box.size, bound), box, *budgets, identity.numpy(), depth, bound)
            run.ask()
            run.tell(clean[image : image + 1])
            runs.append(run)
        return runs

    def _margin_bounds(self, probed: ProbedModel, x: Tensor, classes: Tensor) -> Tensor:
        refuse_half_precision(probed, x)
        if probed.output_kind is not OutputKind.LOGITS or not probed.repeatable:
            raise ValueError(
                "Sound mode needs logits that depend on their own input alone. Remove the final softmax or sigmoid, "
                "and any randomness or batch statistics in eval mode."
            )
        if isinstance(self.lipschitz, float):  # a margin is the difference of two logits
            return float64_on_cpu([math.sqrt(2) * self.lipschitz] * len(x))
        return margin_bounds(probed.model, x, classes)

    def _result(self, runs: list[SearchRun], verdicts: list[Verdict], interrupted: bool) -> Validation:
        points = np.array([run.point for run in runs]).reshape(len(runs), len(self.transform.names))
        margins = float64_on_cpu([run.value for run in runs])
        queries = torch.tensor([run.queries for run in runs], dtype=torch.int64, device="cpu")
        return Validation(
            verdicts, margins, torch.from_numpy(points), queries, self.is_sound, self.transform, interrupted
        )


def _confirmed(
    runs: list[SearchRun],
    margins: MarginFunction,
    rounding: np.ndarray,
    is_repeatable: bool,
    is_sound: bool,
    may_replay: bool,
) -> list[Verdict]:
    """An error that rounding or chance could have made has to occur again. A random model is never safe.

    Nor is an image with a narrow proof, if the model errs at its lowest margin under the user's own setting of TF32.
    """
    verdicts = [run.verdict for run in runs]
    to_replay = [
        image
        for image, run in enumerate(runs)
        if verdicts[image] is Verdict.UNSAFE and (run.value > -rounding[image] or not is_repeatable)
    ]
    to_replay += [
        image
        for image, run in enumerate(runs)
        if is_sound and verdicts[image] is Verdict.SAFE and run.value < _TF32_IN_ALLOWANCES * rounding[image]
    ]
    again = np.ones(len(to_replay))
    if to_replay and may_replay:
        again = margins.with_rounding(np.array(to_replay), np.array([runs[image].point for image in to_replay]))[0]
    for image, margin in zip(to_replay, again, strict=True):
        if (margin > 0) != (verdicts[image] is Verdict.SAFE):
            verdicts[image] = Verdict.UNKNOWN
    return [Verdict.UNKNOWN if verdict is Verdict.SAFE and not is_repeatable else verdict for verdict in verdicts]
