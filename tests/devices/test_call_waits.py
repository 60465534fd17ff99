"""What one call of an attack waits for around its search: the checks, the probing, the labels and the verdict."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import one_hot

from lightning_robust import InputSpace
from lightning_robust.attacks import FGSM, PGD, Triage, _ball_attack
from lightning_robust.core.host_copies import cloned, indexed, on_host, read_once, true_rows
from lightning_robust.core.probe.output_kind import OutputKind
from lightning_robust.core.probe.traits import probe_model
from lightning_robust.core.threat.space import along_channels
from lightning_robust.metrics import AdversarialAccuracy
from tests.devices.simulator import counting_waits, like_mps
from tests.support import CLASSES, Function, assert_same, counting, fitted, samples

SPACE = InputSpace(mean=0.4, std=0.25)
HEADS = {
    OutputKind.LOGITS: lambda net, x: net(x),
    OutputKind.DISTRIBUTIONS: lambda net, x: net(x).softmax(dim=1),
    OutputKind.SEPARATE_PROBABILITIES: lambda net, x: net(x).sigmoid(),
}
LABELS = {
    "classes": lambda y: y,
    "floats": lambda y: y.float(),
    "one-hot": lambda y: one_hot(y, CLASSES),
    "soft": lambda y: 0.7 * one_hot(y, CLASSES) + 0.3 * one_hot(y.roll(1), CLASSES),
    "some ignored": lambda y: y.index_fill(0, torch.tensor([2]), -100),
}


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return fitted(nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, CLASSES))).eval()


def second_call(device, attack, model, x, y):
    """Its result on the CPU, and its waits. Constants reach the device in the first."""
    model, x, y = copy.deepcopy(model).to(device), x.to(device), y.to(device)
    with like_mps():
        attack(model, x, y)
        with counting_waits() as waits:
            return attack(model, x, y).cpu(), waits


@pytest.mark.slow
@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("kind", HEADS)
def test_a_call_for_training_waits_at_most_three_times(sim, net, kind, labels):
    attack, model, (x, y) = PGD(0.05, 2, space=SPACE).for_training(0, 0), Function(net, HEADS[kind]), samples(6)
    x, y = SPACE.from_pixels(x), LABELS[labels](y)
    result, waits = second_call(sim, attack, model, x, y)
    assert waits.total() <= 3, waits
    assert_same(result, attack(model, x, y))


@pytest.mark.slow
def test_so_does_one_on_a_random_model(sim, net):
    model = Function(net, lambda net, x: net(x + 0.1 * torch.randn_like(x)))
    assert second_call(sim, FGSM(0.05).for_training(0, 0), model, *samples(6))[1].total() <= 3


def waits_around_the_search(call, *arguments):
    with counting_waits() as waits, counting_waits(_ball_attack.__file__) as in_the_search:
        call(*arguments)
    return waits.total() - in_the_search.total()


@pytest.mark.parametrize(("attack", "most"), [(PGD(0.01, 2), 4), pytest.param(Triage(0.01), 8, marks=pytest.mark.slow)])
def test_a_call_in_evaluation_has_few_fixed_waits(sim, net, attack, most):
    x, y = samples(6)
    assert waits_around_the_search(attack, copy.deepcopy(net).to(sim), x.to(sim), y.to(sim)) <= most


def test_so_has_a_metric_that_follows_the_attack_up(sim, net):
    metric, (x, y) = AdversarialAccuracy(PGD(0.01, 2)).to(sim), samples(6)
    assert waits_around_the_search(metric.update, copy.deepcopy(net).to(sim), x.to(sim), y.to(sim)) <= 9


@pytest.mark.parametrize("attack", [PGD(0.05), PGD(0.05).for_training(0, 0)])
@pytest.mark.parametrize(("value", "message"), [(torch.nan, "NaN or inf"), (-torch.inf, "NaN or inf"), (2, "outside")])
def test_bad_inputs_never_reach_the_model(device, net, attack, value, message):
    (model, sizes), (x, y) = counting(copy.deepcopy(net).to(device)), samples(6)
    x[5, 0, 0, 0] = value
    with pytest.raises(ValueError, match=message):
        attack(model, x.to(device), y.to(device))
    assert not sizes


def test_plain_pixels_are_refused_without_float64(sim):
    with like_mps(), pytest.raises(ValueError, match="plain pixels"):
        SPACE.check((255 * samples(6)[0]).round().div(255).to(sim))


UNEXPECTED_HEADS = {
    "normalised by hand": (OutputKind.DISTRIBUTIONS, lambda z: z.square() / z.square().sum(dim=1, keepdim=True)),
    "normalised sigmoids": (OutputKind.DISTRIBUTIONS, lambda z: z.sigmoid() / z.sigmoid().sum(dim=1, keepdim=True)),
    "a scaled softmax": (OutputKind.LOGITS, lambda z: 10 * z.softmax(dim=1)),
    "half a softmax": (OutputKind.SEPARATE_PROBABILITIES, lambda z: z.softmax(dim=1) / 2),
}


@pytest.mark.parametrize("name", UNEXPECTED_HEADS)
def test_the_probing_mends_a_wrong_guess(device, net, name):
    kind, head = UNEXPECTED_HEADS[name]
    model = Function(copy.deepcopy(net), lambda net, x: head(net(x))).to(device)
    assert probe_model(model, samples(6)[0].to(device), True, False).reader.kind is kind


def test_statistics_first_used_in_inference_mode_serve_autograd(device):
    x = torch.ones(1, 2, device=device, requires_grad=True)
    with torch.inference_mode():
        along_channels((0.125, 0.375), x)
    assert torch.autograd.grad((x * along_channels((0.125, 0.375), x)).sum(), x)[0].tolist() == [[0.125, 0.375]]


def test_a_default_device_changes_nothing(sim, net):
    def attacked():
        space = InputSpace((0, 2), mean=[0.4], std=0.25)
        return PGD(0.05, 2, space=space)(model, x, y)

    model, (x, y) = Function(net, lambda net, x: (0.5 * net(x).softmax(dim=1) + 1e-8).log()), samples(6)
    with like_mps(), sim:
        found = attacked()
    assert_same(found, attacked())


def test_the_host_forgets_a_tensor_that_has_changed(sim):
    y = torch.tensor([3, 1, 2], device=sim)
    with counting_waits() as waits:
        known = read_once(y)
        part = indexed(cloned(known), true_rows(read_once(y > 1)))
        assert on_host(part).tolist() == part.tolist() == [3, 2]
    assert waits.total() == 2
    y += 1
    assert on_host(known).tolist() == [4, 2, 3]
