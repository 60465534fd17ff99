"""TF32 on a CPU: convolutions and matrix products see 10 bits of their operands' mantissas, as from Ampere on."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# The positions of the factors. A bias or another addend keeps its bits.
_CONVOLUTIONS = {"convolution": (0, 1), "_convolution": (0, 1), "convolution_backward": (0, 1, 2)}
_PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2), "addbmm": (1, 2)}


def rounded_to_tf32(tensor):
    if tensor.dtype != torch.float32:
        return tensor
    nearest = ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return torch.where(tensor.isnan(), tensor, nearest)


def convolutions_use_tf32():
    """By the setting that the kernels read, which depends on the version of torch."""
    cudnn = torch.backends.cudnn
    return cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32


def products_use_tf32():
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if hasattr(torch.backends.cudnn, "conv") else matmul.allow_tf32


class EmulatedTF32(TorchDispatchMode):
    """Follows torch's settings, so by default it rounds only convolutions. `rounded` and `exact` count the calls."""

    rounded = exact = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator._opname
        if factors := _CONVOLUTIONS.get(name) or _PRODUCTS.get(name):
            is_allowed = convolutions_use_tf32() if name in _CONVOLUTIONS else products_use_tf32()
            if is_allowed and args[factors[0]].dtype == torch.float32:
                self.rounded += 1
                args = [rounded_to_tf32(value) if at in factors else value for at, value in enumerate(args)]
            else:
                self.exact += 1
        return operator(*args, **kwargs or {})


@contextmanager
def products_in_tf32():
    """The setting that Lightning suggests on such a GPU."""
    matmul = torch.backends.cuda.matmul
    allowed, matmul.allow_tf32 = matmul.allow_tf32, True
    try:
        yield
    finally:
        matmul.allow_tf32 = allowed
