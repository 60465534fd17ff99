"""What the searches share: their budgets, and the call on a plain function."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lightning_robust.core.errors import MOST_QUERIES, check_count, check_number, warn
from lightning_robust.core.precision import float64_on_cpu
from lightning_robust.geometric._search.batching import run_batched
from lightning_robust.geometric._search.box import Box, Numbers
from lightning_robust.geometric._search.lipschitz_bound import LipschitzBound
from lightning_robust.geometric._search.search_run import SearchRun, Steps, Verdict

_MOST_PARAMETERS = 10
_MOST_PARAMETERS_IF_SOUND = 4
_POINTS_PER_CALL = 4096


@dataclass(frozen=True)
class SearchResult:
    """What `search.run` returns.

    Attributes:
        verdict: Whether f is positive on the whole box.
        queries: The number of points at which f was evaluated.
        value: The lowest value found, which need not be the minimum. NaN if f gave one, or was never evaluated.
        point: Where f has that value.
        sound: Whether the search had a Lipschitz bound, which makes a safe verdict a proof.
        interrupted: Whether Ctrl-C ended the search.
    """

    verdict: Verdict
    queries: int
    value: float
    point: Tensor
    sound: bool
    interrupted: bool = False


class Search(ABC):
    """The base of the searches. A search holds settings only."""

    def __init__(self, max_queries: int, max_seconds: float | None, reliability: float) -> None:
        self.max_queries = check_count("max_queries", max_queries, at_most=MOST_QUERIES)
        self.max_seconds = None if max_seconds is None else check_number("max_seconds", max_seconds, positive=True)
        self.reliability = check_number("reliability", reliability)
        if self.reliability <= 1:
            raise ValueError(f"reliability multiplies the Lipschitz estimates and must be above 1, got {reliability}.")

    @abstractmethod
    def _steps(self, size: int, bound: LipschitzBound | None) -> Steps: ...

    def _check_size(self, size: int, sound: bool) -> None:
        most, kind = (_MOST_PARAMETERS_IF_SOUND, "Sound mode") if sound else (_MOST_PARAMETERS, "A search")
        if size > most:
            raise ValueError(
                f"{kind} takes at most {most} parameters, got {size}: the queries grow exponentially with their "
                f"number. Fix some of the parameters{', or leave out lipschitz=' if sound else ''}."
            )

    def run(
        self, f: Callable[[Tensor], Any], lower: Numbers, upper: Numbers, *, lipschitz: Numbers | None = None
    ) -> SearchResult:
        """Is `f` positive on the box from `lower` to `upper`? Zero and NaN count as unsafe.

        Args:
            f: Maps a tensor of `(n, N)` points to `(n,)` values. The points have the dtype and device of `lower` if
                that is a floating-point tensor, and are float64 otherwise.
            lower: `(N,)` numbers.
            upper: `(N,)` numbers. An axis on which both corners agree is no parameter.
            lipschitz: For sound mode: a Lipschitz constant of `f` in the l2 norm, or a list with one for each axis.
        """
        box = Box(lower, upper)
        self._check_size(box.size, lipschitz is not None)
        bound = None if lipschitz is None else LipschitzBound.of_function(lipschitz, box)
        run = SearchRun(self._steps(box.size, bound), box, self.max_queries, self.max_seconds)

        def evaluate(_runs: np.ndarray, points: np.ndarray) -> np.ndarray:
            values = float64_on_cpu(f(box.as_tensor(points))).detach()
            if values.shape not in ((len(points),), (len(points), 1)):
                raise ValueError(
                    f"f must return one value for each of its {len(points)} points, got {tuple(values.shape)}."
                )
            return values.flatten().numpy()

        interrupted = run_batched([run], evaluate, _POINTS_PER_CALL)
        if run.queries and math.isnan(run.value):
            warn("f returned NaN, which counts as unsafe.")
        point = box.as_tensor(run.point)
        return SearchResult(run.verdict, run.queries, run.value, point, bound is not None, interrupted)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"
