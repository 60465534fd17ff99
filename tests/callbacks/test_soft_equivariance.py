"""SoftEquivariance in a Trainer, against `w = B theta` written into the forward pass."""

import math
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn.utils import parametrize

from lightning_robust import RobustnessWarning
from lightning_robust.callbacks import LOTOS, SoftEquivariance, SpectralClip
from lightning_robust.modules import Classifier, EnsembleClassifier
from lightning_robust.symmetry import Schedule, equivariance_errors
from tests.contracts.matrix import matrix
from tests.support import assert_same, largest_gap, loader, make_trainer, samples, true_norm, weights

OPTIMIZERS = {
    "SGD": partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    "Adam": partial(torch.optim.Adam, lr=0.02, weight_decay=0.01),
    "AdamW": partial(torch.optim.AdamW, lr=0.02, weight_decay=0.1),
    "fused AdamW": partial(torch.optim.AdamW, lr=0.02, weight_decay=0.1, fused=True),
}
KERNELS = (0, 2)


def pooled_cnn(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        *(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 6, 3, padding=1), nn.Tanh()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 4)),
    )


class Filter(nn.Module):
    """C4 on 3x3 kernels at softness 0.5, from 90-degree rotations alone. Two of the four middle directions are kept."""

    def __init__(self, smooth):
        super().__init__()
        self.middle = (1 + math.exp(-2 * math.sqrt(2) / math.pi / 0.500001)) / 2 if smooth else 1
        self.top = math.exp(-4 / math.pi / 0.500001) if smooth else 0

    def forward(self, theta):
        a, b, c, d = (theta.double().rot90(rotations, (2, 3)) for rotations in range(4))
        return ((a + b + c + d) / 4 + self.middle * (a - c) / 2 + self.top * (a - b + c - d) / 4).to(theta.dtype)


def fit(net, optimizer, *callbacks, checkpoint=None, **trainer_settings):
    trainer = make_trainer(*callbacks, **{"max_epochs": 3, "precision": "64-true", **trainer_settings})
    if trainer.precision == "64-true":
        net.double()  # Lightning loads a checkpoint before it casts the module
    trainer.fit(Classifier(net, optimizer=OPTIMIZERS[optimizer]), loader(), ckpt_path=checkpoint)
    return trainer


def by_hand(optimizer, smooth, **trainer_settings):
    net = pooled_cnn()
    for index in KERNELS:
        parametrize.register_parametrization(net[index], "weight", Filter(smooth))
    fit(net, optimizer, **trainer_settings)
    for index in KERNELS:
        parametrize.remove_parametrizations(net[index], "weight")
    return weights(net)


@matrix(optimizer=(OPTIMIZERS, []), smooth=([True, False], []), also=[("SGD", False), ("AdamW", True)])
def test_same_weights_as_the_filter_in_the_forward_pass_also_after_a_resume(optimizer, smooth):
    common = {"accumulate_grad_batches": 2} | ({} if "fused" in optimizer else {"gradient_clip_val": 0.1})
    expected, method = by_hand(optimizer, smooth, **common), partial(SoftEquivariance, "C4", 0.5, smooth=smooth)
    unbroken, resumed = pooled_cnn(), pooled_cnn(seed=9)
    fit(unbroken, optimizer, method(), **common)
    fit(pooled_cnn(), optimizer, method(), max_epochs=1, **common).save_checkpoint("stopped.ckpt")
    fit(resumed, optimizer, method(), checkpoint="stopped.ckpt", **common)
    assert_same(weights(unbroken), expected, atol=1e-10)
    assert_same(weights(resumed), weights(unbroken))
    assert largest_gap(expected, weights(pooled_cnn())) > 0.03


@matrix(optimizer=(OPTIMIZERS, ["SGD", "fused AdamW"]))
def test_same_weights_after_steps_that_the_scaler_skipped(optimizer):
    class Overflows(pl.Callback):
        def on_after_backward(self, trainer, module):
            if trainer.global_step in (0, 4):
                module.model[6].bias.grad[0] = torch.inf

    class ScalesOnly(MixedPrecision):
        def autocast_context_manager(self):
            return torch.autocast("cpu", enabled=False)  # half precision would hide small differences

    def common():
        scaler = torch.amp.GradScaler("cpu", 2.0**10)
        averaging = pl.callbacks.WeightAveraging()  # before ours, and it also counts the skipped steps
        return scaler, [Overflows(), averaging], {"precision": None, "plugins": ScalesOnly("16-mixed", "cpu", scaler)}

    reference, net = pooled_cnn(), pooled_cnn()
    for index in KERNELS:
        parametrize.register_parametrization(reference[index], "weight", Filter(smooth=True))
    for model, method in ((reference, []), (net, [SoftEquivariance("C4", 0.5)])):
        scaler, callbacks, trainer_settings = common()
        fit(model, optimizer, *callbacks, *method, **trainer_settings)
        assert scaler.get_scale() == 2.0**8
    for index in (*KERNELS, 6):
        assert_same(net[index].weight, reference[index].weight, atol=2e-5)


