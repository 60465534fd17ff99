"""How close a device has to come to the CPU."""

from contextlib import contextmanager

import pytest
import torch

from tests.support import assert_same, largest_gap


@contextmanager
def repeatable_float32():
    """cuDNN's defaults are TF32, and kernels whose rounding changes from call to call."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def rounds_like_the_cpu(device):
    return device.type in ("cpu", "sim")


def approx_figures(expected, device):
    """A GPU's rounding can change the course of an attack, and so the verdicts of a few samples in a hundred."""
    if rounds_like_the_cpu(device):
        return pytest.approx(expected, rel=1e-4, abs=1e-5, nan_ok=True)
    return pytest.approx(expected, rel=0.02, abs=0.03, nan_ok=True)


def assert_trained_alike(found, expected, start, device):
    """On a GPU a gradient near 0 can change its sign, which moves a pixel of an attack by a whole step."""
    moved = largest_gap(*({name: state[name] for name in start if "weight" in name} for state in (expected, start)))
    assert moved > 1e-3
    assert_same(found, expected, atol=1e-5 if rounds_like_the_cpu(device) else 0.05 * moved)
