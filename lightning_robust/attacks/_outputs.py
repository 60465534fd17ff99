"""A sign, in one forward pass with gradients, that a model would mislead an attack."""

from torch import Tensor

from lightning_robust.attacks._tape import Call, Tape


def hides_part_of_gradient(tape: Tape, output: Tensor) -> bool:
    """Whether the output uses a result that depends on the input but came from `no_grad`, or is detached logits.

    Other uses of `detach`, such as a straight-through estimator, are deliberate and pass.
    """
    from_input = tape.calls_on_input()
    tainted: set[Call] = set()
    for call in tape.calls:
        for tensor, parent in call.parents:
            if parent not in from_input:
                continue
            cut = not parent.grad_enabled or (parent.func is Tensor.detach and tensor.shape == output.shape)
            # A custom autograd function also computes without gradients, but its result has them afterwards.
            lost = cut and call.grad_enabled and tensor.is_floating_point() and not tensor.requires_grad
            if lost or parent in tainted:
                tainted.add(call)
    return output.requires_grad and tape.maker_of(output) in tainted
