"""Reading logits out of whatever a model returns."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_robust.core.speculation import can_skip, warn_if

Model = Callable[[Tensor], Any]


def find_logits(output: Any) -> Tensor:
    """The tensor itself, or the `.logits`, `["logits"]` or first item of a model's output."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        found = output.get("logits", getattr(output, "logits", output.get("out")))  # "out" is torchvision's
        held = f"a mapping with the keys {list(output)}"
    else:
        first = output[0] if isinstance(output, tuple | list) and output else None
        found = getattr(output, "logits", first)
        held = f"a {type(output).__name__}"
    if not isinstance(found, Tensor):
        raise TypeError(
            f'The model returned {held}, with no logits in it. Return a tensor, or put it in .logits, ["logits"] or '
            'the first item; or name a submodule that does, with model="dotted.path".'
        )
    return found


def with_batch_axis(logits: Tensor, batch_size: int) -> Tensor:
    """A model that ends in `squeeze()` loses the batch axis when there is one sample."""
    return logits.unsqueeze(0) if batch_size == 1 and logits.ndim < 2 and logits.shape != (1,) else logits


def class_logits(output: Any, batch_size: int) -> Tensor:
    """Logits of shape `(B, K)` with `K >= 2`. A single logit `z` becomes `(0, z)`."""
    found = find_logits(output)
    if not found.is_floating_point():
        raise TypeError(f"The model returned {found.dtype} values. It must return logits, not predicted classes.")
    logits = with_batch_axis(found, batch_size)
    if logits.ndim == 0 or len(logits) != batch_size or any(size != 1 for size in logits.shape[2:]):
        raise ValueError(
            f"Expected logits of shape ({batch_size}, classes), but the model returned {tuple(found.shape)}. "
            'Name the classifier with model="dotted.path". If the model stacks the outputs of several members, '
            "combine them with lightning_robust.Ensemble. For masks or real numbers, give PGD or APGD "
            "task=Segmentation() or task=Regression(), and measure with UnderAttack."
        )
    logits = logits.flatten(1) if logits.ndim > 1 else logits.unsqueeze(1)
    return torch.cat([torch.zeros_like(logits), logits], dim=1) if logits.shape[1] == 1 else logits


def is_invalid(logits: Tensor) -> Tensor:
    """Rows that predict nothing. Minus infinity in some entries is fine: that is how classes are masked."""
    return ~logits.reshape(len(logits), logits.shape[1:].numel()).amax(dim=1).isfinite()


def is_correct(logits: Tensor, classes: Tensor) -> Tensor:
    return (logits.argmax(dim=1) == classes) & ~is_invalid(logits)


def warn_if_invalid(logits: Tensor, among: Tensor | None = None) -> None:
    flags = is_invalid(logits) if among is None else is_invalid(logits) & among
    warn_if(flags, "The model returned NaN or infinite outputs. Those samples count as wrong.")


def log_odds_against(logits: Tensor, classes: Tensor) -> Tensor:
    """`log((1 - p) / p)`, for the probability `p` of each sample's class."""
    own = logits.gather(1, classes.unsqueeze(1)).squeeze(1)
    return other_logits(logits, classes).logsumexp(dim=1) - own


def within_zero_and_one(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def rounding_tolerance(dtype: torch.dtype) -> float:
    """Relative to the largest logit."""
    return max(torch.finfo(dtype).eps ** 0.5, 1e-3)


def differs(logits: Tensor, reference: Tensor) -> Tensor:
    """Whether two sets of logits differ by more than rounding, as one flag on their device."""
    if can_skip(is_unequal := logits != reference):
        return is_unequal.any()
    tolerance, dtype = rounding_tolerance(reference.dtype), torch.promote_types(reference.dtype, torch.float32)
    logits, reference = logits.detach().to(dtype), reference.detach().to(dtype)
    scale = reference.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-3)
    is_same = ~is_unequal | (logits.isnan() & reference.isnan())
    return ~(is_same | ((logits - reference).abs() <= tolerance * scale)).all()


def agree(logits: Tensor, reference: Tensor) -> bool:
    return not differs(logits, reference)


def other_logits(logits: Tensor, classes: Tensor) -> Tensor:
    """`(..., B, K)` logits without each sample's own class: `(..., B, K - 1)`."""
    columns = torch.arange(logits.shape[-1] - 1, device=logits.device)
    columns = columns + (columns >= classes.unsqueeze(1))
    return logits.gather(-1, columns.expand(*logits.shape[:-1], -1))
