"""A second device, "sim", whose tensors hold real values in CPU memory and which keeps the rules of a GPU.

It shows where code mixes devices, needs float64 or waits for the device. It shows nothing of autocast, cuDNN, NCCL or
speed. `install()` changes torch for good, so it needs a process of its own: `pytest tests/devices --device=sim`.

| Module | Job |
|---|---|
| `backend` | Registers the device with torch and Lightning |
| `memory` | Gives a CPU tensor and a device tensor the same bytes |
| `kernels` | Runs each operator on the CPU |
| `rules` | What a GPU refuses |
| `waits` | What makes the host wait for a GPU, and counting that |
"""

from tests.devices.simulator.backend import install, missing_support, trainer_settings
from tests.devices.simulator.rules import like_mps
from tests.devices.simulator.waits import counting_waits

__all__ = ["counting_waits", "install", "like_mps", "missing_support", "trainer_settings"]
