"""Gradients through RNNs and fused attention. On a GPU these meet cuDNN, and on a CPU its emulation."""

import copy
from contextlib import nullcontext
from contextvars import copy_context

import pytest
import torch
from torch import nn
from torch.backends import cudnn
from torch.nn.utils.rnn import pack_padded_sequence

from lightning_robust import evaluation_guard
from lightning_robust.attacks import PGD
from lightning_robust.audit import audit
from lightning_robust.callbacks import RobustnessMonitor
from lightning_robust.core.rnn import differentiable_rnns
from lightning_robust.ensembles import gal_penalty, pdd_terms, trs_inputs, trs_terms
from lightning_robust.metrics import AdversarialAccuracy
from tests.contracts.rows import CALLBACKS, EVERY_ATTACK, METRICS
from tests.devices.cudnn import NO_BACKWARD, emulated_cudnn
from tests.support import CLASSES, Plain, assert_same, loader, make_trainer, samples

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore::torch.jit.TracerWarning",
    "ignore:The tensor attributes",
)

ATTACK = PGD(0.1, steps=2, early_stop=False)


@pytest.fixture(autouse=True)
def _cudnn(device, monkeypatch):
    if device.type == "sim":
        pytest.skip("the simulated device has no kernels for RNNs")
    monkeypatch.setattr(cudnn, "allow_tf32", False)
    with emulated_cudnn() if device.type == "cpu" else nullcontext():
        yield
    assert cudnn.enabled


class Reader(nn.Module):
    """A convolution, and then two recurrent layers over the rows."""

    def __init__(self, kind=nn.LSTM, dropout=0.5, **settings):
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 3, padding=1)
        self.rnn = kind(4, 6, 2, batch_first=True, dropout=dropout, **settings)
        self.head = nn.Linear(6, CLASSES)

    def forward(self, x):
        return self.head(self.rnn(self.conv(x)[:, 0])[0].mean(dim=1))


class Packed(Reader):
    def forward(self, x):
        rows = pack_padded_sequence(self.conv(x)[:, 0], [3] * len(x), batch_first=True)
        return self.head(self.rnn(rows)[1][-1])


class NoisyInTraining(nn.GRU):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x, 0.5, self.training))


class Unregistered(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.nets = [net]

    def forward(self, x):
        return self.nets[0].forward(x)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 8, dropout=0, activation="gelu", batch_first=True)
        self.embed, self.head = nn.Linear(4, 16), nn.Linear(16, CLASSES)

    def forward(self, x):
        return self.head(self.layer(self.embed(x[:, 0])).mean(dim=1))


NETS = {
    "LSTM": Reader,
    "GRU": lambda: Reader(nn.GRU),
    "tanh": lambda: Reader(nn.RNN),
    "relu": lambda: Reader(nn.RNN, nonlinearity="relu", bias=False),
    "packed": lambda: Packed(nn.GRU),
    "subclass": lambda: Reader(NoisyInTraining),
}


def behind_a_dict(net):
    held = {"net": net}
    return lambda x: held["net"](x)


FORMS = {
    "function": lambda net, x: behind_a_dict(net),
    "unregistered": lambda net, x: Unregistered(net.eval()),
    "scripted": lambda net, x: torch.jit.script(net),
    "scripted part": lambda net, x: nn.Sequential(nn.Identity(), torch.jit.script(net)),
    "scripted, in a function": lambda net, x: behind_a_dict(torch.jit.script(net)),
    "frozen, in a function": lambda net, x: behind_a_dict(torch.jit.freeze(torch.jit.script(net.eval()))),
    "script method": lambda net, x: torch.jit.script(net.eval()).forward,
    "traced": lambda net, x: torch.jit.trace(net.eval(), x, check_trace=False),
    "exported": lambda net, x: torch.export.export(net.eval(), (x,)).module(),
}


def cases(names, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def batch_on(device):
    return [tensor.to(device) for tensor in samples(6)]


def input_gradient(model, x, **settings):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).square().sum(), x, **settings)[0]


