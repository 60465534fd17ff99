"""The callbacks that work on weights, on steps that are no classifier's."""

import re

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import RobustnessWarning
from lightning_robust.callbacks import AWP, LOTOS, SoftEquivariance, SpectralClip
from tests.callbacks.other_tasks import CASES, LABELS, MAIN_CASES, VALUES, Case, Pair, Single, X, mlp, segmenter
from tests.callbacks.test_own_loss import Detector, scenes
from tests.support import assert_same, dense_matrix, make_trainer, true_norm

slow = pytest.mark.slow


class Trained(Detector):
    """With batch norm, whose statistics are measured anew by running the step."""

    def __init__(self):
        super().__init__()
        self.model.backbone.insert(1, nn.BatchNorm2d(4))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


@pytest.mark.parametrize(
    ("name", "limited"), [("masks", ["net.0+net.1", "net.3"]), ("one output", ["net.1"]), ("labels", ["net.1"])]
)
def test_automatic_limits_spare_the_head(name, limited):
    make_trainer(clip := SpectralClip()).fit(Single(CASES[name]), CASES[name].loader())
    assert list(clip.limits) == limited


@slow
def test_a_transposed_convolution_is_clipped_at_the_size_that_it_gets():
    module = Single(case := CASES["masks"])
    make_trainer(SpectralClip(0.3)).fit(module, case.loader())
    for position, shape in {0: (2, 4, 4), 3: (4, 2, 2), 7: (4, 4, 4)}.items():
        assert true_norm(module.net[position], shape) == pytest.approx(0.3, rel=0.02)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.mean, self.spread = mlp(8), nn.Linear(8, 4), nn.Linear(8, 4)

    def forward(self, x):
        features = self.body(x).tanh()
        return self.mean(features), self.spread(features).exp()


def test_each_of_several_heads_is_spared():
    case = Case(TwoHeads, VALUES, lambda outputs, y: F.gaussian_nll_loss(outputs[0], y, outputs[1]), None)
    make_trainer(clip := SpectralClip()).fit(Single(case), case.loader())
    assert list(clip.limits) == ["net.body.1", "net.body.3"]


@slow
@pytest.mark.parametrize(
    ("method", "scale"),
    [(SpectralClip, 0.01), (SpectralClip, 30), (LOTOS, 0.13), (LOTOS, 9), (lambda: LOTOS(2e-4), 0.01)],
)
def test_a_regressor_reaches_the_scale_of_its_targets(method, scale):
    class WithAdam(Pair):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.03 if scale > 1 else 0.003)

    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    y = scale * x[:, :1]
    case = Case(lambda: nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1)), y, F.mse_loss, None)
    make_trainer(method(), max_epochs=2).fit(module := WithAdam(case), DataLoader([(x, y)] * 150, batch_size=None))
    assert F.mse_loss(module(x), y) < 0.05 * y.var()


@pytest.mark.parametrize("scale", [0.01, pytest.param(30, marks=slow)])
def test_lotos_asks_for_a_weight_where_the_targets_are_far_from_standard(scale):
    case = CASES["one output"]._replace(y=scale * (-1.0) ** torch.arange(16))
    with pytest.raises(ValueError, match=re.escape(f"Standardise the targets, or give weight={2 * scale**2:.2g}.")):
        make_trainer(LOTOS()).fit(Pair(case), case.loader())


def test_a_limit_on_a_regressors_head_needs_the_users_word():
    case = CASES["one output"]
    linear = case._replace(net=lambda: nn.Sequential(nn.Flatten(), nn.Linear(32, 1)))
    with pytest.raises(ValueError, match=r'only the head of a regressor.*max_norm.*layers="\*"'):
        make_trainer(SpectralClip()).fit(Single(linear), case.loader())
    with pytest.warns(RobustnessWarning, match="also limits the head of a regressor"):
        make_trainer(SpectralClip(0.2)).fit(Single(case), case.loader())
    make_trainer(SpectralClip(0.2, layers="*")).fit(module := Single(linear), case.loader())
    assert module.net[1].weight.norm().item() == pytest.approx(0.2, rel=0.01)


@slow
def test_with_batch_norm_a_regressors_head_stays_free_too():
    case = Case(lambda: segmenter(1), X[:, :1] * 9, F.mse_loss, None)
    make_trainer(clip := SpectralClip(batch_norm="alone")).fit(Single(case, 0.01), case.loader())
    assert list(clip.limits) == ["net.0", "net.1", "net.3"]


@slow
def test_an_autoencoder_on_bare_tensors_is_clipped():
    class Autoencoder(Single):
        def training_step(self, x):
            return F.mse_loss(self(x), x)

    module = Autoencoder(Case(lambda: segmenter(2), None, None, None))
    make_trainer(clip := SpectralClip()).fit(module, DataLoader(X, 8))
    assert list(clip.limits) == ["net.0+net.1", "net.3"]


