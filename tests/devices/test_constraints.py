"""Spectral norms and symmetry give the CPU's results without float64, under a default device, and deterministically."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from lightning_robust.callbacks import LOTOS, SoftEquivariance, SpectralClip
from lightning_robust.core.precision import without_tf32
from lightning_robust.spectral import LayerOperator, clip_norm, deflate_top, estimate_singular, find_operators
from lightning_robust.symmetry import (
    Group,
    as_representation,
    equivariance_errors,
    equivariant_projector,
    orbit_gradient,
    soften,
)
from tests.devices.determinism import deterministic
from tests.devices.simulator import like_mps
from tests.support import Plain, assert_same, loader, make_trainer, samples, small_cnn, weights
from tests.symmetry.test_default_device import forget_constants

slow = pytest.mark.slow


def softened(dtype=torch.float32, **settings):
    def run(model, x):
        report = soften(model.to(dtype), **settings)
        return model[0].weight, report.layers["0.weight"].bound

    return run


def projected(model, x):
    turn = as_representation(Group(lie_generators=[x.new_tensor([[0, -1], [1, 0]])]), "V*V")
    weight = model[4].weight
    filtered = [equivariant_projector(turn, turn, 0.4, route=route)(weight) for route in ("dense", "schur")]
    return filtered, torch.autograd.grad(sum(filtered).square().sum(), weight)


def clipped(model, x):
    operators = find_operators(model, x, batch_norm="paired")
    for operator in operators.values():
        deflate_top(operator, estimate_singular(operator, 2).vectors, 0.6)
        clip_norm(operator, 0.4)
    return list(model.parameters())


def with_reflection(model, x):
    layer = nn.Conv2d(1, 4, 3, padding=(1, 2), padding_mode="reflect", device="meta")
    layer.weight, layer.bias = model[0].weight, None
    return estimate_singular(LayerOperator(layer, (1, 7, 6))).values


FUNCTIONS = {
    "softness": softened(group="SO(2)", softness=0.4),
    "max_error": softened(group="C8", max_error=0.2),
    "max_error, met": softened(group="D4", max_error=1.99),
    "max_error, infinite group": softened(group="O(2)", max_error=0.1),
    "max_error, bfloat16": softened(torch.bfloat16, group="SO(2)", max_error=0.02),
    "projectors": projected,
    "eta": lambda model, x: equivariance_errors(model, x, "C4"),
    "eta of maps": lambda model, x: equivariance_errors(model[:3], x, "SO(2)", outputs="map", samples=2),
    "kl": lambda model, x: equivariance_errors(model, x, "shifts(4, 5)", "kl", samples=2),
    "vectors": lambda model, x: equivariance_errors(model, x, "SO(4)", "relative", inputs="V", outputs="V", samples=2),
    "orbit": lambda model, x: orbit_gradient(model, x, "SO(2)", aligned=True, samples=2),
    "clipping": clipped,
    "reflection": with_reflection,
}
SURROUNDINGS = {
    "as it is": lambda device: nullcontext(),
    "no float64": lambda device: like_mps(),
    "default device": lambda device: device,
    "deterministic": deterministic,
}
QUICK = [
    ("max_error", "no float64"),
    ("projectors", "default device"),
    ("eta", "no float64"),
    ("orbit", "deterministic"),
]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, check_device=False, rtol=1e-3, atol=1e-4)


@pytest.fixture(autouse=True)
def _exact():
    with without_tf32():
        yield


@pytest.mark.parametrize(
    ("name", "where"),
    [pytest.param(n, w, marks=() if (n, w) in QUICK else slow) for n in FUNCTIONS for w in SURROUNDINGS],
)
def test_functions(device, name, where):
    def inputs_on(device):
        torch.manual_seed(0)
        return small_cnn().to(device), samples(3)[0].to(device)

    expected, inputs = FUNCTIONS[name](*inputs_on("cpu")), inputs_on(device)
    forget_constants()
    with SURROUNDINGS[where](device):
        found = FUNCTIONS[name](*inputs)
    assert_close(found, expected)


CALLBACKS = {
    "paired": lambda: [SpectralClip(0.9, batch_norm="paired")],
    "LOTOS and softness": lambda: [LOTOS(mal=0.1, k=2, max_norm=0.9), SoftEquivariance("C4", softness=0.3)],
    "max_error": lambda: [SoftEquivariance("D4", max_error=0.1)],
}


@slow
@pytest.mark.parametrize("where", SURROUNDINGS)
@pytest.mark.parametrize("name", CALLBACKS)
def test_callbacks(device, on_device, name, where):
    expected, found, batches = Plain(), Plain(), list(loader(24))
    make_trainer(*CALLBACKS[name]()).fit(expected, iter(batches))
    forget_constants()
    with SURROUNDINGS[where](device):
        make_trainer(*CALLBACKS[name](), **on_device()).fit(found, iter(batches))
    assert_close(weights(found), weights(expected))


@pytest.mark.parametrize("scale", [0.0, 0.01, torch.inf, torch.nan])
def test_weights_that_need_no_change_or_allow_none_keep_their_bits(device, scale):
    layer = nn.Conv2d(1, 2, 3)
    layer.weight.data *= scale
    before, vector = layer.weight.detach().clone(), torch.eye(1, 16, device=device).view(1, 1, 4, 4)
    deflate_top(LayerOperator(layer.to(device), (1, 4, 4)), vector)
    soften(layer, "C4", max_error=1.99)
    assert_same(layer.weight.detach().cpu().view(torch.int32), before.view(torch.int32))