@matrix(group=(["C4", "D4"], ["D4"]), setting=([{"softness": 0}, {"cutoff": 0}, {"max_error": 0}], []))
def test_a_strict_network_is_invariant_after_training(group, setting):
    net, x = pooled_cnn(), samples(16, seed=5)[0]
    fit(net, "Adam", SoftEquivariance(group, **setting), precision="32-true")
    for moved in [x.rot90(1, (2, 3)), x.rot90(2, (2, 3))] + ([x.flip(3), x.mT] if group == "D4" else []):
        assert (net(moved) - net(x)).norm() < 1e-5 * net(x).norm()
    assert (net(x.roll(1, 3)) - net(x)).norm() > 1e-3 * net(x).norm()


def test_softness_one_changes_nothing():
    plain, soft = pooled_cnn(), pooled_cnn()
    fit(plain, "AdamW", precision="32-true")
    fit(soft, "AdamW", SoftEquivariance("D4", softness=1), precision="32-true")
    assert_same(weights(soft), weights(plain))


def rotation_error(kernel):
    kernel = kernel.detach().double()
    return max(((kernel.rot90(rotations, (2, 3)) - kernel).norm() / kernel.norm()).item() for rotations in range(4))


class Records(pl.Callback):
    def __init__(self, read):
        self.read, self.values = read, []

    def on_train_batch_end(self, trainer, module, *_):
        self.values.append(self.read(module.model))


@settings(max_examples=8)
@given(
    limit=st.floats(0.01, 0.5),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    precision=st.sampled_from(["32-true", "bf16-mixed", "bf16-true"]),
    seed=st.integers(0, 99),
)
def test_max_error_holds_after_every_step(limit, optimizer, precision, seed):
    x = torch.randn(2, 4, 8, 8)

    def read(net):
        eta = equivariance_errors(net[2], x.to(net[2].weight), "C4", outputs="map").max().item()
        return max(rotation_error(net[0].weight), rotation_error(net[2].weight), eta)

    records, method = Records(read), SoftEquivariance("C4", max_error=limit)
    trainer = fit(pooled_cnn(seed), optimizer, records, method, precision=precision, max_epochs=1)
    assert len(records.values) == 7
    assert min(0.8 * limit, limit - 0.02) < max(records.values) <= limit
    logged = trainer.callback_metrics["train/soft_equivariance/layer_bound/max"]
    assert logged.item() == pytest.approx(max(layer.bound for layer in method.report.layers.values()))
    assert method.state_dict()["latents"] == {}


def test_schedules_by_layer():
    records = Records(lambda net: [rotation_error(net[index].weight) for index in KERNELS])
    fit(pooled_cnn(), "Adam", records, SoftEquivariance("C4", max_error={"*": Schedule(0.4, 0.1, 2), "*.2": 0.05}))
    by_epoch = torch.tensor(records.values).view(3, 7, 2).amax(dim=1)
    shares = by_epoch / torch.tensor([[0.4, 0.05], [0.25, 0.05], [0.1, 0.05]])
    assert 0.9 < shares.min() <= shares.max() <= 1


