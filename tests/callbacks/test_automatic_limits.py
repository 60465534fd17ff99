"""max_norm="auto" and LOTOS's relative threshold, judged by a dense SVD."""

import copy

import pytest
import torch
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim.swa_utils import update_bn

from lightning_robust.callbacks import LOTOS, SpectralClip
from lightning_robust.ensembles import lotos_penalty
from lightning_robust.modules import Classifier, EnsembleClassifier
from lightning_robust.spectral import LayerOperator, estimate_singular
from tests.support import Plain, assert_same, dense_matrix, loader, make_trainer, small_cnn, true_norm, weights


def chain(depth):
    layers = [nn.Conv2d(1, 1, 1, bias=False) for _ in range(depth - 1)]
    for layer, norm in zip(layers, (0, *[8] * depth), strict=False):
        nn.init.constant_(layer.weight, norm)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 4))


def perceptron():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 4))


@pytest.mark.parametrize("method", [SpectralClip, LOTOS])
def test_the_share_follows_each_members_depth_and_small_layers_may_grow(method):
    module, callback = EnsembleClassifier([chain(3), chain(5)], lr=0), method()
    make_trainer(callback).fit(module, loader(8))
    assert list(callback.limits.values()) == pytest.approx([1, 4, 1, 4.8, 4.8, 4.8])
    assert [layer.weight.item() for layer in module.members[1][:4]] == pytest.approx([0, 4.8, 4.8, 4.8])


def test_a_layer_is_limited_with_its_batch_norm_from_measured_statistics():
    net, clip = small_cnn(), SpectralClip()
    measured = copy.deepcopy(net)
    update_bn(loader(8), measured)
    make_trainer(clip).fit(Classifier(net, lr=0), loader(8))
    half = true_norm(measured.eval()[:2], (1, 4, 4)) / 2
    assert clip.limits == {"model.0+model.1": pytest.approx(half, rel=0.01)}
    assert true_norm(net.eval()[:2], (1, 4, 4)) == pytest.approx(half, rel=0.01)
    assert_same(weights(net[4]), weights(measured[4]))


@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.BatchNorm2d(4, affine=False),
        lambda: nn.BatchNorm2d(4, track_running_stats=False),
        lambda: nn.BatchNorm2d(4).requires_grad_(False),
    ],
)
def test_before_a_batch_norm_that_cannot_be_clipped_the_layer_is_limited_alone(norm):
    net, clip = small_cnn(), SpectralClip()
    net[1] = norm()
    make_trainer(clip).fit(Classifier(net), loader(8))
    assert list(clip.limits) == ["model.0"]


@pytest.mark.parametrize("method", [SpectralClip, LOTOS])
def test_without_convolutions_the_hidden_layers_are_chosen(method):
    callback = method()
    make_trainer(callback).fit(EnsembleClassifier([perceptron(), perceptron()]), loader(8))
    assert list(callback.limits) == ["model.members.0.1", "model.members.1.1"]
    assert len(callback.state_dict()["estimates"]["model.members.0.1"][1]) == (4 if method is LOTOS else 1)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "paper"), [(SpectralClip, [1.0]), (LOTOS, [0.05, 0.8, 1, 1.0])])
def test_a_run_with_a_state_of_version_1_goes_on_as_it_began(method, paper):
    def train(callback, epochs, checkpoint=None):
        module, trainer = Plain(), make_trainer(callback, max_epochs=epochs)
        trainer.fit(module, loader(), ckpt_path=checkpoint)
        trainer.save_checkpoint("run.ckpt")
        return weights(module)

    unbroken = train(method(*paper), 3)
    train(method(*paper), 1)
    checkpoint = torch.load("run.ckpt", weights_only=True)
    state = checkpoint["callbacks"][method().state_key]
    del state["limits"], state["has_paper_defaults"]
    state["version"] = 1
    torch.save(checkpoint, "run.ckpt")
    train(callback := method(), 2, "run.ckpt")
    assert_same(train(method(), 3, "run.ckpt"), unbroken)
    assert_same(train(callback, 1), train(method(), 1))  # a new run has the present defaults


