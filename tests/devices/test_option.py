"""`--device` refuses what it cannot run, and waits are counted on CUDA too."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from tests.devices import option
from tests.devices.simulator import counting_waits
from tests.support import ROOT


def configured(monkeypatch, kind, *paths):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(option.simulator, "missing_support", lambda: "too old")
    place = SimpleNamespace(dir=ROOT)
    config = SimpleNamespace(option=SimpleNamespace(device=kind), args=paths, invocation_params=place, stash={})
    option.pytest_configure(config)
    return config


@pytest.mark.parametrize("path", ["tests", "tests/core/test_basics.py::test_one", "tests/devices/../core"])
def test_the_simulated_device_is_refused_for_other_tests(monkeypatch, path):
    configured(monkeypatch, "sim", "tests/devices", "tests/devices/test_simulator.py::test_one[a/b]")
    with pytest.raises(pytest.UsageError, match="whole process"):
        configured(monkeypatch, "sim", "tests/devices", path)


def test_without_a_gpu_cuda_is_refused_and_auto_says_so(monkeypatch, capsys):
    with pytest.raises(pytest.UsageError, match="needs a GPU"):
        configured(monkeypatch, "cuda")
    config = configured(monkeypatch, "auto")
    option.pytest_unconfigure(config)
    assert (config.option.device, capsys.readouterr().out.strip()) == ("cpu", option.NO_GPU)


def test_a_read_is_a_wait_and_arithmetic_is_none(gpu):
    x = torch.arange(4.0, device=gpu)
    with counting_waits(__file__) as waits:
        (2 * x).sum().item()
    assert waits.total() == 1


def test_the_warnings_of_cuda_are_counted_and_others_pass(monkeypatch):
    modes = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)

    def work():
        for message in ["called a synchronizing CUDA operation (Triggered internally)"] * 2 + ["another"]:
            warnings.warn(message, stacklevel=1)

    with pytest.warns(UserWarning, match="another") as seen, counting_waits(__file__) as waits:
        work()
    assert (waits.total(), len(seen), modes) == (2, 1, ["warn", 0])
