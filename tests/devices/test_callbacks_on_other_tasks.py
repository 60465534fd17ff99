"""The callbacks train a segmenter, a regressor and a multi-label net on a device as on a CPU, and seldom wait."""

import pytest

from lightning_robust.attacks import PGD
from lightning_robust.callbacks import AdvEOAP, FastAdversarialTraining
from tests.callbacks.other_tasks import CASES, MAIN_CASES, Pair
from tests.devices.test_training_waits import check_steps

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Predictions have collapsed")]

METHODS = {"AdvEOAP": lambda: [AdvEOAP(PGD(0.05, 2))], "fast": lambda: [FastAdversarialTraining(0.05)]}


@pytest.mark.parametrize("name", MAIN_CASES)
@pytest.mark.parametrize("method", METHODS)
def test_a_step_waits_at_most_three_times(gpu, on_device, method, name):
    case = CASES[name]
    check_steps(lambda: Pair(case, lr=0.01), METHODS[method], list(case.loader(6)), on_device)