def test_a_softness_schedule_ends_strict_and_resumes():
    method, unbroken, resumed = partial(SoftEquivariance, "C4", Schedule(0.9, 0, 2)), pooled_cnn(), pooled_cnn()
    records = Records(lambda net: rotation_error(net[0].weight))
    fit(unbroken, "Adam", method(), records)
    assert records.values[0] > records.values[7] > 0.1 > 1e-12 > max(records.values[14:])
    fit(pooled_cnn(), "Adam", method(), max_epochs=1).save_checkpoint("stopped.ckpt")
    fit(resumed, "Adam", method(), checkpoint="stopped.ckpt")
    assert_same(weights(resumed), weights(unbroken))


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("clip", [SpectralClip, partial(LOTOS, 0.5, 0.1, 1)])
@pytest.mark.parametrize("setting", [{"softness": 0}, {"softness": 0.5}, {"max_error": 0.1}])
def test_with_clipping_both_constraints_hold_in_the_saved_weights(setting, clip, order):
    module, saver = EnsembleClassifier([pooled_cnn(0), pooled_cnn(1)], lr=0.05), pl.callbacks.ModelCheckpoint()
    make_trainer(saver, *[SoftEquivariance("C4", **setting), clip(0.6)][::order], max_epochs=2).fit(module, loader())
    checkpoint = torch.load(saver.best_model_path, weights_only=True)
    module.load_state_dict(checkpoint["state_dict"])
    for member, net in enumerate(module.members):
        for index, channels in zip(KERNELS, (1, 4), strict=True):
            assert 0.5 < true_norm(net[index], (channels, 4, 4)) <= 0.606
            if setting == {"softness": 0.5}:
                latent = checkpoint["callbacks"]["SoftEquivariance"]["latents"][
                    f"model.members.{member}.{index}.weight"
                ]
                assert_same(net[index].weight, Filter(smooth=True)(latent), atol=1e-6)
            else:
                assert rotation_error(net[index].weight) <= setting.get("max_error", 1e-6)


def test_frozen_layers_are_left_until_they_train():
    class Unfreezes(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            module.model[0].requires_grad_(trainer.current_epoch > 0)

    net, method = pooled_cnn(), SoftEquivariance("C4", 0)
    net[:3].requires_grad_(False)
    records = Records(lambda net: (rotation_error(net[0].weight), "model.0.weight" in method.report.skipped))
    with pytest.warns(RobustnessWarning, match="All layers.*frozen"):
        fit(net, "SGD", method, Unfreezes(), records)
    assert records.values[6] == (pytest.approx(rotation_error(pooled_cnn()[0].weight)), True)
    assert records.values[-1] == (pytest.approx(0, abs=1e-12), False)


def test_the_same_callback_in_a_new_trainer_does_not_filter_twice():
    net, method = pooled_cnn(), SoftEquivariance("C4", 0.5)
    fit(net, "SGD", method)
    before = weights(net)
    make_trainer(method, precision="64-true").fit(Classifier(net, optimizer=partial(torch.optim.SGD, lr=0)), loader())
    assert_same(weights(net), before)


def test_weights_loaded_between_two_fits_of_one_trainer_count():
    module = Classifier(pooled_cnn(), optimizer=partial(torch.optim.SGD, lr=0))
    trainer = make_trainer(SoftEquivariance("C4", 0.5))
    trainer.fit(module, loader())
    module.model.load_state_dict(pooled_cnn(seed=5).state_dict())
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, loader())
    assert_same(module.model[0].weight, Filter(smooth=True)(pooled_cnn(seed=5)[0].weight), atol=1e-6)


@pytest.mark.parametrize("setting", ["softness", "max_error"])
def test_the_report_describes_averaged_weights(setting):
    net, method = pooled_cnn(), SoftEquivariance("C4", **{setting: Schedule(1, 0.05, 1)})
    fit(net, "Adam", method, pl.callbacks.EMAWeightAveraging(decay=0.9), max_epochs=2)
    assert method.report.layers["model.0.weight"].bound == pytest.approx(rotation_error(net[0].weight))
    assert (rotation_error(net[0].weight) <= 0.05) == (setting == "max_error")


def test_a_step_that_fails_leaves_the_projected_weights():
    class Fails(torch.optim.SGD):
        def step(self, closure):
            closure()
            raise ArithmeticError

    net = pooled_cnn()
    with pytest.raises(ArithmeticError):
        make_trainer(SoftEquivariance("C4", 0)).fit(Classifier(net, optimizer=Fails), loader())
    assert rotation_error(net[0].weight) < 1e-6


def test_setups_that_cannot_be_right_are_refused():
    class Raw(Classifier):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers(use_pl_optimizer=False).step()

    for module, message in [
        (Classifier(pooled_cnn(), optimizer=torch.optim.LBFGS), "LBFGS.*max_error"),
        (Raw(pooled_cnn()), "use_pl_optimizer"),
        (Classifier(nn.Sequential(nn.Flatten(), nn.Linear(16, 4))), "Found no kernel"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_trainer(SoftEquivariance("C4", 0.5)).fit(module, loader())
