"""How soft each layer is, by its path and the epoch."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from lightning_robust.core.errors import check_count, check_number


@dataclass(frozen=True)
class Schedule:
    """A value that moves in a straight line from `start` in the first epoch to `end` after `epochs`, and stays there.

    Example:
        >>> [Schedule(start=1.0, end=0.5, epochs=2).at(epoch) for epoch in range(4)]
        [1.0, 0.75, 0.5, 0.5]
    """

    start: float
    end: float
    epochs: int

    def __post_init__(self) -> None:
        check_number("start", self.start)
        check_number("end", self.end)
        check_count("epochs", self.epochs)

    def at(self, epoch: int) -> float:
        return self.end if epoch >= self.epochs else self.start + (self.end - self.start) * epoch / self.epochs


Setting = float | Schedule | Mapping[str, float | Schedule]


class ProjectionSetting:
    """One of `softness`, `cutoff` and `max_error`, with a value or a schedule for each pattern of paths."""

    def __init__(self, softness: Setting | None, cutoff: Setting | None, max_error: Setting | None) -> None:
        settings = {"softness": softness, "cutoff": cutoff, "max_error": max_error}
        given = {name: setting for name, setting in settings.items() if setting is not None}
        if len(given) != 1:
            raise ValueError(
                f"Give exactly one of softness, cutoff and max_error, got {list(given) or 'none'}. Start "
                "from softness=0, which makes the layers equivariant. A shallow net can stay close at max_error=0.01."
            )
        ((self.name, setting),) = given.items()
        by_pattern = setting if isinstance(setting, Mapping) else {"*": setting}
        if not by_pattern or not all(isinstance(pattern, str) for pattern in by_pattern):
            raise ValueError(f'{self.name} by layer needs dotted paths as keys, such as {{"*": 0.9, "stem": 0.5}}.')
        self.schedules = {pattern: self._as_schedule(value) for pattern, value in by_pattern.items()}

    def _as_schedule(self, value: float | Schedule) -> Schedule:
        start, end, epochs = (
            (value.start, value.end, value.epochs) if isinstance(value, Schedule) else (value, value, 1)
        )
        highest = 1 if self.name == "softness" else float("inf")
        start, end = (check_number(self.name, number, at_most=highest) for number in (start, end))
        return Schedule(start, end, epochs)

    def schedule_for(self, path: str) -> Schedule | None:
        pattern = best_match(path, list(self.schedules))
        return None if pattern is None else self.schedules[pattern]


def best_match(path: str, patterns: list[str]) -> str | None:
    """The longest pattern that names this path or one of its containers."""
    forms = f"{path}.", f".{path}."  # the second lets "*.name" match at the top level
    matches = [pattern for pattern in patterns if not pattern or any(fnmatchcase(f, f"{pattern}.*") for f in forms)]
    return max(matches, key=lambda pattern: len(pattern.replace("*", "")), default=None)