def without_cudnn(compute):
    cudnn.enabled = False
    try:
        return compute()
    finally:
        cudnn.enabled = True


def test_cudnn_refuses_both(device):
    net, x = Reader().to(device), batch_on(device)[0]
    with pytest.raises(NotImplementedError, match="Double backwards is not supported for CuDNN RNNs"):
        input_gradient(net, x, create_graph=True).sum().backward()
    with pytest.raises(RuntimeError, match=NO_BACKWARD):
        input_gradient(net.eval(), x)


@pytest.mark.parametrize("name", NETS)
def test_the_guard_gives_the_gradient_without_dropout(device, name):
    net, x = NETS[name]().to(device), batch_on(device)[0]
    expected = without_cudnn(lambda: input_gradient(copy.deepcopy(net).eval(), x))
    with evaluation_guard(net):
        assert_same(input_gradient(net, x), expected, atol=1e-5)
    assert (net.rnn.training, net.rnn.dropout) == (True, 0.5)


@pytest.mark.parametrize("form", cases(FORMS, ["function", "unregistered", "scripted"]))
def test_an_rnn_is_reached_in_any_form(device, form):
    net, (x, y) = Reader().to(device), batch_on(device)
    expected = without_cudnn(lambda: ATTACK(net, x, y))
    assert (ATTACK(FORMS[form](net, x), x, y) - expected).abs().mean() < 1e-3  # a sign may differ by rounding


def test_dropout_that_a_model_keeps_on_stays_on(device):
    net, x = Reader().to(device), batch_on(device)[0]
    with evaluation_guard(net):
        net.rnn.train()
        assert not torch.equal(net(x), net(x))


def test_a_call_out_of_reach_is_explained(device):
    net, (x, y) = Reader(nn.GRU).to(device), batch_on(device)

    def model(x):
        state, weights = x.new_zeros(2, len(x), 6), list(net.rnn.parameters())
        return torch.gru(x[:, 0], state, weights, True, 2, 0.0, False, False, True)[0][:, -1]

    with pytest.raises(RuntimeError, match=r"Use nn\.LSTM.*cudnn\.enabled = False"):
        ATTACK(model, x, y)


def test_convolutions_keep_cudnn(device):
    net, (x, y), seen = Reader().to(device), batch_on(device), set()
    net.conv.register_forward_hook(lambda *_: seen.add(cudnn.enabled))
    ATTACK(net, x, y)
    gal_penalty([net, net], x, y).backward()
    assert seen == {True}


@pytest.mark.parametrize("enabled", [True, False])
def test_the_users_settings_stay_also_after_an_exception(device, monkeypatch, enabled):
    def settings():
        return cudnn.enabled, cudnn.benchmark, cudnn.deterministic, torch._VF.lstm

    net, (x, y) = nn.Sequential(torch.jit.script(Reader()), nn.Identity()).to(device), batch_on(device)
    net[1].register_forward_hook(lambda *_: seen.append(settings()[1:3]) or 1 / 0)
    with monkeypatch.context() as patch:
        for name, value in {"enabled": enabled, "benchmark": True, "deterministic": True}.items():
            patch.setattr(cudnn, name, value)
        if hasattr(cudnn, "conv"):  # with two different values, cudnn.flags() raises
            cudnn.conv.fp32_precision = "tf32"  # undone with allow_tf32
        before, seen = settings(), []
        for call in (lambda: ATTACK(net, x, y), lambda: gal_penalty([net, net], x, y)):
            with pytest.raises(ZeroDivisionError):
                call()
            assert settings() == before
    assert set(seen) == {(True, True)}


PENALTIES = {
    "GAL": gal_penalty,
    "TRS": lambda members, x, y: trs_terms(members, x, y, trs_inputs(members, x, y, 0.1, 1)).penalty(),
    "PDD": lambda members, x, y: pdd_terms(members, x, y).loss(1.0),
}

