"""What CUDA refuses under `torch.use_deterministic_algorithms`, by the lists in its docstring for torch 2.6 and 2.14.

Three entries are narrower in torch's source. `NLLLoss` is refused only over images, with a reduction. Bilinear
`interpolate` and replication padding go round their kernels on CUDA. `cumsum` is refused only before CUDA 11.5.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.autograd import _engine_run_backward
from torch.utils._python_dispatch import TorchDispatchMode

_BACKWARD_OF = (
    *("avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "adaptive_max_pool2d", "max_pool3d_with_indices"),
    *("fractional_max_pool2d", "fractional_max_pool3d", "grid_sampler_2d", "grid_sampler_3d", "_ctc_loss"),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "reflection_pad1d", "reflection_pad2d", "reflection_pad3d"),
)
_ALWAYS = {"max_unpool2d", "max_unpool3d", "put", "histc", "kthvalue", *(f"{name}_backward" for name in _BACKWARD_OF)}
_DEPENDING_ON_ARGUMENTS = {
    "nll_loss2d_forward": lambda args: args[3] != 0,
    "_embedding_bag_backward": lambda args: args[8] == 2,
    "bincount": lambda args: len(args) > 1 and args[1] is not None,
    "median": lambda args: len(args) > 1,
    "scatter_reduce": lambda args: args[4] == "prod",
}


class _Refusals(TorchDispatchMode):
    """An exception inside a backward pass on the simulated device aborts Python, so it is raised when that ends."""

    def __init__(self):
        super().__init__()
        self.refused, self.in_backward = [], False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func._opname.removesuffix("_")
        is_refused = name in _ALWAYS or (name in _DEPENDING_ON_ARGUMENTS and _DEPENDING_ON_ARGUMENTS[name](args))
        if is_refused and not args[0].is_cpu:
            self.refused.append(name)
            if not self.in_backward:
                self.refuse()
        return func(*args, **(kwargs or {}))

    def run_backward(self, *args, **kwargs):
        was_in_backward, self.in_backward = self.in_backward, True
        try:
            return _engine_run_backward(*args, **kwargs)
        finally:
            self.in_backward = was_in_backward
            if self.refused and not was_in_backward:
                self.refuse()

    def refuse(self):
        name, self.refused = self.refused[0], []
        raise RuntimeError(
            f"{name}_cuda does not have a deterministic implementation, but you set "
            "'torch.use_deterministic_algorithms(True)'."
        )


@contextmanager
def deterministic(device):
    """The setting, with CUDA's refusals also on the simulated device."""
    with ExitStack() as stack:
        stack.callback(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(True)
        if device.type == "sim":
            refusals = stack.enter_context(_Refusals())
            stack.enter_context(patch("torch.autograd._engine_run_backward", refusals.run_backward))
        yield
