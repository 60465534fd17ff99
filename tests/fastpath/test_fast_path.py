"""The fast path gives the model's own gradients, or steps aside."""

import copy
import logging

import pytest
import timm
import torch
import torchvision
from torch import nn

from lightning_robust import Ensemble, RobustnessWarning, evaluation_guard, nets
from lightning_robust.attacks import PGD, _ball_attack, _oracle
from lightning_robust.attacks._objective import Objective
from lightning_robust.core.probe import chunking, probed_model
from lightning_robust.fastpath import rewrites
from lightning_robust.metrics import AdversarialAccuracy
from tests.contracts.matrix import matrix
from tests.support import Function, trace_of


@pytest.fixture(autouse=True)
def _tune_small_work_too(monkeypatch, caplog):
    monkeypatch.setattr(_ball_attack, "_FAST_PATH_THRESHOLD", 0)
    caplog.set_level(logging.DEBUG, "lightning_robust.attacks")


def with_statistics(model):
    """Fresh batch norms are the identity, and would fold correctly by accident."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            for tensor in (module.running_var, module.weight):
                if tensor is not None:
                    nn.init.uniform_(tensor, 0.5, 1.5)
            for tensor in (module.running_mean, module.bias):
                if tensor is not None:
                    nn.init.normal_(tensor, std=0.2)
    return model.eval()


class Parts(nn.Module):
    """Layers for forward passes that are easy to rewrite wrongly."""

    def __init__(self, body, **second):
        super().__init__()
        self.stem, self.head, self.body = nn.Conv2d(3, 16, 3, padding=1), nn.Linear(16 * 8 * 8, 5), body
        self.a, self.b = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding="same", **second)
        self.norm, self.bare_norm = nn.BatchNorm2d(16), nn.BatchNorm2d(16, affine=False)

    def forward(self, x):
        return self.head(self.body(self, self.stem(x)).view(x.size(0), -1))


def sum_as_a_statement(m, h):
    out = m.norm(m.a(h))
    out.add_(h)
    return nn.functional.relu(out, inplace=True) * 2


def hooked():
    model = Parts(lambda m, h: m.norm(m.a(h)).relu())
    model.a.register_forward_hook(lambda module, args, output: output * 3 - 1)
    return model


def parametrised():
    model = Parts(lambda m, h: m.norm(m.a(h)).relu())
    nn.utils.parametrizations.weight_norm(model.a)
    return model


AWKWARD = {
    "result read twice": lambda: Parts(lambda m, h: m.norm(out := m.a(h)).relu() + out),
    "result aliased": lambda: Parts(lambda m, h: (out := m.a(h)).relu() + out.data),
    "norm read twice": lambda: Parts(lambda m, h: (out := m.norm(m.a(h))).relu() - out / 2),
    "convolution used twice": lambda: Parts(lambda m, h: m.bare_norm(m.a(m.norm(m.a(h)).relu()))),
    "sum of two convolutions": lambda: Parts(lambda m, h: (m.norm(m.a(h)) + m.b(h)).relu()),
    "sum with itself": lambda: Parts(lambda m, h: ((out := m.a(h)) + out).relu()),
    "pre-activation": lambda: Parts(lambda m, h: h + m.a(m.norm(h).relu())),
    "sum read twice": lambda: Parts(lambda m, h: (out := h + m.a(h)).relu() + out),
    "chained sums": lambda: Parts(lambda m, h: (m.a(h) + h + m.b(h)).relu()),
    "sum as a statement": lambda: Parts(sum_as_a_statement),
    "scaled and broadcast sums": lambda: Parts(lambda m, h: torch.add(m.a(h), h, alpha=2) + (m.b(h) + h[:, :1])),
    "reflect padding": lambda: Parts(lambda m, h: m.norm(m.b(h)).relu(), padding_mode="reflect"),
    "dilated groups": lambda: Parts(lambda m, h: m.norm(m.b(h)).relu(), dilation=2, groups=2),
    "hook": hooked,
    "parametrisation": parametrised,
    "float64": lambda: Function(nets.resnet20().double(), lambda net, x: net(x.double())),
    "1-d": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten()),
}
POPULAR = {
    "torchvision resnet18": lambda: torchvision.models.resnet18(num_classes=5),
    "torchvision resnet50": lambda: torchvision.models.resnet50(num_classes=5),
    "torchvision mobilenet_v2": lambda: torchvision.models.mobilenet_v2(num_classes=5, width_mult=0.35),
    "timm resnet18": lambda: timm.create_model("resnet18", num_classes=5),
    "timm resnet26d": lambda: timm.create_model("resnet26d", num_classes=5),
    "timm seresnet18": lambda: timm.create_model("seresnet18", num_classes=5),
    "resnet20": lambda: nets.resnet20(mean=0.5, std=0.25),
    "ensemble": lambda: Ensemble([nets.resnet20(), nets.standard_cnn(depth=4)]),
}


def batch(model, count=6, size=8):
    x = torch.rand(count, 3, size, size)
    with torch.no_grad():
        return x, model(x).argmax(dim=1)


@matrix(
    name=(AWKWARD | POPULAR, [*AWKWARD, "resnet20", "ensemble"]),
    compiles=([True, False], []),
    also=[("torchvision resnet18", True), ("torchvision mobilenet_v2", False), ("timm seresnet18", False)],
)
def test_gives_the_models_logits_and_gradients(name, compiles, caplog):
    model = with_statistics((AWKWARD | POPULAR)[name]())
    x, y = batch(model, size=8 if name in AWKWARD else 32)
    with evaluation_guard(model):
        probed = probed_model.ProbedModel(model, x)
        plain, tuned = _oracle.GradientOracle(probed), _oracle.GradientOracle(probed)
        tuned.try_fast_path(x[:2], Objective(y[:2]), compiles)
        results = [oracle.logits_and_gradient(x[2:], Objective(y[2:])) for oracle in (plain, tuned)]
    assert caplog.messages == ["The attack takes the fast path."]
    (logits, gradient), (tuned_logits, tuned_gradient) = results
    assert (tuned_logits - logits).norm() <= 1e-4 * logits.norm()
    errors = (tuned_gradient - gradient).flatten(1).norm(dim=1) / gradient.flatten(1).norm(dim=1)
    assert errors.median() < 1e-4  # now and then rounding flips a ReLU, in one sample


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torchvision resnet18", "timm resnet18"])
def test_resnets_run_without_batch_norm_and_stay_untouched(name):
    model = with_statistics(POPULAR[name]())
    x, y = batch(model, size=32)
    before = trace_of(model.train(), x, y)

    def operations(steps):
        with torch.profiler.profile() as profile:
            PGD(0.01, steps, early_stop=False)(model, x, y)
        return {event.key: event.count for event in profile.key_averages()}

    assert operations(1)["aten::batch_norm"] == operations(3)["aten::batch_norm"]  # the probes' only
    assert trace_of(model, x, y) == before


def test_activations_are_channels_last():
    layouts = []
    model = with_statistics(nets.standard_cnn(in_channels=1, depth=4, width=4))
    model.features[2].register_forward_hook(lambda _, args, out: layouts.append(out.stride(1) == 1))
    PGD(0.01, 2, early_stop=False)(model, torch.rand(6, 1, 8, 8), torch.zeros(6, dtype=torch.long))
    assert (layouts[0], layouts[-1]) == (False, True)


def test_a_gradient_without_memory_never_reaches_the_kernel():
    model = Parts(lambda m, h: h + m.a(h).permute(0, 2, 3, 1).sgn().permute(0, 3, 1, 2)).eval()
    x, y = batch(model)
    torch.testing.assert_close(*(PGD(0.03, 2, tuned=tuned)(model, x, y) for tuned in (True, False)))


def test_weights_are_never_stale(caplog):
    model, attack = with_statistics(nets.resnet20()), PGD(0.03, 2, early_stop=False)
    x, y = batch(model)
    first = attack(model, x, y)
    model.blocks[0].branch[0].weight.data.neg_()  # through .data, which no version counter sees
    model.stem[1].running_mean.data.add_(0.5)
    second = attack(model, x, y)
    assert torch.equal(second, copy.copy(attack)(copy.deepcopy(model), x, y))
    assert not torch.equal(second, first)
    assert set(caplog.messages) == {"The attack takes the fast path."}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda m, h: m.a(h) if h.mean() > -100 else m.b(h), "may branch"),
        (lambda m, h: m.a(h) if len(h) == 4 else m.a(h * 1), "same calls"),
        (lambda m, h: m.a(h) if len(h) == 4 else m.b(h), "same weights"),
    ],
)
def test_falls_back_when_the_forward_pass_cannot_be_replayed(body, reason, caplog):
    model = Parts(body).eval()
    x, y = batch(model)
    results = [PGD(0.03, 3, early_stop=False, tuned=tuned)(model, x, y) for tuned in (True, False)]
    assert reason in caplog.messages[-1]
    assert torch.equal(*results)


@pytest.mark.parametrize("fault", [lambda x: x * 1.1, lambda x: x.detach() + (x - x.detach()) * 1.5])
def test_falls_back_when_logits_or_gradients_differ(fault, monkeypatch, caplog):
    monkeypatch.setattr(rewrites, "_pass_through", lambda x, *_, **__: fault(x))
    model = with_statistics(nets.standard_cnn(depth=4, width=4))
    x, y = batch(model)
    results = [PGD(0.03, 3, tuned=tuned)(model, x, y) for tuned in (True, False)]
    assert "other logits or gradients" in caplog.messages[-1]
    assert torch.equal(*results)


def test_the_users_model_gives_the_verdict(monkeypatch):
    model = with_statistics(Parts(lambda m, h: m.norm(m.a(h)).relu()))
    x, y = batch(model, count=40)
    expected = AdversarialAccuracy(PGD(0.004, 5, tuned=False))(model, x, y)
    assert 0 < expected < 1
    honest = _oracle.GradientOracle._forward

    def claims_victory(self, x):
        """Passes its check, and afterwards says that every sample is broken."""
        return -honest(self, x) if self.was_sped_up else honest(self, x)

    monkeypatch.setattr(_oracle.GradientOracle, "_forward", claims_victory)
    assert AdversarialAccuracy(PGD(0.004, 5))(model, x, y) == expected


def test_chunks_bound_the_batch_that_the_model_sees(monkeypatch):
    sizes = []
    model = Function(with_statistics(nets.standard_cnn(depth=4)), lambda net, x: sizes.append(len(x)) or net(x))
    x, y = batch(model, count=50, size=16)
    attack = PGD(0.03, 2, early_stop=False)
    whole = attack(model, x, y)
    monkeypatch.setattr(chunking, "_CHUNK_BYTES", 10 * 16 * 16 * 16 * 4)
    sizes.clear()
    assert (attack(model, x, y) == whole).float().mean() > 0.999
    assert max(sizes) == 10


def test_bfloat16_gradients_are_used_and_point_the_same_way():
    dtypes = []
    model = with_statistics(Parts(lambda m, h: dtypes.append(h.dtype) or m.norm(m.a(h)).relu()))
    x, y = batch(model, count=20)
    exact = PGD(0.03, 1, early_stop=False)(model, x, y)
    assert set(dtypes) == {torch.float32}
    rough = PGD(0.03, 1, early_stop=False, precision="bf16")(model, x, y)
    assert dtypes[-1] == torch.bfloat16
    assert rough.dtype == torch.float32
    assert (rough == exact).float().mean() > 0.95


def test_bfloat16_is_given_up_when_it_ruins_the_gradient():
    model = Parts(lambda m, h: ((h + 1000) - 1000).sin().square()).eval()
    x, y = batch(model)
    with pytest.warns(RobustnessWarning, match="bfloat16 gradients"):
        assert torch.equal(PGD(0.03, 2, precision="bfloat16")(model, x, y), PGD(0.03, 2)(model, x, y))
