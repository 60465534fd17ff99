"""The search through a canonicaliser's poses finds on a device what it finds on a CPU."""

import pytest

from lightning_robust.attacks import PGD, Triage
from tests.attacks.test_through_choices import linear
from tests.devices.tolerances import repeatable_float32


@pytest.mark.slow
@pytest.mark.parametrize("attack", [Triage(0.04), PGD(0.04), PGD(0.04, targeted=True)], ids=["Triage", "PGD", "aimed"])
def test_it_finds_an_error_behind_another_pose(gpu, attack):
    module, x, y = linear()
    x, y = x[1:2].to(gpu), y[1:2]  # the nearest error is at 0.034
    with repeatable_float32():
        found = attack(module.to(gpu), x, (1 - y if attack.targeted else y).to(gpu))
        assert module(found).argmax(dim=1).cpu() != y
