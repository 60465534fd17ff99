"""What the other packages of this library use beyond the public names. None of it is public."""

from lightning_robust.tasks._base import checked_task, gives_verdicts
from lightning_robust.tasks._default import KINDS, default_task, task_for, with_default_task
from lightning_robust.tasks._many_decisions import ManyDecisions
from lightning_robust.tasks._step_loss import StepLoss
