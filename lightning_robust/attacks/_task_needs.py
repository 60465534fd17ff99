"""What an attack asks of its task, and what follows from that task for its search."""

import inspect

from lightning_robust.attacks._base import Attack, DefaultTask, nested_attacks
from lightning_robust.tasks import Classification


def names_its_task(attack: Attack) -> bool:
    """Otherwise it takes that of the step, whatever that is."""
    searching = (part for part in nested_attacks(attack) if not part._inner())
    return any(type(inspect.getattr_static(part, "task")) is not DefaultTask for part in searching)


def needs_classes(attack: Attack) -> bool:
    """Whatever the step does."""
    is_set = names_its_task(attack) and isinstance(attack.task, Classification)
    return is_set or any(part._needs_classes or part.targeted for part in nested_attacks(attack))


def ends_at_an_error(attack: Attack) -> bool:
    """Whether a broken sample needs no more work. Without early stopping, one with several labels can lose more."""
    return attack.early_stop or isinstance(attack.task, Classification)
