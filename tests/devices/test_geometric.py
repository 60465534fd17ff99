"""Geometric validation and the proved norm bounds give the CPU's results on a device."""

import copy

import pytest
import torch
from torch import nn

from lightning_robust import InputSpace, nets
from lightning_robust.core.precision import without_tf32
from lightning_robust.geometric import (
    Affine,
    BiasField,
    Blur,
    BoxSearch,
    Brightness,
    Compose,
    Contrast,
    GeometricAttack,
    HolderSearch,
    validate,
)
from lightning_robust.spectral import LayerOperator, norm_upper_bound
from tests.devices import conditions
from tests.devices.determinism import deterministic
from tests.support import Function, assert_same, fitted, samples

condition = conditions.condition

NORMALISED = InputSpace(mean=(0.0,), std=(1.0,))
CASES = {
    "boxes": (Affine(degrees=40), BoxSearch(60), None),
    "a curve": (Compose([Blur(), Contrast(0.9)]), HolderSearch(40), None),
    "a proof": (Compose([Brightness(0.02), Affine(degrees=0.2)], space=NORMALISED), BoxSearch(60), "auto"),
    "a given bound": (BiasField(0.0005), HolderSearch(40), 100.0),
    "shifts": (Affine(translate=0.002), BoxSearch(60), "auto"),
}
QUICK = ("boxes", "a proof")


@pytest.fixture(autouse=True)
def _float32_as_on_a_cpu():
    with without_tf32():
        yield


@pytest.fixture(scope="module")
def net():
    """With a layer for each kind of rule of sound mode."""
    torch.manual_seed(0)
    scaled = Function(nn.Identity(), lambda _, x: 2 * x[:, [1, 0, 2, 3]] / 2)
    features = [nets.Normalize((0.5,), (0.5,)), nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), scaled]
    pools = [nn.MaxPool2d(1), nn.AdaptiveAvgPool2d(2)]
    return fitted(nn.Sequential(*features, *pools, nn.Flatten(), nn.Linear(16, 4)), steps=20).eval()


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in CASES])
def test_validation_gives_the_verdicts_of_the_cpu(condition, net, name):
    (transform, search, lipschitz), (x, y) = CASES[name], samples(6)
    expected = validate(net, x, y, transform, search, lipschitz=lipschitz)
    moved, inputs = copy.deepcopy(net).to(condition.device), x.to(condition.device)
    with condition.holding():
        found = validate(moved, inputs, y, transform, search, lipschitz=lipschitz)
        worst = transform.apply(inputs, found.parameters)
    assert found.verdicts == expected.verdicts
    assert ("unsafe" if lipschitz is None else "safe") in found.verdicts
    assert_same(found.margins, expected.margins, atol=1e-3)
    assert (found.queries.device.type, worst.device) == ("cpu", inputs.device)
    assert_same(worst.cpu(), transform.apply(x, found.parameters), atol=1e-5)


def test_parameters_may_be_on_the_device_or_plain_numbers(condition):
    transform, x = Compose([Affine(20), Blur()]), samples(2)[0]
    rows = [[0.0, 0.0], [15.0, 0.5]]
    with condition.holding():
        results = [transform.apply(x.to(condition.device), given) for given in (rows, torch.tensor(rows))]
    for result in results:
        assert_same(result.cpu(), transform.apply(x, rows), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("place", [0, 1], ids=["image", "parameters"])
def test_a_transform_has_gradients_under_deterministic_algorithms(device, place):
    def gradient(device):
        given = [samples(2)[0].to(device), torch.tensor([[15.0], [-5.0]], device=device)]
        given[place].requires_grad_()
        return torch.autograd.grad(Affine(20).apply(*given).square().sum(), given[place])[0].cpu()

    expected = gradient("cpu")
    with deterministic(device):
        assert_same(gradient(device), expected, atol=1e-5)


@pytest.mark.slow
def test_the_attack_and_the_plot(condition, net):
    attack, (x, y) = GeometricAttack(Affine(degrees=40), BoxSearch(30)), samples(4)
    moved, inputs = copy.deepcopy(net).to(condition.device), x.to(condition.device)
    with condition.holding():
        found = attack(moved, inputs, y.to(condition.device))
        result = validate(moved, inputs, y, attack.transform, attack.search)
        figure, _ = result.plot(moved, inputs, y)
    assert_same(found.cpu(), attack(net, x, y), atol=1e-3)
    assert f"{result.margins[0]:.3g}" in figure.get_suptitle()


@pytest.mark.parametrize("search", [BoxSearch(100), HolderSearch(100)], ids=repr)
def test_a_search_on_a_function(condition, search):
    def dip(points):
        return (points - 0.3).abs().sum(dim=1) - 0.1

    with condition.holding():
        lower = torch.zeros(1, device=condition.device)
        on_device, on_numbers = search.run(dip, lower, lower + 1, lipschitz=lower + 1), search.run(dip, [0], [1])
    assert (on_device.verdict, on_numbers.verdict, on_device.point.device) == ("unsafe", "unsafe", lower.device)
    assert max(dip(result.point.cpu()[None]) for result in (on_device, on_numbers)) <= 0


@pytest.mark.parametrize(
    "make",
    [lambda: nn.Conv2d(2, 4, 3, 2, 1, padding_mode="reflect"), lambda: nets.LiftingConv(2, 1, group="C4")],
    ids=["reflected", "group"],
)
def test_norm_bounds_are_those_of_the_cpu(condition, make):
    layers = nn.Sequential(make(), nn.BatchNorm2d(4))
    expected = norm_upper_bound(LayerOperator(layers[0], (2, 6, 6), batch_norm=layers[1]))
    layer, norm = layers.to(condition.device)
    with condition.holding():
        assert norm_upper_bound(LayerOperator(layer, (2, 6, 6), batch_norm=norm)) == pytest.approx(expected, rel=1e-6)
