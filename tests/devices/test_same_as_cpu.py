"""Every row of the contract matrix gives the CPU's results on the device."""

import copy
import functools
import math

import pytest
import torch
from torch.nn import functional as F

from lightning_robust import nets
from lightning_robust.attacks import PGD
from lightning_robust.callbacks import RobustnessMonitor
from lightning_robust.metrics import EquivarianceError
from tests.contracts.rows import CALLBACKS, EVERY_ATTACK, METRICS, NORM_BOUNDED_ATTACKS, norms_of
from tests.devices.simulator import like_mps
from tests.devices.tolerances import approx_figures, assert_trained_alike, repeatable_float32, rounds_like_the_cpu
from tests.support import Plain, assert_same, fitted, loader, make_trainer, samples, weights

pytestmark = pytest.mark.filterwarnings(
    "ignore:Predictions have collapsed", "ignore:Masking check", "ignore:BPDA met no step", "ignore:AutoAttack departs"
)

# At each of these some samples fall and some survive.
RADII = {"linf": 0.15, "l2": 0.5, "l1": 1.2}
ORDERS = {"linf": math.inf, "l2": 2, "l1": 1}
ROWS = {
    "callback": {name: name for name in CALLBACKS},
    "metric": {name: name for name in METRICS},
    "attack": {
        f"{name}, {norm}": (name, norm)
        for name in EVERY_ATTACK
        for norm in (norms_of(name) if name in NORM_BOUNDED_ATTACKS else ["linf"])
    },
}
# Without float64 these move work to the CPU, which would hide a fault that CUDA meets.
NEED_FLOAT64 = ("SoftEquivariance", "SoftEquivariance, max_error", "RobustnessMonitor", "geometric", "PGD, l2")


def pytest_generate_tests(metafunc):
    """On the simulated device every row also runs without float64. That case is the quick one."""
    is_simulated = metafunc.config.getoption("device") == "sim"
    for kind in ROWS.keys() & metafunc.fixturenames:
        cases = []
        for name, row in ROWS[kind].items():
            is_quick = is_simulated and name in NEED_FLOAT64
            cases.append(pytest.param(row, repeatable_float32, id=name, marks=() if is_quick else pytest.mark.slow))
            if is_simulated:
                cases.append(pytest.param(row, like_mps, id=f"{name}, like MPS"))
        metafunc.parametrize([kind, "limits"], cases)


def count_for(device):
    """Where one sample's verdict may differ, it must count for little."""
    return 24 if rounds_like_the_cpu(device) else 200


def trained(name, **settings):
    """Four steps, of which the first, third and last end in a full clip."""
    module, trainer = Plain(), make_trainer(*CALLBACKS[name].build(), num_sanity_val_steps=0, **settings)
    trainer.fit(module, loader(32), loader(40, 40, seed=1))
    return weights(module.cpu()), {key: value.item() for key, value in trainer.callback_metrics.items()}


def measured(name, count, **settings):
    trainer, data = make_trainer(RobustnessMonitor({name: METRICS[name]()}), **settings), loader(count, 128, seed=2)
    data.dataset.tensors[1][::8] = 0  # so that some clean samples are wrong
    return trainer.test(fitted(Plain(), steps=15), data, verbose=False)[0]


def attacked(name, norm, model, count, device="cpu"):
    x, y = (tensor.to(device) for tensor in samples(count, seed=3))
    settings = {"norm": norm} if name in NORM_BOUNDED_ATTACKS else {}
    return EVERY_ATTACK[name](RADII[norm], **settings)(model, x, y)


@functools.cache
def on_cpu(run, *arguments):
    with torch.random.fork_rng([]):  # so that the device's run starts from the same state
        return run(*arguments)


def test_callbacks_give_the_same_weights_and_logs(device, on_device, callback, limits):
    expected, expected_logs = on_cpu(trained, callback)
    with limits():
        found, logs = trained(callback, **on_device())
    assert_trained_alike(found, expected, weights(Plain()), device)
    assert logs == approx_figures(expected_logs, device)


def test_metrics_give_the_same_figures(device, on_device, metric, limits):
    expected = on_cpu(measured, metric, count_for(device))
    assert any(0 < value < 1 for value in expected.values())
    with limits():
        assert measured(metric, count_for(device), **on_device()) == approx_figures(expected, device)


def random_states(device):
    return [torch.get_rng_state(), *([] if device.type == "cpu" else [getattr(torch, device.type).get_rng_state()])]


def test_attacks_find_the_same_inputs_within_budget_and_leave_no_trace(device, model, attack, limits):
    name, norm = attack
    count = count_for(device)
    (x, y), expected = samples(count, seed=3), on_cpu(attacked, name, norm, model, count)
    moved = copy.deepcopy(model).to(device)
    before = weights(moved), random_states(device)
    with limits():
        result = attacked(name, norm, moved, count, device)
    assert_same((weights(moved), random_states(device)), before)
    assert (result.device, result.dtype) == (device, x.dtype)
    result = result.cpu()
    assert 0 < torch.linalg.vector_norm((result - x).flatten(1), ORDERS[norm], dim=1).max() <= RADII[norm] * (1 + 1e-5)
    assert 0 <= result.min() <= result.max() <= 1
    if rounds_like_the_cpu(device):
        assert_same(result, expected, atol=1e-5)
    found, wanted = ((model(inputs).argmax(dim=1) == y).float().mean().item() for inputs in (result, expected))
    assert found == approx_figures(wanted, device)


@pytest.mark.slow
@pytest.mark.parametrize("build", [nets.resnet20, nets.resnet18])
def test_default_rounding_is_not_taken_for_a_fault_of_the_model(device, build):
    count, size, steps = (2, 8, 2) if rounds_like_the_cpu(device) else (32, 32, 20)
    model, x = build().to(device), torch.rand(count, 3, size, size, device=device)
    model(x)
    y = model.eval()(x).argmax(dim=1)
    result = PGD(8 / 255, steps, early_stop=False)(model, x, y)  # a warning would be an error
    assert F.cross_entropy(model(result), y) > F.cross_entropy(model(x), y)


@pytest.mark.slow
def test_an_equivariant_net_is_invariant(device):
    model = nets.equivariant_cnn(in_channels=1, group="C4", depth=4).to(device).double()
    x = torch.rand(8, 1, 16, 16, device=device, dtype=torch.float64)
    assert EquivarianceError("C4", "relative").to(device)(model, x, torch.zeros(8).long()) < 1e-9
