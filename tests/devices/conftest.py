import pytest
import torch

from tests.devices import simulator

# A GPU machine's own Python may lack these, with no way to install them.
OFTEN_MISSING = ("e2cnn", "jsonargparse")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if error.name in OFTEN_MISSING:
            pytest.skip(f"needs {error.name}")
        raise


@pytest.fixture
def device(request):
    """The one that `--device` names."""
    kind = request.config.getoption("device")
    if kind == "sim" and (reason := simulator.missing_support()):
        pytest.skip(reason)
    return torch.device(kind if kind == "cpu" else f"{kind}:0")


@pytest.fixture
def on_device(device):
    """Makes the settings that put a Trainer there."""
    return simulator.trainer_settings if device.type == "sim" else lambda: {"accelerator": device.type, "devices": 1}


@pytest.fixture
def gpu(device):
    """The device, simulated or real, for a test that says nothing on a CPU, such as one that counts waits."""
    if device.type == "cpu":
        pytest.skip("needs --device=sim or --device=cuda")
    return device


@pytest.fixture
def sim(device):
    """The device, for a test that only the simulated one can run."""
    if device.type != "sim":
        pytest.skip("needs --device=sim")
    return device
