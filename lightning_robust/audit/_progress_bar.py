"""The bar that shows how far an audit is, and how long it will take."""

from collections.abc import Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

from lightning_robust.audit._ranks import Ranks
from lightning_robust.core.progress import listen_to_progress, progress_of_part, report_progress

_BAR = "{l_bar}{bar}| {elapsed} so far, {remaining} left{postfix}"
_BAR_OF_A_STREAM = "{desc}: {n:.0f} samples, {elapsed}{postfix}"


class ProgressBar:
    """Whenever it moves, shown or not, it also looks whether another rank has failed."""

    def __init__(self, total: int | None, shown: bool, ranks: Ranks) -> None:
        self._ranks, self._finished, self._hidden = ranks, 0, not shown or ranks.rank > 0
        layout = _BAR_OF_A_STREAM if total is None else _BAR
        self._bar = tqdm(desc="Audit", total=total, bar_format=layout, miniters=0, smoothing=0, disable=self._hidden)

    def close(self) -> None:
        self._bar.close()

    @contextmanager
    def of_batch(self, size: int) -> Iterator[None]:
        def advance(share_done: float) -> None:
            self._ranks.raise_if_another_failed()
            if not self._hidden:
                self._bar.update(max(0, self._finished + int(size * share_done) - self._bar.n))

        with listen_to_progress(advance):
            yield
        self._bar.set_postfix_str("", refresh=False)
        advance(1)
        self._finished += size

    @contextmanager
    def of_section(self, name: str, number: int, count: int) -> Iterator[None]:
        self._bar.set_postfix_str(name, refresh=False)
        with progress_of_part(number, count):
            report_progress(0)
            yield