@pytest.mark.parametrize("method", [SpectralClip, pytest.param(LOTOS, marks=pytest.mark.slow)])
def test_another_fit_does_not_lower_the_limits_again(method):
    def limits(module, callback):
        make_trainer(callback).fit(module, loader(8))
        return list(callback.limits.values())

    module, callback = EnsembleClassifier([chain(3), chain(3)], lr=0), method()
    assert limits(module, callback) == limits(module, callback) == limits(module, method()) == [1, 4, 1, 4]
    nn.init.constant_(module.members[0][1].weight, 32)  # as by loading other weights
    assert limits(module, callback) == [1, 16, 1, 4]
    other = EnsembleClassifier([chain(3), chain(3)], lr=0)
    assert limits(other, callback) == [1, 4, 1, 4]


@pytest.mark.slow
def test_the_tuner_and_more_epochs_leave_the_limits():
    module, clip = Classifier(chain(3), lr=0), SpectralClip()
    trainer = make_trainer(clip)
    Tuner(trainer).lr_find(module, loader(), num_training=20, update_attr=False)
    assert module.model[1].weight.item() == 8
    for epochs in (1, 2):
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(module, loader(8))
        assert (trainer.global_step, list(clip.limits.values())) == (epochs, [1, 4])


@pytest.mark.slow
@pytest.mark.parametrize("method", [SpectralClip, LOTOS])
def test_a_batch_norm_that_starts_at_zero_grows(method):
    members, callback = [small_cnn(), small_cnn()], method()
    for net in members:
        nn.init.zeros_(net[1].weight)
    warm_up = lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: min(epoch, 1))  # noqa: E731
    make_trainer(callback, max_epochs=4).fit(EnsembleClassifier(members, lr=0.05, scheduler=warm_up), loader())
    assert list(callback.limits.values()) == [2, 2]
    assert all(1 < true_norm(net.eval()[:2], (1, 4, 4)) <= 2.02 for net in members)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(1, 8, 2, 2), nn.Linear(8, 4)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        return self.head(self.block(self.patches(x).flatten(2).mT).mean(dim=1))


def convolutional_head():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 2), nn.Flatten())


def one_hidden_layer():
    return nn.Sequential(nn.Conv2d(1, 4, 3), perceptron())


@pytest.mark.parametrize("method", [SpectralClip, pytest.param(LOTOS, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("build", "names"),
    [(Transformer, ["patches", "block.linear1", "block.linear2"]), (convolutional_head, "0"), (one_hidden_layer, "0")],
)
def test_the_layers_that_do_the_work_are_limited_and_no_head(method, build, names):
    callback = method()
    make_trainer(callback).fit(EnsembleClassifier([build(), build()]), loader(8))
    assert list(callback.limits) == [f"model.members.{index}.{name}" for index in range(2) for name in names]
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("seed", range(3))
def test_the_relative_penalty_is_that_of_a_dense_svd_at_any_scale(seed):
    torch.manual_seed(seed)
    pairs = [small_cnn()[:2].double().eval() for _ in range(2)]
    operators = [LayerOperator(conv, (1, 4, 4), batch_norm=norm) for conv, norm in pairs]
    vectors = [estimate_singular(operator).vectors for operator in operators]
    matrices = [dense_matrix(pair, (1, 4, 4)) for pair in pairs]
    tops = [torch.linalg.svd(matrix).U[:, 0] for matrix in matrices]
    shares = [(tops[1 - a] @ matrices[a]).norm() / (tops[a] @ matrices[a]).norm() for a in range(2)]
    for scale in (5, 40):
        nn.init.constant_(pairs[0][1].weight, scale)
        nn.init.constant_(pairs[1][1].weight, 3)
        penalty = lotos_penalty([operators], [vectors], 0.05, relative=True)
        assert penalty.item() == pytest.approx(sum(shares).item() - 0.1, rel=1e-6)
    penalty.backward()
    assert all(conv.weight.grad.any() and norm.weight.grad is None for conv, norm in pairs)


@pytest.mark.parametrize(("members", "reduction", "weight"), [(3, "sum", 0.5), (5, "sum", 0.25), (3, "mean", 6)])
def test_the_default_weight_follows_the_number_of_terms(members, reduction, weight):
    trainer = make_trainer(LOTOS(reduction=reduction, max_norm=None))
    trainer.fit(EnsembleClassifier([chain(3) for _ in range(members)]), loader(8))
    logged = trainer.callback_metrics
    assert (logged["train/lotos/loss"] / logged["train/lotos/penalty"]).item() == pytest.approx(weight)


def test_bad_settings():
    with pytest.raises(ValueError, match='a number or "auto"'):
        SpectralClip("half")
    with pytest.raises(ValueError, match=r"relative_mal.*at most 1"):
        LOTOS(relative_mal=2)
