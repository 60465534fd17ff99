"""The loss that a member is trained on in a task beyond classification."""

import torch
from torch import Tensor, nn

from lightning_robust.core.logits import find_logits, with_batch_axis
from lightning_robust.core.speculation import Speculation
from lightning_robust.core.threat.space import at_least_float32
from lightning_robust.tasks import MultiLabel, Segmentation, Task


def summed_task_loss(task: Task, outputs: list[Tensor], y: Tensor) -> Tensor:
    """The sum over the members of the task's usual training loss. That of attacks would skip what is wrong already."""
    outputs = [at_least_float32(with_batch_axis(find_logits(output), len(y))) for output in outputs]
    if isinstance(task, Segmentation):
        masks = Speculation().run(lambda: task._read_targets(y, outputs[0].shape[1:]))
        total = torch.stack([task._cross_entropies(output, masks).sum() for output in outputs]).sum()
        return total / task._counted(masks).sum().clamp(min=1)
    if isinstance(task, MultiLabel):
        losses = [nn.functional.binary_cross_entropy_with_logits(z, y.reshape_as(z).to(z.dtype)) for z in outputs]
    else:
        losses = [task.loss(output, y).mean() for output in outputs]
    return torch.stack(losses).sum()