MEMBERS = {
    "LSTM": lambda: Reader(dropout=0),
    "GRU in eval mode": lambda: Reader(nn.GRU).eval(),
    "scripted": lambda: nn.Sequential(torch.jit.script(Reader(dropout=0)), nn.Linear(CLASSES, CLASSES)),
    "attention": Attending,
    "attention in eval mode": lambda: Attending().eval(),
}


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("member", cases(MEMBERS, ["LSTM", "attention"]))
def test_a_penalty_has_the_gradient_of_plain_kernels(device, penalty, member):
    members, (x, y) = nn.ModuleList(MEMBERS[member]() for _ in range(2)).to(device), batch_on(device)

    def gradients():
        found = torch.autograd.grad(PENALTIES[penalty](members, x, y), list(members.parameters()))
        return torch.cat([gradient.flatten() for gradient in found])

    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        expected = without_cudnn(gradients)
    assert (gradients() - expected).norm() < 1e-3 * expected.norm()


def test_fused_attention_has_no_second_derivative(device):
    with pytest.raises(RuntimeError, match=r"derivative for .*attention.* is not implemented"):
        input_gradient(Attending().to(device), batch_on(device)[0], create_graph=True).sum().backward()


class Recurrent(Plain):
    """It normalises in its steps, so they have to be followed."""

    def __init__(self):
        super().__init__()
        self.nets = nn.ModuleList([Reader(dropout=0), Reader(nn.GRU, dropout=0)])

    def loss(self, batch, batch_idx):
        return super().loss((2 * batch[0] - 1, batch[1]), batch_idx)

    def validation_step(self, batch, batch_idx):
        self.loss(batch, batch_idx)

    test_step = validation_step


@pytest.mark.filterwarnings("ignore:Predictions have collapsed")
@pytest.mark.parametrize("row", cases(["AdversarialTraining", "AdvEOAP", "GAL", "TRS", "PDD"], ["GAL"]))
def test_a_callback_trains_as_without_cudnn(on_device, row):
    def train():
        module, monitor = Recurrent(), RobustnessMonitor({"pgd": AdversarialAccuracy(ATTACK)})
        trainer = make_trainer(*CALLBACKS[row].build(), monitor, max_epochs=1, **on_device())
        trainer.fit(module, loader(16), loader(8))
        return module.state_dict()

    assert_same(train(), without_cudnn(train), atol=1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")
@pytest.mark.parametrize("row", EVERY_ATTACK)
def test_an_attack_breaks_the_same_samples(device, row):
    net, x = Reader().to(device).eval(), batch_on(device)[0]
    y = net(x).argmax(dim=1)
    found, expected = EVERY_ATTACK[row](0.5)(net, x, y), without_cudnn(lambda: EVERY_ATTACK[row](0.5)(net, x, y))
    assert torch.equal(net(found).argmax(dim=1) == y, net(expected).argmax(dim=1) == y)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")
@pytest.mark.parametrize("row", METRICS)
def test_a_metric_gives_the_same_result(device, row):
    def measure():
        metric = METRICS[row]().to(device)
        metric.update(Recurrent().to(device), *batch_on(device))
        return metric.compute()

    torch.testing.assert_close(measure(), without_cudnn(measure), rtol=1e-2, atol=1e-3, equal_nan=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")
def test_the_audit_gives_the_same_result(device):
    def robust_accuracy():
        return audit(Recurrent().to(device), loader(4), 0.05).robust_accuracy

    assert robust_accuracy() == without_cudnn(robust_accuracy)


def test_guards_that_overlap_as_in_two_threads_leave_torch_as_it_was():
    original, guards = torch._VF.gru, [(copy_context(), differentiable_rnns()) for _ in range(2)]
    for context, guard in guards:
        context.run(guard.__enter__)
    for context, guard in guards:
        assert torch._VF.gru is not original
        context.run(guard.__exit__, None, None, None)
    assert torch._VF.gru is original
