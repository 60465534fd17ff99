"""What claims a proof, or measures amounts as small as rounding, is the same under emulated TF32."""

import pytest
import torch
from torch import nn

from lightning_robust import nets
from lightning_robust.corruptions import corrupt
from lightning_robust.geometric import Affine, Blur, BoxSearch, Brightness, validate
from lightning_robust.metrics import EquivarianceError, GeometricRobustness
from lightning_robust.spectral import LayerOperator, norm_upper_bound
from tests.devices.tf32 import EmulatedTF32, convolutions_use_tf32, products_in_tf32, products_use_tf32
from tests.support import Function, assert_same, samples


@pytest.fixture(autouse=True)
def _as_lightning_suggests():
    with products_in_tf32():
        yield
        assert (convolutions_use_tf32(), products_use_tf32()) == (True, True)


def threshold_at(level, gain):
    """Class 1 if its one pixel is above `level`. Both logits are small, and so is the allowance for rounding."""
    layer = nn.Conv2d(1, 2, 1).requires_grad_(False)
    layer.weight.copy_(torch.tensor([0, gain]).view(2, 1, 1, 1))
    layer.bias.copy_(torch.tensor([0, -gain * level]))
    return nn.Sequential(layer, nn.Flatten())


@pytest.mark.parametrize("lipschitz", ["auto", 4.0])
def test_an_error_that_tf32_rounds_away_is_not_certified(lipschitz):
    model, x, y = threshold_at(0.4999, 4.0), torch.full((1, 1, 1, 1), 0.501), torch.tensor([1])
    dim = Brightness(0.00112)  # down to 0.49988, which TF32 rounds to 0.5
    assert model(dim.apply(x, dim.lower)).argmax() == 0
    with EmulatedTF32():
        assert model(dim.apply(x, dim.lower)).argmax() == 1
        assert validate(model, x, y, dim, lipschitz=lipschitz).verdicts == ["unsafe"]
        assert GeometricRobustness(dim, lipschitz=lipschitz)(model, x, y)["certified"] == 0


def test_a_narrow_proof_does_not_count_where_the_users_own_pass_errs():
    model, x, y = threshold_at(0.5001, 4.0), torch.full((1, 1, 1, 1), 0.51), torch.tensor([1])
    dim = Brightness(0.0098)  # down to 0.5002, which TF32 rounds to 0.5
    assert validate(model, x, y, dim, lipschitz="auto").verdicts == ["safe"]
    with EmulatedTF32():
        assert validate(model, x, y, dim, lipschitz="auto").verdicts == ["unknown"]
        assert validate(model, x, y, dim).verdicts == ["unsafe"]


def test_sound_mode_finds_the_margins_of_float32(model):
    def result():
        return validate(model, *samples(4), Affine(degrees=0.5), BoxSearch(60), lipschitz="auto")

    expected = result()
    with EmulatedTF32():
        found = result()
    assert "safe" in expected.verdicts
    assert (found.verdicts, found.queries.tolist()) == (expected.verdicts, expected.queries.tolist())
    assert_same(found.margins, expected.margins)


def test_sound_mode_refuses_autocast_inside_a_model(model):
    def in_bfloat16(net, x):
        with torch.autocast("cpu"):
            return net(x).float()

    with pytest.raises(ValueError, match="half precision"):
        validate(Function(model, in_bfloat16), *samples(2), Brightness(0.01), lipschitz=1000.0)


def test_the_bound_of_a_group_convolution():
    operator = LayerOperator(nets.LiftingConv(2, 2, group="C4"), (2, 6, 6))
    with EmulatedTF32():
        found = norm_upper_bound(operator)
    assert found == norm_upper_bound(operator)


def test_rounding_does_not_pass_for_an_equivariance_error():
    layer, x = nn.Linear(3, 3, bias=False), torch.randn(8, 3)
    nn.init.eye_(layer.weight)
    with EmulatedTF32():
        assert EquivarianceError("SO(3)", "relative", outputs="V", samples=2)(layer, x, torch.zeros(8)) < 1e-6


@pytest.mark.parametrize("blur", [lambda x: Blur().apply(x, [1.0]), lambda x: corrupt(x, "blur", 5)])
@pytest.mark.parametrize("rounding", [EmulatedTF32, lambda: torch.autocast("cpu")], ids=["TF32", "autocast"])
def test_a_blurred_image_is_not_rounded(blur, rounding):
    x = torch.rand(2, 1, 16, 16)
    with rounding():
        found = blur(x)
    assert_same(found, blur(x))
