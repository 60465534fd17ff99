"""Every attack keeps to bounds for each feature, a radius for each feature, and a mask."""

import math
from functools import partial

import pytest
import torch
from torch import nn

from lightning_robust import InputSpace
from lightning_robust.attacks import PGD, MinimumNorm, TorchAttack
from lightning_robust.attacks.internal import DivergencePGD
from tests.contracts.rows import NORM_BOUNDED_ATTACKS, norms_of

pytestmark = pytest.mark.filterwarnings("ignore:BPDA met no step", "ignore:AutoAttack departs")
ORDERS = {"linf": math.inf, "l2": 2, "l1": 1}


def in_pixels(eps, norm, space, seed):
    """The matrix's row, with a function that knows of the mask."""
    attack = PGD(eps, steps=2, norm=norm, space=InputSpace(None, mask=space.mask))
    return TorchAttack(lambda *batch: attack(*batch).clamp(*space.bounds), eps=eps, norm=norm, space=space, seed=seed)


ROWS = NORM_BOUNDED_ATTACKS | {"TorchAttack": in_pixels, "TRADES": partial(DivergencePGD, steps=2)}


def random_case(seed, shape):
    """Features whose scales span five decades, with a constant one, open ends, and values on their bounds."""
    torch.manual_seed(seed)
    scales = 10 ** (5 * torch.rand(shape, dtype=torch.float64) - 2)
    low = scales * torch.randn(shape)
    high = low + scales
    high.view(-1)[0] = low.view(-1)[0]
    raw = torch.lerp(low, high, (1.4 * torch.rand(5, *shape, dtype=torch.float64) - 0.2).clamp(0, 1))
    low.view(-1)[1], high.view(-1)[2] = -math.inf, math.inf
    mask, radii = torch.rand(shape[-2:]) < 0.6, 0.3 * scales * (torch.rand(shape) < 0.8)
    mask.view(-1)[3], radii.view(-1)[3] = True, 0.3 * scales.view(-1)[3]
    statistics = {"mean": torch.randn(shape[0]), "std": torch.rand(shape[0]) + 0.5} if seed % 2 else {}
    space = InputSpace(bounds=(low, high), mask=mask, **statistics)
    model = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 4, bias=False))
    model[1].weight.data /= scales.flatten().float()
    return model, space.from_pixels(raw).float(), space, (low, high, mask, radii)


def check_budget(name, norm, seed, shape):
    model, x, space, (low, high, mask, radii) = random_case(seed, shape)
    eps = radii if norm == "linf" else 0.5
    result = ROWS[name](eps, norm=norm, space=space, seed=seed)(model, x, model(x).argmax(dim=1))
    is_free = mask & (low < high) & ((radii > 0) | (norm != "linf"))
    assert torch.equal(result[:, ~is_free], x[:, ~is_free])
    assert not torch.equal(result, x)
    before, after = space.to_pixels(x.double()), space.to_pixels(result.double())
    shares = ((after - before) / eps)[:, is_free]
    assert torch.linalg.vector_norm(shares, ORDERS[norm], dim=1).max() <= 1 + 1e-5
    slack = 1e-6 * (after.abs() + (space.std is not None))
    assert (after >= before.minimum(low) - slack).all()
    assert (after <= before.maximum(high) + slack).all()


@pytest.mark.parametrize("name", ROWS)
def test_on_a_table(name):
    check_budget(name, "linf", 1, (12,))


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("shape", [(12,), (2, 5, 4)])
def test_in_every_norm(name, shape):
    for seed in range(2, 6):
        for norm in norms_of(name):
            check_budget(name, norm, seed, shape)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:eps is close to the rounding step")
@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_single_free_entry_in_other_dtypes(name, dtype):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(18, 3)).to(dtype), torch.rand(4, 2, 3, 3).to(dtype)
    mask, radii = (torch.arange(18) == 7).view(2, 3, 3), torch.tensor([0.1, 0.3]).view(2, 1, 1)
    for norm in norms_of(name):
        attack = ROWS[name](radii if norm == "linf" else 0.1, norm=norm, space=InputSpace(mask=mask), seed=0)
        moves = attack(model, x, model(x).argmax(dim=1)).double() - x.double()
        assert (moves.abs() <= 0.1 * mask * (1 + 1e-6)).all()


@pytest.mark.slow
@pytest.mark.parametrize("norm", ORDERS)
def test_the_nearest_error_is_within_the_bounds_or_is_not_found(norm):
    model, x, space, (low, high, mask, _) = random_case(2, (12,))
    found = MinimumNorm(norm, space=space)(model, x, y := model(x).argmax(dim=1))
    assert torch.equal(found[:, ~mask], x[:, ~mask])
    assert ((found >= low.float()) & (found <= high.float())).all()
    assert torch.equal(model(found).argmax(dim=1) != y, (found != x).any(dim=1))
