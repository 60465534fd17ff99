"""The callbacks train a segmenter, a regressor and a multi-label net on a device as on a CPU, and seldom wait."""

import pytest
from torch.nn import functional as F

from lightning_robust.attacks import PGD
from lightning_robust.callbacks import AdvEOAP, AdversarialTraining, FastAdversarialTraining
from tests.callbacks.other_tasks import CASES, MAIN_CASES, Pair, Single
from tests.devices.test_training_waits import check_steps

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Predictions have collapsed")]

METHODS = {"AdvEOAP": lambda: [AdvEOAP(PGD(0.05, 2))], "fast": lambda: [FastAdversarialTraining(0.05)]}


@pytest.mark.parametrize("name", MAIN_CASES)
@pytest.mark.parametrize("method", METHODS)
def test_a_step_waits_at_most_three_times(gpu, on_device, method, name):
    case = CASES[name]
    check_steps(lambda: Pair(case, lr=0.01), METHODS[method], list(case.loader(6)), on_device)


def two_errors(outputs, y):
    return F.mse_loss(outputs, y) + F.l1_loss(outputs, y)


STEPS = CASES | {
    "a loss of its own": CASES["a vector"]._replace(loss=two_errors),
    "flattened masks": CASES["masks"]._replace(
        loss=lambda z, y: F.cross_entropy(z.movedim(1, -1).flatten(0, 2), y.flatten(), ignore_index=255)
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_so_does_one_of_adversarial_training(gpu, on_device, name):
    case = STEPS[name]
    check_steps(
        lambda: Single(case, 0.01), lambda: [AdversarialTraining(PGD(0.05, 2))], list(case.loader(6)), on_device
    )
