"""A faster 3x3 convolution with frozen weights, for x86 CPUs on machines that have a C compiler.

torch's own convolutions already run at the CPU's peak rate, so the only gain left is to multiply less. The kernel in
`_winograd.c` is built once in each process that needs it. Where that fails, torch's convolution is used.
"""

import ctypes
import functools
import logging
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import resources
from typing import Any

import torch
from torch import Tensor

_log = logging.getLogger("lightning_robust.attacks")

_CHANNEL_GROUP = 16
# Transformed weights take eight times the room of the originals, and past this size no longer fit in the cache.
_MOST_CHANNEL_PAIRS = 256 * 256
_TILE = 4
_KERNEL_TRANSFORM = torch.tensor(
    [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], dtype=torch.float64, device="cpu"
).div(24)


class WinogradConvolution:
    """`conv2d(x, weight, bias, padding=1)`, and a ReLU if asked, with a gradient for `x` only."""

    def __init__(self, weight: Tensor, bias: Tensor | None, relu: bool) -> None:
        self.forward_kernel = _transform(weight)
        self.backward_kernel = _transform(weight.flip(2, 3).transpose(0, 1))
        self.bias = None if bias is None else bias.float().contiguous()
        self.relu = relu

    @staticmethod
    def suits(x: Tensor, weight: Tensor, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1) -> bool:
        """Whether this can stand in for a `conv2d` with these arguments, and would be faster."""
        return (
            _is_image_batch(x, weight.shape[1])
            and min(x.shape[2:]) >= _TILE
            and weight.shape[2:] == (3, 3)
            and all(setting in (1, (1, 1), [1, 1], "same") for setting in (stride, padding, dilation, groups))
            and all(channels % _CHANNEL_GROUP == 0 for channels in weight.shape[:2])
            and weight.shape[0] * weight.shape[1] <= _MOST_CHANNEL_PAIRS
            and load_kernel() is not None
        )

    def __call__(self, x: Tensor) -> Tensor:
        return _Convolve.apply(x, self)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: WinogradConvolution) -> Tensor:
        output = _convolve(x, None, layer.forward_kernel, layer.bias, layer.relu)
        ctx.layer = layer
        ctx.save_for_backward(output if layer.relu else None)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _convolve(gradient, ctx.saved_tensors[0], ctx.layer.backward_kernel, None, relu=False), None


def _is_image_batch(x: Tensor, channels: int) -> bool:
    return type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 and x.ndim == 4 and x.shape[1] == channels


def _transform(weight: Tensor) -> Tensor:
    """`G w Gᵀ` for each pair of channels, laid out as `(groups, 36, in_channels, 16)`."""
    taps = weight.float().reshape(-1, _CHANNEL_GROUP, weight.shape[1], 9).permute(0, 3, 2, 1)
    points = torch.kron(_KERNEL_TRANSFORM, _KERNEL_TRANSFORM).float() @ taps.flatten(2)
    return points.unflatten(2, (-1, _CHANNEL_GROUP)).contiguous()


def _convolve(x: Tensor, gate: Tensor | None, kernel: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    convolve, in_channels, out_channels = load_kernel(), kernel.shape[2], len(kernel) * _CHANNEL_GROUP
    # The C code trusts its arguments, so they are checked on every call.
    if convolve is None or not _is_image_batch(x, in_channels) or (gate is not None and gate.shape != x.shape):
        raise ValueError(f"The Winograd kernel cannot take {x.dtype} inputs of shape {tuple(x.shape)}.")
    x, gate = (t if t is None else t.contiguous(memory_format=torch.channels_last) for t in (x, gate))
    images, _, height, width = x.shape
    output = torch.empty(
        (images, out_channels, height, width), dtype=x.dtype, device=x.device, memory_format=torch.channels_last
    )
    pointers = [None if tensor is None else tensor.data_ptr() for tensor in (x, gate, kernel, bias, output)]
    if convolve(*pointers, images, height, width, in_channels, out_channels, relu, torch.get_num_threads()):
        raise MemoryError("The Winograd kernel could not allocate its working memory.")
    return output


@functools.cache
def load_kernel(*extra_flags: str) -> Callable[..., int] | None:
    """Build the kernel with `$CC` in a private temporary folder, or return `None` if this machine cannot."""
    if sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return None
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC", *extra_flags]
    try:
        source = resources.files("lightning_robust.attacks").joinpath("_winograd.c").read_bytes()
        with tempfile.TemporaryDirectory() as folder:
            library = os.path.join(folder, "winograd.so")
            command = [*shlex.split(os.environ.get("CC", "cc")), *flags, "-o", library, "-x", "c", "-"]
            subprocess.run(command, input=source, capture_output=True, check=True, timeout=60)
            convolve = ctypes.CDLL(library).convolve
    except (OSError, subprocess.SubprocessError) as error:
        _log.debug("The Winograd kernel is not available: %s", error)
        return None
    convolve.argtypes = [ctypes.c_void_p] * 5 + [ctypes.c_int64] * 7
    return convolve
