"""Under a mask and a radius for each feature, attacks find what a linear model's closed forms say there is."""

import math

import pytest
import torch
from torch import nn

from lightning_robust import Ensemble, InputSpace
from lightning_robust.attacks import APGD, FAB, FGSM, PGD, Attack, MinimumNorm, Square, TorchAttack, Triage
from lightning_robust.metrics import (
    CLEVER,
    AccuracyCurve,
    AdversarialAccuracy,
    AdversarialDistance,
    MaskingChecks,
    TransferRate,
)
from lightning_robust.tasks import Regression

ORDERS, DUALS = {"linf": math.inf, "l2": 2, "l1": 1}, {"linf": 1, "l2": 2, "l1": math.inf}
SCALES = torch.logspace(-2, 3, 12)
MASK = torch.arange(12) % 3 > 0
RADII = 0.2 * SCALES * (torch.arange(12) != 4)
slow = pytest.mark.slow


def linear(outputs, scales=SCALES, count=48):
    """The fixed features have the steepest slopes, so a step that counts them is much too short."""
    torch.manual_seed(0)
    model = nn.Linear(12, outputs).requires_grad_(False)
    model.weight.normal_().mul_(torch.where(MASK, 1, 100) / scales)
    return model, scales * torch.randn(count, 12) * torch.where(MASK, 1, 0.01)


def distances(model, x, y, norm, weights):
    """To the nearest other class, where a unit of distance moves each entry by its weight."""
    layer, logits = [*model.modules()][-1], model(x)
    slopes = (layer.weight[y, None] - layer.weight) * weights.flatten()
    ways = (logits.gather(1, y[:, None]) - logits) / torch.linalg.vector_norm(slopes, DUALS[norm], dim=2)
    return ways.scatter(1, y[:, None], math.inf).amin(dim=1)


@pytest.mark.parametrize("attack", [FGSM, PGD, APGD])
@pytest.mark.parametrize("has_bounds", [False, True])
@pytest.mark.parametrize("is_standardised", [False, pytest.param(True, marks=slow)])
def test_the_worst_error_of_a_linear_regressor(attack, has_bounds, is_standardised):
    model, raw = linear(1)
    raw, y = raw.clamp(-SCALES, SCALES / 2), model(raw)[:, 0] + torch.randn(len(raw))
    low, high = (-SCALES, SCALES / 2) if has_bounds else (-math.inf * SCALES, math.inf * SCALES)
    statistics = {"mean": SCALES / 3, "std": SCALES.flip(0).sqrt() * SCALES} if is_standardised else {}
    space = InputSpace(bounds=(low, high), mask=MASK, **statistics)
    found = attack(RADII, space=space, task=Regression())(
        lambda x: model(space.to_pixels(x)), space.from_pixels(raw), y
    )
    ends = torch.stack([(raw + sign * RADII * MASK).clamp(low, high) for sign in (-1, 1)]) * model.weight
    extremes = torch.stack([ends.amin(dim=0), ends.amax(dim=0)]).sum(dim=2) + model.bias
    expected = (extremes - y).abs().amax(dim=0)
    if not has_bounds:
        torch.testing.assert_close(expected, (model(raw)[:, 0] - y).abs() + (model.weight.abs() * RADII * MASK).sum())
    torch.testing.assert_close((model(space.to_pixels(found))[:, 0] - y).abs(), expected, rtol=1e-4, atol=1e-3)


ATTACKS = {
    "Triage": Triage,
    "APGD": lambda eps, norm, space: APGD(eps, 30, norm, loss="margin", targets=3, space=space),
    "FAB": lambda eps, norm, space: FAB(eps, 10, norm, space=space),
}


@pytest.mark.parametrize("name", ["Triage", *(pytest.param(name, marks=slow) for name in ("APGD", "FAB"))])
@pytest.mark.parametrize("norm", [*ORDERS, "for each feature"])
def test_the_exact_robust_accuracy_of_a_linear_classifier(name, norm):
    model, x = linear(4, torch.ones(12)) if norm in ORDERS else linear(4)
    y, (norm, weights) = model(x).argmax(dim=1), (norm, torch.tensor(1.0)) if norm in ORDERS else ("linf", RADII)
    exact = distances(model, x, y, norm, weights * MASK)
    radius = exact.sort().values[23:25].mean()
    found = ATTACKS[name](radius * weights, norm, space=InputSpace(None, mask=MASK))(model, x, y)
    assert torch.equal(model(found).argmax(dim=1) == y, exact > radius)


@pytest.mark.parametrize("norm", ORDERS)
def test_the_nearest_error_and_its_estimate(norm):
    (model, x), space = linear(4, torch.ones(12), count=16), InputSpace(None, mask=MASK)
    y = model(x).argmax(dim=1)
    exact, found = distances(model, x, y, norm, MASK), MinimumNorm(norm, space=space)(model, x, y)
    assert torch.equal(found[:, ~MASK], x[:, ~MASK])
    assert (model(found).argmax(dim=1) != y).all()
    torch.testing.assert_close(torch.linalg.vector_norm(found - x, ORDERS[norm], dim=1), exact, rtol=5e-3, atol=1e-5)
    distance, clever = AdversarialDistance(norm, space=space), CLEVER(100, norm, batches=2, points=2, space=space)
    distance.update(model, x, y)
    torch.testing.assert_close(distance.distances().float().sort().values, exact.sort().values, rtol=5e-3, atol=1e-5)
    assert clever(model, x, y).item() == pytest.approx(exact.mean().item(), rel=1e-3)


