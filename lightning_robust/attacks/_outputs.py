"""Signs, in one forward pass with gradients, that a model's outputs would mislead an attack."""

import enum
from typing import Any

import torch
from torch import Tensor

from lightning_robust.attacks._tape import Call, Tape, tensors_in

# Autograd nodes that can rearrange or average probabilities and leave them probabilities.
_ARITHMETIC_NODES = (
    *("View", "UnsafeView", "Squeeze", "Unsqueeze", "Select", "Slice", "Reshape", "Clone", "ToCopy", "Stack", "Cat"),
    *("AddBackward", "Sum", "Mean", "MulBackward", "Div", "Clamp"),
)


class Scale(enum.Enum):
    """What a model's outputs are."""

    LOGITS = enum.auto()
    DISTRIBUTIONS = enum.auto()
    SEPARATE_PROBABILITIES = enum.auto()

    def to_logits(self, outputs: Tensor) -> Tensor:
        if self is Scale.LOGITS:
            return outputs
        tiny = torch.finfo(outputs.dtype).tiny
        log = outputs.clamp(min=tiny).log()
        return log if self is Scale.DISTRIBUTIONS else log - (1 - outputs).clamp(min=tiny).log()


def scale_of(output: Tensor, batch_size: int) -> Scale:
    rows = output.detach().reshape(batch_size, -1)
    if not ((rows >= 0) & (rows <= 1)).all():
        return Scale.LOGITS
    tolerance = 4 * max(torch.finfo(rows.dtype).eps, 1e-6)
    if rows.shape[1] > 1 and ((rows.float().sum(dim=1) - 1).abs() <= tolerance).all():
        return Scale.DISTRIBUTIONS
    # Numbers between 0 and 1 may well be logits, so the autograd graph decides.
    return Scale.SEPARATE_PROBABILITIES if _comes_from_squashing(output.grad_fn) else Scale.LOGITS


def _comes_from_squashing(root: Any) -> bool:
    seen, waiting = set(), [root]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if node.name().startswith(_ARITHMETIC_NODES):
            waiting += [parent for parent, _ in node.next_functions]
        elif not node.name().startswith(("Sigmoid", "Softmax")):
            return False
    return root is not None


def hides_part_of_gradient(tape: Tape, output: Tensor) -> bool:
    """Whether the output uses a result that depends on the input but came from `no_grad`, or is detached logits.

    Other uses of `detach`, such as a straight-through estimator, are deliberate and pass.
    """
    from_input: set[Call] = set()
    tainted: set[Call] = set()
    for call in tape.calls:
        if any(tensor.requires_grad for tensor in tensors_in((call.args, call.kwargs))):
            from_input.add(call)
        for tensor, parent in call.parents:
            if parent not in from_input:
                continue
            from_input.add(call)
            cut = not parent.grad_enabled or (parent.func is Tensor.detach and tensor.shape == output.shape)
            # A custom autograd function also computes without gradients, but its result has them afterwards.
            lost = cut and call.grad_enabled and tensor.is_floating_point() and not tensor.requires_grad
            if lost or parent in tainted:
                tainted.add(call)
    return output.requires_grad and tape.maker_of(output) in tainted
