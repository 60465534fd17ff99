"""Off the CPU, projections sort and do not iterate. They give the same points."""

import math

import pytest
import torch

from lightning_robust.attacks._fab import shortest_move
from lightning_robust.core.threat.noise import normal_from_uniform
from lightning_robust.core.threat.norms import NORMS
from tests.core.test_norms import by_bisection, problem


@pytest.mark.parametrize("bounded", [True, False])
@pytest.mark.parametrize("norm", NORMS)
def test_the_projection_is_the_nearest_point_and_is_inside(device, norm, bounded):
    delta, eps, lower, upper = tensors = problem(bounded)
    projected = NORMS[norm].project(*(tensor.to(device) for tensor in tensors)).cpu()
    error = (projected - by_bisection(norm, *tensors)).abs()
    assert (error <= 1e-6 * (eps + delta.abs().amax(dim=1, keepdim=True) * (norm == "l1")) + 1e-10).all()
    assert (projected.double().norm(NORMS[norm].order, dim=1, keepdim=True) <= eps * (1 + 5e-7)).all()
    assert torch.equal(projected, projected.clamp(lower, upper))
    inside = NORMS[norm].project(*(tensor.to(device) for tensor in (projected / 2, eps, lower, upper)))
    assert torch.equal(inside.cpu(), projected / 2)


@pytest.mark.parametrize("bounded", [True, False])
@pytest.mark.parametrize(("stretch", "eps"), [(1e5, 1.0), (1.0, 1e-7), (1e-20, 1e-20)])
def test_extreme_sizes_stay_inside(device, bounded, stretch, eps):
    delta, _, lower, upper = (tensor.to(device) for tensor in problem(bounded))
    projected = NORMS["l1"].project(delta * stretch, eps, lower, upper).cpu()
    assert (projected.double().norm(1, dim=1) <= eps * (1 + 5e-7)).all()


@pytest.mark.parametrize("bounded", [True, False])
@pytest.mark.parametrize("order", [2, math.inf])
def test_the_move_to_a_hyperplane_is_that_of_the_cpu(device, order, bounded):
    """Some rows have no gradient or need no move, and some cannot reach the hyperplane."""
    normal, gain, lower, upper = problem(bounded)
    normal /= normal.abs().amax(dim=1, keepdim=True).clamp(min=1e-30)
    tensors = normal, gain * torch.randn_like(gain).sign(), lower, upper
    found = shortest_move(*(tensor.to(device) for tensor in tensors), order).cpu()
    expected = shortest_move(*(tensor.double() for tensor in tensors), order)
    torch.testing.assert_close(found.double(), expected, rtol=1e-3, atol=1e-5)


def test_normal_numbers_are_the_quantiles_of_uniform_ones(device):
    uniform = torch.cat([torch.rand(1000), torch.tensor([0.5, 2**23 - 0.5]) / 2**23])
    found = normal_from_uniform(uniform.to(device)).cpu()
    torch.testing.assert_close(found.double(), torch.special.ndtri(uniform.double()), rtol=1e-5, atol=1e-6)
