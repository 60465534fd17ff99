"""Our nets, attacks, callbacks and metrics run under `Trainer(deterministic=True)`."""

import pytest
import torch
from torch import nn

from lightning_robust.attacks import EOT, PGD
from lightning_robust.audit import audit
from lightning_robust.callbacks import AdversarialTraining
from lightning_robust.core.determinism import deterministic_resampling
from lightning_robust.geometric import BoxSearch, Brightness, validate
from lightning_robust.nets._pooling import GlobalMaxPool
from lightning_robust.symmetry import orbit_gradient
from tests.contracts.rows import CALLBACKS, EVERY_ATTACK, METRICS
from tests.devices.architectures import MODULES, NETS, each, image_loader, images
from tests.devices.determinism import deterministic
from tests.support import Plain, assert_same, largest_gap, loader, make_trainer, samples, small_cnn, weights

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")

ATTACK = PGD(0.1, steps=1, early_stop=False)


@pytest.fixture(autouse=True)
def _deterministic(device, monkeypatch):
    if device.type == "cpu":
        pytest.skip("a CPU refuses none of these operators")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with deterministic(device):
        yield


def gradient_of(function, x):
    x = x.clone().requires_grad_()
    with deterministic_resampling(x):
        output = function(x)
    return output.cpu(), torch.autograd.grad(output.square().sum(), x)[0].cpu()


def resample(x, mode="bilinear", padding_mode="zeros", align_corners=False):
    grid = 3 * torch.rand(len(x), 4, 4, 2, generator=torch.Generator().manual_seed(0)) - 1.5
    return nn.functional.grid_sample(x, grid.to(x), mode, padding_mode, align_corners)


@pytest.mark.parametrize("layer", [nn.AdaptiveMaxPool2d(1), nn.AdaptiveAvgPool2d(3), resample])
def test_the_device_refuses(device, layer):
    with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
        layer(images()[0].to(device).requires_grad_()).sum().backward()


def test_global_pooling_is_torchs_also_among_equal_values(device):
    x = torch.randint(3, (2, 3, 4, 5)).float()
    assert_same(gradient_of(GlobalMaxPool(), x.to(device)), gradient_of(nn.AdaptiveMaxPool2d(1), x))


@pytest.mark.parametrize("settings", [(), ("nearest", "border", True), ("bicubic", "reflection")])
def test_resampling_is_torchs(device, settings):
    found, expected = (gradient_of(lambda x: resample(x, *settings), images()[0].to(d)) for d in (device, "cpu"))
    assert_same(found, expected, atol=1e-4)


@each(NETS, quick=["standard_cnn", "MultiScale"])
def test_a_net_is_attacked(device, name):
    net, (x, y) = NETS[name]().to(device), images()
    found = ATTACK(net, x.to(device), y.to(device))
    assert torch.equal(found, ATTACK(net, x.to(device), y.to(device)))
    assert (found.cpu() - ATTACK(net.cpu(), x, y)).abs().mean() < 5e-3  # a sign may differ by rounding


def assert_trains(module, trainer, *loaders):
    before = weights(module)
    trainer.fit(module, *loaders)
    assert 0 < largest_gap(weights(module.cpu()), before) < torch.inf


@each(MODULES, quick=["StandardCNN"])
def test_a_module_trains(on_device, name):
    assert_trains(MODULES[name](), make_trainer(deterministic=True, **on_device()), image_loader(2))


@each(CALLBACKS)
def test_a_callback_trains(on_device, name):
    trainer = make_trainer(*CALLBACKS[name].build(), deterministic=True, num_sanity_val_steps=0, **on_device())
    assert_trains(Plain(), trainer, loader(24), loader(8))


@each(EVERY_ATTACK)
@pytest.mark.filterwarnings("ignore:BPDA met no step")
def test_an_attack_repeats(device, model, name):
    net, (x, y) = small_cnn().to(device), (tensor.to(device) for tensor in samples(4))
    net.load_state_dict(model.state_dict())
    assert_same(*(EVERY_ATTACK[name](0.3)(net, x, y) for _ in range(2)))


@each(METRICS)
@pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")
def test_a_metric_repeats(device, name):
    def measure():
        metric = METRICS[name]().to(device)
        metric.update(Plain().to(device), *(tensor.to(device) for tensor in samples(4)))
        return metric.compute()

    torch.testing.assert_close(measure(), measure(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")
def test_the_audit_runs(device):
    net = NETS["standard_cnn"]().eval()
    expected = audit(net, image_loader(1), 0.01).robust_accuracy
    assert audit(net.to(device), image_loader(1), 0.01).robust_accuracy == expected


@pytest.mark.parametrize("settings", [{"degrees": 30}, {"transform": resample}])
def test_eot_resamples(device, settings):
    net, (x, y), attack = small_cnn(), samples(4), EOT(ATTACK, 2, **settings)
    expected = attack(net, x, y)
    assert (attack(net.to(device), x.to(device), y.to(device)).cpu() - expected).abs().mean() < 5e-3


def test_the_gradient_over_an_orbit(device):
    net, x = small_cnn(), samples(4)[0]
    expected = orbit_gradient(net, x, group="C8", aligned=True)
    assert_same(orbit_gradient(net.to(device), x.to(device), group="C8", aligned=True).cpu(), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("first", [nn.Identity(), nn.AdaptiveAvgPool2d(6), nn.ReflectionPad2d(1)])
def test_sound_mode_proves_the_same(device, first):
    def verdicts(net, x):
        return validate(net, x, net(x).argmax(dim=1), Brightness(0.01), BoxSearch(20), lipschitz="auto").verdicts

    net, x = nn.Sequential(first, NETS["standard_cnn"]()).eval(), images(2)[0]
    expected = verdicts(net, x)
    assert verdicts(net.to(device), x.to(device)) == expected


def test_what_cannot_run_is_refused_before_the_first_step(device, on_device):
    module = Plain()
    for net in module.nets:  # training alone needs no gradient through this first layer
        net.insert(0, nn.AdaptiveMaxPool2d(4))
    trainer = make_trainer(AdversarialTraining(ATTACK), deterministic=True, **on_device())
    with pytest.raises(RuntimeError, match=r'This needs \w+_backward.*Use Trainer\(deterministic="warn"\)'):
        trainer.fit(module, loader(8))
    assert trainer.global_step == 0
