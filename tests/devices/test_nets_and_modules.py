"""Our nets and modules, EOT and the penalties give the CPU's results on a device, and do not wait for it."""

from contextlib import nullcontext

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import modules, nets
from lightning_robust.attacks import EOT, PGD
from lightning_robust.callbacks import GAL, AdversarialTraining
from lightning_robust.ensembles import gal_penalty, pdd_terms, trs_inputs, trs_terms
from tests.devices.architectures import MODULES, NETS, PLAIN_MODULES, each, image_loader, images
from tests.devices.conditions import Condition
from tests.devices.simulator import counting_waits, like_mps
from tests.support import CLASSES, assert_same, make_trainer, samples, small_cnn, weights

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")

ATTACK = PGD(0.1, steps=1, early_stop=False)


@pytest.fixture(autouse=True)
def _without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def strictest(device):
    """As the default device, which Lightning sets in `configure_model`; and without float64 if it is simulated."""
    return Condition(device, default=device, is_like_mps=device.type == "sim").holding()


def passes(net, x):
    """The outputs, and the gradients of the weights."""
    output = net(x)
    return output, torch.cat([g.flatten() for g in torch.autograd.grad(output.square().sum(), list(net.parameters()))])


def assert_near(found, expected):
    assert (found.cpu() - expected).norm() <= 1e-2 * expected.norm()


def test_each_public_name_is_tested():
    assert set(nets.__all__) <= set(NETS)
    assert set(modules.__all__) == set(MODULES)


@each(NETS, quick=["parallel_gcnn, scales", "equivariant_cnn"])
def test_a_net_is_built_and_run_there_without_a_wait(device, name):
    twin, x = NETS[name]().eval(), images()[0]
    with strictest(device):
        net, inputs = NETS[name](), x.to(device)
        assert {tensor.device for tensor in net.state_dict().values()} == {device}
        with counting_waits("/") as waits:
            passes(net.train(), inputs)
        net.load_state_dict(twin.state_dict())
        found = passes(net.eval(), inputs)
    assert not waits
    for pair in zip(found, passes(twin, x), strict=True):
        assert_near(*pair)


@each(MODULES, quick=["CascadedGCNN"])
def test_a_module_is_built_there_and_trains_as_on_the_cpu(device, on_device, name):
    twin = MODULES[name]()
    with strictest(device):
        module = MODULES[name]()
    module.load_state_dict(twin.state_dict())
    start = nn.utils.parameters_to_vector(twin.parameters()).detach()
    make_trainer().fit(twin, image_loader(2))
    with like_mps() if device.type == "sim" else nullcontext():
        make_trainer(**on_device()).fit(module, image_loader(2))
    assert_near(*(nn.utils.parameters_to_vector(trained.parameters()).cpu() - start for trained in (module, twin)))


@each(PLAIN_MODULES, quick=["EnsembleClassifier"])
def test_a_training_step_waits_only_to_check_its_labels(gpu, on_device, name):
    totals = []
    with counting_waits() as waits:
        counter = LambdaCallback(on_train_batch_end=lambda *_: totals.append(waits.total()))
        make_trainer(counter, **on_device()).fit(PLAIN_MODULES[name](), image_loader(3))
    assert [total - totals[0] for total in totals] == [0, 1, 2]


def test_a_label_out_of_range_is_refused_at_once(on_device):
    x, y = samples(3)
    y[1], trainer = CLASSES, make_trainer(**on_device())
    module = modules.Classifier(nn.Sequential(nn.Flatten(), nn.Linear(16, CLASSES)), optimizer="sgd")
    with pytest.raises(ValueError, match=f"out of range for a model with {CLASSES} classes"):
        trainer.fit(module, DataLoader(TensorDataset(x, y)))
    assert trainer.global_step == 1


@pytest.mark.slow
def test_callbacks_follow_the_step_of_our_modules(on_device):
    def trained(**settings):
        torch.manual_seed(0)
        module = MODULES["EnsembleClassifier"]()
        make_trainer(AdversarialTraining(ATTACK), GAL(), **settings).fit(module, image_loader(3))
        return weights(module.cpu())

    assert_same(trained(**on_device()), trained(), atol=1e-2)


CALLS = {
    "EOT": lambda members, x, y: EOT(ATTACK, 2, degrees=30)(members[0], x, y),
    "GAL": gal_penalty,
    "TRS": lambda members, x, y: trs_terms(members, x, y, trs_inputs(members, x, y, 0.1, 1)).penalty(),
    "PDD": lambda members, x, y: pdd_terms(members, x, y).loss(1.0),
}


@pytest.mark.parametrize("name", CALLS)
def test_eot_and_the_penalties_give_the_result_of_the_cpu(device, name):
    members, (x, y) = nn.ModuleList([small_cnn(), small_cnn()]), samples(4)
    expected = CALLS[name](members, x, y)
    with strictest(device):
        found = CALLS[name](members.to(device), x.to(device), y.to(device))
        if found.requires_grad:
            found.backward()
    assert found.device == device
    assert_near(found, expected)
