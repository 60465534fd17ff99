"""The search loop hardly waits for the device, and still finds what it finds on a CPU."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from lightning_robust import InputSpace, RobustnessWarning
from lightning_robust.attacks import APGD, FAB, FGSM, PGD, MinimumNorm, Square, Triage
from tests.devices.simulator import counting_waits
from tests.devices.tolerances import repeatable_float32
from tests.support import Flat, Function, assert_same, counting, fitted, samples, survivors

RADII = {"linf": 0.07, "l2": 0.25, "l1": 0.5}
SPACE = InputSpace(bounds=(0, 2), mean=0.1, std=0.9)
IN_EVALUATION = {
    "PGD": lambda eps, norm: PGD(eps, 20, norm=norm, space=SPACE),
    "APGD": lambda eps, norm: APGD(eps, 20, norm, space=SPACE),
    "APGD, targets": lambda eps, norm: APGD(eps, 10, norm, targets=2, space=SPACE),
    "FAB": lambda eps, norm: FAB(eps, 10, norm, targets=2, space=SPACE),
    "Square": lambda eps, norm: Square(eps, 20, norm, space=SPACE),
}


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return fitted(nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(64, 4))).eval()


def run_on(device, attack, model, x, y):
    """The result on the CPU, and the waits."""
    model, x, y = copy.deepcopy(model).to(device), x.to(device), y.to(device)
    with repeatable_float32(), counting_waits() as waits:
        result = attack(model, x, y)
    return result.cpu(), waits


def assert_alike(net, found, expected, y, has_same_bits):
    """Off the CPU, FAB's moves and the l1 projection round in another way, which can change the course of a search."""
    if has_same_bits:
        assert_same(found, expected)
    assert ((net(found).argmax(dim=1) == y) != (net(expected).argmax(dim=1) == y)).sum() <= 1
    assert ((found - expected).abs() < 1e-4).float().mean() > 0.8


@pytest.mark.parametrize("norm", RADII)
def test_a_step_in_training_does_not_wait(gpu, net, norm):
    def waits_of(attack):
        return run_on(gpu, attack.for_training(0, 0), net, *samples(6))[1]

    waits_of(FGSM(0.1, norm, space=SPACE))  # constants reach the device once
    one_step = waits_of(PGD(0.1, 1, norm=norm, space=SPACE))
    assert waits_of(PGD(0.1, 5, norm=norm, restarts=2, space=SPACE)) == one_step
    assert waits_of(FGSM(0.1, norm, space=SPACE)) == one_step
    assert one_step.total() <= 3


@pytest.mark.parametrize("norm", ["linf", *(pytest.param(norm, marks=pytest.mark.slow) for norm in ("l2", "l1"))])
@pytest.mark.parametrize("name", IN_EVALUATION)
def test_a_whole_evaluation_waits_at_most_once_for_a_step(gpu, net, name, norm):
    attack, (x, y) = IN_EVALUATION[name](RADII[norm], norm), samples(24, seed=3)
    expected = attack(net, x, y)
    found, waits = run_on(gpu, attack, net, x, y)
    assert waits.total() <= 20, waits
    assert_alike(net, found, expected, y, has_same_bits=gpu.type == "sim" and name != "FAB" and norm != "l1")
    assert 0 < survivors(attack, net, x, y).sum() < (net(x).argmax(dim=1) == y).sum()


@pytest.mark.parametrize(
    ("eps", "norm"),
    [
        (0.07, "linf"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(1e-3, "linf"), (0.25, "l2"), (0.5, "l1")]),
    ],
)
def test_triage_waits_at_most_once_for_a_pass(gpu, net, eps, norm):
    (model, passes), (x, y), attack = counting(net), samples(24, seed=3), Triage(eps, norm)
    found, waits = run_on(gpu, attack, model, x, y)
    assert waits.total() <= len(passes), waits
    assert_alike(net, found, attack(net, x, y), y, has_same_bits=gpu.type == "sim" and norm != "l1")


@pytest.mark.slow
def test_the_steps_of_minimum_norm_do_not_wait(gpu, net):
    """Its bisections do, whose passes are few."""
    _, waits = run_on(gpu, MinimumNorm(steps=10), net, *samples(6, seed=3))
    _, more = run_on(gpu, MinimumNorm(steps=40), net, *samples(6, seed=3))
    assert more.total() <= waits.total() + 10, more


def with_root(net, x):
    return net(x.sqrt())


def with_masked_class(net, x):
    return net(x).index_fill(1, torch.full((1,), 3, device=x.device), -torch.inf)


def with_dead_gradient(net, x):
    return net(torch.where(x[:, :, :1, :1] > 0.5, Flat.apply(x), x))


def with_nan(net, x):
    return net(x) + (0.7 - x[:, 0, 0, :1]).log()


@pytest.mark.parametrize(
    ("function", "warning"),
    [(with_root, "gradients"), (with_masked_class, None), (with_dead_gradient, "gradients"), (with_nan, "NaN")],
)
@pytest.mark.filterwarnings("ignore:For some samples the input gradients")
def test_rare_cases_give_the_results_and_warnings_of_the_cpu(sim, net, function, warning):
    def attacked_on(device):
        with pytest.warns(RobustnessWarning, match=warning) if warning else nullcontext():
            return run_on(device, APGD(0.05, 3, loss="margin"), Function(net, function), x, y.clamp(max=2))[0]

    x, y = samples(12, seed=3)
    x[:, :, -1] = 0
    assert_same(attacked_on(sim), attacked_on("cpu"))