@pytest.mark.parametrize("norm", ["l2", "l1"])
def test_steps_spend_their_length_on_what_may_change(norm):
    model, x = linear(1, torch.ones(12))
    attack = PGD(0.5, 10, norm=norm, space=InputSpace(None, mask=MASK), task=Regression())
    gain = (model(attack(model, x, model(x)[:, 0])) - model(x)).abs()
    assert gain.min() > 0.95 * 0.5 * torch.linalg.vector_norm(model.weight * MASK, DUALS[norm])


def patch(kind):
    rows, columns = torch.meshgrid(torch.arange(40) - 30, torch.arange(40) - 9, indexing="ij")
    return (rows.abs() <= 2) & (columns.abs() <= 2) if kind == "square" else rows**2 + columns**2 <= 6


@pytest.mark.parametrize("kind", ["square", "disc"])
@pytest.mark.parametrize(
    ("norm", "share"), [("linf", 0.9), pytest.param("l2", 0.5, marks=slow), pytest.param("l1", 0.5, marks=slow)]
)
def test_square_spends_its_queries_inside_a_small_patch(kind, norm, share):
    """The patch is under 2% of the image, so windows that fell anywhere would seldom touch it."""
    torch.manual_seed(0)
    model, mask = nn.Sequential(nn.Flatten(), nn.Linear(3200, 2)), patch(kind)
    x, y = torch.full((4, 2, 40, 40), 0.5) + 0.01 * torch.randn(4, 1, 1, 1), torch.zeros(4, dtype=torch.long)
    found = Square(0.25, 400, norm, early_stop=False, space=InputSpace(mask=mask))(model, x, y)
    slopes = model[1].weight.diff(dim=0).view(2, 40, 40) * mask
    assert torch.equal(found[..., ~mask], x[..., ~mask])
    assert ((found - x) * slopes).sum() / 4 > share * 0.25 * torch.linalg.vector_norm(slopes, DUALS[norm])


def test_a_gradient_that_is_dead_on_the_free_features_gets_a_black_box_search():
    def model(x):
        step = (x[:, 1] > 0.55).float() + (x[:, 1] > 0.58).float()
        return torch.stack([2 * x[:, 0], step], dim=1)

    x, y = torch.tensor([[0.25, 0.5], [0.25, 0.2]]), torch.tensor([0, 0])
    assert AdversarialAccuracy(PGD(0.1, random_start=False, space=InputSpace(mask=[0, 1])))(model, x, y) == 0.5


def test_a_curve_takes_multiples_of_the_radii():
    (model, x), space = linear(4), InputSpace(None, mask=MASK)
    y = model(x).argmax(dim=1)
    exact = distances(model, x, y, "linf", RADII * MASK)
    curve = AccuracyCurve(Triage(RADII, space=space), [0, 0.5, 2])(model, x, y)
    assert curve == {f"eps_x{factor}": (exact > factor).float().mean() for factor in (0, 0.5, 2)}
    assert AdversarialAccuracy(eps=RADII.tolist(), space=space)(model, x, y) == (exact > 1).float().mean()


def test_masking_checks_find_nothing_where_a_mask_leaves_no_error():
    model, x = linear(2)
    space = InputSpace((-9 * SCALES, 9 * SCALES), mask=torch.arange(12) == 1)
    checks = MaskingChecks(PGD(RADII, space=space), queries=10)(model, x, model(x).argmax(dim=1))
    assert checks["white_box"] > 0.5
    assert (checks["unbounded"], checks["flags"]) == (0, 0)


@pytest.mark.parametrize(
    ("name", "settings"), [("FGSM", {}), pytest.param("APGD", {"steps": 10}, marks=slow), ("BIM", {"alpha": 50})]
)
def test_the_attacks_of_torchattacks_reach_the_exact_accuracy(name, settings):
    pytest.importorskip("torchattacks")
    model, x = linear(2, count=16)
    y, space = model(x).argmax(dim=1), InputSpace((-9 * SCALES, 9 * SCALES), mask=MASK)
    found = TorchAttack(name, eps=RADII, space=space, **settings)(model, x, y)
    assert ((found - x).abs() <= RADII * MASK * (1 + 1e-6)).all()
    survives = distances(model, x, y, "linf", RADII * MASK) > 1
    assert 0 < survives.sum() < len(x)
    assert torch.equal(model(found).argmax(dim=1) == y, survives)


@slow
def test_metrics_follow_up_a_users_attack_that_leaves_its_radii_unused():
    class Timid(Attack):
        def perturb(self, model, x, y):
            (gradient,) = torch.autograd.grad(self.task.loss(model(x.requires_grad_()), y).sum(), x)
            return x + self.eps / 10 * gradient.sign()

    model, x = linear(2)
    y, attack = model(x).argmax(dim=1), Timid(RADII, space=InputSpace(None, mask=MASK))
    assert AdversarialAccuracy(attack)(model, x, y) == (distances(model, x, y, "linf", RADII * MASK) > 1).float().mean()


@slow
@pytest.mark.filterwarnings("ignore:Some pairs have no transfer rate")
@pytest.mark.parametrize(("mask", "rate"), [([1, 1], 1), ([0, 1], 0)])
def test_the_transfer_rate_to_a_member_that_reads_only_the_first_feature(mask, rate):
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    first.load_state_dict({"weight": 5 * torch.eye(2), "bias": torch.zeros(2)})
    second.load_state_dict({"weight": torch.tensor([[5.0, 0], [0, 0]]), "bias": torch.tensor([0, 2.5])})
    metric = TransferRate(PGD([0.1, 0.12], space=InputSpace(mask=mask)), per_pair=True)
    assert metric(Ensemble([first, second]), torch.tensor([[0.55, 0.45]]), torch.tensor([0]))["0_to_1"] == rate
