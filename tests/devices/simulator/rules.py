"""What a GPU refuses, in torch's own words."""

from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakValueDictionary

import torch

INDEXING = frozenset({"index", "index_put", "index_put_", "_index_put_impl_"})
_MISSING_ON_MPS = frozenset({"special_ndtri", "_linalg_eigh", "linalg_eig"})

_is_mps = ContextVar("is_mps", default=False)
_device_generators = WeakValueDictionary()  # by address


class DeviceGenerator(torch.Generator):
    """What `torch.Generator("sim")` gives. It reaches a kernel as another Python object, with the same address."""

    def __init__(self):
        _device_generators[self._cdata] = self


@contextmanager
def like_mps():
    """Inside, the device has no float64 and lacks some operators, as Apple's does."""
    token = _is_mps.set(True)
    try:
        yield
    finally:
        _is_mps.reset(token)


def check_call(operator, args, kwargs, hosts):
    """`hosts` are the CPU tensors among the arguments, of which at least one other is on the device."""
    name = operator._opname
    if name in _MISSING_ON_MPS and _is_mps.get():
        raise NotImplementedError(f"The operator 'aten::{name}' is not currently implemented for the MPS device.")
    if (generator := kwargs.get("generator")) is not None and generator._cdata not in _device_generators:
        raise RuntimeError("Expected a 'sim' device type for generator but found 'cpu'")
    if not hosts or name == "copy_":
        return
    if name in INDEXING:
        if args[0].is_cpu:
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        is_allowed = len(args) < 3 or not args[2].is_cpu or args[2].numel() <= 1
    else:  # a CPU tensor may only stand for a number
        takes_numbers = torch.Tag.pointwise in operator.tags or "fill" in name
        is_written = operator._schema.is_mutable and args[0] is hosts[0]
        is_allowed = takes_numbers and not is_written and not any(host.ndim for host in hosts)
    if not is_allowed:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found sim:0 and cpu in {operator}")


def check_result(tensor):
    if tensor.dtype in (torch.float64, torch.complex128) and _is_mps.get():
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.")
