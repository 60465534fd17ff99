"""The ways in which code meets a device, as the fixture `condition`."""

from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import pytest
import torch

from tests.devices.simulator import like_mps


class Condition(NamedTuple):
    """Models and data go to `device`."""

    device: torch.device
    default: torch.device | None = None
    is_like_mps: bool = False

    @contextmanager
    def holding(self):
        with ExitStack() as stack:
            if self.default is not None:  # as Lightning sets one in configure_model
                stack.enter_context(self.default)
            if self.is_like_mps:
                stack.enter_context(like_mps())
            yield


_SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("plain", "like MPS", "default", "default elsewhere")]


@pytest.fixture(params=["default, like MPS", *_SLOW])
def condition(request, device):
    """The first is the hardest, and so the one of the quick suite."""
    name = request.param
    if device.type == "cpu" or ("MPS" in name and device.type != "sim"):
        pytest.skip("needs --device=sim" if "MPS" in name else "needs a second device")
    place = torch.device("cpu") if "elsewhere" in name else device
    return Condition(place, device if "default" in name else None, "MPS" in name)