@slow
@pytest.mark.parametrize("count", [1, 3])
def test_a_detector_is_clipped_but_for_its_four_heads(count):
    module = Trained()
    module.model.rpn.head.conv[0][0].weight.data *= 100
    make_trainer(clip := SpectralClip(), limit_val_batches=0).fit(module, scenes(count))
    assert list(clip.limits) == ["model.backbone.0+model.backbone.1", "model.rpn.head.conv.0.0"]
    norm = true_norm(module.model.rpn.head.conv[0][0], (4, 8, 16))
    assert norm == pytest.approx(clip.limits["model.rpn.head.conv.0.0"], rel=0.03)


@slow
def test_lotos_refuses_a_detector():
    with pytest.raises(ValueError, match=r"^LOTOS needs members.*SpectralClip"):
        make_trainer(LOTOS(), limit_val_batches=0).fit(Detector(), scenes(2))


@pytest.mark.parametrize("name", ["masks", *(pytest.param(name, marks=slow) for name in ("one output", "labels"))])
def test_lotos_adds_the_penalty_of_dense_matrices(name):
    module, lotos = (
        Pair(case := CASES[name], lr=0),
        LOTOS(1.0, mal=0.0, max_norm=None, layers=1 if name == "masks" else 0),
    )
    (trainer := make_trainer(lotos)).fit(module, case.loader())
    position, shape = (3, (4, 2, 2)) if name == "masks" else (1, (32,))
    assert lotos.paired_layers == [(f"net.0.{position}", f"net.1.{position}")]
    first, second = (dense_matrix(net[position], shape) for net in module.net)
    gains = [(torch.linalg.svd(a).U[:, 0] @ b).norm() for a, b in ((first, second), (second, first))]
    assert trainer.callback_metrics["train/lotos/penalty"].item() == pytest.approx(sum(gains).item(), rel=0.02)


@slow
@pytest.mark.parametrize("name", MAIN_CASES)
def test_lotos_by_default_lowers_its_penalty_and_spares_each_head(name):
    penalties = []
    for epochs in (1, 10):
        trainer = make_trainer(lotos := LOTOS(), max_epochs=epochs)
        trainer.fit(Pair(CASES[name]), CASES[name].loader())
        penalties.append(trainer.callback_metrics["train/lotos/penalty"])
    assert penalties[1] < 0.7 * penalties[0]
    assert len(lotos.limits) == (4 if name == "masks" else 2)


@slow
def test_lotos_takes_members_whose_maps_the_module_upsamples():
    class Upsamples(Pair):
        def training_step(self, batch, batch_idx):
            return self.case.loss(F.interpolate(self(batch[0]), scale_factor=2), batch[1])

    case = CASES["masks"]._replace(net=lambda: segmenter().append(nn.AvgPool2d(2)))
    make_trainer(lotos := LOTOS()).fit(Upsamples(case), case.loader())
    assert ("net.0.3", "net.1.3") in lotos.paired_layers


def pooled(outputs):
    return segmenter(outputs).extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])


@pytest.mark.parametrize(
    ("case", "turn"),
    [
        (CASES["masks"], lambda z: z.rot90(1, (2, 3))),
        pytest.param(CASES["one output"]._replace(net=lambda: pooled(1)), lambda z: z, marks=slow),
        pytest.param(CASES["labels"]._replace(net=lambda: pooled(LABELS.shape[1])), lambda z: z, marks=slow),
    ],
    ids=MAIN_CASES,
)
def test_at_softness_zero_masks_turn_with_the_image_and_pooled_outputs_stay(case, turn):
    def error(module):
        return (module.eval()(X.rot90(1, (2, 3))) - turn(module(X))).abs().max()

    make_trainer(SoftEquivariance("C4", softness=0)).fit(module := Single(case), case.loader())
    assert error(module) < 1e-5 < 1e-3 < error(Single(case))
    assert module(X).std(dim=0).max() > 1e-4


@slow
def test_a_detectors_kernels_are_projected():
    make_trainer(SoftEquivariance("C4", softness=0), limit_val_batches=0).fit(module := Trained(), scenes(3))
    for kernel in (module.model.backbone[0].weight, module.model.rpn.head.conv[0][0].weight):
        assert_same(kernel.rot90(1, (2, 3)), kernel, atol=1e-6)


@slow
@pytest.mark.parametrize("name", [*MAIN_CASES, "detector"])
def test_awp_takes_the_gradient_at_the_worst_weights(name):
    class Seeded(pl.Callback):
        def on_train_batch_start(self, *_):
            torch.manual_seed(5)

    module, by_hand = (Trained() if name == "detector" else Single(CASES[name], 0.01) for _ in range(2))
    data = scenes(3) if name == "detector" else DataLoader(TensorDataset(X, CASES[name].y), 16)
    make_trainer(AWP(0.05), Seeded(), limit_val_batches=0).fit(module, data)

    def gradients():
        torch.manual_seed(5)
        return torch.autograd.grad(by_hand.training_step(batch, 0), list(by_hand.parameters()))

    batch, start = next(iter(data)), [p.detach().clone() for p in by_hand.parameters()]
    for parameter, gradient in zip(by_hand.parameters(), gradients(), strict=True):
        if parameter.ndim > 1 and gradient.any():
            parameter.data += 0.05 * parameter.data.norm() * gradient / gradient.norm()
    expected = [weight - 0.01 * gradient for weight, gradient in zip(start, gradients(), strict=True)]
    assert_same(list(module.parameters()), expected, atol=1e-6)
