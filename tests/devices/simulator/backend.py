"""Registering the device, through torch's experimental Python backend for `PrivateUse1`."""

import contextlib
import functools
import types

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils import backend_registration

from tests.devices.simulator import kernels, memory, rules

_SETUP = "_setup_privateuseone_for_python_backend"
_OLDEST_TORCH = "2.14"


def missing_support():
    """Why this torch cannot simulate the device, if it cannot."""
    if torch.__version__ < _OLDEST_TORCH or not hasattr(backend_registration, _SETUP):
        return f"the simulated device needs the Python backend of torch {_OLDEST_TORCH}; this is {torch.__version__}"
    return None


@functools.cache
def install():
    getattr(backend_registration, _SETUP)("sim", _device_module())
    torch.autograd.set_multithreading_enabled(False)  # so that a wait in a backward pass is traced to its caller
    torch.Generator = _GeneratorFactory("Generator", (), {})
    memory.register()
    kernels.register()


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer_settings():
    return {"accelerator": _Accelerator(), "strategy": SingleDeviceStrategy(memory.device()), "devices": 1}


def _device_module():
    """What `torch.cuda` is for CUDA."""
    module, generator = types.ModuleType("torch.sim"), kernels.generator
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda _: contextlib.nullcontext(),
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    return module


class _GeneratorFactory(type):
    """A Python backend cannot make generators, so those of the device are the CPU's under another class."""

    def __call__(cls, device="cpu"):
        is_simulated = torch.device(device).type == "sim"
        return rules.DeviceGenerator() if is_simulated else torch._C.Generator(device)

    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)
